"""Matrix: an N-dimensional array in a device's memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..devices.foreign import is_instance, view_of
from ..devices.protocol import Device
from ..devices.registry import get_device
from ..devices.view import View, allocate, as_host_array, dense_copy, download, fill, from_host, no_float64
from ..kernels.dtypes import FLOAT64, Array, DType, as_dtype
from ..kernels.layout import Layout, Shape
from .values import as_shape, convert_on_host, host_values


def check_dtype(device: Device, dtype: DType) -> None:
    if dtype == FLOAT64 and not device.info.float64:
        raise no_float64(device, "dtype")


class Matrix:
    """A copy of `data` on a device."""

    __slots__ = ("__weakref__", "_view")
    _view: View

    def __init__(self, data: Any, dtype: object = None, device: str | Device | None = None) -> None:
        wanted = None if dtype is None else as_dtype(dtype)
        libraries = (("torch", "Tensor"), ("cupy", "ndarray"), ("pyopencl.array", "Array"))
        if isinstance(data, Matrix) or any(is_instance(data, *library) for library in libraries):
            source = view_of(data, "data")
            target = source.device if device is None else get_device(device)
            wanted = as_dtype(source.layout.dtype, argument="data") if wanted is None else wanted
            check_dtype(target, wanted)
            if target.info is source.device.info:
                self._view = dense_copy(source, wanted)
            else:
                self._view = from_host(target, convert_on_host(download(source), wanted))
        else:
            target, values = get_device(device), host_values(data, wanted, "data")
            check_dtype(target, values.dtype)
            self._view = from_host(target, values)

    @classmethod
    def empty(cls, shape: Any, dtype: object = "float32", device: str | Device | None = None) -> Matrix:
        target, layout = get_device(device), Layout.dense(as_dtype(dtype), as_shape(shape))
        check_dtype(target, layout.dtype)
        return wrap(allocate(target, layout))

    @classmethod
    def zeros(cls, shape: Any, dtype: object = "float32", device: str | Device | None = None) -> Matrix:
        result = cls.empty(shape, dtype, device)
        fill(result._view, 0)
        return result

    @property
    def shape(self) -> Shape:
        return self._view.layout.shape

    @property
    def dtype(self) -> DType:
        return self._view.layout.dtype

    @property
    def device(self) -> Device:
        return self._view.device

    def numpy(self) -> Array:
        return download(self._view)

    def copy(self) -> Matrix:
        return Matrix(self)

    def astype(self, dtype: object) -> Matrix:
        return Matrix(self, as_dtype(dtype))

    def to(self, device: str | Device) -> Matrix:
        return self if get_device(device) is self.device else Matrix(self, device=device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device.info.memory != "host":
            raise TypeError(f"a Matrix on device {self.device} shares no memory with NumPy; copy it with .numpy()")
        return np.array(as_host_array(self._view), dtype, copy=copy)


class Parameter(Matrix):
    __slots__ = ("grad",)

    def __init__(self, data: Any, dtype: object = None, device: str | Device | None = None) -> None:
        super().__init__(data, dtype, device)
        self.grad: Any = None


def wrap(view: View) -> Matrix:
    matrix = object.__new__(Matrix)
    matrix._view = view
    return matrix


def asmatrix(array: Any) -> Matrix:
    if isinstance(array, Matrix):
        return array
    view = view_of(array, "array")
    as_dtype(view.layout.dtype, argument="array")
    return wrap(view)
