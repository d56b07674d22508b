"""Turning arguments into arrays, and results into `out`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.protocol import Device
from ...devices.registry import get_device
from ...kernels.dtypes import SUPPORTED, DType, as_dtype
from ...kernels.layout import Shape
from .. import functions
from ..dispatch import matrices_in
from ..matrix import DeviceName, Matrix, asmatrix, wrap
from ..ops.operands import NUMBERS, gather_operands, near_enough
from ..ops.reductions import as_axes
from ..ops.values import as_shape

__all__ = ["array", "asarray", "ascontiguousarray", "copy", "from_dlpack"]

#: New memory is always in C order, which changes no value.
ORDERS = (None, "C", "F", "K", "A")


def check_choice(value: Any, argument: str, choices: Sequence[Any]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{argument}: got {value!r}, expected one of {', '.join(map(repr, choices))}")


def whole(value: Any, argument: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{argument}: got {value!r}, expected a whole number") from None


def wholes(values: Any, argument: str) -> Shape:
    """One whole number or several, as a tuple. An array of them is read to the host."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(whole(x, argument) for x in (values if isinstance(values, list | tuple | range) else [values]))


def shape_of(shape: Any, argument: str = "shape") -> Shape:
    return as_shape(wholes(shape, argument), argument)


def one_axis(axis: Any, rank: int, argument: str = "axis") -> int:
    return as_axes(whole(axis, argument), rank, argument)[0]


def along(axis: int, entry: Any) -> tuple[Any, ...]:
    """The index that has `entry` on one axis."""
    return *[slice(None)] * axis, entry, ...


def with_axis(a: Matrix, axis: Any) -> tuple[Matrix, int]:
    """Where the axis is None, NumPy works on the flattened array."""
    return (a.reshape(-1), 0) if axis is None else (a, one_axis(axis, a.ndim))


def _sharing(data: Any, dtype: DType | None, device: Device | None) -> Matrix | None:
    with suppress(TypeError, ValueError):
        view = view_of(data, "a", device or get_device())
        home = device or (get_device() if view.device.info.memory == "host" else view.device)
        if view.device is home and view.layout.dtype in SUPPORTED and (dtype is None or dtype == view.layout.dtype):
            return asmatrix(wrap(view))
    return None


def asarray(
    a: Any, dtype: Any = None, order: str | None = None, *, device: DeviceName = None, copy: bool | None = None
) -> Matrix:
    """A Matrix, sharing memory where it can. Host data goes to the "auto" device, unless `device` is given."""
    if isinstance(a, Matrix) and dtype is None and device is None and order is None and not copy:
        return a
    check_choice(order, "order", ORDERS)
    is_scalar = isinstance(a, np.generic)
    wanted, target = None if dtype is None else as_dtype(dtype), None if device is None else get_device(device)
    if isinstance(a, Matrix) and (target is None or target is a.device):
        if (wanted is None or wanted == a.dtype) and not copy and (order != "C" or a._view.layout.is_dense):
            return a
        if copy is not False:
            return a.astype(a.dtype if wanted is None else wanted)
    elif not (copy or is_scalar or isinstance(a, Matrix)) and (shared := _sharing(a, wanted, target)) is not None:
        return asarray(shared, order=order, copy=copy)
    if copy is False:
        raise ValueError(f"copy: got False, but this {type(a).__name__} needs a copy for that dtype and device")
    if type(a) is float or (type(a) in NUMBERS and abs(a) < 2**63) or (is_scalar and a.dtype in SUPPORTED):
        # Unlike a copy from the host, this can be recorded.
        return Matrix.full((), a, type(a) if wanted is None else wanted, target)
    if isinstance(a, list | tuple) and (inner := next(matrices_in(a), None)) is not None:
        rows = [asarray(x, wanted, device=None if [*matrices_in([x])] else inner.device)[None] for x in a]
        return asarray(functions.concatenate(rows), device=target)
    return Matrix(a, wanted, target)


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    device: DeviceName = None,
) -> Matrix:
    result = asarray(object, dtype, order, device=device, copy=copy)
    return result if whole(ndmin, "ndmin") <= result.ndim else result[(None,) * (ndmin - result.ndim)]


def ascontiguousarray(a: Any, dtype: Any = None) -> Matrix:
    return array(a, dtype, copy=None, order="C", ndmin=1)


def copy(a: Any, order: str = "K") -> Matrix:
    return array(a, order=order)


def from_dlpack(x: Any, /, *, device: DeviceName = None, copy: bool | None = None) -> Matrix:
    if not isinstance(x, np.ndarray) and not is_device_array(x):
        raise AttributeError(f"x: got {type(x).__name__}, expected an array with __dlpack__")
    return asarray(asmatrix(x) if device is None else x, device=device, copy=copy)


def as_arrays(name: str, items: Sequence[Any], *, keep_numbers: bool = False) -> list[Any]:
    """Arrays on one device. Numbers and lists go to that of the others; another device's arrays are refused."""
    near = next(matrices_in(items), None)
    if near is None:
        near = next((asarray(item) for item in items if is_device_array(item)), None)
    device, arrays = None if near is None else near.device, []
    for position, item in enumerate(items, 1):
        is_array = (isinstance(item, np.ndarray) and item.ndim) or is_device_array(item)
        if isinstance(item, Matrix) or (keep_numbers and not is_array and not isinstance(item, list | tuple | range)):
            arrays.append(item)
        elif is_array and device is not None:
            label = f"operand {position} of {name}"
            arrays.append(wrap(view_of(near_enough(item, label, device), label, device)))
        else:
            arrays.append(asarray(item, device=None if [*matrices_in([item])] else device))
    gather_operands(name, arrays)
    return arrays


def beside(values: Any, other: Matrix, dtype: Any = None) -> Matrix:
    """Indices, counts or values to assign. Unlike operands, these may come from the host for any device."""
    if isinstance(values, Matrix) and values.device is other.device:
        return asarray(values, dtype)
    if is_device_array(values):
        return asarray(as_arrays("the call", [other, values])[1], dtype)
    return asarray(values, dtype, device=other.device)
