"""A bad index in a replayed step. No exception can be raised there, so the device keeps it until the next read."""

from __future__ import annotations

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from ...kernels.dtypes import INT64
from ...kernels.layout import Layout
from ..protocol import Buffer, Device, DeviceInfo
from . import recording
from .view import View

#: Whether there is a fault; the index; and the range that it should have been in.
_RECORD = Layout.dense(INT64, (4,))
_records: WeakKeyDictionary[DeviceInfo, Buffer] = WeakKeyDictionary()
#: The records that a replay may have written to since they were last read, so that no other read pays for the check.
unread: dict[DeviceInfo, Buffer] = {}


def record_on(device: Device) -> View:
    """For the recording that is under way."""
    if device.info not in _records:
        _records[device.info] = device.allocate(_RECORD.nbytes)
        device.write(_records[device.info], bytes(_RECORD.nbytes))
    recording.after_replay(partial(unread.__setitem__, device.info, buffer := _records[device.info]))
    return View(device, buffer, _RECORD)


def raise_any(device: Device) -> None:
    if (buffer := unread.pop(device.info, None)) is not None:
        words = np.empty(_RECORD.shape, INT64)
        device.read(buffer, words.view(np.uint8))
        has_fault, index, low, end = words.tolist()
        if has_fault:
            device.write(buffer, bytes(_RECORD.nbytes))
            raise IndexError(
                f"index: got {index} in a replayed step, expected values from {low} to {end - 1}; "
                f"what that step computed is wrong"
            )
