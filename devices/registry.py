"""Finding devices by name. Back ends are imported only when they are asked for."""

from __future__ import annotations

import copyreg
import importlib
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

from .backends.cpu import MAX_THREADS, CpuDevice
from .backends.evaluator import NumpyDevice
from .protocol import Device, DeviceError
from .reproducible import WithoutGemm, without_gemm
from .runtime import listening
from .runtime.checks import check_count

#: A back end gives one function for each of its devices, which opens it; or it raises `DeviceError`.
Backend: TypeAlias = Callable[[], Sequence[Callable[[], Device]]]

ENTRY_POINT_GROUP = "tercet.backends"
_NEEDS = {
    "cuda": (
        "CuPy cannot be imported ({}); install Tercet's 'cuda12' or 'cuda13' extra "
        "(13 needs a driver for CUDA 13 and compute capability 7.5 or more)"
    ),
    "opencl": "PyOpenCL cannot be imported ({}); install Tercet's 'opencl' extra",
}

_lock = threading.RLock()
_opened: dict[tuple[str, int], Device] = {}
#: This process's number among the ranks on its machine, and their share of the cores each.
_local_rank, _cores = 0, MAX_THREADS
_is_thread_count_chosen = False
# How many threads PoCL, in old and new versions, and llvmpipe start.
_DRIVER_THREADS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "LP_NUM_THREADS")


def _optional(name: str) -> Sequence[Callable[[], Device]]:
    try:
        module = importlib.import_module(f".backends.{name}", __package__)
    except (ImportError, OSError) as error:
        raise DeviceError(_NEEDS[name].format(" ".join(str(error).split()))) from None
    return module.devices()  # type: ignore[no-any-return]


_BUILT_IN: dict[str, Backend] = {
    "cuda": partial(_optional, "cuda"),
    "opencl": partial(_optional, "opencl"),
    "cpu": lambda: [CpuDevice],
    "numpy": lambda: [NumpyDevice],
}


def _backends() -> dict[str, Backend]:
    from importlib.metadata import EntryPoint, entry_points

    def load(point: EntryPoint) -> Sequence[Callable[[], Device]]:
        try:
            return list(point.load()())
        except DeviceError:
            raise
        except Exception as error:
            raise DeviceError(f"its entry point {point.value} failed with {error!r}") from error

    added = {point.name.lower(): partial(load, point) for point in entry_points(group=ENTRY_POINT_GROUP)}
    return _BUILT_IN | {name: backend for name, backend in added.items() if name not in _BUILT_IN}


def open_device(backend: str, index: int = 0) -> Device:
    if device := _opened.get((backend, index)):
        return device
    with _lock:
        if (backend, index) not in _opened:
            openers = (_BUILT_IN.get(backend) or _backends()[backend])()
            if index >= len(openers):
                raise DeviceError(f"the {backend} back end has {len(openers)} device(s), counted from 0")
            try:
                _opened[backend, index] = openers[index]()
            except MemoryError as error:
                # Other programs have filled it, so that it cannot even run the probe.
                raise DeviceError(f"it has no free memory ({error})") from None
            copyreg.pickle(type(_opened[backend, index]), pickled_by_name)
            _limit_threads()
        return _opened[backend, index]


def pickled_by_name(device: Device) -> tuple[Any, ...]:
    """A device is pickled as its name, and the process that reads it opens its own device of that name."""
    for (backend, index), opened in list(_opened.items()):
        if opened.info is device.info:
            return _reopen, (f"{backend}:{index}", type(device) is WithoutGemm)
    raise TypeError(
        f"cannot pickle anything on device {device}, which another process could not open; "
        f"first move it to a device that get_device gives by name"
    )


def _reopen(name: str, reproducible: bool) -> Device:
    try:
        return get_device(name, reproducible=reproducible)
    except DeviceError as error:
        raise DeviceError(f"cannot unpickle what was on {name}, since {error}") from None


copyreg.pickle(WithoutGemm, pickled_by_name)


def opened_devices() -> list[Device]:
    return list(_opened.values())


def scan_devices() -> Iterator[tuple[str, Device | DeviceError]]:
    """Every device by name, or why it or its whole back end is unusable."""
    for name, backend in _backends().items():
        try:
            count = len(backend()) or 1
        except DeviceError as error:
            yield name, error
            continue
        for index in range(count):
            try:
                device = open_device(name, index)
                yield device.info.name, device
            except DeviceError as error:
                yield name if count == 1 else f"{name}:{index}", error


def list_devices() -> list[Device]:
    """The usable devices. `tercet devices` also says why the others are not."""
    return [device for _, device in scan_devices() if not isinstance(device, DeviceError)]


def get_device(name: str | Device | None = "auto", *, reproducible: bool = False) -> Device:
    """The device called "cpu", "cuda", "cuda:1", "opencl", "opencl:0", "numpy", or as a third-party back end.

    "auto" is the one that TERCET_DEVICE names, or else CUDA, then an OpenCL GPU, then the CPU. A named device that is
    missing raises `DeviceError`. With `reproducible`, matrix products never go to a vendor's library.
    """
    if name is None and listening.current.device is not None:
        device = listening.current.device
    elif name is None or isinstance(name, str):
        device = _named("auto" if name is None else name)
    elif hasattr(name, "bind") and hasattr(name, "info"):
        device = name
    else:
        raise TypeError(f"device: got {name!r}, expected a name such as 'cpu' or a Device")
    return without_gemm(device) if reproducible else device


def _chosen_by_environment() -> str:
    return os.environ.get("TERCET_DEVICE", "").strip().lower() or "auto"


def _named(given: str) -> Device:
    name, argument = given.strip().lower(), "device"
    if name == "auto":
        name = given = _chosen_by_environment()
        argument = "TERCET_DEVICE"
    if name == "auto":
        return _best()
    parts = re.fullmatch(r"([\w.-]+)(?::([0-9]{1,6}))?", name)
    if parts is None or (parts[1] not in _BUILT_IN and (parts[1], 0) not in _opened and parts[1] not in _backends()):
        raise ValueError(
            f"{argument}: got {given!r}, expected auto or one of {', '.join(_backends())}, "
            f"with an optional index as in 'cuda:1'"
        )
    try:
        return open_device(parts[1], _own_gpu(parts[1]) if parts[2] is None else int(parts[2]))
    except DeviceError as error:
        raise DeviceError(f"{argument} {name!r} is not usable: {error}") from None


def share_machine(local_rank: int, cores: int) -> None:
    """For one of several processes that train together: it gets its own GPU, and no more threads than `cores`."""
    global _local_rank, _cores
    _local_rank, _cores = local_rank, cores
    for name in _DRIVER_THREADS:
        os.environ.setdefault(name, str(cores))
    _best.cache_clear()
    _limit_threads()


def _limit_threads() -> None:
    is_chosen = _is_thread_count_chosen or os.environ.get("TERCET_NUM_THREADS", "").strip()
    if isinstance(device := _opened.get(("cpu", 0)), CpuDevice) and not is_chosen:
        device.set_threads(min(device.threads, _cores))


def _gpu_count(backend: str) -> int:
    count = len(_BUILT_IN[backend]())
    if backend == "cuda":
        return count
    from .backends.opencl import gpu_count

    return gpu_count()


def _own_gpu(backend: str) -> int:
    return _local_rank % max(_gpu_count(backend), 1) if _local_rank and backend in _NEEDS else 0


@cache
def _best() -> Device:
    for backend in _NEEDS:
        try:
            count = _gpu_count(backend)
        except DeviceError:
            continue
        for index in ((_local_rank + turn) % count for turn in range(count)):
            try:
                return open_device(backend, index)
            except DeviceError as error:
                warnings.warn(f"Tercet passes over the GPU {backend}:{index}: {error}", RuntimeWarning, stacklevel=4)
    return _cpu_or_fallback()


def host_device() -> Device:
    """The device that works on other libraries' arrays in host memory."""
    return _named("auto") if _chosen_by_environment().removesuffix(":0") in ("numpy", "cpu") else _cpu_or_fallback()


@cache
def _cpu_or_fallback() -> Device:
    try:
        return open_device("cpu")
    except DeviceError as error:
        warnings.warn(f"Tercet falls back to its slower numpy device: {error}", RuntimeWarning, stacklevel=2)
        return open_device("numpy")


def set_num_threads(count: int) -> None:
    """Set how many threads the cpu device may use. Results do not depend on it."""
    global _is_thread_count_chosen
    count, _is_thread_count_chosen = check_count(count, "count", 1, MAX_THREADS), True
    if isinstance(device := _cpu_or_fallback(), CpuDevice):
        device.set_threads(count)


def get_num_threads() -> int:
    """How many threads the cpu device may use: TERCET_NUM_THREADS, or else the cores that this process may use."""
    device = _cpu_or_fallback()
    return device.threads if isinstance(device, CpuDevice) else 1


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
