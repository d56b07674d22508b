"""Train a small model on generated data, on every usable device.

NumPy computes the gradients and Tercet's Adam updates the weights on the device. Exact devices must end with the same
weights, bit for bit; if they do not, the exit status is 1.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..devices import Device, DeviceError
from ..devices.registry import get_device, survey_backends
from ..kernels.dtypes import Array
from ..matrix.matrix import Matrix
from ..optim import Adam

_ARMS = 3
_WIDTHS = (2, 48, 48, _ARMS)
_STEPS, _BATCH = 300, 64
_LINE = "{:<12}{:>11}{:>11}{:>10}  {:<18}{}"


class Outcome(NamedTuple):
    #: The first step, which compiles, and the others.
    first_seconds: float
    seconds: float
    accuracy: float
    checksum: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="use this device alone, such as cpu, cuda, opencl:1 or auto")


def run(arguments: argparse.Namespace) -> int:
    found = dict(survey_backends()) if arguments.device is None else {"": get_device(arguments.device)}
    print(f"Telling {_ARMS} spiral arms apart with a {'-'.join(map(str, _WIDTHS))} network, in {_STEPS} Adam steps\n")
    print(_LINE.format("device", "first step", "the rest", "accuracy", "checksum", "exact"), flush=True)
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
    generator = np.random.default_rng(0)
    weights = []
    for inputs, outputs in pairwise(_WIDTHS):
        weights.append(Matrix(generator.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)), "float32", device))
        weights.append(Matrix.zeros(outputs, "float32", device))
    optimizer = Adam(weights, lr=0.01)

    def take_steps(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            gradients = _gradients([weight.numpy() for weight in weights], *_spirals(generator, _BATCH))
            optimizer.step([Matrix(gradient, device=device) for gradient in gradients])
        device.synchronize()
        return time.perf_counter() - start

    first, rest = take_steps(1), take_steps(_STEPS - 1)
    trained = [weight.numpy() for weight in weights]
    points, labels = _spirals(generator, 2000)
    accuracy = float(np.mean(_forward(trained, points)[-1].argmax(axis=1) == labels))
    return Outcome(first, rest, accuracy, hashlib.sha256(b"".join(w.tobytes() for w in trained)).hexdigest()[:16])


def _spirals(generator: np.random.Generator, count: int) -> tuple[Array, Array]:
    labels, radius = generator.integers(_ARMS, size=count), generator.uniform(0.2, 2, count)
    angle = 2 * np.pi * labels / _ARMS + 3 * radius + generator.normal(0, 0.3, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype(np.float32), labels


def _forward(weights: Sequence[Array], points: Array) -> list[Array]:
    """Each layer's input, and then the logits."""
    values = [points]
    for at in range(0, len(weights), 2):
        output = values[-1] @ weights[at] + weights[at + 1]
        values.append(np.maximum(output, 0) if at + 2 < len(weights) else output)
    return values


def _gradients(weights: Sequence[Array], points: Array, labels: Array) -> list[Array]:
    """Of the mean cross-entropy."""
    *inputs, logits = _forward(weights, points)
    delta = np.exp(logits - logits.max(axis=1, keepdims=True))
    delta /= delta.sum(axis=1, keepdims=True)
    delta[np.arange(len(labels)), labels] -= 1
    delta /= len(labels)
    gradients: list[Array] = []
    for layer_input, weight in reversed(list(zip(inputs, weights[::2]))):
        gradients[:0] = layer_input.T @ delta, delta.sum(axis=0)
        delta = delta @ weight.T * (layer_input > 0)
    return gradients
