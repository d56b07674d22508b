"""DLPack for device arrays. NumPy makes and owns the capsules; only their device and type code are changed."""

import ctypes
import weakref
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from ._array import ndarray
from .cuda.device import Device
from .cuda.memory import MemoryPointer, UnownedMemory
from .cuda.stream import Stream, get_current_stream

_CUDA = 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
_get_name = PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_set_name = PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_get_pointer = PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_Deleter = PYFUNCTYPE(None, c_void_p)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32), ("code", c_uint8),
        ("bits", c_uint8), ("lanes", c_uint16), ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )  # fmt: skip


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint64), ("context", c_void_p), ("deleter", _Deleter), ("flags", c_uint64), ("tensor", _Tensor),
    )  # fmt: skip


def _contents(capsule):
    if (name := _get_name(capsule)) not in _USED:
        raise ValueError("A DLPack tensor object cannot be consumed multiple times")
    return (_Managed if name == b"dltensor" else _Versioned).from_address(_get_pointer(capsule, name))


def to_capsule(array, stream, max_version):
    if stream is not None and (not isinstance(stream, int) or stream < -1 or stream == 0):
        raise ValueError(f"On CUDA, the valid stream for the DLPack protocol is -1, 1, 2, or larger; got {stream}")
    if stream != -1:
        consumer = Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream or 1)))
        consumer.wait_event(get_current_stream().record())
    is_bfloat = array.dtype == ml_dtypes.bfloat16
    interface = array._values.__array_interface__ | {"typestr": "<u2" if is_bfloat else array.dtype.str}
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    capsule = stand_in.__dlpack__(**({} if max_version is None else {"max_version": max_version}))
    tensor = _contents(capsule).tensor
    tensor.data, tensor.device_type, tensor.device_id = array.data.ptr, _CUDA, array.data.device_id
    tensor.code = 4 if is_bfloat else tensor.code
    return capsule


def from_dlpack(array):
    kind, index = array.__dlpack_device__()
    if kind != _CUDA:
        raise BufferError("only CUDA memory can be imported")
    with Device(index):
        stream = get_current_stream().ptr or 1
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
    managed = _contents(capsule)
    tensor = managed.tensor
    if (tensor.device_type, tensor.device_id, tensor.lanes) != (kind, index, 1):
        raise BufferError("the capsule does not match __dlpack_device__")
    dtype = np.dtype("bool" if _KINDS[tensor.code] == "bool" else f"{_KINDS[tensor.code]}{tensor.bits}")
    strides = [stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    memory = UnownedMemory(tensor.data, 0, None, index)
    _set_name(capsule, _USED[_get_name(capsule)])
    if managed.deleter:
        weakref.finalize(memory, managed.deleter, ctypes.addressof(managed)).atexit = False
    return ndarray(tensor.shape[: tensor.ndim], dtype, MemoryPointer(memory, tensor.byte_offset), strides)
