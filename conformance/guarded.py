"""A device's stand-in that fills each allocation with NaN and puts guard zones around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices.adam import AdamKernel
from ..devices.protocol import Buffer, Command, Device
from ..kernels.dtypes import Array
from ..kernels.kernel import Kernel, Launch

_GUARD_BYTES = 256


class _Allocation(NamedTuple):
    buffer: Buffer
    #: What was written to it, guards included.
    image: Array
    inside: slice
    is_frozen: bool


class GuardedDevice(Device):
    """It shares the device's `info`, and so its kernels. The library's own temporaries and state are guarded too.

    It has no `gemm`, so its products are those of `get_device(name, reproducible=True)`.
    """

    def __init__(self, device: Device) -> None:
        self.info = device.info
        self._inner = device
        self._allocations: list[_Allocation] = []
        self._rng = np.random.default_rng(0)

    def allocate(self, nbytes: int) -> Buffer:
        return self.place(np.full(nbytes, 0xFF, np.uint8))

    def place(self, data: Array, skew: int = 0, *, is_frozen: bool = False) -> Buffer:
        """Memory that holds these bytes, `skew` bytes past an aligned address. No kernel may change a frozen one."""
        inside = slice(_GUARD_BYTES + skew, _GUARD_BYTES + skew + data.size)
        # NaN in every float dtype, so that a stray read shows; with random payloads, so that a stray copy does.
        words = self._rng.integers(0x7FF8, 0x8000, (inside.stop + _GUARD_BYTES + 1) // 2, np.uint16)
        image = words.view(np.uint8)
        image[inside] = data
        buffer = self._inner.allocate(image.size)
        self._inner.write(buffer, image)
        self._allocations.append(_Allocation(buffer, image, inside, is_frozen))
        return buffer.at(inside.start)

    def damage(self) -> str | None:
        """What has been written where nothing should be."""
        for buffer, image, inside, is_frozen in self._allocations:
            now = np.empty_like(image)
            self._inner.read(buffer, now)
            is_changed = now != image
            if not is_frozen:
                is_changed[inside] = False
            if is_changed.any():
                at, size = int(is_changed.argmax()) - inside.start, inside.stop - inside.start
                place = "before the start of a" if at < 0 else "past the end of a" if at >= size else "into an input"
                return f"something wrote {place} buffer of {size:,} bytes, at byte {at:,}"
        return None

    def forget(self) -> None:
        self._allocations.clear()

    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        self._inner.write(buffer, data)

    def read(self, buffer: Buffer, out: Array) -> None:
        self._inner.read(buffer, out)

    def compile(self, kernel: Kernel) -> Any:
        return self._inner.compile(kernel)

    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        return self._inner.bind(program, launch, buffers, scalars)

    def batch(self, commands: Sequence[Command]) -> Command:
        return self._inner.batch(commands)

    def synchronize(self) -> None:
        self._inner.synchronize()

    def adam_kernel(self, dtype: object) -> AdamKernel:
        return self._inner.adam_kernel(dtype)
