"""The dtypes that arrays are stored in, and those that kernels compute in."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT64: DType = np.dtype(np.int64)
INT32: DType = np.dtype(np.int32)
INT16: DType = np.dtype(np.int16)
INT8: DType = np.dtype(np.int8)
UINT64: DType = np.dtype(np.uint64)
UINT32: DType = np.dtype(np.uint32)
UINT16: DType = np.dtype(np.uint16)
UINT8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

FLOATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
HALVES = (FLOAT16, BFLOAT16)
INTEGERS = (INT8, UINT8, INT32, INT64)
SUPPORTED = (*FLOATS, *INTEGERS, BOOL)

#: The dtype that moves an element of each size without looking at it.
RAW = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64}

_ARITHMETIC = {FLOAT16: FLOAT32, BFLOAT16: FLOAT32, INT8: INT32, UINT8: INT32, INT16: INT32, UINT16: INT32}


def as_dtype(spec: object, allowed: tuple[DType, ...] = SUPPORTED, argument: str = "dtype") -> DType:
    """The member of `allowed` that a name, a type or a NumPy dtype stands for."""
    try:
        dtype = None if spec is None else np.dtype(spec)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in allowed:
        came = repr(spec) if dtype is None else str(dtype)
        raise TypeError(f"{argument}: got {came}, expected one of {', '.join(d.name for d in allowed)}")
    return allowed[allowed.index(dtype)]


def arithmetic(dtype: DType) -> DType:
    """The dtype in which values stored as `dtype` are computed."""
    return _ARITHMETIC.get(dtype, dtype)


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion, with bfloat16 ranked like float16; the two together give float32."""
    if BFLOAT16 not in dtypes:
        return np.result_type(*dtypes)
    result = np.result_type(*(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in dtypes else BFLOAT16
