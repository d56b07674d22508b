"""The gradient norm of a step, and the verdict that the update kernels read: skip or not, and the clip factor."""

from __future__ import annotations

import math
from functools import cache

from ..dtypes import FLOAT32, FLOAT64, INT64, DType
from ..ir.graph import cast, where
from ..ir.trace import Trace
from ..skeletons import folds
from ..skeletons.reduce import Reduce, Totals, keep

#: The 8-byte words of a verdict. The norm of the scaled gradients is ROOT times FACTOR, in the norm's dtype.
SKIP, CLIP32, ROOT, FACTOR, CLIP64 = range(5)
VERDICT_BYTES = 40
#: PyTorch's `clip_grad_norm_` adds this to the norm.
_EPSILON = 1e-6


@cache
def partial_squares(gradient: DType, real: DType) -> Reduce:
    """Arrays: a gradient, and three sums for each of its chunks."""
    trace = Trace()
    loaded = folds.squares(cast(trace.stream(gradient).load(), real))
    return Reduce(trace, loaded, folds.sums(real, 3), lambda totals: keep(trace, totals), whole_rows=False)


@cache
def verdict(real: DType, adds_float32: bool) -> Reduce:
    """Arrays: the three sums of every chunk, the settings, a float32 verdict to include, and each word of the verdict.

    The settings are the greatest norm, the reciprocal of the gradients' scale, and 1 if steps may be skipped.
    """
    trace = Trace()
    loaded = [trace.stream(real).load() for _ in range(3)]
    settings = trace.table(real)
    limit, unscale, may_skip = (settings.load(place) for place in range(3))
    other = trace.table(FLOAT32) if adds_float32 else None

    def finish(totals: Totals) -> None:
        if other is not None:
            norm = cast(other.load(2 * ROOT), real) * cast(other.load(2 * FACTOR), real)
            totals = [total + part for total, part in zip(totals, folds.squares(norm))]
        root, factor = folds.root_of_squares(totals)
        # A norm beyond the dtype's range still gives a usable factor.
        clip = where(factor > 1, limit / root / unscale / factor, limit / (root * factor * unscale + _EPSILON))
        clip = where((clip >= 1) | (limit == math.inf), 1, clip)
        trace.table(INT64).store((may_skip != 0) & ~(root < math.inf))
        trace.table(FLOAT32).store(clip)
        keep(trace, [root, factor, clip] if real == FLOAT64 else [root, factor])

    return Reduce(trace, loaded, folds.sums(real, 3), finish, whole_rows=True)
