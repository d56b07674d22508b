"""The operands of a kernel, declared while its function is traced."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from ..dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, DType, arithmetic
from ..kernel import MAX_ARRAYS
from .convert import narrow, widen
from .evaluate import raw_dtype
from .graph import Operand, TraceError, Value, bitcast, cast, unify, where

#: Elements in a block: the span of `block_max`, and of one step of the CPU schedule over strided arrays.
BLOCK = 256
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


class Slot:
    """An array argument of a kernel."""

    def __init__(self, index: int, dtype: DType) -> None:
        self.index = index
        self.dtype = dtype
        #: The dtype of what a load gives, before it is widened.
        self.raw_type = arithmetic(raw_dtype(dtype))
        #: What the kernel writes, already narrowed.
        self.stored: Value | None = None

    def store(self, value: Operand) -> None:
        self.stored = narrow(unify(value)[0], self.dtype)

    def store_raw(self, bits: Value) -> None:
        """Store the low bits of an integer as they are."""
        self.stored = bits


class Stream(Slot):
    """An array of the kernel's own shape, of which the function sees one element."""

    def __init__(self, index: int, dtype: DType) -> None:
        super().__init__(index, dtype)
        self.raw = Value("load", self.raw_type, detail=self)

    def load(self) -> Value:
        return widen(self.raw, self.dtype)


class Table(Slot):
    """An array that is read at computed element offsets. A map may also store one value for each block in it."""

    def load(self, index: Operand, mask: Value | None = None) -> Value:
        """Where `mask` is false the result is 0, and element 0 is read instead of `index`."""
        offset = cast(unify(index if mask is None else where(mask, index, 0))[0], INT64)
        raw = Value("gather", self.raw_type, (offset,), self)
        return widen(raw if mask is None else where(mask, raw, 0), self.dtype)


class Trace:
    """Collects a kernel's arrays and run-time values, in the order in which a launch supplies them."""

    most_arrays = MAX_ARRAYS

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.scalars: list[DType] = []
        self.settings = 0
        self.peaks: list[Value] = []
        #: Where this is true the launch does nothing. It may depend on scalars and fixed table entries only.
        self.skip: Value | None = None
        #: The element's logical index is `start + lane`. A run of lanes never leaves its block.
        self.start = Value("variable", INT64, detail="start")
        self.lane = Value("variable", INT32, detail="lane")

    def stream(self, dtype: DType) -> Stream:
        self.slots.append(slot := Stream(self._next_slot(), dtype))
        return slot

    def table(self, dtype: DType) -> Table:
        self.slots.append(slot := Table(self._next_slot(), dtype))
        return slot

    def scalar(self, dtype: DType) -> Value:
        """A value that each launch supplies."""
        self.scalars.append(dtype)
        return from_word(Value("scalar", INT64, detail=len(self.scalars) - 1), dtype)

    def setting(self) -> Value:
        """An integer that each job supplies."""
        self.settings += 1
        return Value("setting", INT64, detail=self.settings - 1)

    @property
    def index(self) -> Value:
        return self.start + self.lane

    @property
    def counter(self) -> tuple[Value, Value]:
        """The index as two 32-bit words, which SIMD units handle far better than one of 64."""
        return cast(self.start, UINT32) + cast(self.lane, UINT32), cast(self.start >> 32, UINT32)

    @property
    def block(self) -> Value:
        return self.start >> BLOCK.bit_length() - 1

    @property
    def place_in_block(self) -> Value:
        return cast(self.start & BLOCK - 1, INT32) + self.lane

    def block_max(self, value: Value) -> Value:
        """The largest of a non-negative int32 over the element's block."""
        self.peaks.append(peak := Value("block_max", INT32, (value,), len(self.peaks)))
        return peak

    def _next_slot(self) -> int:
        if len(self.slots) == self.most_arrays:
            raise TraceError(f"a kernel may take and return {MAX_ARRAYS} arrays in all, and this one has more")
        return len(self.slots)


def from_word(word: Value, dtype: DType) -> Value:
    """A run-time value from the 64-bit word that `Packer` made of it."""
    if dtype.kind == "f":
        return bitcast(word, dtype)
    return cast(word, dtype)


class Packer:
    """Packs Python numbers of given dtypes into one 64-bit word each."""

    def __init__(self, dtypes: Sequence[DType]) -> None:
        codes = {FLOAT32: "f4x", FLOAT64: "d", BOOL: "?7x"}
        self._dtypes = dtypes
        self._pack = struct.Struct("<" + "".join(codes.get(d, "Q" if d.kind == "u" else "q") for d in dtypes)).pack

    def __call__(self, numbers: Sequence[float]) -> bytes:
        try:
            return self._pack(*numbers)
        except OverflowError:
            return self._pack(
                *(
                    number * math.inf if dtype == FLOAT32 and abs(number) >= _FLOAT32_OVERFLOW else number
                    for number, dtype in zip(numbers, self._dtypes)
                )
            )
