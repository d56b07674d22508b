"""AdamW on GPT-2's shapes, with clipping or in fewer bits, against PyTorch's fused float32 AdamW."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tercet

from .. import adams
from ..adams import BETA1, BETA2, EPS, LR, Stepper
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload
from ..models import GPT2, Array, Shapes, values
from .adam import _sample, reference

TORCH, TORCH_CLIPPED = "torch fused, float32", "torch clip + fused, float32"
_MAX_NORM = 1.0


class Mode(NamedTuple):
    #: Of the weights and the gradients.
    dtype: str
    options: Mapping[str, Any]
    least_ratio: float
    most_bytes: float


MODES = {
    "clipped": Mode("float32", {"max_grad_norm": _MAX_NORM}, 1.4, 16),
    "bf16-all": Mode("bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16"}, 1.4, 8),
    "bf16-master": Mode("bfloat16", {}, 1, 14),
    "int8-state": Mode("bfloat16", {"rounding": "stochastic", "state_dtype": "int8"}, 1, 6.1),
}


def workloads(bench: Bench, shapes: Shapes = GPT2) -> dict[str, Workload]:
    if bench.backend not in ("cpu", "cuda"):
        return {}
    return {name: partial(_steps, bench, shapes, mode) for name, mode in MODES.items()}


class TercetAdamW(adams.TercetAdam):
    def __init__(self, bench: Bench, weights: Sequence[Array], mode: Mode) -> None:
        self._bench, self._dtype = bench, mode.dtype
        self.weights = self._upload(weights)
        self.optimizer = tercet.optim.AdamW(self.weights, LR, (BETA1, BETA2), EPS, **mode.options)

    def _upload(self, arrays: Sequence[Array]) -> list[Any]:
        if self._dtype == "float32":
            return [adams.upload(self._bench, array) for array in arrays]
        # Narrowed on the device, which is many times quicker than NumPy.
        return [tercet.Matrix(array, device=self._bench.device).astype(self._dtype) for array in arrays]

    def load(self, gradients: Sequence[Array]) -> None:
        self.gradients = self._upload(gradients)

    def step(self) -> None:
        self.optimizer.step(self.gradients)


class TorchAdamW(adams.TorchAdam):
    def __init__(self, bench: Bench, weights: Sequence[Array], is_clipped: bool) -> None:
        super().__init__(bench, weights)
        self._optimizer = self._torch.optim.AdamW(self._weights, LR, (BETA1, BETA2), EPS, fused=True)
        self._is_clipped = is_clipped

    def step(self) -> None:
        if self._is_clipped:
            self._torch.nn.utils.clip_grad_norm_(self._weights, _MAX_NORM)
        super().step()


def _verified(
    name: str, stepper: Stepper, history: Sequence[Sequence[Array]], expected: Array, most: float
) -> Contender:
    """Take the reference's steps, and insist that the root mean square error is at most this part of a step."""
    for gradients in history:
        stepper.load(gradients)
        stepper.step()
        stepper.wait()
    found = np.concatenate([_sample(stepper.weight(at)) for at in range(len(history[0]))])
    error = math.sqrt(np.mean((found - expected) ** 2)) / LR
    if not error < most:
        raise Disagreement(f"{name} is off the reference by {error:.2g} of a step after {len(history)} steps")
    return Contender(stepper.step, stepper.wait)


def _steps(bench: Bench, shapes: Shapes, mode: Mode) -> list[Row]:
    weights, history = values(shapes, seed=0), [values(shapes, seed) for seed in (1, 2)]
    # Adam's result stands in: two steps of decay, or a clip factor that barely varies, move it by less than `close`.
    expected, close, rounded = reference(weights, history), 0.02, 0.15
    is_clipped = "max_grad_norm" in mode.options
    ours, peer = TercetAdamW(bench, weights, mode), TORCH_CLIPPED if is_clipped else TORCH
    contenders: dict[str, Contender | Missing] = {
        TERCET: _verified(TERCET, ours, history, expected, close if mode.dtype == "float32" else rounded)
    }
    if is_clipped:
        norm = math.sqrt(sum(float(np.vdot(gradient, gradient)) for gradient in history[-1]))
        if not math.isclose(found := ours.optimizer.step(ours.gradients).grad_norm or 0.0, norm, rel_tol=1e-2):
            raise Disagreement(f"{TERCET} gives a gradient norm of {found:g}, and NumPy {norm:g}")
    try:
        contenders[peer] = _verified(peer, TorchAdamW(bench, weights, is_clipped), history, expected, close)
    except Missing as error:
        contenders[peer] = error
    note = "weight, gradient and state; float32 takes 16"
    size = Row("held, a parameter", ours.optimizer.bytes_per_parameter, "B", most=mode.most_bytes, note=note)
    return [*bench.compare(contenders, {peer: mode.least_ratio}), size]
