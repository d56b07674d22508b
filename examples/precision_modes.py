"""Train one network in each precision mode, and compare its final test accuracy with float32's.

python examples/precision_modes.py /usr/share/datasets/fashion-mnist
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
from typing import Any, NamedTuple

# Before NumPy loads: products this small gain nothing from threads, and their sums would depend on the count.
os.environ.update(dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1"))

import numpy as np
from numpy_mlp import HIDDEN, Arrays, flat, forward, initial_weights, loss_and_gradients, positive

import tercet
from tercet.formats import Dataset, read_dataset
from tercet.optim import AdamW, LossScaler
from tercet.optim.schedules import Cosine

BATCH_SIZE, LR = 128, 1e-3


class Mode(NamedTuple):
    #: Of the weights and the gradients.
    dtype: str
    rounding: str = "master"
    state_dtype: str | None = None


MODES = {
    "float32": Mode("float32"),
    **{
        f"{dtype}-{rounding}": Mode(dtype, rounding)
        for dtype in ("bfloat16", "float16")
        for rounding in ("master", "stochastic", "nearest")
    },
    "bfloat16-state": Mode("float32", state_dtype="bfloat16"),
    "int8-state": Mode("float32", state_dtype="int8"),
    "all-bfloat16": Mode("bfloat16", "stochastic", "bfloat16"),
    "six-bytes": Mode("bfloat16", "stochastic", "int8"),
}


def train(data: Dataset, mode: Mode, epochs: int, seed: int) -> tuple[float, float]:
    """The final test accuracy in percent, and the bytes that training took for each parameter."""
    generator = np.random.default_rng(seed)
    images, labels = flat(data.train_x, data.divisor), data.train_y

    def narrow(arrays: Arrays) -> dict[str, Any]:
        return {name: tercet.asmatrix(array).astype(mode.dtype) for name, array in arrays.items()}

    def widened() -> Arrays:
        """The passes compute in float32, but see only what the stored weights hold."""
        return {name: np.asarray(weight.astype("float32")) for name, weight in weights.items()}

    weights = narrow(initial_weights((images.shape[1], *HIDDEN, len(data.labels)), generator))
    # The rate falls to zero, so that the end point is not the noise of the last few batches.
    schedule = Cosine(epochs * math.ceil(len(labels) / BATCH_SIZE))
    optimizer = AdamW(weights, LR, schedule=schedule, rounding=mode.rounding, state_dtype=mode.state_dtype, seed=seed)
    # Small gradients would round to zero in float16. bfloat16 has float32's range.
    scaler = LossScaler() if mode.dtype == "float16" else None
    for _ in range(epochs):
        order = generator.permutation(len(labels))
        for batch in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
            _, gradients = loss_and_gradients(widened(), images[batch], labels[batch])
            if scaler is None:
                optimizer.step(narrow(gradients))
            else:
                scaler.step(optimizer, narrow({name: g * scaler.scale for name, g in gradients.items()}))
    guesses = forward(widened(), flat(data.test_x, data.divisor))[-1].argmax(axis=1)
    return 100 * float(np.mean(guesses == data.test_y)), optimizer.bytes_per_parameter


def compare(data: Dataset, names: list[str], epochs: int, seeds: int) -> None:
    print(f"{'mode':<20} {'bytes':>5} {'mean':>6} {'change':>6}  test accuracy by seed, in percent")
    means = {}
    for name in dict.fromkeys(["float32", *names]):
        accuracies, sizes = zip(*(train(data, MODES[name], epochs, seed) for seed in range(seeds)))
        means[name] = mean = statistics.mean(accuracies)
        each = " ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        print(f"{name:<20} {sizes[0]:5.2f} {mean:6.2f} {mean - means['float32']:+6.2f}  {each}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="mnist, fashion-mnist, a folder of IDX files, an .npz or a CSV file")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="float32 always runs")
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--seeds", type=positive, default=3, help="how many runs each mode gets")
    options = parser.parse_args()
    try:
        compare(read_dataset(options.data), options.modes, options.epochs, options.seeds)
    except (OSError, ValueError, tercet.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
