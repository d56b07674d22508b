"""Host values that a user supplies: shapes, numbers, sequences and arrays."""

from __future__ import annotations

import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_instance
from ...devices.registry import open_device
from ...devices.runtime import listening, recording
from ...devices.runtime.memory import dense_copy, download, from_host
from ...devices.runtime.view import ViewOwner, unwrap
from ...kernels.dtypes import FLOAT64, SUPPORTED, Array, DType, is_bfloat16
from ...kernels.layout import Shape

MAX_AXES = 32


def is_whole(value: object) -> bool:
    # The first test is only for speed: asking an abstract class takes half a microsecond.
    if type(value) is int:
        return True
    if isinstance(value, ViewOwner):
        return not unwrap(value).layout.shape and unwrap(value).layout.dtype.kind in "iu"
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_shape(shape: Any, argument: str = "shape", *, lowest: int = 0) -> Shape:
    lengths = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not all(map(is_whole, lengths)):
        raise TypeError(f"{argument}: got {shape!r}, expected a whole number or a tuple of them")
    if len(lengths) > MAX_AXES:
        raise ValueError(f"{argument}: got {len(lengths)} axes, expected at most {MAX_AXES}")
    if lengths and not lowest <= min(lengths) <= max(lengths) < 2**62:
        raise ValueError(f"{argument}: got {shape!r}, expected lengths from 0 to 2**62")
    return tuple(map(int, lengths))


def check_real(dtype: DType, argument: str, came: str = "") -> None:
    if dtype.kind not in "biuf" and not is_bfloat16(dtype):
        raise TypeError(f"{argument}: got {came or f'dtype {dtype}'}, expected real numbers")


def host_values(data: Any, dtype: DType | None, argument: str) -> Array:
    """An array in a supported dtype. Python integers must fit in `dtype`; arrays convert as in `astype`."""
    if is_instance(data, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{argument}: got a masked array, whose mask would be ignored; expected a plain one")
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument}: cannot be read as an array of numbers: {error}") from None
    as_shape(array.shape, argument)
    if listening.current.device is not None and array.dtype.kind == "f":
        listening.before_using(data)
    check_real(array.dtype, argument, "" if isinstance(data, np.ndarray) else type(data).__name__)
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    if dtype is None and array.dtype not in SUPPORTED:
        raise TypeError(f"{argument}: got dtype {array.dtype}, expected one of {SUPPORTED}; pass dtype= to convert it")
    if dtype is not None and dtype.kind in "iu" and not isinstance(data, np.ndarray | np.generic) and array.size:
        limits = np.iinfo(dtype)
        if not limits.min - 1 < array.min().item() <= array.max().item() < limits.max + 1:
            raise OverflowError(f"{argument}: got a value that does not fit in {dtype} ({limits.min} to {limits.max})")
    return array if dtype is None else convert_on_host(array, dtype)


def bits_of_number(number: float, dtype: DType, argument: str) -> int:
    """One of Python's numbers as an element of this dtype."""
    # As a key -0.0 would equal 0.0, so its sign is part of the key.
    return _bits_of_number(number, number == 0 and math.copysign(1, number), dtype, argument)


@lru_cache(maxsize=256, typed=True)
def _bits_of_number(number: float, _: float, dtype: DType, argument: str) -> int:
    return int.from_bytes(host_values(number, dtype, argument).tobytes(), "little")


def convert_on_host(array: Array, dtype: DType) -> Array:
    """`astype` with the kernels' rules, where NumPy has none or rounds twice."""
    if array.dtype == dtype:
        return array
    is_float = array.dtype.kind == "f" or is_bfloat16(array.dtype)
    with np.errstate(all="ignore"):
        if not (is_float and dtype.kind in "iu") and not (
            is_bfloat16(dtype) and array.dtype.itemsize > (4 if is_float else 2)
        ):
            return array.astype(dtype)
        source = array.astype(FLOAT64) if is_float and array.dtype not in SUPPORTED else array
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    with recording.paused():
        return download(dense_copy(from_host(open_device("numpy"), source), native)).astype(dtype, copy=False)
