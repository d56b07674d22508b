"""The devices that tests run on.

A back end named in TERCET_REQUIRE (a comma-separated list of the names below) fails its tests when it is missing.
Any other is skipped then.

"cuda" is a real GPU where CuPy finds one, and else the emulation. TERCET_TEST_CUDA=real or emulated settles it.
"""

import ctypes
import os
import subprocess
import sys
from functools import cache

import pytest

import tercet
from tests import emulation


def _has_real_gpu():
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    # In a child, because the stand-in cannot replace a CuPy that has been imported.
    probe = [sys.executable, "-c", "import cupy; raise SystemExit(not cupy.is_available())"]
    return subprocess.run(probe, capture_output=True).returncode == 0


@cache
def choose_cuda():
    """Install the emulation if it is wanted, and say what "cuda" is. A child process calls this to get the same."""
    wanted = os.environ.get("TERCET_TEST_CUDA") or ("real" if _has_real_gpu() else "emulated")
    if wanted not in ("real", "emulated"):
        raise pytest.UsageError(f"TERCET_TEST_CUDA: got {wanted!r}, expected real or emulated")
    os.environ["TERCET_TEST_CUDA"] = wanted
    if wanted == "real":
        return "a real GPU, through CuPy"
    if obstacle := emulation.obstacle():
        return f"not emulated: {obstacle}"
    emulation.install()
    return "EMULATED on the host; no CUDA test runs on a GPU"


def _opencl(platform_word):
    tercet.get_device("opencl")
    for device in tercet.list_devices():
        if device.info.name.startswith("opencl") and platform_word in device.info.description:
            return device
    raise tercet.DeviceError(f"no OpenCL driver is called {platform_word!r}")


def _pocl_with_gpu_schedule():
    context = _opencl("Portable").queue.context
    import pyopencl

    from tercet.devices.backends.opencl import OpenCLDevice

    return OpenCLDevice(pyopencl.CommandQueue(context), "opencl (gpu schedule)", "gpu")


def _opencl_gpu():
    tercet.get_device("opencl")
    from tercet.devices.backends.opencl import gpu_count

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


def real_gpu():
    """The CUDA device, for a test that the emulation cannot serve."""
    if emulation.is_installed():
        pytest.skip("needs a real NVIDIA GPU")
    return open_backend("cuda")


def emulated_gpu():
    """The CUDA device, for a test that would be undefined on a real GPU."""
    device = open_backend("cuda")
    if not emulation.is_installed():
        pytest.skip("needs the emulation, which TERCET_TEST_CUDA=emulated selects")
    return device


def need(module):
    """An optional library, by the same rule."""
    try:
        return __import__(module, fromlist=["_"])
    except ImportError as error:
        missing(module, error)


def on(*names, slow=()):
    """Run a test that takes `device` on these back ends only, and on the `slow` ones among the slow tests.

    Each new OpenCL kernel costs most of a second.
    """
    return pytest.mark.parametrize("device", [*names, *map(slowly, slow)], indirect=True)


def slowly(*values):
    """One case of a parametrized test, which goes with the slow tests."""
    return pytest.param(*values, marks=pytest.mark.slow)
