"""Views of other libraries' arrays. A library is looked at only if the caller has imported it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from ...kernels.dtypes import Array, DType, dtype_named
from ...kernels.layout import Layout, Shape
from ..backends.cpu import CpuDevice
from ..protocol import Buffer, Device
from ..registry import host_device, open_device, opened_devices
from ..runtime.view import View, ViewOwner, layout_of, unwrap
from . import dlpack

_new = tuple.__new__


def imported_class(module: str, name: str) -> Any:
    """For `isinstance` or `issubclass`. If the module has not been imported, nothing matches."""
    return getattr(sys.modules.get(module), name, ())


def is_instance(array: object, module: str, name: str) -> bool:
    return isinstance(array, imported_class(module, name))


def is_device_array(array: object) -> bool:
    """Whether something is an array with a device of its own, rather than host data that NumPy can read."""
    if isinstance(array, np.ndarray | np.generic):
        return False
    kind = type(array)
    return (
        hasattr(kind, "__dlpack__")
        or is_instance(array, "cupy", "ndarray")
        or is_instance(array, "pyopencl.array", "Array")
        or hasattr(array, "__cuda_array_interface__")
    )


def view_of(array: Any, argument: str, near: Device | None = None) -> View:
    """The memory of a Matrix or of another library's array. Host memory goes to `near` if that can use it."""
    if isinstance(array, ViewOwner):
        return unwrap(array)
    try:
        view = _adopt(array, near)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{argument}: {error}") from None
    if view is None:
        raise TypeError(
            f"{argument}: got {type(array).__name__}, expected a Matrix or a NumPy, CuPy, PyOpenCL or PyTorch array"
        )
    return view


def _host(near: Device | None) -> Device:
    return near if near is not None and near.info.memory == "host" else host_device()


@lru_cache(maxsize=1024)
def _aligned_layout(dtype: DType, shape: Shape, strides: Shape) -> Layout:
    return layout_of(dtype, shape, strides, 0)


#: NumPy's array types that add nothing to its arithmetic, as a masked array or one with units does.
NUMPY_TYPES: set[type] = {np.ndarray, np.memmap}


def numpy_view(array: Array, device: Device, writeable: bool) -> View:
    """`view_of` for a plain, aligned array and a host device, at a fifth of the cost."""
    # The data pointer is the first field of an array, in every version of NumPy's binary interface.
    place = _new(Buffer, (array, ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value))
    return _new(View, (device, place, _aligned_layout(array.dtype, array.shape, array.strides), writeable, None))


def _adopt(array: Any, near: Device | None) -> View | None:
    if isinstance(array, np.ndarray):
        if is_instance(array, "numpy.ma", "MaskedArray"):
            raise TypeError("got a masked array, whose mask would be ignored; expected a plain one")
        address, is_read_only = array.__array_interface__["data"]
        layout = layout_of(array.dtype, array.shape, array.strides, address)
        return View(_host(near), Buffer(array, address), layout, not is_read_only)
    if is_instance(array, "torch", "Tensor"):
        return _adopt_tensor(array, near)
    if is_instance(array, "cupy", "ndarray"):
        candidates = [open_device("cuda", array.data.device_id)]
    elif is_instance(array, "pyopencl.array", "Array"):
        from ..backends.opencl import owner_of

        candidates = [owner_of(array)]
    else:
        candidates = opened_devices()
    for device in candidates if near is None else [near, *candidates]:
        if (adopted := device.adopt(array)) is not None:
            return View(device, *adopted)
    if hasattr(array, "__dlpack__"):
        return _adopt_dlpack(array, near)
    if hasattr(array, "__cuda_array_interface__"):
        from .cuda_interface import adopt_interface

        return adopt_interface(array)
    try:
        return _adopt(np.asarray(memoryview(array)), near) if not isinstance(array, np.generic) else None
    except TypeError:
        return None


def _adopt_dlpack(array: Any, near: Device | None) -> View:
    kind, index = array.__dlpack_device__()
    try:
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            device, capsule = _host(near), dlpack.request(array, None)
        elif kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            device = open_device("cuda", index)
            with device.guard as stream:  # type: ignore[attr-defined]
                capsule = dlpack.request(array, stream.ptr or 1)
        else:
            raise ValueError(f"got an array on DLPack device type {int(kind)}, expected one on the CPU or CUDA")
    except BufferError as error:
        raise ValueError(f"its library refuses to share it: {error}") from None
    address, layout, writeable = dlpack.read(capsule)
    return View(device, Buffer(capsule, address), layout, writeable)


def _adopt_tensor(tensor: Any, near: Device | None) -> View:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"got a sparse or nested tensor ({tensor.layout}), expected a dense one; use .to_dense()")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("got a lazily conjugated or negated tensor; use .resolve_conj() and .resolve_neg()")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"got a {type(tensor).__name__}, which has no memory of its own; expected a plain tensor")
    if tensor.is_cpu:
        device = _host(near)
    elif tensor.is_cuda and torch.version.hip is None:
        device = open_device("cuda", index := tensor.get_device())
        # The private function is some fifty times faster, and this runs at every launch.
        raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)
        device.guard.other_stream = partial(raw_stream, index)  # type: ignore[attr-defined]
    else:
        raise ValueError(f"got a tensor on {tensor.device}, expected one on the CPU or an NVIDIA GPU")
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    layout = Layout(dtype, tuple(tensor.shape), tuple(tensor.stride()))
    address = tensor.data_ptr()
    if layout.size and (not address or address % dtype.alignment):
        raise ValueError("got a tensor whose memory is missing or not aligned, expected an ordinary one")
    # The storage, because assigning to `.data` would free it from under the tensor.
    return View(device, Buffer(tensor.untyped_storage(), address), layout)


@cache
def pytorch_threads(device: Device) -> Callable[[bool], object] | None:
    """A switch that lends the device PyTorch's threads, where both have some."""
    return device.openmp_switch(sys.modules["torch"]._C.__file__) if isinstance(device, CpuDevice) else None


def mark_written(tensors: list[Any]) -> None:
    """Tell PyTorch's autograd about a write, so that a stale backward pass fails instead of being wrong."""
    if tensors:
        _version_counter()(tensors)


@cache
def _version_counter() -> Callable[[list[Any]], object]:
    torch = sys.modules["torch"]
    increment: Callable[[Any], object] = torch.autograd.graph.increment_version
    try:
        increment([])
    except RuntimeError:
        # PyTorch 2.4 takes one tensor at a time, and none that was made in inference mode.
        return lambda tensors: [increment(tensor) for tensor in tensors if not tensor.is_inference()]
    return increment
