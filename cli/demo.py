"""Train a small model on generated data, on every usable device.

This is `tercet train --optimizer adam --reproducible` on noisy images of strokes. Exact devices must end with the same
weights, bit for bit; if they do not, the exit status is 1.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
from typing import NamedTuple

import numpy as np

from ..devices import Device, DeviceError
from ..devices.registry import get_device, survey_backends
from ..nn import NLLLoss
from ..train import recipes
from ..train.batches import Batches, Examples, shuffled
from ..train.epochs import evaluate, finish_epoch
from ..train.session import TrainingSession

_SIDE, _CLASSES = 12, 8
_EPOCHS, _EXAMPLES, _BATCH = 4, 1024, 64
_LINE = "{:<12}{:>11}{:>11}{:>10}  {:<18}{}"


class Outcome(NamedTuple):
    #: The first epoch, which compiles, and the others.
    first_seconds: float
    seconds: float
    accuracy: float
    checksum: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="use this device alone, such as cpu, cuda, opencl:1 or auto")


def run(arguments: argparse.Namespace) -> int:
    found = dict(survey_backends()) if arguments.device is None else {"": get_device(arguments.device)}
    print(
        f"Telling {_CLASSES} kinds of stroke apart in noisy images, with the mlp model and {_EPOCHS} epochs of Adam\n"
    )
    print(_LINE.format("device", "first epoch", "the rest", "accuracy", "checksum", "exact"), flush=True)
    exact_checksums, status = [], 0
    for device in found.values():
        if isinstance(device, DeviceError):
            continue
        try:
            first, rest, accuracy, checksum = train(device)
        except (DeviceError, MemoryError) as error:
            print(f"tercet: error: device {device} failed: {error}", file=sys.stderr)
            status = 1
            continue
        cells = f"{first:.3f} s", f"{rest:.3f} s", f"{accuracy:.1%}", checksum, "yes" if device.info.exact else "no"
        print(_LINE.format(str(device), *cells), flush=True)
        if device.info.exact:
            exact_checksums.append(checksum)

    if len(set(exact_checksums)) > 1:
        print("tercet: error: exact devices ended with different weights", file=sys.stderr)
        status = 1
    elif len(exact_checksums) > 1:
        print(f"\nThe {len(exact_checksums)} exact devices ended with the same weights, bit for bit.")
    if unusable := [name for name, device in found.items() if isinstance(device, DeviceError)]:
        print(f"\nUnusable here: {', '.join(unusable)}. `tercet devices` says why.")
    return status


def train(device: Device) -> Outcome:
    model, _ = recipes.mlp((1, _SIDE, _SIDE), _CLASSES, get_device(device, reproducible=True))
    optimizer = recipes.OPTIMIZERS["adam"](model.initialize(0).parameters(), lr=0.005)
    batches = Batches(strokes(_EXAMPLES, seed=0), _BATCH, seed=0)
    with TrainingSession(model, NLLLoss(), optimizer) as session:
        first, *rest = (finish_epoch(session, batches) for _ in range(_EPOCHS))
    weights = b"".join(weight.numpy().tobytes() for weight in model.state_dict().values())
    score = evaluate(model, NLLLoss(), strokes(1024, seed=1))
    return Outcome(first, sum(rest), score.acc, hashlib.sha256(weights).hexdigest()[:16])


def strokes(count: int, seed: int) -> Examples:
    """Each class is a row or a column that is brighter than the noise. Only integers, so every machine has the same."""
    noise = shuffled(np.arange(count * _SIDE * _SIDE), seed, 0) % 166
    labels = np.arange(count) % _CLASSES
    rows, columns = np.indices((_SIDE, _SIDE))
    patterns = np.array([(rows, columns)[label % 2] == 1 + 3 * (label // 2) for label in range(_CLASSES)])
    pixels = noise.reshape(count, _SIDE, _SIDE) + 90 * patterns[labels]
    return Examples(pixels.astype(np.uint8)[:, None], labels, 255.0)
