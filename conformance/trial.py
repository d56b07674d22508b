"""What a case works with: guarded arrays on the device, and comparisons that keep score."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from ..devices.protocol import Device
from ..devices.runtime.checks import check_float
from ..devices.runtime.view import View
from ..kernels.dtypes import Array, dtype_named
from ..kernels.layout import Layout
from ..matrix.matrix import Matrix, wrap
from .floats import FORMATS, WIDE, computed_in, differing_bits, distance, ulp, widened
from .guarded import GuardedDevice

# A reference's own rounding, as a share of a float64 bound.
_REFERENCE_SLACK = 2.0**-8 if np.finfo(WIDE).nmant > 52 else 1.0


class Failure(Exception):
    """The device did not do what the case expects."""


class Bound(NamedTuple):
    """The error that is allowed, in units in the last place of the dtype in which a result is computed."""

    exact: float
    inexact: float


class Trial:
    """One run of one case. Given the same `strict` and `float64`, a case must make the same calls on any device."""

    def __init__(self, device: Device, name: str, *, strict: bool, float64: bool) -> None:
        self.device = GuardedDevice(device)
        #: The device itself, with no guards.
        self.bare = device
        #: Whether the tight bounds apply, and subnormals must survive.
        self.strict = strict
        self.float64 = float64
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.worst = 0.0
        self.same_bits: bool | None = None
        #: The results whose bits are to be compared with the numpy device's.
        self.outputs: list[tuple[str, Array]] = []
        self.checksums: tuple[str, str] | None = None

    def put(self, array: Array, offset: int = 0, *, writable: bool = False) -> Matrix:
        """A guarded copy, `offset` elements past an aligned address. It must stay as it is, unless `writable`."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        buffer = self.device.place(data, offset * array.itemsize, is_frozen=not writable)
        view = View(self.device, buffer, Layout.dense(array.dtype, array.shape))
        if array.dtype == np.float64:
            check_float(view, "an array")
        return wrap(view)

    def blank(self, shape: tuple[int, ...], dtype: str, offset: int = 0) -> Matrix:
        """An output with every bit set, which is NaN in a float."""
        kind = dtype_named(dtype)
        return self.put(np.full(shape, -1, f"i{kind.itemsize}").view(kind), offset, writable=True)

    def require(self, condition: object, complaint: str) -> None:
        if not condition:
            raise Failure(complaint)

    def verify_memory(self) -> None:
        if damage := self.device.damage():
            raise Failure(damage)

    def equal(self, label: str, result: Matrix | Array, expected: Any) -> None:
        """The very bits of `expected`, with all NaNs alike. An inexact device may flush a subnormal."""
        expected = np.asarray(expected)
        got = self.fetch(label, result, expected.dtype.name, expected.shape)
        is_wrong = differing_bits(got, expected)
        self._note_bits(not is_wrong.any())
        if got.dtype.name in FORMATS:
            is_wrong &= ~self._is_flushed(got, widened(expected))
        if is_wrong.any():
            self.worst = np.inf
            raise Failure(_complaint(label, is_wrong, got, expected))

    def close(
        self,
        label: str,
        result: Matrix | Array,
        expected: Any,
        dtype: str,
        bound: Bound,
        *,
        scale: Any = None,
        bits: bool = True,
    ) -> None:
        """Within the bound of a wide reference; a 16-bit result has half a unit of its own besides.

        Where terms may cancel, `scale` is the sum of their sizes, and units are taken there. With `bits`, the result
        is also compared with the numpy device's.
        """
        expected = widened(expected)
        got = self.fetch(label, result, dtype, expected.shape)
        size = expected if scale is None else np.fmax(np.abs(expected), scale)
        ulps = self.limit(bound) * (1 + _REFERENCE_SLACK if dtype == "float64" else 1)
        allowed = ulps * ulp(size, computed_in(dtype))
        if got.itemsize == 2:
            allowed = allowed + ulp(np.abs(expected) + allowed, dtype) / 2
        self.within(label, got, expected, allowed, ulp(size, dtype), bits=bits)
        is_wrong = (expected == 0) & (got == 0) & (np.signbit(widened(got)) != np.signbit(expected))
        if self.strict and scale is None and is_wrong.any():
            raise Failure(_complaint(label, is_wrong, got, expected))

    def within(self, label: str, got: Array, expected: Array, allowed: Any, unit: Any, *, bits: bool = True) -> None:
        """No further from `expected` than `allowed`. The error is reported in multiples of `unit`."""
        gap = np.where(self._is_flushed(got, expected), 0, distance(got, expected))
        errors = gap / unit
        self.worst = max(self.worst, float(errors.max(initial=0)))
        is_wrong = ~(gap <= allowed)
        if is_wrong.any():
            at = np.unravel_index(np.where(is_wrong, errors, -1).argmax(), got.shape)
            limit = np.broadcast_to(allowed / unit, got.shape)[at]
            detail = f", an error of {errors[at]:.3g} ulp where {limit:.3g} is allowed"
            raise Failure(_complaint(label, is_wrong, got, expected, at) + detail)
        if bits:
            self.record(label, got)

    def limit(self, bound: Bound) -> float:
        return bound.exact if self.strict else bound.inexact

    def record(self, label: str, got: Array) -> None:
        """Keep a result, to compare its bits with the numpy device's."""
        self.outputs.append((label, got))

    def compare_bits(self, label: str, got: Array, expected: Array) -> None:
        """Note whether the bits are an exact device's. A difference fails only a device that claims to be one."""
        is_wrong = differing_bits(got, expected)
        self._note_bits(not is_wrong.any())
        if is_wrong.any() and self.bare.info.exact:
            raise Failure(_complaint(f"the device claims to be exact, but in {label}", is_wrong, got, expected))

    def compare_checksum(self, got: str, expected: str) -> None:
        """As `compare_bits`, for a result that is known by its checksum."""
        self.checksums = got, expected
        self._note_bits(got == expected)
        if got != expected and self.bare.info.exact:
            raise Failure(f"the device claims to be exact, but the weights' checksum is {got}, expected {expected}")

    def fetch(self, label: str, result: Matrix | Array, dtype: str, shape: tuple[int, ...]) -> Array:
        got = result.numpy() if isinstance(result, Matrix) else np.asarray(result)
        if (got.dtype.name, got.shape) != (dtype, shape):
            raise Failure(f"{label}: got {got.dtype} of shape {got.shape}, expected {dtype} of shape {shape}")
        return got

    def _note_bits(self, are_equal: bool) -> None:
        self.same_bits = are_equal and self.same_bits is not False

    def _is_flushed(self, got: Array, expected: Array) -> Array:
        smallest = 0.0 if self.strict else FORMATS[computed_in(got.dtype.name)].smallest_normal
        return np.asarray((got == 0) & (np.abs(expected) < smallest))


def _complaint(label: str, is_wrong: Array, got: Array, expected: Array, at: Any = None) -> str:
    at = np.unravel_index(is_wrong.argmax(), got.shape) if at is None else at
    came, wanted = (float(x[at]) if x.dtype.kind not in "biu" else x[at].item() for x in (got, expected))
    count = f"{np.count_nonzero(is_wrong):,} of {got.size:,} values are wrong"
    return f"{label}: {count}; at {list(map(int, at))} got {came!r}, expected {wanted!r}"
