"""Compiles many kernels at once."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress

from ...kernels.kernel import Kernel
from ..protocol import Device, DeviceError
from ..runtime.launch import program
from .cpu import CpuDevice
from .cpu.processor import usable_cores


def compile_all(kernels: Iterable[tuple[Device, Kernel]]) -> None:
    """On all cores, for the device whose compiler is a process of its own. Others compile each when it is bound."""
    missing = {pair for pair in kernels if isinstance(pair[0], CpuDevice) and pair[0].info not in pair[1].programs}

    def work() -> None:
        # A kernel that fails is compiled again when it is bound, which raises in the caller's thread.
        with suppress(KeyError, DeviceError):
            while True:
                program(*missing.pop())

    # An executor would refuse its work once the main thread has ended, though a session may train on.
    helpers = [
        threading.Thread(target=work, name="tercet-compiler") for _ in range(1, min(usable_cores(), len(missing)))
    ]
    try:
        for helper in helpers:
            with suppress(RuntimeError):
                helper.start()
        work()
    finally:
        missing.clear()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
