"""g++ in NVRTC's place. A binary is a shared library, followed by a line that names its target."""

import itertools
from types import SimpleNamespace

from ... import compiler

__all__ = [
    "NVRTCError", "compileProgram", "createProgram", "destroyProgram", "getCUBIN", "getPTX", "getProgramLog",
    "getSupportedArchs", "getVersion",
]  # fmt: skip

_ARCHITECTURE = "--gpu-architecture="
_EMULATED_OPTIONS = {"--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"}
_programs = {}
_handles = itertools.count(1)


class NVRTCError(RuntimeError):
    pass


def getVersion():
    """No real NVRTC has version 0, so no real run shares a key in the kernel cache with the emulation."""
    return 0, compiler.fingerprint()


def getSupportedArchs():
    return 75, 80, 86, 89, 90, 100, 120


def createProgram(src, name, headers, include_names):
    _programs[handle := next(_handles)] = SimpleNamespace(source=src, log="")
    return handle


def compileProgram(prog, options):
    program = _programs[prog]
    targets = [option.removeprefix(_ARCHITECTURE) for option in options if option.startswith(_ARCHITECTURE)]
    others = {option for option in options if not option.startswith(_ARCHITECTURE)}
    if "--fmad=false" not in others or not others <= _EMULATED_OPTIONS:
        program.log = f"the emulation needs --fmad=false, and knows only {sorted(_EMULATED_OPTIONS)}"
        raise NVRTCError("NVRTC_ERROR_INVALID_OPTION")
    if len(targets) != 1 or int(targets[0].partition("_")[2]) not in getSupportedArchs():
        program.log = "invalid value for --gpu-architecture"
        raise NVRTCError("NVRTC_ERROR_INVALID_OPTION")
    macros = f"#define __CUDACC_VER_MAJOR__ {getVersion()[0]}\n#define __CUDA_ARCH__ {targets[0].partition('_')[2]}0\n"
    try:
        program.binary = compiler.build_kernel(f"{macros}#line 1\n{program.source}") + f"\n{targets[0]}".encode()
    except compiler.CompileError as error:
        program.log = str(error)
        raise NVRTCError("NVRTC_ERROR_COMPILATION") from None
    program.target = targets[0]


def getCUBIN(prog):
    return _programs[prog].binary if _programs[prog].target.startswith("sm_") else b""


def getPTX(prog):
    return _programs[prog].binary


def getProgramLog(prog):
    return _programs[prog].log


def destroyProgram(prog):
    del _programs[prog]
