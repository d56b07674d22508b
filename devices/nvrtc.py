"""Compiles CUDA source with NVRTC. CuPy's own compile functions are avoided because they flush subnormals."""

from __future__ import annotations

from cupy.cuda import nvrtc

from .cache import CacheEntry
from .protocol import compile_error

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def build(source: str, target: str) -> bytes:
    """A cubin for a target such as "sm_90", or PTX for one such as "compute_90"."""
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture={target}"))
        return bytes(nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise compile_error(f"cuda ({target})", f"{error}\n{nvrtc.getProgramLog(program)}", source) from None
    finally:
        nvrtc.destroyProgram(program)


def target_for(capability: int) -> str:
    """A GPU newer than the compiler gets PTX, which its driver finishes."""
    supported = nvrtc.getSupportedArchs()
    if capability in supported:
        return f"sm_{capability}"
    return f"compute_{max((arch for arch in supported if arch < capability), default=capability)}"


def cached_build(source: str, target: str) -> bytes:
    entry = CacheEntry(".cubin", source, target, *OPTIONS, version())
    if (path := entry.find()) is not None:
        return path.read_bytes()
    binary = build(source, target)
    entry.store(binary)
    return binary


def version() -> str:
    return ".".join(map(str, nvrtc.getVersion()))
