"""Train a hand-written NumPy network on MNIST or a relative, with Tercet's Adam on a device picked at run time.

python examples/numpy_mlp.py /usr/share/datasets/fashion-mnist --device opencl
"""

from __future__ import annotations

import argparse
import sys
import time
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tercet
from tercet.formats import Dataset, read_dataset
from tercet.optim import Adam

Arrays: TypeAlias = dict[str, NDArray[Any]]

HIDDEN = (64, 32)


def initial_weights(widths: tuple[int, ...], generator: np.random.Generator) -> Arrays:
    weights: Arrays = {}
    for layer, (inputs, outputs) in enumerate(pairwise(widths), 1):
        weights[f"fc{layer}.weight"] = generator.normal(0, (2 / inputs) ** 0.5, (outputs, inputs)).astype(np.float32)
        weights[f"fc{layer}.bias"] = np.zeros(outputs, np.float32)
    return weights


def forward(w: Arrays, x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The two hidden layers, and the logarithms of the classes' probabilities."""
    h1 = np.maximum(x @ w["fc1.weight"].T + w["fc1.bias"], 0)
    h2 = np.maximum(h1 @ w["fc2.weight"].T + w["fc2.bias"], 0)
    logits = h2 @ w["fc3.weight"].T + w["fc3.bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return h1, h2, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def loss_and_gradients(w: Arrays, x: NDArray[Any], labels: NDArray[Any]) -> tuple[float, Arrays]:
    h1, h2, log_p = forward(w, x)
    right = np.arange(len(labels)), labels
    d3 = np.exp(log_p)
    d3[right] -= 1
    d3 /= len(labels)
    d2 = d3 @ w["fc3.weight"] * (h2 > 0)
    d1 = d2 @ w["fc2.weight"] * (h1 > 0)
    gradients: Arrays = {}
    for name, delta, inputs in (("fc1", d1, x), ("fc2", d2, h1), ("fc3", d3, h2)):
        gradients[f"{name}.weight"], gradients[f"{name}.bias"] = delta.T @ inputs, delta.sum(axis=0)
    return -float(log_p[right].mean()), gradients


def flat(images: NDArray[Any], divisor: float) -> NDArray[np.float32]:
    return np.divide(images.reshape(len(images), -1), divisor, dtype=np.float32)


def train(data: Dataset, device: tercet.Device, epochs: int, batch_size: int, lr: float, seed: int) -> None:
    generator = np.random.default_rng(seed)
    images, labels, test_images = flat(data.train_x, data.divisor), data.train_y, flat(data.test_x, data.divisor)
    start_values = initial_weights((images.shape[1], *HIDDEN, len(data.labels)), generator)
    # On the CPU alone, Adam(start_values) and optimizer.step(gradients) would do: NumPy arrays are updated in place.
    weights = {name: tercet.Matrix(array, device=device) for name, array in start_values.items()}
    optimizer = Adam(weights, lr=lr)

    def on_host() -> Arrays:
        return {name: weight.numpy() for name, weight in weights.items()}

    print(f"{len(labels):,} images, {len(data.labels)} classes; Adam on {device} ({device.info.description})")
    for epoch in range(epochs):
        start, total = time.perf_counter(), 0.0
        optimizer.lr = lr * (1 - epoch / epochs)
        order = generator.permutation(len(labels))
        for batch in np.split(order, range(batch_size, len(order), batch_size)):
            loss, gradients = loss_and_gradients(on_host(), images[batch], labels[batch])
            optimizer.step({name: tercet.Matrix(gradient, device=device) for name, gradient in gradients.items()})
            total += loss * len(batch)
        seconds = time.perf_counter() - start
        accuracy = np.mean(forward(on_host(), test_images)[-1].argmax(axis=1) == data.test_y)
        print(f"epoch {epoch + 1}: loss {total / len(order):.4f}, test accuracy {accuracy:.2%}, {seconds:.2f} s")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="mnist, fashion-mnist, a folder of IDX files, an .npz or a CSV file")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, opencl, opencl:1, numpy")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--batch-size", type=positive, default=64)
    parser.add_argument("--lr", type=float, default=2e-3, help="the first epoch's rate; it falls with each one")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        device = tercet.get_device(options.device)
        train(read_dataset(options.data), device, options.epochs, options.batch_size, options.lr, options.seed)
    except (OSError, ValueError, tercet.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
