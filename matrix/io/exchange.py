"""Sharing a view's memory with other libraries."""

from __future__ import annotations

from typing import Any

from ...devices.interop import dlpack
from ...devices.runtime import recording
from ...devices.runtime.listening import before_leaving, before_sharing
from ...devices.runtime.memory import as_host_array, dense_copy, download
from ...devices.runtime.view import View
from ...kernels.dtypes import UINT16, is_bfloat16


def _cuda_index(view: View) -> int | None:
    return getattr(view.device, "index", None) if view.device.info.name.startswith("cuda:") else None


def _check_shareable(view: View) -> None:
    recording.forbid("handing an array to another library")
    if not view.writeable:
        raise BufferError(f"the Matrix is read-only, which libraries for device {view.device} ignore; share a .copy()")


def native(view: View) -> Any:
    before_sharing(view, "sharing its memory")
    if view.device.info.memory == "host":
        return as_host_array(view)
    _check_shareable(view)
    return view.device.export(view.buffer, view.layout)


def dlpack_device(view: View) -> tuple[int, int]:
    if view.device.info.memory == "host":
        return dlpack.CPU, 0
    index = _cuda_index(view)
    return (dlpack.OPENCL, 0) if index is None else (dlpack.CUDA, index)


def to_dlpack(view: View, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    own = dlpack_device(view)
    wanted = own if dl_device is None else tuple(map(int, dl_device))
    if own[0] == dlpack.OPENCL == wanted[0] or (wanted != own and (wanted != (dlpack.CPU, 0) or not copy)):
        raise BufferError(
            f"a Matrix on device {view.device} cannot be shared with DLPack device {wanted}; "
            f"use .native() for that device's own array type, or .numpy() for a copy"
        )
    if not copy and any(stride < 0 for stride in view.layout.strides):
        raise BufferError("the Matrix is a reversed view, on which PyTorch aborts the process; share a .copy()")
    (before_leaving if copy else before_sharing)(view, "sharing its memory")
    is_relabelled = is_bfloat16(view.layout.dtype)
    if is_relabelled:
        view = view.reshaped(view.layout._replace(dtype=UINT16))
    options = {} if max_version is None else {"max_version": max_version}
    if wanted[0] == dlpack.CPU:
        capsule = (download(view) if copy else as_host_array(view)).__dlpack__(**options)
    else:
        array = native(dense_copy(view) if copy else view)
        # CuPy orders the consumer's stream after its current one.
        with view.device.guard.for_cupy():  # type: ignore[attr-defined]
            capsule = array.__dlpack__(stream=stream, **options)
    if is_relabelled:
        dlpack.mark_bfloat16(capsule)
    return capsule


def cuda_interface(view: View) -> dict[str, Any]:
    if _cuda_index(view) is None:
        raise AttributeError(f"a Matrix on device {view.device} has no __cuda_array_interface__")
    _check_shareable(view)
    before_sharing(view, "sharing its memory")
    dtype, shape, strides = view.layout
    # PyTorch ignores the interface's stream, so the work is finished instead.
    view.device.synchronize()
    return {
        "version": 3,
        "shape": shape,
        "typestr": dtype.str,
        "strides": None if view.layout.is_dense else tuple(stride * dtype.itemsize for stride in strides),
        "data": (view.buffer.address if view.layout.size else 0, False),
        "stream": None,
    }
