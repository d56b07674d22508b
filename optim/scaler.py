"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..devices.runtime import recording
from ..devices.runtime.checks import check_count, check_number
from ..devices.runtime.signals import Interrupts
from ..matrix.io.names import mismatched_names
from .optimizer import Optimizer, step_later
from .result import StepResult
from .step.deferred import read_while_traced

_LEAST, _MOST = 2.0**-64, 2.0**64


class LossScaler:
    """Multiply the loss by `scale`, and pass its gradients to `step`.

    A step that overflows is skipped and shrinks the scale; `growth_interval` good steps in a row grow it.
    Several optimizers may each take a step with one loss's gradients, which counts as one step.
    """

    def __init__(
        self,
        scale: float = 65536.0,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self._scale = check_number(scale, "scale", _LEAST, _MOST, below=False)
        self._growth_factor = check_number(growth_factor, "growth_factor", 1.0)
        self._backoff_factor = check_number(backoff_factor, "backoff_factor", 0.0, 1.0, above=True, below=False)
        self._growth_interval = check_count(growth_interval, "growth_interval", 1)
        self._good_steps = 0
        #: What `scale` last gave, and so what the gradients were multiplied by.
        self._in_use = self._scale
        #: The steps since then, by the optimizer's id.
        self._unsettled: dict[int, StepResult] = {}

    @property
    def scale(self) -> float:
        """The factor for the next loss. Reading it waits for the last step's verdict."""
        read_while_traced(self, "scale")
        self._in_use = self._settle()
        return self._in_use

    def _settle(self) -> float:
        if self._unsettled:
            is_skipped = any(result.skipped for result in self._unsettled.values())
            scale, good_steps = self._scale, self._good_steps + 1
            if is_skipped:
                scale, good_steps = max(scale * self._backoff_factor, _LEAST), 0
            elif good_steps >= self._growth_interval:
                scale, good_steps = min(scale * self._growth_factor, _MOST), 0
            # In one statement with no call, so that no signal's handler can come in between.
            self._scale, self._good_steps, self._unsettled = scale, good_steps, {}
        return self._scale

    def step(self, optimizer: Optimizer, grads: Any = None, *, samples: int | None = None) -> StepResult:
        """Step with the gradients divided by what `scale` last gave, and skip on overflow whatever the setting."""
        if recording.current.recorder is not None:
            return step_later(optimizer, LossScaler.step, self, grads, samples=samples)
        if id(optimizer) in self._unsettled:
            self._settle()
        # The scaler has to hear of every step that is taken.
        with Interrupts():
            before, optimizer.skip_nonfinite = optimizer.skip_nonfinite, True
            try:
                result = optimizer.step(grads, grad_scale=self._in_use, samples=samples)
            finally:
                optimizer.skip_nonfinite = before
            self._unsettled[id(optimizer)] = result
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self._settle(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "good_steps": self._good_steps,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict: got {type(state_dict).__name__}, expected a dict")
        if state_dict.keys() != (own := self.state_dict()).keys():
            raise ValueError(f"state_dict does not fit a LossScaler; {mismatched_names(own, state_dict)}")
        loaded = LossScaler(**{name: value for name, value in state_dict.items() if name != "good_steps"})
        loaded._good_steps = check_count(state_dict["good_steps"], "good_steps")
        vars(self).update(vars(loaded))

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return vars(self) | {"_unsettled": {}}

    def __repr__(self) -> str:
        return f"LossScaler(scale={self._settle()})"
