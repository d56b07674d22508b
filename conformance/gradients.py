"""Gradients of plain NumPy functions. The reference runs the same function on complex numbers, and knows no rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..kernels.dtypes import Array, dtype_named
from ..matrix.user_kernel import kernel
from ..transforms.gradients.calls import grad, vjp
from .case import Case
from .floats import ulp, widened
from .samples import FLOATS, ordinary
from .trial import Bound, Trial

#: In units of the dtype itself, at the largest element of the gradient, since each operation on the way rounds.
_BOUND = Bound(8, 16)
_SHAPE = (7, 37)
_ROWS = np.array([2, 0, -1, 0, 0, 6, 2])


def _arithmetic(a: Any, b: Any) -> Any:
    return np.where(a > 0, a * b + b, a / b) - np.maximum(a, 0.25 * b) + (a * a) ** 0.75


def _elementary(a: Any, b: Any) -> Any:
    return np.sin(a) * np.exp(b / 2) + np.tanh(a) + np.log(a * a + 1) + np.arctan(b)


def _reductions(a: Any, b: Any) -> Any:
    shares = np.exp(a) / np.exp(a).sum(1, keepdims=True)
    return shares * b + a.mean(0) + np.cumsum(a, 0) / 8


def _views(a: Any, b: Any) -> Any:
    return np.concatenate([a[1:, ::-1] * a[:-1], b[None]]).T[::2]


def _indexing(a: Any, b: Any) -> Any:
    total = a[_ROWS] * b
    np.add.at(total, _ROWS, a)
    total[1, 3:] = b[:-3]
    total[:, 0] *= 2
    return total


_fused = kernel(_elementary)


def _kernel(a: Any, b: Any) -> Any:
    return (_elementary if isinstance(a, np.ndarray) else _fused)(a, b)


def _reference(function: Callable[..., Any], arrays: list[Array], at: int, incoming: Array) -> Array:
    """A tiny imaginary step leaves the derivative in the imaginary part, with no difference to lose digits in."""
    step, found = 2.0**-200, np.zeros_like(arrays[at])
    for place in np.ndindex(found.shape):
        given = [array + 0j for array in arrays]
        given[at][place] += step * 1j
        found[place] = (function(*given).imag * incoming).sum() / step
    return found


def _judge(trial: Trial, label: str, result: Any, expected: Array, dtype: str) -> None:
    unit = ulp(np.abs(expected).max(), dtype)
    trial.within(label, trial.fetch(label, result, dtype, expected.shape), expected, trial.limit(_BOUND) * unit, unit)


def _first(trial: Trial, dtype: str, function: Callable[..., Any]) -> None:
    arrays = [ordinary(trial, dtype, shape) for shape in (_SHAPE, _SHAPE[1:])]
    # Complex numbers are ordered by their real parts first, so only a tie would depend on the step.
    arrays[0][arrays[0] == arrays[1] / 4] = 1
    result, pull = vjp(function, *(trial.put(array, 1) for array in arrays))
    incoming = ordinary(trial, dtype, result.shape)
    for at, found in enumerate(pull(trial.put(incoming))):
        expected = _reference(function, list(map(widened, arrays)), at, widened(incoming))
        _judge(trial, f"the gradient of argument {at}", found, expected, dtype)


def _second(trial: Trial, dtype: str) -> None:
    values, direction = (ordinary(trial, dtype, _SHAPE) for _ in range(2))
    slope, along = grad(lambda x: np.sum(np.sin(x) * x[::-1])), trial.put(direction)
    x, v = widened(values), widened(direction)
    expected = np.cos(x) * v[::-1] + (np.cos(x) * v)[::-1] - np.sin(x) * x[::-1] * v
    _judge(trial, "the second derivative", grad(lambda x: np.sum(slope(x) * along))(trial.put(values)), expected, dtype)


def _products(trial: Trial, dtype: str) -> None:
    """Small integers, which every device multiplies exactly. `w` is used twice, and `x` has a batch."""
    x, w, g = (trial.rng.integers(-1, 2, shape) for shape in ((2, 5, 19), (19, 3), (2, 5, 19)))
    put = [trial.put(array.astype(dtype_named(dtype))) for array in (x, w, g)]
    found = vjp(lambda x, w: x @ w @ w.T, *put[:2])[1](put[2])
    expected = g @ w @ w.T, np.einsum("bni,bnk->ik", x, g @ w) + np.einsum("bni,bnk->ik", g, x @ w)
    for name, result, exact in zip("xw", found, expected):
        trial.equal(f"the gradient of {name}", result, exact.astype(dtype_named(dtype)))


def cases() -> Iterator[Case]:
    functions = _arithmetic, _elementary, _reductions, _views, _indexing, _kernel
    checks: dict[str, Any] = {function.__name__[1:]: partial(_first, function=function) for function in functions}
    for dtype in FLOATS:
        for name, check in (checks | {"second": _second, "products": _products}).items():
            is_quick = dtype == "float32" and name in ("indexing", "kernel", "products")
            options = {"quick": is_quick, "float64": dtype == "float64"}
            yield Case("gradients", f"{dtype}-{name}", partial(check, dtype=dtype), **options)
