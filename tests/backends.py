"""The devices that tests run on.

A back end named in TERCET_REQUIRE (a comma-separated list of the names below) fails its tests when it is missing.
Any other is skipped then.
"""

import os
from functools import cache

import pytest

import tercet


def _opencl(platform_word):
    tercet.get_device("opencl")
    for device in tercet.list_devices():
        if device.info.name.startswith("opencl") and platform_word in device.info.description:
            return device
    raise tercet.DeviceError(f"no OpenCL driver is called {platform_word!r}")


def _pocl_with_gpu_schedule():
    context = _opencl("Portable").queue.context
    import pyopencl

    from tercet.devices.opencl import OpenCLDevice

    return OpenCLDevice(pyopencl.CommandQueue(context), "opencl (gpu schedule)", "gpu")


def _opencl_gpu():
    tercet.get_device("opencl")
    from tercet.devices.opencl import gpu_count

    if not gpu_count():
        raise tercet.DeviceError("OpenCL has no GPU")
    return tercet.get_device("opencl:0")


OPENERS = {
    "cpu": lambda: tercet.get_device("cpu"),
    "numpy": lambda: tercet.get_device("numpy"),
    "pocl": lambda: _opencl("Portable"),
    "pocl-gpu": _pocl_with_gpu_schedule,
    "rusticl": lambda: _opencl("rusticl"),
    "opencl-gpu": _opencl_gpu,
    "cuda": lambda: tercet.get_device("cuda"),
}


def missing(name, reason):
    """Fail or skip, for a back end or tool that is not there."""
    if name in os.environ.get("TERCET_REQUIRE", "").split(","):
        pytest.fail(f"{name} is required but missing: {reason}")
    pytest.skip(f"{name} is missing: {reason}")


@cache
def _try(name):
    try:
        return OPENERS[name]()
    except tercet.DeviceError as error:
        return error


def open_backend(name):
    device = _try(name)
    if isinstance(device, Exception):
        missing(name, device)
    return device


def need(module):
    """An optional library, by the same rule."""
    try:
        return __import__(module, fromlist=["_"])
    except ImportError as error:
        missing(module, error)


def on(*names):
    """Run a test that takes `device` on these back ends only. Each new OpenCL kernel costs most of a second."""
    return pytest.mark.parametrize("device", names, indirect=True)
