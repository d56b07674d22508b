"""Train three small models on generated data, on every usable device.

`mlp` and `cnn` are `tercet train --optimizer adam --reproducible` on noisy images of strokes, and `custom` is a plain
NumPy function under `jit` and `value_and_grad`. An exact device must end with the expected weights, bit for bit;
if it does not, the exit status is 1.
"""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from ..devices import Device, DeviceError
from ..devices.registry import get_device, scan_devices

if TYPE_CHECKING:
    from ..conformance.runs import Run

_LINE = "{:<12}{:<7}{:>12}{:>10}{:>10}  {:<18}{:<18}{}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="use this device alone, such as cpu, cuda, opencl:1 or auto")


def run(arguments: argparse.Namespace) -> int:
    from ..conformance.runs import CLASSES, NUMPY_RUN, RUNS

    found = dict(scan_devices()) if arguments.device is None else {"": get_device(arguments.device)}
    print(f"Telling {CLASSES} kinds of stroke apart in noisy images, with Adam. The first epoch compiles.")
    print("`custom` is a model in plain NumPy; `mlp` and `cnn` are made of layers.\n")
    header = "device", "model", "first epoch", "the rest", "accuracy", "checksum", "expected", "bits"
    print(_LINE.format(*header), flush=True)
    agreeing, status = [], 0
    for device in found.values():
        if isinstance(device, DeviceError):
            continue
        try:
            are_expected = [train(device, one) for one in (NUMPY_RUN, *RUNS)]
        except (DeviceError, FloatingPointError, MemoryError) as error:
            print(f"tercet: error: device {device} failed: {error}", file=sys.stderr)
            status = 1
            continue
        if all(are_expected):
            agreeing.append(str(device))
        elif device.info.exact:
            print(f"tercet: error: device {device} claims to be exact, but ended with other weights", file=sys.stderr)
            status = 1

    if agreeing:
        print(f"\nThe expected weights, bit for bit: {', '.join(agreeing)}.")
    if unusable := [name for name, device in found.items() if isinstance(device, DeviceError)]:
        print(f"\nUnusable here: {', '.join(unusable)}. `tercet devices` says why.")
    return status


def train(device: Device, run: Run) -> bool:
    """Print a row of the table, and say whether the weights were the expected ones."""
    (first, *rest), score, checksum = run.train(device)
    is_expected = checksum == run.checksum
    verdict = "same" if is_expected else "WRONG" if device.info.exact else "other (not exact)"
    cells = f"{first:.3f} s", f"{sum(rest):.3f} s", f"{score.acc:.1%}", checksum, run.checksum, verdict
    print(_LINE.format(str(device), run.model, *cells), flush=True)
    return is_expected
