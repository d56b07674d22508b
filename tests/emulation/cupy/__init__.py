"""The stand-in for CuPy. A test holds every public name and parameter in this package against the real one."""

from numpy import bool_, float16, float32, float64, int8, int32, int64, uint8, uint16, uint32, uint64

from . import cuda
from ._array import array, asarray, asnumpy, dot, empty, full, matmul, ndarray, ones, zeros
from ._dlpack import from_dlpack
from .cuda import is_available
from .cuda.memory import _default_pool

__all__ = [
    "array", "asarray", "asnumpy", "bool_", "cuda", "dot", "empty", "float16", "float32", "float64", "from_dlpack",
    "full", "get_default_memory_pool", "int8", "int32", "int64", "is_available", "matmul", "ndarray", "ones",
    "uint8", "uint16", "uint32", "uint64", "zeros",
]  # fmt: skip


def get_default_memory_pool():
    return _default_pool
