"""A GRU that is written for NumPy, and runs unchanged on every device. Only the making of its arrays differs.

python examples/gru.py [DEVICE ...]
"""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tercet
import tercet.numpy as tnp

TOKENS, UNITS, BATCH, STEPS = 50, 32, 16, 40


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def gru(params: dict[str, Any], tokens: Any) -> Any:
    """The state after each step, for tokens of shape (steps, batch)."""
    inputs = params["embedding"][tokens]
    h, states = np.zeros_like(inputs[0]), []
    for x in inputs:
        gates = sigmoid(np.concatenate([x, h], axis=1) @ params["gates"] + params["bias"])
        reset, update = np.split(gates, 2, axis=1)
        candidate = np.tanh(np.hstack([x, reset * h]) @ params["candidate"])
        h = (1 - update) * h + update * candidate
        states.append(h)
    return np.stack(states)


def run(make: Callable[[Any], Any]) -> Any:
    random = np.random.default_rng(0)
    both = 2 * UNITS
    shapes = {"embedding": (TOKENS, UNITS), "gates": (both, both), "bias": (1, both), "candidate": (both, UNITS)}
    params = {name: make(random.uniform(-0.3, 0.3, shape).astype("float32")) for name, shape in shapes.items()}
    return gru(params, make(random.integers(TOKENS, size=(STEPS, BATCH))))


def main(names: list[str]) -> None:
    expected = run(np.asarray)
    for device in map(tercet.get_device, names) if names else tercet.list_devices():
        states = tercet.Matrix(run(partial(tnp.asarray, device=device))).numpy()
        print(f"{device!s:10} {abs(states - expected).max():.1e} from NumPy, checksum {zlib.crc32(states):08x}")


if __name__ == "__main__":
    main(sys.argv[1:])
