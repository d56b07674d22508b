"""Compiles CUDA source with NVRTC. CuPy's own compile functions are avoided because they flush subnormals."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from importlib import metadata

from cupy.cuda import nvrtc, runtime

from ...protocol import compile_error
from .. import progress
from ..cache import CacheEntry

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_LIBRARY = re.compile(r"libnvrtc(-builtins)?\.so[.\d]+|nvrtc(-builtins)?64[_\d]+\.dll")


def _load_release_12() -> None:
    """Load the `cuda12` extra's NVRTC before CuPy looks for one.

    CuPy for CUDA 12 would take release 13 if another package has brought it, which older GPUs and drivers cannot use.
    """
    with suppress(metadata.PackageNotFoundError, OSError):
        files = [file for file in metadata.files("nvidia-cuda-nvrtc-cu12") or () if _LIBRARY.fullmatch(file.name)]
        # The built-ins go first, because early releases do not look for them in their own folder.
        for file in sorted(files, key=lambda file: "builtins" not in file.name):
            ctypes.CDLL(str(file.locate()))


if runtime.runtimeGetVersion() // 1000 == 12:
    _load_release_12()


def build(source: str, target: str) -> bytes:
    """A cubin for a target such as "sm_90", or PTX for one such as "compute_90"."""
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture={target}"))
        return bytes(nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise compile_error(f"cuda ({target})", f"{error}: {nvrtc.getProgramLog(program)}", source) from None
    finally:
        nvrtc.destroyProgram(program)


def capabilities() -> tuple[int, ...]:
    """The compute capabilities that this NVRTC builds for, with 90 for 9.0."""
    return tuple(nvrtc.getSupportedArchs())


def target_for(capability: int) -> str:
    """A GPU newer than the compiler gets PTX, which its driver finishes."""
    supported = capabilities()
    if capability in supported:
        return f"sm_{capability}"
    return f"compute_{max((arch for arch in supported if arch < capability), default=capability)}"


def cached_build(source: str, target: str) -> bytes:
    entry = CacheEntry(".cubin", source, target, *OPTIONS, version())
    if (path := entry.find()) is not None:
        # Another process may have pruned the cache in the meantime.
        with suppress(OSError):
            return path.read_bytes()
    with progress.compiling():
        binary = build(source, target)
    entry.store(binary)
    return binary


def version() -> str:
    return ".".join(map(str, nvrtc.getVersion()))
