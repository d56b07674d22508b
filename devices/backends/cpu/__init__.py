"""The CPU back end: generated C, built for this processor and run on a small thread pool."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ....kernels.kernel import ENTRY, Kernel, Launch
from ...protocol import Buffer, Command, DeviceError, DeviceInfo, addresses_and_handles, compile_error
from ...runtime.host import HostDevice
from ..probe import is_exact
from . import processor
from .compiler import c_source, first_working

MAX_THREADS = 256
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


class NativeCommands(partial[None]):
    """Runs an array of pool.c's `command` structs, with no Python in between."""

    __slots__ = ("held",)
    #: Whatever the structs point to.
    held: object


class CpuDevice(HostDevice):
    def __init__(self) -> None:
        threads = default_threads()
        self._compiler, self.runtime = first_working(c_source("threads.h", "pool.c", "guard.c"))
        self.runtime.tercet_prepare()
        self._run_all = self.runtime.tercet_run_all
        self._run_all.restype = None
        self.set_threads(threads)
        description = f"{processor.identity()[0]}, compiled by {self._compiler.name}"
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
        source = kernel.source("c", "cpu")
        try:
            library = self._compiler.load(source)
        except DeviceError as error:
            raise compile_error("cpu", str(error), source) from None
        # ctypes never unloads a library, so the address stays good.
        return ctypes.cast(library[ENTRY], ctypes.c_void_p).value or 0

    def bind(self, program: int, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        addresses, held = addresses_and_handles(buffers)
        table = launch.table(addresses, scalars)
        packed = _pack_command(program, id(table) + _BYTES_OFFSET, launch.groups, launch.work)
        command = NativeCommands(self._run_all, packed, 1)
        command.held = table, held
        return command

    def batch(self, commands: Sequence[Command]) -> Command:
        own = [command for command in commands if isinstance(command, NativeCommands)]
        if len(own) < len(commands):
            return super().batch(commands)
        joined = NativeCommands(self._run_all, b"".join(c.args[0] for c in own), sum(c.args[1] for c in own))
        joined.held = own
        return joined
