"""Finds a C compiler, and turns source into loaded libraries through the disk cache."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import processor
from .cache import CacheEntry
from .protocol import DeviceError

_USUAL_NAMES = ("cc", "gcc", "clang")
_TIMEOUT_SECONDS = 300
# These follow any flags in CC, so that nothing there can switch on fast math or contraction.
_FLAGS = (
    "-std=gnu11", "-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off",
    "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fschedule-insns",
    # How far GCC fetches ahead, in the kernels that ask it to.
    "--param=prefetch-latency=1000", "--param=simultaneous-prefetches=200", "--param=min-insn-to-prefetch-ratio=1",
    "--param=prefetch-min-insn-to-mem-ratio=1",
    "-fPIC", "-shared", "-pthread", "-w",
)  # fmt: skip
_ADVICE = "install gcc or clang, set CC to a C compiler, or install Tercet's 'ziglang' extra"


class Compiler(NamedTuple):
    name: str
    command: tuple[str, ...]
    #: Changes when the compiler is replaced; found without running it.
    stamp: str

    def _entry(self, source: str) -> CacheEntry:
        return CacheEntry(".so", source, *self.command, *_FLAGS, self.stamp, processor.identity()[1])

    def load(self, source: str) -> ctypes.CDLL:
        entry = self._entry(source)
        cached = entry.find()
        if cached is not None:
            with suppress(OSError):
                return ctypes.CDLL(str(cached))
        try:
            with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
                built = self._build(source, Path(folder))
                # Where the cache is read-only or forbids execution, the temporary file serves.
                with suppress(OSError):
                    return ctypes.CDLL(str(entry.store(built.read_bytes()) or built))
                return ctypes.CDLL(str(built))
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DeviceError(f"{self.name}: {error}") from None

    def _build(self, source: str, folder: Path) -> Path:
        code, library = folder / "kernel.c", folder / "kernel.so"
        code.write_text(source, encoding="utf-8")
        command = [*self.command, *_FLAGS, "-o", str(library), str(code), "-lm"]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode:
            raise DeviceError(
                f"{self.name} exited with status {done.returncode}: {(done.stderr + done.stdout).strip()}"
            )
        return library


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _installed() -> Iterator[Compiler]:
    if chosen := os.environ.get("CC", "").strip():
        try:
            words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise DeviceError(f"CC={chosen!r} cannot be read as a command: {error}") from None
        if (path := shutil.which(words[0])) is None:
            raise DeviceError(f"CC={chosen!r} names no program that can be found; {_ADVICE}")
        # A wrapper such as ccache is followed by the real compiler.
        stamps = [_stamp(found) for word in words if (found := shutil.which(word))]
        yield Compiler(chosen, (path, *words[1:]), " ".join(stamps))
        return
    for name in _USUAL_NAMES:
        if path := shutil.which(name):
            yield Compiler(name, (path,), _stamp(path))
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        yield Compiler("zig cc", (sys.executable, "-m", "ziglang", "cc"), _stamp(zig.origin))


def first_working(source: str) -> tuple[Compiler, ctypes.CDLL]:
    """The first compiler that builds `source`, for this very processor if it can, and the library that it built."""
    if sys.platform == "win32":
        raise DeviceError("the cpu back end needs POSIX threads, which Windows lacks; use WSL, or the numpy device")
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    failures: dict[str, str] = {}
    for plain in _installed():
        tuned = plain._replace(command=(*plain.command, native))
        is_targeted = any(word.startswith(("-march=", "-mcpu=")) for word in plain.command)
        for compiler in (plain,) if is_targeted else (tuned, plain):
            try:
                return compiler, compiler.load(source)
            except DeviceError as error:
                failures[plain.name] = str(error)
    reasons = "; ".join(failures.values()) or f"none of {', '.join(_USUAL_NAMES)} is on the PATH"
    raise DeviceError(f"no C compiler works ({reasons}); {_ADVICE}")
