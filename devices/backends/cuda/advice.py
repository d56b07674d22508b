"""Says in a sentence why a GPU that is there cannot be used, and what to install."""

from __future__ import annotations

import textwrap
from contextlib import suppress
from importlib import metadata

from cupy.cuda import runtime

from ...protocol import DeviceError
from . import nvrtc

#: The lowest compute capability that each release of CUDA builds for.
_OLDEST_GPU = {12: 50, 13: 75}
_CUPY_BUILDS = ("cupy", "cupy-cuda12x", "cupy-cuda13x")


def is_driver_too_old() -> bool:
    """Whether there is a driver, but for an earlier release of CUDA than CuPy's. CuPy then sees no GPU."""
    return bool(0 < runtime.driverGetVersion() // 1000 < runtime.runtimeGetVersion() // 1000)


def old_driver_error() -> DeviceError:
    return DeviceError(
        f"the driver supports CUDA {_driver_version()}, and this CuPy needs {runtime.runtimeGetVersion() // 1000}; "
        f"{_remedy(_OLDEST_GPU[13])}"
    )


def check_compiler(name: str, capability: int) -> None:
    """Raise unless NVRTC is there, builds for this GPU, and builds what the driver can load."""
    try:
        version, oldest = nvrtc.version(), min(nvrtc.capabilities())
    except (RuntimeError, OSError, ImportError) as error:
        raise DeviceError(f"NVRTC cannot be loaded ({_briefly(error)}); {_remedy(capability)}") from None
    release = int(version.partition(".")[0])
    if capability < oldest:
        problem = f"{name} has compute capability {capability / 10}, and NVRTC {version} needs {oldest / 10} or more"
    elif release > runtime.driverGetVersion() // 1000:
        problem = f"NVRTC {version} is too new for the driver, which supports CUDA {_driver_version()}"
    else:
        return
    remedy = _remedy(capability)
    if release > runtime.runtimeGetVersion() // 1000:
        # CuPy takes the newest NVRTC that the process has loaded, whichever release it was built for itself.
        remedy += f", and open the device before importing a library that loads NVRTC {release}, as PyTorch may"
    raise DeviceError(f"{problem}; {remedy}")


def opening_error(error: Exception, capability: int) -> DeviceError:
    """For a failure that `check_compiler` did not foresee."""
    problem = f"the GPU cannot run a kernel of NVRTC {nvrtc.version()} under a driver for CUDA {_driver_version()}"
    remedy = f"; {_remedy(capability)}" if len(_installed_builds()) > 1 else ""
    return DeviceError(f"{problem} ({_briefly(error)}){remedy}")


def _remedy(capability: int) -> str:
    driver = runtime.driverGetVersion() // 1000
    suited = [release for release, oldest in _OLDEST_GPU.items() if release <= driver and oldest <= capability]
    if not suited:
        return "Tercet needs a driver for CUDA 12 or later, and compute capability 5.0 or more"
    release, builds = max(suited), _installed_builds()
    install = f"install Tercet's 'cuda{release}' extra"
    if set(builds) <= {f"cupy-cuda{release}x"}:
        return install
    # The builds share their files, so removing one alone would break the other.
    return f"run `pip uninstall {' '.join(builds)}`, then {install}"


def _installed_builds() -> list[str]:
    builds = []
    for name in _CUPY_BUILDS:
        with suppress(metadata.PackageNotFoundError):
            metadata.version(name)
            builds.append(name)
    return builds


def _driver_version() -> str:
    version = runtime.driverGetVersion()
    return f"{version // 1000}.{version % 1000 // 10}"


def _briefly(error: Exception) -> str:
    """The first paragraph, on one line: a listing of source or of folders may follow it."""
    return textwrap.shorten(str(error).strip().partition("\n\n")[0], 240)
