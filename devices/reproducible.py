"""What `get_device(name, reproducible=True)` gives for a device that has a vendor's matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from ..kernels.dtypes import Array
from ..kernels.kernel import Kernel, Launch
from ..kernels.layout import Layout
from .protocol import Buffer, Command, Device


class WithoutGemm(Device):
    """Passes every call but `gemm` on. It shares the device's `info`, and so its memory and its compiled kernels."""

    def __init__(self, device: Device) -> None:
        self._device, self.info = device, device.info

    def allocate(self, nbytes: int) -> Buffer:
        return self._device.allocate(nbytes)

    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        self._device.write(buffer, data)

    def read(self, buffer: Buffer, out: Array) -> None:
        self._device.read(buffer, out)

    def compile(self, kernel: Kernel) -> Any:
        return self._device.compile(kernel)

    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        return self._device.bind(program, launch, buffers, scalars)

    def synchronize(self) -> None:
        self._device.synchronize()

    def batch(self, commands: Sequence[Command]) -> Command:
        return self._device.batch(commands)

    def release_memory(self) -> None:
        self._device.release_memory()

    def adopt(self, array: object) -> tuple[Buffer, Layout, bool] | None:
        return self._device.adopt(array)

    def export(self, buffer: Buffer, layout: Layout) -> Any:
        return self._device.export(buffer, layout)

    def adam_kernel(self, dtype: object) -> Any:
        return self._device.adam_kernel(dtype)

    def __str__(self) -> str:
        return str(self._device)

    def __repr__(self) -> str:
        return repr(self._device)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` takes it for the device's own class."""
        return type(self._device)

    def __getattr__(self, name: str) -> Any:
        """A back end's own attributes, such as a GPU's index."""
        return getattr(object.__getattribute__(self, "_device"), name)


_wrappers: WeakValueDictionary[Device, WithoutGemm] = WeakValueDictionary()


def without_gemm(device: Device) -> Device:
    return device if type(device).gemm is Device.gemm else _wrappers.setdefault(device, WithoutGemm(device))
