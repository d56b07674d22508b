"""Dtypes, their limits and their conversions, and the array API's description of the library."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...devices.protocol import Device
from ...devices.registry import get_device, list_devices
from ...kernels.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    SUPPORTED,
    DType,
    as_dtype,
    is_bfloat16,
    promote,
)
from ..matrix import DeviceName, Matrix
from ..ops.operands import NUMBERS, common_dtype
from ..ops.values import MAX_AXES
from .arguments import asarray, check_choice

__all__ = ["__array_namespace_info__", "astype", "can_cast", "finfo", "iinfo", "imag", "isdtype", "real", "result_type"]

#: The array API's kinds, each with NumPy's letters for them.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(item: Any) -> Any:
    return item if isinstance(item, type) else getattr(item, "dtype", item)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceName = None) -> Matrix:
    return asarray(x, as_dtype(dtype), device=device, copy=copy or None)


def real(val: Any) -> Matrix:
    return asarray(val)


def imag(val: Any) -> Matrix:
    return Matrix.zeros((val := asarray(val)).shape, val.dtype, val.device)


def result_type(*arrays_and_dtypes: Any) -> DType:
    if not arrays_and_dtypes:
        raise ValueError("result_type: got no arguments, expected at least one array or dtype")
    return common_dtype([type(x) if type(x) in NUMBERS else as_dtype(_dtype_of(x)) for x in arrays_and_dtypes])


def can_cast(from_: Any, to: Any, casting: str = "safe") -> bool:
    source, target = as_dtype(_dtype_of(from_), argument="from_"), as_dtype(to, argument="to")
    return promote(source, target) == target if casting == "safe" else np.can_cast(source, target, casting)  # type: ignore[arg-type]


def finfo(dtype: Any) -> Any:
    if not is_bfloat16(found := as_dtype(_dtype_of(dtype), FLOATS)):
        return np.finfo(found)
    import ml_dtypes

    return ml_dtypes.finfo(found)  # type: ignore[no-untyped-call, unused-ignore]


def iinfo(int_type: Any) -> Any:
    return np.iinfo(as_dtype(_dtype_of(int_type), INTEGERS, "int_type"))


def isdtype(dtype: Any, kind: Any) -> bool:
    found = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(found, each) for each in kind)
    if not isinstance(kind, str):
        return bool(found == kind)
    check_choice(kind, "kind", list(_KINDS))
    return ("f" if found in FLOATS else found.kind) in _KINDS[kind]


class _Info:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_AXES}

    def default_device(self) -> Device:
        return get_device()

    def devices(self) -> list[Device]:
        return list_devices()

    def default_dtypes(self, *, device: DeviceName = None) -> dict[str, DType]:
        real = FLOAT64 if get_device(device).info.float64 else FLOAT32
        return {"real floating": real, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: DeviceName = None, kind: Any = None) -> dict[str, DType]:
        """The standard has no 16-bit floats, and wants only its own dtypes here."""
        left_out = ("float16", "bfloat16", *(() if get_device(device).info.float64 else ("float64",)))
        names = [name for name in SUPPORTED.names if name not in left_out]
        return {name: np.dtype(name) for name in names if kind is None or isdtype(name, kind)}


def __array_namespace_info__() -> _Info:
    return _Info()
