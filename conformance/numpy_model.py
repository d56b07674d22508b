"""A model as a user writes one: a NumPy function, which is differentiated, compiled and trained on a device."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from ..devices.protocol import Device
from ..matrix.matrix import Matrix
from ..optim import Adam
from ..train.recipes.batches import Examples
from ..transforms.gradients.calls import value_and_grad
from ..transforms.jit.function import jit

_HIDDEN = 32


def _scores(params: dict[str, Any], pixels: Any) -> Any:
    return np.sin((pixels.reshape(len(pixels), -1) - 0.4) @ params["w"]) @ params["v"]


def _loss(params: dict[str, Any], pixels: Any, targets: Any) -> Any:
    return np.mean((_scores(params, pixels) - targets) ** 2)


def train(
    device: Device, examples: Examples, test: Examples, classes: int, batch: int, epochs: int
) -> tuple[dict[str, Matrix], list[float], float, float]:
    """The weights, each epoch's seconds, and the loss and the accuracy on the test examples."""
    (x, y), (test_x, test_y) = (
        (each.inputs(slice(None)), np.eye(classes, dtype="float32")[each.y]) for each in (examples, test)
    )
    params = {
        "w": Matrix.normal((x[0].size, _HIDDEN), std=0.1, seed=0, device=device),
        "v": Matrix.normal((_HIDDEN, classes), std=0.1, seed=1, device=device),
    }
    optimizer, seconds = Adam(params, lr=0.01), []

    @jit
    def step(params: dict[str, Any], pixels: Any, targets: Any) -> None:
        optimizer.step(value_and_grad(_loss)(params, pixels, targets)[1])

    for _ in range(epochs):
        start = time.perf_counter()
        for first in range(0, len(x), batch):
            step(params, x[first : first + batch], y[first : first + batch])
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    scores = jit(_scores)(params, test_x).numpy()
    return params, seconds, float(np.mean((scores - test_y) ** 2)), float(np.mean(scores.argmax(1) == test.y))
