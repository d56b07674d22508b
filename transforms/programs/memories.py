"""The pieces of memory that a recording meets, and which of them have to be treated as one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...devices.protocol import Device
from ...devices.runtime import recording
from ...devices.runtime.listening import unheard
from ...devices.runtime.memory import from_host
from ...devices.runtime.overlap import address_space, byte_range
from ...devices.runtime.view import Storage, View
from ...kernels.dtypes import UINT8, Array
from ...kernels.ir.evaluate import host_array
from ...kernels.layout import Layout
from .graph import Role


class Span(NamedTuple):
    space: Hashable
    low: int
    high: int
    is_written: bool


_constants: WeakKeyDictionary[Storage, bytes] = WeakKeyDictionary()


def constant(device: Device, array: Array) -> View:
    """On the device at once. Two traces agree on it if its bytes do, wherever it lies."""
    with recording.paused():
        view = unheard(from_host, device, array)
    assert view.storage is not None
    _constants[view.storage] = array.tobytes()
    return view


class Memory:
    """An allocation, an argument, or the part of something from outside that is used."""

    #: How far it has been moved since it was recorded.
    shift = 0

    def __init__(self, view: View, role: Role, position: int = -1) -> None:
        """`position` is an argument's, among all the arrays of a call."""
        self.device, self.role, self.position = view.device, role, position
        self.layout, self.address = view.layout, view.buffer.address
        self.low, self.high = byte_range(view)
        self.is_written = False
        #: The bytes of a constant.
        self.data = _constants.get(view.storage) if role is Role.FIXED and view.storage else None
        # A temporary must be free to go as soon as the function drops it.
        self.view = None if role is Role.TEMPORARY else view

    def include(self, view: View) -> None:
        if view.layout.size:
            low, high = byte_range(view)
            self.low, self.high = min(self.low, low), max(self.high, high)

    @property
    def has_gaps(self) -> bool:
        return self.layout.nbytes != self.high - self.low or self.layout.may_repeat_elements

    @property
    def span(self) -> Span:
        assert self.view is not None
        return Span(address_space(self.view), self.low, self.high, self.is_written)


class Snapshot(Memory):
    """A NumPy array as it was when it was used. One from outside the function has an `original`."""

    def __init__(self, view: View, original: Memory | None) -> None:
        super().__init__(view, Role.FIXED)
        self._original = original
        self._bytes = host_array(self.low, Layout.dense(UINT8, (self.high - self.low,)), view.buffer.handle)
        self.data = self._bytes.tobytes()

    def is_current(self) -> bool:
        return self.data is not None and self.data.startswith(self._bytes.data)

    def settled(self) -> Memory:
        """If the array is unchanged it stays in use, so that a write from outside takes effect. Else its copy does."""
        if self.is_current():
            return self._original or self
        self._bytes, self._original = np.frombuffer(self.data or b"", UINT8), None
        self.view = constant(self.device, self._bytes)
        shift = self.view.buffer.address - self.low
        self.low, self.high, self.shift = self.low + shift, self.high + shift, shift
        return self


def clusters(spans: Sequence[Span]) -> list[list[int]]:
    """The positions of spans that reach into each other, where one of them is written."""
    spaces: dict[Hashable, list[int]] = {}
    for at, span in enumerate(spans):
        if span.low < span.high:
            spaces.setdefault(span.space, []).append(at)
    found: list[list[int]] = []
    for members in spaces.values():
        end = None
        for at in sorted(members, key=lambda at: spans[at].low):
            if end is None or spans[at].low >= end:
                found.append([])
            found[-1].append(at)
            end = max(spans[at].high, end or spans[at].high)
    return sorted(sorted(each) for each in found if len(each) > 1 and any(spans[at].is_written for at in each))
