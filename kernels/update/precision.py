"""How weights and optimizer state are held in fewer bits than the arithmetic uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..dtypes import FLOAT32, HALVES, INT8, INT16, DType, arithmetic, is_bfloat16
from ..ir.convert import INFINITY, MAGNITUDE, to_half
from ..ir.graph import Value, bitcast, bits_of, cast, where
from ..ir.trace import Stream, Trace
from ..math.functions import maximum, minimum

#: Gives that many fresh random bits for the element at each call.
Noise = Callable[[int], Value]

_ONE = 0x3F800000
# An 8-bit code is a tiny float, relative to its block's largest magnitude, with three bits of mantissa.
_CODE_SHIFT = 20


class Held(NamedTuple):
    """A value in the arithmetic dtype, and the function that stores its successor."""

    value: Value
    store: Callable[[Value], None]


def hold_weight(trace: Trace, weight: Stream, master: str | None, noise: Noise | None) -> Held:
    """`master` names the extra array that keeps a 16-bit weight's lost bits: "master", "residual" or none."""
    if master == "master":
        return _with_master(weight, trace.stream(FLOAT32))
    if master == "residual":
        return _with_residual(weight, trace.stream(INT16))
    if noise is not None and weight.dtype in HALVES:
        return Held(weight.load(), lambda new: weight.store_raw(to_half(new, weight.dtype, noise(16))))
    return Held(weight.load(), weight.store)


def _with_master(weight: Stream, master: Stream) -> Held:
    def store(new: Value) -> None:
        weight.store(new)
        master.store(new)

    # A master that no longer rounds to the weight is stale: the user has written to the weight.
    is_current = (to_half(master.load(), weight.dtype) & 0xFFFF) == weight.raw
    return Held(where(is_current, master.load(), weight.load()), store)


def _with_residual(weight: Stream, residual: Stream) -> Held:
    """A bfloat16 is the upper half of a float32, so a signed lower half completes it exactly."""

    def store(new: Value) -> None:
        bits = bits_of(new)
        weight.store_raw(where(new != new, 0x7FC0, (bits + 0x8000) >> 16))
        residual.store_raw(bits)

    # Added to a zero or an infinity that the user wrote, an old residual could wrap into a NaN.
    magnitude = weight.raw & 0x7FFF
    applies = (magnitude != 0) & (magnitude < 0x7F80)
    return Held(bitcast((weight.raw << 16) + where(applies, residual.raw, 0), FLOAT32), store)


def hold_state(trace: Trace, stored: DType, compute: DType, is_square: bool, noise: Noise) -> Held:
    """State narrower than float32 is always rounded stochastically: to nearest, a decay of 0.999 would stall."""
    stream = trace.stream(stored)
    if stored == INT8:
        value, keep = _in_blocks(trace, stream, is_square, noise)
    elif is_bfloat16(stored):
        value, keep = stream.load(), lambda new: stream.store_raw(to_half(new, stored, noise(16)))
    else:
        value, keep = stream.load(), stream.store
    wide = FLOAT32 if stored == INT8 else arithmetic(stored)

    def store(new: Value) -> None:
        # Decaying moments would turn subnormal, which slows many processors down a hundredfold.
        new = cast(new, wide)
        keep(where(abs(new) < float(np.finfo(wide).smallest_normal), 0, new))

    return Held(cast(value, compute), store)


def _in_blocks(trace: Trace, codes: Stream, is_square: bool, noise: Noise) -> Held:
    """Codes from 1 to `top` span 32 octaves below the block's scale for squares, and 16 with a sign otherwise.

    The code after `top` marks a value that is not finite; it takes no part in the scale.
    """
    scales = trace.table(FLOAT32)
    top = 254 if is_square else 126
    base = _ONE - (top << _CODE_SHIFT)

    def store(new: Value) -> None:
        magnitude = bits_of(new) & MAGNITUDE
        is_finite = magnitude < INFINITY
        finite = where(is_finite, magnitude, 0)
        scale = bitcast(trace.block_max(finite), FLOAT32)
        scales.store(scale)
        ratio = bitcast(finite, FLOAT32) * where(scale > 0, 1 / scale, 0)
        code = (bits_of(ratio) - base + noise(_CODE_SHIFT)) >> _CODE_SHIFT
        # A square never rounds to zero: beside an outlier it may shorten a step, but cannot blow one up.
        code = maximum(minimum(code, top), where(is_finite, minimum(magnitude, 1) if is_square else 0, top + 1))
        codes.store_raw(code if is_square else code | ((bits_of(new) >> 24) & 0x80))

    level = codes.raw & (top + 1)
    size = bitcast((level << _CODE_SHIFT) + base, FLOAT32) * scales.load(trace.block)
    bits = where(level == 0, 0, where(level > top, INFINITY, bits_of(size)))
    return Held(bitcast(bits if is_square else bits | (codes.raw & ~MAGNITUDE), FLOAT32), store)
