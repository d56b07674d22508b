"""Copies of arrays that the backward pass needs and that may change before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...devices.runtime import recording
from ...devices.runtime.memory import as_host_array, copy
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import RAW


def _unstretched(view: View) -> View:
    shape = tuple(n if stride else min(n, 1) for n, stride in zip(view.layout.shape, view.layout.strides))
    return view.reshaped(view.layout._replace(shape=shape))


class Snapshots:
    def __init__(self) -> None:
        self._copies: dict[Any, View] = {}

    def of(self, view: View) -> View:
        """One copy serves for all equal views."""
        if (key := (view.storage, view.buffer.address, view.layout)) not in self._copies:
            source = _unstretched(view)
            copy(twin := allocate(view.device, source.layout.dense_like(source.layout.dtype)), source)
            self._copies[key] = twin.reshaped(twin.layout.broadcast(view.layout.shape))
        return self._copies[key]

    def of_exposed(self, view: View) -> View:
        """Another library may write to this memory unseen. A loop that keeps it unchanged still needs one copy only."""
        earlier = self._copies.get(key := (view.storage, view.buffer.address, view.layout))
        # A recording has no values to compare yet, and drops the copies that turn out not to be needed.
        can_compare = view.device.info.memory == "host" and recording.current.recorder is None
        if earlier is not None and not (can_compare and _are_equal(earlier, view)):
            del self._copies[key]
        return self.of(view)


def _are_equal(*views: View) -> bool:
    a, b = (as_host_array(_unstretched(view)).view(RAW[view.layout.dtype.itemsize]) for view in views)
    return np.array_equal(a, b)
