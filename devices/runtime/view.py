"""A strided array on a device."""

from __future__ import annotations

from typing import NamedTuple

from ...kernels.layout import Layout
from ..protocol import Buffer, Device, out_of_memory

_new = tuple.__new__


class View(NamedTuple):
    device: Device
    #: The place of the element whose indices are all zero.
    buffer: Buffer
    layout: Layout
    writeable: bool = True

    def reshaped(self, layout: Layout, offset: int = 0) -> View:
        """Another view of the same memory, which starts `offset` bytes further on."""
        device, buffer, _, writeable = self
        place = _new(Buffer, (buffer[0], buffer[1] + offset)) if offset else buffer
        return _new(View, (device, place, layout, writeable))


def no_float64(device: Device, argument: str = "this operation") -> TypeError:
    return TypeError(
        f"{argument} needs float64, which device {device} ({device.info.description}) does not have; "
        f"use float32, or another device"
    )


def allocate(device: Device, layout: Layout) -> View:
    """Uninitialised memory for a layout without gaps."""
    nbytes = layout.nbytes
    if nbytes > device.info.max_buffer:
        raise out_of_memory(device, nbytes)
    return _new(View, (device, device.allocate(nbytes or 1), layout, True))
