"""The CPU back end: generated C, built for this processor and run on a small thread pool."""

from __future__ import annotations

import ctypes
import hashlib
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ....kernels.codegen.joining import joined
from ....kernels.kernel import ENTRY, Kernel, Launch
from ...protocol import Buffer, Command, DeviceError, DeviceInfo, addresses_and_handles, compile_error
from ...runtime.host import HostDevice
from ..compiling import BuildsAhead
from ..probe import is_exact
from . import processor
from .compiler import c_source, first_working
from .routines import SYMBOL, split

MAX_THREADS = 256
#: About so many kernels share a library at most, since the cache has a copy of it for each.
_JOINED = 8
_pack_command = struct.Struct("PPqq").pack
# In CPython, where the data of a bytes object starts; asking ctypes costs as much as a small kernel.
_BYTES_OFFSET = bytes.__basicsize__ - 1


def default_threads() -> int:
    text = os.environ.get("TERCET_NUM_THREADS", "").strip()
    if not text:
        return min(processor.usable_cores(), MAX_THREADS)
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"TERCET_NUM_THREADS: got {text!r}, expected a whole number from 1 to {MAX_THREADS}")
    return int(text)


def _chosen_vector_bits() -> int | None:
    if (text := os.environ.get("TERCET_VECTOR_BITS", "").strip()) not in ("", "128", "256", "512"):
        raise ValueError(f"TERCET_VECTOR_BITS: got {text!r}, expected 128, 256 or 512")
    return int(text) if text else None


def _suffix(source: str) -> str:
    """For its names in a library that it shares."""
    return "_" + hashlib.sha256(source.encode()).hexdigest()[:32]


def _address(library: ctypes.CDLL, name: str) -> int:
    """ctypes never unloads a library, so it stays good."""
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


class NativeCommands(partial[None]):
    """Runs an array of pool.c's `command` structs, with no Python in between."""

    __slots__ = ("held",)
    #: Whatever the structs point to.
    held: object


class CpuDevice(HostDevice, BuildsAhead):
    def __init__(self) -> None:
        threads, vector_bits = default_threads(), _chosen_vector_bits()
        compiler, self.runtime = first_working(c_source("threads.h", "pool.c", "guard.c"))
        self._compiler = compiler.for_kernels(vector_bits, self.runtime.tercet_gcc_version())
        self._libraries: dict[str, ctypes.CDLL] = {}
        #: The sources of the kernels that `builds` was last given, until they are compiled.
        self._printed: dict[Kernel, str] = {}
        self.runtime.tercet_prepare()
        self._run_all = self.runtime.tercet_run_all
        self._run_all.restype = None
        self.set_threads(threads)
        description = f"{processor.identity()[0]}, compiled by {self._compiler.name}"
        description += "" if vector_bits is None else f" for vectors of {vector_bits} bits"
        self.info = DeviceInfo("cpu", description, memory="host", schedule="cpu", exact=False)
        self.info = replace(self.info, exact=is_exact(self))

    def set_threads(self, count: int) -> None:
        self.threads = count
        self.runtime.tercet_set_threads(count)

    def openmp_switch(self, library: str) -> Callable[[bool], object] | None:
        """Gives a function that moves the calling thread's work to the OpenMP threads of a loaded library, or back."""
        try:
            runtime = ctypes.CDLL(library)
            self.runtime.tercet_set_openmp(runtime.GOMP_parallel, runtime.omp_get_thread_num)
        except (OSError, AttributeError):
            return None
        return self.runtime.tercet_borrow

    def compile(self, kernel: Kernel) -> int:
        source = self._printed.pop(kernel, None) or kernel.source("c", "cpu")
        own, routines = split(source)
        try:
            library = self._load(own)
            suffix = "" if hasattr(library, ENTRY) else _suffix(own)
            for name, routine in routines.items():
                ctypes.c_void_p.in_dll(library, name + suffix).value = _address(self._load(routine), SYMBOL)
        except DeviceError as error:
            raise compile_error("cpu", str(error), source) from None
        return _address(library, ENTRY + suffix)

    def builds(self, kernels: Sequence[Kernel]) -> list[Callable[[], object]]:
        """Starting the compiler and the linker takes as long as a small kernel does, so several go into one file."""
        self._printed = printed = {kernel: kernel.source("c", "cpu") for kernel in kernels}
        parts = [split(source) for source in printed.values()]
        shared = self._unbuilt({text for _, routines in parts for text in routines.values()})
        own = self._unbuilt({text for text, _ in parts})
        count = min(len(own), max(2 * processor.usable_cores(), len(own) // _JOINED))
        return [
            *(partial(self._load, text) for text in shared),
            *(partial(self._build_together, own[at::count]) for at in range(count)),
        ]

    def _unbuilt(self, sources: set[str]) -> list[str]:
        """The longest come first, so that no core is left with one of those at the end."""
        missing = []
        for source in sorted(sources, key=len, reverse=True):
            if library := self._libraries.get(key := _suffix(source)) or self._compiler.cached(source):
                self._libraries.setdefault(key, library)
            else:
                missing.append(source)
        return missing

    def _build_together(self, sources: Sequence[str]) -> None:
        named = {_suffix(source): source for source in sources}
        library = self._compiler.build(joined(named), sources)
        for key in named:
            self._libraries.setdefault(key, library)

    def _load(self, source: str) -> ctypes.CDLL:
        """Of a kernel without its routines, or of a routine."""
        key = _suffix(source)
        return self._libraries.get(key) or self._libraries.setdefault(key, self._compiler.load(source))

    def bind(self, program: int, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        addresses, held = addresses_and_handles(buffers)
        table = launch.table(addresses, scalars)
        packed = _pack_command(program, id(table) + _BYTES_OFFSET, launch.groups, launch.work)
        command = NativeCommands(self._run_all, packed, 1)
        command.held = table, held
        return command

    def relocating(self, command: Any, moves: Sequence[tuple[int, int, int]]) -> Command:
        """A command from `bind` that looks some of its addresses up at each run.

        A move is the word of the table, counted from its end, the place of an address, and an offset to add to that.
        """
        end = id(table := command.held[0]) + _BYTES_OFFSET + len(table)
        words = array("q", [len(moves), *(word for at, *rest in moves for word in (end - 8 * at, *rest))])
        packed = _pack_command(_address(self.runtime, "tercet_relocate"), words.buffer_info()[0], 1, 0)
        joined = NativeCommands(self._run_all, packed + command.args[0], 2)
        joined.held = words, command
        return joined

    def batch(self, commands: Sequence[Command]) -> Command:
        own = [command for command in commands if isinstance(command, NativeCommands)]
        if len(own) < len(commands):
            return super().batch(commands)
        joined = NativeCommands(self._run_all, b"".join(c.args[0] for c in own), sum(c.args[1] for c in own))
        joined.held = own
        return joined
