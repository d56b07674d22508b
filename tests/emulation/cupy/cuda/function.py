import ctypes
import math

import numpy as np

from ... import compiler, driver
from ...driver import CUDADriverError
from .stream import _handle

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024


class Module:
    def load(self, cubin):
        if type(cubin) is not bytes:
            raise TypeError(f"Argument 'cubin' has incorrect type (expected bytes, got {type(cubin).__name__})")
        self._gpu = driver.gpu()
        binary, _, target = cubin.rpartition(b"\n")
        kind, _, capability = target.partition(b"_")
        if not binary.startswith(b"\x7fELF") or kind not in (b"sm", b"compute"):
            raise CUDADriverError("CUDA_ERROR_INVALID_IMAGE: device kernel image is invalid")
        if int(capability) > self._gpu.capability or (kind == b"sm" and int(capability) != self._gpu.capability):
            raise CUDADriverError(f"CUDA_ERROR_NO_BINARY_FOR_GPU: {target.decode()} on sm_{self._gpu.capability}")
        self._library = compiler.load_kernel(binary)

    def get_function(self, name):
        return Function(self, name)


class Function:
    """It refuses what CuPy lets through and then gets wrong: an empty grid, and arguments of the wrong type."""

    def __init__(self, module, funcname):
        self.module, library = module, module._library
        if not hasattr(library, funcname):
            raise CUDADriverError(f"CUDA_ERROR_NOT_FOUND: {funcname}")
        library.emulated_describe(codes := ctypes.create_string_buffer(4096))
        self._codes = codes.value.decode().split()
        is_bounded = hasattr(library, "emulated_bound")
        self._max_threads = ctypes.c_int.in_dll(library, "emulated_bound").value if is_bounded else _MAX_THREADS
        self._shared = library.emulated_shared_start(), library.emulated_shared_bytes()

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        device, queue = self.module._gpu, driver.local_queue_of(_handle(stream))
        if device is not driver.gpu():
            raise CUDADriverError("CUDA_ERROR_INVALID_HANDLE: the kernel was loaded on a GPU that is not current")
        sizes = (ctypes.c_uint * 6)(*_sizes(grid, _MAX_GRID, "grid"), *_sizes(block, _MAX_BLOCK, "block"))
        if math.prod(block) > min(self._max_threads, _MAX_THREADS):
            raise CUDADriverError(f"CUDA_ERROR_INVALID_VALUE: block {block} has over {self._max_threads} threads")
        if shared_mem:
            raise NotImplementedError("dynamic shared memory is not emulated")
        if type(args) is not tuple or len(args) != len(self._codes):
            raise TypeError(f"got the arguments {args!r}, expected a tuple of {len(self._codes)}")
        words = b"".join(_word(argument, code) for argument, code in zip(args, self._codes))
        launch = (self.module._library.emulated_thread, words, sizes, *self._shared, device.base)
        is_reversed = driver.are_threads_reversed

        def run():
            if fault := compiler.runtime().emulated_launch(*launch, is_reversed):
                raise driver.CUDARuntimeError(f"cudaErrorLaunchFailure: {fault.decode()}")

        queue.put(run)


def _sizes(given, limits, name):
    if type(given) is not tuple or not 1 <= len(given) <= 3:
        raise TypeError(f"{name}: got {given!r}, expected a tuple of one to three sizes")
    if not all(1 <= size <= limit for size, limit in zip(given, limits)):
        raise CUDADriverError(f"CUDA_ERROR_INVALID_VALUE: {name} {given} is outside (1, 1, 1) to {limits}")
    return (*given, 1, 1)[:3]


def _word(argument, code):
    from .._array import ndarray

    if argument is None or isinstance(argument, ndarray):
        value, fits = np.uint64(0 if argument is None else argument.data.ptr), code == "p8"
    elif isinstance(argument, np.generic | int | float):
        value = np.asarray(argument)
        fits = value.dtype.str[1:] == code or (code == "p8" and value.dtype.str[1:] in ("u8", "i8"))
    else:
        fits = False
    if not fits:
        raise TypeError(f"got the argument {argument!r} for a parameter of type {code}")
    return value.tobytes().ljust(8, b"\0")
