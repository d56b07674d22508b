"""What `--reproducible` asks of the device and of the process."""

from __future__ import annotations

import os
from contextlib import suppress

import numpy as np

from ..devices import Device, DeviceError
from ..devices.registry import get_device
from .models import report


def device_for(name: str | None, reproducible: bool) -> Device:
    """With `reproducible` it is exact: one that was asked for by name is refused if not, and auto passes over it."""
    device = get_device(name)
    if not reproducible:
        return device
    if not _host_rounds_to_nearest():
        raise ValueError("--reproducible: a loaded library has changed the rounding mode, expected rounding to nearest")
    is_named = any((word or "").strip().lower() not in ("", "auto") for word in (name, os.environ.get("TERCET_DEVICE")))
    if not device.info.exact and not is_named:
        with suppress(DeviceError):
            device = get_device("cpu")
    if not device.info.exact:
        raise ValueError(
            f"--reproducible: got the device {device}, which is not exact, expected one that is, "
            f"such as --device cpu; `tercet devices` lists them"
        )
    if _host_flushes_subnormals():
        report("Warning: a loaded library flushes subnormals, so data or a rate below 1.2e-38 may give other bits")
    return get_device(device, reproducible=True)


def _host_rounds_to_nearest() -> bool:
    """The host scales the data and computes the optimizer's coefficients."""
    one, little = np.float32(1), np.float32(2.0**-30)
    return bool(one + little == one - little)


def _host_flushes_subnormals() -> bool:
    return float(np.float32(2.0**-126) / np.float32(2)) == 0
