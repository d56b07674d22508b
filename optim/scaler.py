"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..devices.checks import check_count, check_number
from .optimizer import Optimizer
from .result import StepResult
from .tracked import mismatched_names

_LEAST, _MOST = 2.0**-64, 2.0**64


class LossScaler:
    """Multiply the loss by `scale`, and pass its gradients to `step`.

    A step that overflows is skipped and shrinks the scale; `growth_interval` good steps in a row grow it.
    """

    def __init__(
        self,
        scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self._scale = check_number(scale, "scale", _LEAST, _MOST, below=False)
        self._growth_factor = check_number(growth_factor, "growth_factor", 1.0)
        self._backoff_factor = check_number(backoff_factor, "backoff_factor", 0.0, 1.0, above=True, below=False)
        self._growth_interval = check_count(growth_interval, "growth_interval", 1)
        self._good_steps = 0
        self._last: StepResult | None = None

    @property
    def scale(self) -> float:
        """The factor for the next loss. Reading it waits for the last step's verdict."""
        if self._last is not None:
            is_skipped, self._last = self._last.skipped, None
            self._good_steps = 0 if is_skipped else self._good_steps + 1
            if is_skipped:
                self._scale = max(self._scale * self._backoff_factor, _LEAST)
            elif self._good_steps >= self._growth_interval:
                self._scale, self._good_steps = min(self._scale * self._growth_factor, _MOST), 0
        return self._scale

    def step(self, optimizer: Optimizer, grads: Any = None) -> StepResult:
        """`optimizer.step(grads, grad_scale=self.scale)`, which may be skipped whatever the optimizer's setting."""
        before, optimizer.skip_nonfinite = optimizer.skip_nonfinite, True
        try:
            self._last = optimizer.step(grads, grad_scale=self.scale)
        finally:
            optimizer.skip_nonfinite = before
        return self._last

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "good_steps": self._good_steps,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.keys() != (own := self.state_dict()).keys():
            raise ValueError(f"state_dict does not fit a LossScaler; {mismatched_names(own, state_dict)}")
        loaded = LossScaler(**{name: value for name, value in state_dict.items() if name != "good_steps"})
        loaded._good_steps = check_count(state_dict["good_steps"], "good_steps")
        vars(self).update(vars(loaded))

    def __repr__(self) -> str:
        return f"LossScaler(scale={self.scale})"
