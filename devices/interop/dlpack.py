"""DLPack's structs, as far as reading a capsule needs them."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from ...kernels.dtypes import BOOL, bfloat16
from ...kernels.layout import Layout, dense_strides

CPU, CUDA, CUDA_HOST, OPENCL, CUDA_MANAGED = 1, 2, 3, 4, 13
_BFLOAT, _BOOL = 4, 6
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Contents(NamedTuple):
    address: int
    layout: Layout
    writeable: bool


def _open(capsule: Any) -> tuple[_Tensor, bool]:
    name = _name(capsule)
    if name == b"dltensor":
        # The older form cannot say that memory is read-only, so all of it is taken to be.
        return _Tensor.from_address(_pointer(capsule, name)), False
    if name != b"dltensor_versioned" or (managed := _Versioned.from_address(_pointer(capsule, name))).major != 1:
        raise ValueError(
            f"got a DLPack capsule called {name!r} or of a later version, expected an unused one of version 1"
        )
    return managed.tensor, not managed.flags & _READ_ONLY


def request(array: Any, stream: int | None) -> Any:
    """A capsule. It is never marked as used, so it frees the producer's tensor itself when it is dropped."""
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(stream=stream)


def read(capsule: Any) -> Contents:
    tensor, writeable = _open(capsule)
    if tensor.lanes != 1 or tensor.bits % 8 or tensor.code not in (*_KINDS, _BFLOAT, _BOOL):
        raise TypeError(f"got DLPack's type code {tensor.code} with {tensor.bits} bits, expected an ordinary dtype")
    if tensor.code in _KINDS:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    else:
        dtype = BOOL if tensor.code == _BOOL else bfloat16()
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else dense_strides(shape)
    address = tensor.data + tensor.byte_offset
    if address % dtype.alignment:
        raise ValueError(f"got {dtype} elements that are not aligned to their size, expected aligned ones; copy them")
    return Contents(address, Layout(dtype, shape, strides), writeable)


def mark_bfloat16(capsule: Any) -> None:
    """Relabel a capsule of uint16; NumPy cannot export bfloat16 itself."""
    _open(capsule)[0].code = _BFLOAT
