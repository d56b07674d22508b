"""What a step reports."""

from __future__ import annotations

import numpy as np

from ..devices.runtime.memory import download
from ..devices.runtime.view import View
from ..kernels.dtypes import DType
from ..kernels.update import norm


class StepResult:
    """Each result keeps its own step's values. Reading one for the first time waits for the device."""

    __slots__ = ("__weakref__", "_grad_norm", "_pending", "_skipped")

    def __init__(
        self, grad_norm: float | None = None, pending: tuple[View, DType, float] | None = None, skipped: bool = False
    ) -> None:
        self._grad_norm = grad_norm
        self._skipped = skipped
        #: The verdict's bytes on the device, the norm's dtype, and the gradients' scale.
        self._pending = pending

    def _fetch(self) -> None:
        if (pending := self._pending) is not None:
            verdict, real, grad_scale = pending
            words = download(verdict).reshape(-1, 8)
            root, factor = (words[place].view(real).item(0) for place in (norm.ROOT, norm.FACTOR))
            self._grad_norm, self._skipped = root / grad_scale * factor, bool(np.any(words[norm.SKIP]))
            self._pending = None

    @property
    def grad_norm(self) -> float | None:
        """The L2 norm of all gradients, unscaled and before clipping; None without clipping or skipping."""
        self._fetch()
        return self._grad_norm

    @property
    def skipped(self) -> bool:
        """Whether a gradient was not finite, so that nothing changed."""
        self._fetch()
        return self._skipped

    def __reduce__(self) -> tuple[object, ...]:
        return StepResult, (self.grad_norm, None, self.skipped)

    def __repr__(self) -> str:
        return f"StepResult(grad_norm={self.grad_norm}, skipped={self.skipped})"
