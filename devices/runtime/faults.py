"""A bad index in a replayed step. No exception can be raised there, so the device keeps it until the next read."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from ...kernels.dtypes import INT64
from ...kernels.layout import Layout
from ..protocol import Buffer, Device, DeviceInfo
from .view import View

#: Whether there is a fault; the index; and the range that it should have been in.
_RECORD = Layout.dense(INT64, (4,))
#: Only devices on which a recording has used an index have one, so no other read pays for the check.
_records: WeakKeyDictionary[DeviceInfo, Buffer] = WeakKeyDictionary()
is_watching = False


def record_on(device: Device) -> View:
    global is_watching
    if device.info not in _records:
        buffer = device.allocate(_RECORD.nbytes)
        device.write(buffer, bytes(_RECORD.nbytes))
        _records[device.info], is_watching = buffer, True
    return View(device, _records[device.info], _RECORD)


def raise_any(device: Device) -> None:
    if (buffer := _records.get(device.info)) is not None:
        words = np.empty(_RECORD.shape, INT64)
        device.read(buffer, words.view(np.uint8))
        has_fault, index, low, end = words.tolist()
        if has_fault:
            device.write(buffer, bytes(_RECORD.nbytes))
            raise IndexError(
                f"index: got {index} in a replayed step, expected values from {low} to {end - 1}; "
                f"what that step computed is wrong"
            )
