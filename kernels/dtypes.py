"""The dtypes that arrays are stored in, and those that kernels compute in."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
INT64: DType = np.dtype(np.int64)
INT32: DType = np.dtype(np.int32)
INT16: DType = np.dtype(np.int16)
INT8: DType = np.dtype(np.int8)
UINT64: DType = np.dtype(np.uint64)
UINT32: DType = np.dtype(np.uint32)
UINT16: DType = np.dtype(np.uint16)
UINT8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

#: The dtype that moves an element of each size without looking at it.
RAW = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64}

_ARITHMETIC = {FLOAT16: FLOAT32, INT8: INT32, UINT8: INT32, INT16: INT32, UINT16: INT32}


@cache
def bfloat16() -> DType:
    """Loaded on first use: some releases of ml_dtypes take over a second to import."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def dtype_named(name: str) -> DType:
    return bfloat16() if name == "bfloat16" else np.dtype(name)


class DTypes:
    """A set of dtypes that can hold bfloat16 without loading it."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self._plain = frozenset(np.dtype(name) for name in names if name != "bfloat16")

    def __contains__(self, dtype: DType) -> bool:
        return dtype in self._plain or (is_bfloat16(dtype) and "bfloat16" in self.names)

    def __iter__(self) -> Iterator[DType]:
        return map(dtype_named, self.names)

    def __str__(self) -> str:
        return ", ".join(self.names)


HALVES = DTypes("float16", "bfloat16")
FLOATS = DTypes("float64", "float32", *HALVES.names)
INTEGERS = DTypes("int8", "uint8", "int32", "int64")
SUPPORTED = DTypes(*FLOATS.names, *INTEGERS.names, "bool")


def as_dtype(spec: Any, allowed: DTypes = SUPPORTED, argument: str = "dtype") -> DType:
    """The member of `allowed` that a name, a type, or a NumPy or PyTorch dtype stands for."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    try:
        dtype = None if spec is None else dtype_named(spec) if isinstance(spec, str) else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype not in allowed:
        raise TypeError(f"{argument}: got {repr(spec) if dtype is None else dtype}, expected one of {allowed}")
    return dtype


def arithmetic(dtype: DType) -> DType:
    """The dtype in which values stored as `dtype` are computed."""
    return FLOAT32 if is_bfloat16(dtype) else _ARITHMETIC.get(dtype, dtype)


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion, with bfloat16 ranked like float16; the two together give float32, and int16 widens."""
    result = np.result_type(*(FLOAT16 if is_bfloat16(dtype) else dtype for dtype in dtypes))
    if result == INT16:
        return INT32
    if result != FLOAT16 or not any(map(is_bfloat16, dtypes)):
        return result
    return FLOAT32 if FLOAT16 in dtypes else bfloat16()
