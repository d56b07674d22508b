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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...protocol import DeviceError
from .. import progress
from ..cache import CacheEntry
from . import processor

_USUAL_NAMES = ("cc", "gcc", "clang")
_TIMEOUT_SECONDS = 300
# These follow any flags in CC, so that nothing there can switch on fast math or contraction.
_FLAGS = (
    "-std=gnu11", "-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off",
    "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fschedule-insns",
    # How far GCC fetches ahead, in the kernels that ask it to.
    "--param=prefetch-latency=1000", "--param=simultaneous-prefetches=200", "--param=min-insn-to-prefetch-ratio=1",
    "--param=prefetch-min-insn-to-mem-ratio=1",
    "-shared", "-w",
)  # fmt: skip
_IS_WINDOWS = sys.platform == "win32"
# c/windows.h says why nothing is linked there. Older MinGW cannot put AVX-512's registers into an unwind table.
_WINDOWS_FLAGS = ("-nostdlib", "-fno-stack-protector", "-fno-asynchronous-unwind-tables")
_SYSTEM_FLAGS = _WINDOWS_FLAGS if _IS_WINDOWS else ("-fPIC", "-pthread", "-lm")
# A kernel needs nothing that the process has not loaded, and without the C library it links in half the time.
_KERNEL_FLAGS = ("-fPIC", "-nostdlib", "-lm") if sys.platform == "linux" else _SYSTEM_FLAGS
# Of what -O3 adds, kernels gain only from these, and the rest takes a fifth of the time.
_GCC_FLAGS = "-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-funswitch-loops"
_SUFFIX = ".dll" if _IS_WINDOWS else ".so"
_ADVICE = "install gcc or clang, set CC to a C compiler, or install Tercet's 'ziglang' extra"


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def c_source(*names: str) -> str:
    return "\n".join((Path(__file__).parent / "c" / name).read_text(encoding="utf-8") for name in names)


def _prelude() -> str:
    return c_source("fma.h", "windows.h") if _IS_WINDOWS else ""


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    if _IS_WINDOWS:
        system, c_library = ctypes.CDLL("kernel32"), ctypes.CDLL("ucrtbase")
        library.tercet_link(system.GetProcAddress, ctypes.c_void_p(system._handle), ctypes.c_void_p(c_library._handle))
    return library


class Compiler(NamedTuple):
    name: str
    command: tuple[str, ...]
    #: Changes when the compiler is replaced; found without running it.
    stamp: str
    last_flags: tuple[str, ...] = _SYSTEM_FLAGS

    def for_kernels(self, vector_bits: int | None, gcc: int) -> Compiler:
        """`gcc` is its major version, or 0 for another compiler."""
        flags = [] if vector_bits is None else [f"-DVECTOR_BYTES={vector_bits // 8}"]
        # Compilers would stop at 256 bits, for the sake of programs that only now and then use vectors.
        # GCC has had the option since version 8.
        flags += [f"-mprefer-vector-width={vector_bits or 512}"] * (_is_x86() and not 0 < gcc < 8)
        # Flags of the user's own, such as a sanitizer's, may need libraries that the compiler adds by itself.
        linking = _KERNEL_FLAGS if all(word.startswith("-m") for word in self.command[1:]) else _SYSTEM_FLAGS
        return self._replace(command=(*self.command, *flags), last_flags=linking + _GCC_FLAGS * bool(gcc))

    def _entry(self, source: str) -> CacheEntry:
        return CacheEntry(
            _SUFFIX, _prelude() + source, *self.command, *_FLAGS, *self.last_flags, self.stamp, processor.identity()[1]
        )

    def cached(self, source: str) -> ctypes.CDLL | None:
        if (path := self._entry(source).find()) is not None:
            with suppress(OSError):
                return _open(path)
        return None

    def load(self, source: str) -> ctypes.CDLL:
        return self.cached(source) or self.build(source, [source])

    def build(self, source: str, members: Sequence[str]) -> ctypes.CDLL:
        """The library is cached for each of the sources that it was joined from."""
        try:
            # Windows cannot delete a library that is loaded.
            with tempfile.TemporaryDirectory(prefix="tercet-", ignore_cleanup_errors=True) as folder:
                built = self._build(_prelude() + source, Path(folder))
                binary = built.read_bytes()
                stored = [self._entry(member).store(binary) for member in members]
                # Where the cache is read-only or forbids execution, the temporary file serves.
                with suppress(OSError):
                    return _open(stored[0] or built)
                return _open(built)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DeviceError(f"{self.name}: {error}") from None

    def _build(self, source: str, folder: Path) -> Path:
        code, library = folder / "kernel.c", folder / f"kernel{_SUFFIX}"
        code.write_text(source, encoding="utf-8")
        options: dict[str, Any] = {}
        if sys.platform == "win32":
            # MinGW cannot take a path with letters outside the system's code page, and finds its own DLLs by the PATH.
            search = os.pathsep.join([os.path.dirname(self.command[0]), os.environ.get("PATH", "")])
            options = {"cwd": folder, "env": os.environ | {"PATH": search}}
            # Under pythonw, each build would open a console window.
            options["creationflags"] = subprocess.CREATE_NO_WINDOW
        paths = (path.name if _IS_WINDOWS else str(path) for path in (library, code))
        command = [*self.command, *_FLAGS, "-o", *paths, *self.last_flags]
        options |= {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
        with progress.compiling():
            done = subprocess.run(command, timeout=_TIMEOUT_SECONDS, **options)
        if done.returncode:
            raise DeviceError(
                f"{self.name} exited with status {done.returncode}: {(done.stderr + done.stdout).strip()}"
            )
        return library


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _words(command: str) -> list[str]:
    """On Windows only double quotes are special: backslashes and apostrophes are parts of paths."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if _IS_WINDOWS:
        words.escape, words.quotes = "", '"'
    return list(words)


def _command(path: str) -> tuple[str, ...]:
    """LLVM's clang for Windows calls Visual Studio's linker, unless it is told to use the one that it comes with."""
    path = os.path.abspath(path)
    has_lld = _IS_WINDOWS and "clang" in Path(path).name.lower() and Path(path).with_name("lld-link.exe").exists()
    return (path, "-fuse-ld=lld") if has_lld else (path,)


def _installed() -> Iterator[Compiler]:
    if chosen := os.environ.get("CC", "").strip():
        try:
            words = [chosen] if shutil.which(chosen) else _words(chosen)
        except ValueError as error:
            raise DeviceError(f"CC={chosen!r} cannot be read as a command: {error}") from None
        if (path := shutil.which(words[0])) is None:
            raise DeviceError(f"CC={chosen!r} names no program that can be found; {_ADVICE}")
        # A wrapper such as ccache is followed by the real compiler.
        stamps = [_stamp(found) for word in words if (found := shutil.which(word))]
        yield Compiler(chosen, (*_command(path), *words[1:]), " ".join(stamps))
        return
    for name in _USUAL_NAMES:
        if path := shutil.which(name):
            yield Compiler(name, _command(path), _stamp(path))
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        yield Compiler("zig cc", (sys.executable, "-m", "ziglang", "cc"), _stamp(zig.origin))


def first_working(source: str) -> tuple[Compiler, ctypes.CDLL]:
    """The first compiler that builds `source`, for this very processor if it can, and the library that it built."""
    native = "-march=native" if _is_x86() else "-mcpu=native"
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
