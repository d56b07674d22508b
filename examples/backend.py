"""A whole third-party back end: it builds each kernel's C with `cc`, and runs the groups one after another.

    python examples/backend.py

runs the conformance suite on it. A package makes it available as the device "serial" with an entry point:

    [project.entry-points."tercet.backends"]
    serial = "backend:devices"
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tercet.devices import Buffer, Command, Device, DeviceError, DeviceInfo, Kernel, Launch

# A compiler that fuses a * b + c by itself would change the bits.
FLAGS = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]


class SerialDevice(Device):
    def __init__(self) -> None:
        self.info = DeviceInfo("serial", "one thread, compiled by cc", memory="host", schedule="cpu", exact=True)

    def allocate(self, nbytes: int) -> Buffer:
        # ctypes raises MemoryError itself, and frees the memory with the object.
        memory = (ctypes.c_int64 * -(-nbytes // 8))()
        return Buffer(memory, ctypes.addressof(memory))

    def write(self, buffer: Buffer, data: Any) -> None:
        ctypes.memmove(buffer.address, bytes(data), len(data))

    def read(self, buffer: Buffer, out: Any) -> None:
        ctypes.memmove(out.ctypes.data, buffer.address, len(out))

    def compile(self, kernel: Kernel) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
            code.write_text(kernel.source("c", "cpu"), encoding="utf-8")
            done = subprocess.run(["cc", *FLAGS, "-o", library, code, "-lm"], capture_output=True, text=True)
            if done.returncode:
                raise DeviceError(f"cc failed:\n{done.stderr}")
            entry = ctypes.CDLL(str(library)).tercet_kernel
        entry.argtypes, entry.restype = (ctypes.c_char_p, ctypes.c_int64), None
        return entry

    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        table = launch.table([buffer.address for buffer in buffers], scalars)

        # The table holds bare addresses, so the command must hold the buffers.
        def run(held: object = tuple(buffers)) -> None:
            for group in range(launch.groups):
                program(table, group)

        return run

    def synchronize(self) -> None:
        """Commands have finished when they return."""


def devices() -> list[Callable[[], Device]]:
    """The entry point: for each device, a function that opens it."""
    if shutil.which("cc") is None:
        raise DeviceError("cc is not on the PATH; install a C compiler")
    return [SerialDevice]


if __name__ == "__main__":
    from tercet import conformance

    results = conformance.run(SerialDevice())
    failures = [f"{result.case}: {result.failure}" for result in results if not result.passed]
    print(*failures, f"{len(results) - len(failures)} of {len(results)} cases passed", sep="\n")
    sys.exit(bool(failures))
