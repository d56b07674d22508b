"""List each device with its abilities, or why it is unusable."""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from typing import Any

from ..devices import Device, DeviceError
from ..devices.backends.cpu import CpuDevice
from ..devices.registry import get_device, scan_devices
from ..kernels.dtypes import FLOAT64, FLOATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    entries = [_describe(name, found) for name, found in scan_devices()]
    automatic = _automatic()
    if arguments.json:
        print(json.dumps({"devices": entries, "auto": automatic}, indent=2))
        return 0
    width = 2 + max(len(entry["name"]) for entry in entries)
    for entry in entries:
        text = f"{entry['description']}\n{_abilities(entry)}" if entry["usable"] else f"unusable: {entry['reason']}"
        print(entry["name"].ljust(width) + text.replace("\n", "\n" + " " * width))
    print(f'\n"auto" is {automatic["name"]}' if automatic["name"] else f'\n"auto" fails: {automatic["reason"]}')
    return 0


def _describe(name: str, found: Device | DeviceError) -> dict[str, Any]:
    if isinstance(found, DeviceError):
        return {"name": name, "usable": False, "reason": str(found)}
    info = found.info
    return {
        "name": name,
        "usable": True,
        "description": info.description,
        "exact": info.exact,
        "float_dtypes": [dtype.name for dtype in FLOATS if info.float64 or dtype != FLOAT64],
        "schedule": info.schedule,
        "threads": found.threads if isinstance(found, CpuDevice) else None,
        "max_buffer": None if info.max_buffer == sys.maxsize else info.max_buffer,
    }


def _abilities(entry: dict[str, Any]) -> str:
    parts = ["exact" if entry["exact"] else "not exact", " ".join(entry["float_dtypes"])]
    if entry["threads"]:
        parts.append(f"{entry['threads']} thread(s)")
    if entry["max_buffer"]:
        parts.append(f"buffers up to {entry['max_buffer'] / 2**30:.3g} GiB")
    return "; ".join(parts)


def _automatic() -> dict[str, str | None]:
    try:
        # The listing already says why the cpu device is missing.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return {"name": get_device().info.name, "reason": None}
    except (DeviceError, ValueError) as error:
        return {"name": None, "reason": str(error)}
