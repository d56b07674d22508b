"""The bits that an exact device gives for a product: chains of fused multiply-adds, in the order of k."""

from __future__ import annotations

import numpy as np

from ..kernels.dtypes import Array
from ..kernels.skeletons.contract import split_depth


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * ((1 << (np.finfo(x.dtype).nmant + 2) // 2) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma(a: Array, b: Array, c: Array) -> Array:
    """a b + c, rounded once, by Boldo and Melquiond's method. Nothing may overflow or underflow."""
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), a * b
    total, total_low = _exact_sum(c, product)
    low, lost = _exact_sum(total_low, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)
    is_even = low.view(f"u{low.itemsize}") & 1 == 0
    to_odd = np.where(is_even & (lost != 0), np.nextafter(low, np.copysign(np.inf, lost)), low)
    return np.asarray(total + to_odd)


def chained_product(a: Array, b: Array) -> Array:
    """For two float32 or two float64 matrices, whose k is cut into three parts at most."""
    total = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    part_depth = max(split_depth(total.size, b.shape[0])[1], 1)
    for first in range(0, b.shape[0], part_depth):
        chain = np.zeros_like(total)
        for column, row in zip(a.T[first : first + part_depth], b[first : first + part_depth]):
            chain = fma(column[:, None], row, chain)
        total = total + chain
    return total
