"""Builds CUDA source, and the runtime that launches it, with the host's C++ compiler."""

import ctypes
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from tercet.devices.backends.cache import CacheEntry

MAX_SHARED_BYTES = 48 * 1024
_FOLDER = Path(__file__).with_name("c")
_COMMON = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-semantic-interposition")
# -nostdlib leaves out the sanitizer's own library: the runtime has the two handlers.
_KERNEL = (
    "-O1", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fsanitize=alignment,bounds",
    "-nostdinc", "-nostdlib",
)  # fmt: skip


class CompileError(Exception):
    pass


def obstacle():
    """Why the emulation cannot work here, or None."""
    if sys.platform != "linux":
        return "the emulation needs Linux"
    return None if shutil.which("g++") else "the emulation needs g++"


@cache
def _kernel_flags():
    has_fma = platform.machine() == "x86_64" and "fma" in Path("/proc/cpuinfo").read_text().split()
    return (*_KERNEL, "-mfma") if has_fma else _KERNEL


@cache
def fingerprint():
    """A number that changes with anything here that affects a binary."""
    files = [path.read_bytes() for path in [Path(__file__), *sorted(_FOLDER.iterdir())]]
    return zlib.crc32(b"".join(files) + repr((platform.machine(), _kernel_flags())).encode())


def _build(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        command = ["g++", *_COMMON, f"-I{_FOLDER}", "-xc++", "-", *flags, "-o", output]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)
        return output.read_bytes()


def build_kernel(source):
    names = re.findall(r'extern "C" __global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(', source)
    if len(names) != 1:
        raise CompileError(f'the emulation takes exactly one extern "C" __global__ function, and found {names}')
    flags = (*_kernel_flags(), "-include", "prelude.h", f"-DEMULATED_KERNEL={names[0]}", "-lm", "-lc")
    binary = _build(f'{source}\n#include "epilogue.h"\n', *flags)
    if (used := load_kernel(binary).emulated_shared_bytes()) > MAX_SHARED_BYTES:
        raise CompileError(f"the kernel uses too much shared data ({used} bytes, {MAX_SHARED_BYTES} max)")
    return binary


def _load(binary, mode):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name, mode)


def load_kernel(binary):
    runtime()
    library = _load(binary, ctypes.RTLD_LOCAL)
    library.emulated_shared_start.restype = c_void_p
    library.emulated_shared_bytes.restype = ctypes.c_long
    return library


@cache
def runtime():
    entry = CacheEntry(".so", "emulated CUDA runtime", str(fingerprint()))
    if path := entry.find():
        binary = path.read_bytes()
    else:
        entry.store(binary := _build('#include "runtime.cpp"', "-O3"))
    library = _load(binary, ctypes.RTLD_GLOBAL)
    library.emulated_map.argtypes, library.emulated_map.restype = [c_size_t], c_void_p
    library.emulated_unmap.argtypes = library.emulated_poison.argtypes = [c_void_p, c_size_t]
    library.emulated_launch.argtypes = [c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_uint64, c_int]
    library.emulated_launch.restype = c_char_p
    return library
