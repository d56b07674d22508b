"""A strided array on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ...kernels.dtypes import DType
from ...kernels.layout import Layout
from ..protocol import Buffer, Device, out_of_memory

# A named tuple's own constructor is a Python function, which is slow enough to show in a tiny operation.
_new = tuple.__new__


class Storage:
    """The identity of one allocation, which its views share. Gradients follow values by it. It holds no memory."""

    #: The whole allocation, which has no gaps.
    layout: Layout
    address: int
    #: An alias is a second identity for the memory of its parent, as `grad` gives to an argument.
    parent: Storage | None = None
    #: Whether it is an alias through which no gradient passes.
    is_stop = False
    #: Whether another library can reach the memory, and so change it unseen.
    is_exposed = False
    #: Whether it belongs to a Parameter that is not frozen.
    is_trained = False
    #: Weak references to the tapes that have to hear of a write.
    keepers: tuple[Any, ...] = ()

    @property
    def root(self) -> Storage:
        return self if self.parent is None else self.parent.root


class View(NamedTuple):
    device: Device
    #: The place of the element whose indices are all zero.
    buffer: Buffer
    layout: Layout
    writeable: bool = True
    #: None for another library's array.
    storage: Storage | None = None

    def reshaped(self, layout: Layout, offset: int = 0) -> View:
        """Another view of the same memory, which starts `offset` bytes further on."""
        device, buffer, _, writeable, storage = self
        place = _new(Buffer, (buffer.handle, buffer.address + offset)) if offset else buffer
        return _new(View, (device, place, layout, writeable, storage))


class ViewOwner:
    """The base of Matrix, by which code below it knows one. Its view never changes."""

    __slots__ = ("__weakref__", "_view")
    _view: View


#: The view of a Matrix, for code outside `matrix/`. The way back is `wrap`.
unwrap: Callable[[ViewOwner], View] = attrgetter("_view")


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
    return new_view(device, device.allocate(nbytes or 1), layout)


#: `recording.py` puts a function here for as long as any thread records.
on_allocation: list[Callable[[View], None]] = []


def new_view(device: Device, buffer: Buffer, layout: Layout) -> View:
    """Of memory that has just been allocated."""
    storage = Storage()
    storage.layout, storage.address = layout, buffer.address
    view = _new(View, (device, buffer, layout, True, storage))
    if on_allocation:
        for hear in on_allocation[:1]:
            hear(view)
    return view


def layout_of(dtype: DType, shape: Sequence[int], byte_strides: Sequence[int] | None, address: int) -> Layout:
    """From another library's description of an array, whose strides count bytes."""
    if byte_strides is None or 0 in shape:
        return Layout.dense(dtype, tuple(shape))
    size = dtype.itemsize or 1
    if not dtype.isnative:
        raise TypeError(f"got the byte order of {dtype.str}, expected this machine's; convert with astype")
    if address % dtype.alignment or any(stride % size for stride, length in zip(byte_strides, shape) if length > 1):
        raise ValueError(f"got {dtype} elements that are not aligned to their size, expected aligned ones; copy them")
    return Layout(dtype, tuple(shape), tuple([stride // size for stride in byte_strides]))
