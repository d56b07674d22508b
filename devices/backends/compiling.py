"""Compiles many kernels at once."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ...kernels.kernel import Kernel
from ..protocol import Device
from ..runtime.launch import program
from .cpu import CpuDevice
from .cpu.processor import usable_cores


def compile_all(kernels: Iterable[tuple[Device, Kernel]]) -> None:
    """On all cores, for the device whose compiler is a process of its own. Others compile each when it is bound."""
    missing = {pair for pair in kernels if isinstance(pair[0], CpuDevice) and pair[0].info not in pair[1].programs}
    if len(missing) > 1:
        pool = ThreadPoolExecutor(usable_cores(), "tercet-compiler")
        try:
            list(pool.map(program, *zip(*missing)))
        finally:
            pool.shutdown(cancel_futures=True)
