"""The functions of `tercet.numpy` that are built from other operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..matrix import dispatch
from .case import Case
from .floats import widened
from .reductions import SUM
from .samples import DTYPES, FLOATS, edges, ordinary, tamed
from .trial import Bound, Trial

_STATISTIC = Bound(8, 16)
#: Each of 67 terms or 11 factors may add half a unit.
_IN_ORDER, _PRODUCT = Bound(8, 8), Bound(6, 6)
_QUICK = {"float32-running", "int32-running", "float32-statistics", "float32-contractions", "int8-making"}

_MOVES: dict[str, Callable[[Any, Any], Any]] = {
    "stack": lambda xp, x: xp.stack([x, xp.flip(x)], 1),
    "roll": lambda xp, x: xp.roll(x, (3, -70), (0, 1)),
    "tile": lambda xp, x: xp.tile(x, (2, 3)),
    "repeat": lambda xp, x: xp.repeat(x, list(range(11)), 0),
    "pad": lambda xp, x: xp.pad(x, ((1, 2), (3, 0))),
    "pad by reflection": lambda xp, x: xp.pad(x, 13, "reflect"),
    "tril": lambda xp, x: xp.tril(x, 2),
    "diag": lambda xp, x: xp.diag(x[0], -1),
    "any": lambda xp, x: xp.any(xp.triu(x, 5), 0),
    "all": lambda xp, x: xp.all(xp.triu(x, -5), 1),
}


def _moves(trial: Trial, dtype: str) -> None:
    values = ordinary(trial, dtype, (11, 67))
    x = trial.put(values, 1)
    for name, call in _MOVES.items():
        trial.equal(name, call(dispatch.namespace, x), call(np, values))


def _making(trial: Trial, dtype: str) -> None:
    tnp, like = dispatch.namespace, edges(dtype)
    trial.equal("eye", tnp.eye(11, 67, 2, dtype, device=trial.device), np.eye(11, 67, 2).astype(like.dtype))
    if dtype != "bool":
        trial.equal(
            "arange", tnp.arange(3, 120, 2, dtype, device=trial.device), np.arange(3, 120, 2).astype(like.dtype)
        )


def _running(trial: Trial, dtype: str) -> None:
    """Small integers add up exactly in any order, so they show a block that is lost or taken twice."""
    tnp, total = dispatch.namespace, dtype if dtype in FLOATS else "int64"
    for shape, axis in (((3, 2053), 1), ((2053, 3), 0), ((5, 16), 0)):
        values = trial.rng.integers(0, 2, shape).astype(edges(dtype).dtype)
        expected = np.cumsum(values.astype(np.int64), axis).astype(edges(total).dtype)
        trial.equal(f"cumsum of shape {shape}", tnp.cumsum(trial.put(values, 1), axis), expected)
    if dtype in FLOATS:
        wide = widened(values := ordinary(trial, dtype, (11, 67)))
        x, sizes = trial.put(values), np.abs(wide).cumsum(1)
        trial.close("cumsum", tnp.cumsum(x, 1), wide.cumsum(1), dtype, _IN_ORDER, scale=sizes)
        trial.close("cumprod", tnp.cumprod(x, 0), wide.cumprod(0), dtype, _PRODUCT)


def _statistics(trial: Trial, dtype: str) -> None:
    tnp, wide = dispatch.namespace, widened(values := ordinary(trial, dtype, (11, 263)))
    x = trial.put(values, 1)
    trial.close("var", tnp.var(x, 1, ddof=1), wide.var(1, ddof=1), dtype, _STATISTIC)
    trial.close("std", tnp.std(x, 1), wide.std(1), dtype, _STATISTIC)
    trial.close("logsumexp", tnp.logsumexp(x, 1), np.log(np.exp(wide).sum(1)), dtype, _STATISTIC)
    trial.close("prod", tnp.prod(x, 0), wide.prod(0), dtype, _PRODUCT)


def _contractions(trial: Trial, dtype: str) -> None:
    """The numpy device's products are not exact, so the bits are left to the cases of the products."""
    tnp, arrays = dispatch.namespace, [ordinary(trial, dtype, shape) for shape in ((3, 5, 67), (67, 3, 5))]
    calls: dict[str, Callable[[Any, Any, Any], Any]] = {
        "einsum": lambda xp, a, b: xp.einsum("bik,kbj->jbi", a, b),
        "tensordot": lambda xp, a, b: xp.tensordot(a, b, ((0, 2), (1, 0))),
        "outer": lambda xp, a, b: xp.outer(a[0, 0], b[0]),
    }
    for name, call in calls.items():
        result, wide = call(tnp, *map(trial.put, arrays)), list(map(widened, arrays))
        trial.close(name, result, call(np, *wide), dtype, SUM, scale=call(np, *map(np.abs, wide)), bits=False)


def _next_after(trial: Trial, dtype: str) -> None:
    values = tamed(trial, edges(dtype))
    a, b = np.repeat(values, values.size), np.tile(values, values.size)
    # An inexact device may read the neighbours of zero as zero.
    a = a if trial.strict else np.where(np.abs(widened(a)) < 0.25, a.dtype.type(1), a)
    expected = np.where(a == b, b, np.nextafter(a, b))
    trial.equal("nextafter", dispatch.namespace.nextafter(trial.put(a), trial.put(b)), expected)


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        for check in (_moves, _making, _running, *((_statistics, _contractions, _next_after) * (dtype in FLOATS))):
            name = dtype + check.__name__.replace("_", "-")
            yield Case("numpy", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
