import ctypes
import operator
from types import SimpleNamespace

from ... import driver
from ...driver import CUDARuntimeError

__all__ = [
    "CUDARuntimeError", "deviceSynchronize", "driverGetVersion", "getDevice", "getDeviceCount", "getDeviceProperties",
    "memGetInfo", "memcpyAsync", "memcpyDeviceToDevice", "memcpyDeviceToHost", "memcpyHostToDevice",
    "pointerGetAttributes", "runtimeGetVersion", "setDevice", "streamSynchronize",
]  # fmt: skip

memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3


def driverGetVersion():
    return driver.driver_version


def runtimeGetVersion():
    return driver.runtime_version


def getDeviceCount():
    driver.start()
    return len(driver.GPUS)


def getDevice():
    driver.start()
    return driver.current.index


def setDevice(device):
    """Since CUDA 12 this makes a context on the GPU at once."""
    driver.current.context = driver.gpu(operator.index(device))
    driver.current.choice = driver.current.bind().index


def getDeviceProperties(device):
    major, minor = divmod(driver.gpu(device).capability, 10)
    return {
        "name": b"Emulated GPU",
        "major": major,
        "minor": minor,
        "totalGlobalMem": driver.MEMORY_BYTES,
        "multiProcessorCount": 4,
    }


def memGetInfo():
    return driver.gpu().free_bytes, driver.MEMORY_BYTES


def deviceSynchronize():
    driver.gpu().synchronize()


def streamSynchronize(stream):
    driver.queue_of(stream).synchronize()


def pointerGetAttributes(ptr):
    """As in CUDA, a pointer that no GPU knows is not an error: it has type 0 and device -2."""
    driver.gpu()
    try:
        driver.on_host(ptr, 1)
    except CUDARuntimeError:
        return SimpleNamespace(device=-2, type=0)
    return SimpleNamespace(device=driver.owner(ptr).index, type=2)


def memcpyAsync(dst, src, size, kind, stream):
    """Host memory is pageable: it is read before the call returns, and written before it returns."""
    dst, src, size = map(operator.index, (dst, src, size))
    queue = driver.local_queue_of(stream)
    if kind not in (memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice):
        raise CUDARuntimeError("cudaErrorInvalidMemcpyDirection")
    if not size:
        return
    if kind != memcpyDeviceToDevice:
        queue.refuse_capture("a copy of pageable memory")
        driver.check_host_pointer(src if kind == memcpyHostToDevice else dst)
    source = ctypes.string_at(src, size) if kind == memcpyHostToDevice else driver.on_host(src, size)
    target = dst if kind == memcpyDeviceToHost else driver.on_host(dst, size)
    queue.put(lambda: ctypes.memmove(target, source, size))
    if kind == memcpyDeviceToHost:
        queue.synchronize()
