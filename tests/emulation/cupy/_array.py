"""Device arrays. NumPy does their arithmetic, in the order of the current stream."""

import math
import operator
import threading
from types import SimpleNamespace

import numpy as np

from .. import driver
from .cuda import runtime
from .cuda.device import Device
from .cuda.memory import MemoryPointer, UnownedMemory, _default_pool
from .cuda.stream import _handle, get_current_stream

#: In each thread, an attribute for each GPU that has a cuBLAS handle there.
_cublas_handles = threading.local()


def _numpy_at(address, shape, dtype, strides):
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{dtype.itemsize}"})).view(dtype)


def _address(values):
    return values.__array_interface__["data"][0]


def _extent(shape, strides, itemsize):
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def _enqueue(function, *operands, stream=None):
    """As on a GPU, queued work does not keep its arrays alive."""
    queue = driver.local_queue_of(_handle(stream))
    for operand in operands:
        if isinstance(operand, np.ndarray):
            raise TypeError(f"Unsupported type {type(operand)}")
        if isinstance(operand, ndarray) and operand.data.device_id != queue.gpu.index:
            raise ValueError("The device where the array resides is different from the current device")
    values = [operand._values if isinstance(operand, ndarray) else operand for operand in operands]

    def run():
        with np.errstate(all="ignore"):
            function(*values)

    queue.put(run)


def _assign(target, source):
    target[...] = source


def _arithmetic(function):
    def apply(a, b, out=None):
        if out is None:
            samples = (np.empty(0, x.dtype) if isinstance(x, ndarray) else x for x in (a, b))
            out = ndarray(np.broadcast_shapes(*(getattr(x, "shape", ()) for x in (a, b))), function(*samples).dtype)
        _enqueue(function, a, b, out)
        return out

    return apply, lambda self, other: apply(other, self), lambda self, other: apply(self, other, self)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
        dtype = np.dtype(dtype)
        if strides is not None and (memptr is None or len(strides) != len(shape)):
            raise ValueError("strides need a memptr, and one stride for each axis")
        if memptr is not None and not isinstance(memptr, MemoryPointer):
            raise TypeError(f"memptr: got {type(memptr).__name__}, expected a MemoryPointer")
        self.data = _default_pool.malloc(math.prod(shape) * dtype.itemsize) if memptr is None else memptr
        if strides is None:
            inner = [shape[:axis] if order == "F" else shape[axis + 1 :] for axis in range(len(shape))]
            strides = [math.prod(lengths) * dtype.itemsize for lengths in inner]
        if 0 in shape:
            self._values = np.empty(shape, dtype)
        else:
            low, high = _extent(shape, strides, dtype.itemsize)
            address = driver.on_host(self.data.ptr + low, high - low) - low
            self._values = _numpy_at(address, shape, dtype, tuple(strides))

    shape, dtype, strides, size, ndim, nbytes, itemsize, flags = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ("shape", "dtype", "strides", "size", "ndim", "nbytes", "itemsize", "flags")
    )
    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)

    @property
    def device(self):
        return Device(self.data.device_id)

    def _view_like(self, values):
        offset = self.data.ptr - self.data.mem.ptr + (_address(values) - _address(self._values) if values.size else 0)
        return ndarray(values.shape, values.dtype, MemoryPointer(self.data.mem, offset), values.strides)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or isinstance(part, slice | int | np.integer) for part in key):
            raise NotImplementedError("only basic indexing is emulated")
        return self._view_like(self._values[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        _enqueue(_assign, self[key], value)

    def __len__(self):
        return len(self._values)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return self._view_like(self._values.transpose(*axes))

    def view(self, dtype=None):
        return self._view_like(self._values.view(self.dtype if dtype is None else dtype))

    def reshape(self, *shape):
        values = self._values.reshape(*shape)
        if self.size and not np.may_share_memory(values, self._values):
            return self.copy().reshape(*shape)
        return self._view_like(values)

    def ravel(self):
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def astype(self, dtype, order="K"):
        result = ndarray(self.shape, dtype, order=_order_for(self, order))
        result[...] = self
        return result

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def fill(self, value):
        self[...] = value

    def get(self, stream=None, order="C"):
        out = np.empty(self.shape, self.dtype, order)
        with self.device:
            queue = driver.queue_of(_handle(stream))
            queue.refuse_capture("a copy to the host")
            _enqueue(lambda values: _assign(out, values), self, stream=stream)
            queue.synchronize()
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"only a numpy.ndarray of dtype {self.dtype} can be set to this array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        staged = arr.copy()
        with self.device:
            driver.queue_of(_handle(stream)).refuse_capture("a copy from the host")
            _enqueue(lambda values: _assign(values, staged), self, stream=stream)

    def item(self):
        return self.get().item()

    def __float__(self):
        return float(self.item())

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.data.ptr if self.size else 0, False),
            "strides": None if self.flags.c_contiguous else self.strides,
            "stream": get_current_stream().ptr or 1,
        }

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        from ._dlpack import to_capsule

        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("only an export in place is emulated")
        return to_capsule(self, stream, max_version)


def _order_for(source, order):
    if order in ("C", "F"):
        return order
    return "F" if source.flags.f_contiguous and not source.flags.c_contiguous else "C"


def _from_interface(owner):
    interface = owner.__cuda_array_interface__
    if interface.get("stream") is not None:
        driver.queue_of(interface["stream"]).synchronize()
    pointer = interface["data"][0]
    memory = UnownedMemory(pointer, 0, owner, -1 if pointer else driver.gpu().index)
    return ndarray(interface["shape"], interface["typestr"], MemoryPointer(memory, 0), interface.get("strides"))


def array(obj, dtype=None, copy=True, order="K"):
    if not isinstance(obj, ndarray) and hasattr(obj, "__cuda_array_interface__"):
        obj = _from_interface(obj)
    if isinstance(obj, ndarray) and obj.data.device_id == driver.gpu().index:
        dtype = obj.dtype if dtype is None else np.dtype(dtype)
        fits = dtype == obj.dtype and (order not in ("C", "F") or obj.flags[order])
        return obj if fits and not copy else obj.astype(dtype, order)
    values = np.asarray(asnumpy(obj) if isinstance(obj, ndarray) else obj, dtype)
    result = ndarray(values.shape, values.dtype, order=_order_for(values, order))
    result.set(values)
    return result


def asarray(a, dtype=None, order=None):
    return array(a, dtype, False, order)


def asnumpy(a, stream=None, order="C"):
    return a.get(stream, order) if isinstance(a, ndarray) else np.asarray(a, order=order)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    result = ndarray(shape, np.asarray(fill_value).dtype if dtype is None else dtype, order=order)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, dtype, order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, dtype, order)


def _start_cublas(dtype):
    if "cublas" in driver.absent:
        raise ImportError("libcublasLt.so: no such file")
    if vars(_cublas_handles).get(name := str(runtime.getDevice())) is None:
        with Device():
            setattr(_cublas_handles, name, True)
    if dtype.name in driver.absent:
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def _needs_cupys_own_kernel(a, b, out):
    """CuPy copies or converts what cuBLAS cannot take as it is, and sums a single result itself."""
    if out.ndim == 2:
        is_direct = out.size > 1 and all(x.flags.c_contiguous or x.flags.f_contiguous for x in (a, b))
    else:
        is_direct = a.shape[:-2] == b.shape[:-2] and a.flags.c_contiguous and b.flags.c_contiguous and a.itemsize > 2
    is_apart = not any(np.may_share_memory(out._values, x._values) for x in (a, b))
    return not (is_direct and is_apart and a.size and out.flags.c_contiguous and a.dtype == b.dtype == out.dtype)


def matmul(a, b, /, *, out=None):
    if not all(isinstance(operand, ndarray) for operand in (a, b, a if out is None else out)):
        raise TypeError("matmul takes CuPy arrays")
    if min(a.ndim, b.ndim) < 2:
        raise NotImplementedError("products with a vector are not emulated")
    if get_current_stream().is_capturing():
        raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] != b.shape[-2] or (out is not None and out.shape != shape):
        raise ValueError("the shapes of the operands and the output do not match")
    dtype = np.result_type(a.dtype, b.dtype)
    if dtype.kind == "V" and len(shape) > 2:
        raise TypeError("CuPy has no batched bfloat16 product")
    wide = np.float32 if dtype.kind in "fV" and dtype.itemsize == 2 else dtype
    out = ndarray(shape, dtype) if out is None else out
    _start_cublas(dtype)
    if "headers" in driver.absent and _needs_cupys_own_kernel(a, b, out):
        raise RuntimeError("the CUDA toolkit's headers are missing")
    _enqueue(lambda x, y, z: _assign(z, (x.astype(wide) @ y.astype(wide)).astype(dtype)), a, b, out)
    return out


def dot(a, b, out=None):
    if a.ndim != 2 or b.ndim != 2:
        raise NotImplementedError("dot is emulated for two matrices only")
    return matmul(a, b, out=out)
