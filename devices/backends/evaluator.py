"""The numpy device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...kernels.kernel import Kernel, Launch
from ..protocol import Buffer, Command, DeviceInfo
from ..runtime.host import HostDevice


class NumpyDevice(HostDevice):
    """Evaluates kernels with NumPy. It needs no compiler, and is several times slower than one."""

    def __init__(self) -> None:
        description = f"NumPy {np.__version__}, no compiler"
        self.info = DeviceInfo("numpy", description, memory="host", schedule="cpu", exact=False)

    def compile(self, kernel: Kernel) -> Any:
        return kernel

    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        held = tuple(buffers)
        return lambda: program.evaluate(launch, [buffer.address for buffer in held], scalars)
