"""The statistics of a tensor that is read in pieces."""

from __future__ import annotations

import math

import numpy as np

from ...kernels.dtypes import FLOAT64
from .tensor import Tensor


def summary(tensor: Tensor) -> dict[str, float | None]:
    """In float64, but exact for the extremes of integers. Complex values count by their magnitudes."""
    if not tensor.size:
        return {"min": None, "max": None, "mean": None, "l1": 0.0, "l2": 0.0}
    lows, highs, mean, l1, norms = [], [], 0.0, 0.0, []
    with np.errstate(all="ignore"):
        for piece in tensor.pieces():
            values = np.abs(piece.astype(np.complex128)) if piece.dtype.kind == "c" else piece.astype(FLOAT64)
            exact = piece if piece.dtype.kind in "iu" else values
            lows.append(exact.min())
            highs.append(exact.max())
            # A power of two near the largest value keeps sums and squares in range, and rounds nothing.
            largest = max(abs(float(lows[-1])), abs(float(highs[-1])))
            scale = math.ldexp(0.5, math.frexp(largest)[1]) if math.isfinite(largest) else 1.0
            values /= scale
            mean += float(values.sum()) / tensor.size * scale
            l1 += float(np.abs(values).sum()) * scale
            norms.append(math.sqrt(np.square(values).sum()) * scale)
        l2 = math.nan if math.isnan(l1) else math.hypot(*norms)
        return {"min": np.min(lows).item(), "max": np.max(highs).item(), "mean": mean, "l1": l1, "l2": l2}
