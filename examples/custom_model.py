"""Train a network that is written with Matrix alone, on MNIST or a relative. The code is the same on every device.

python examples/custom_model.py /usr/share/datasets/fashion-mnist --device opencl
"""

from __future__ import annotations

import argparse
import sys
import time
from itertools import pairwise
from typing import Any

import numpy as np

import tercet
from tercet import Matrix, Parameter
from tercet.formats import Dataset, read_dataset
from tercet.optim import Adam

HIDDEN = (128, 64)


@tercet.kernel
def swish(product: Any, bias: Any) -> Any:
    """Adds the bias, and gives the activation and its slope in the same pass."""
    x = product + bias
    gate = 1 / (1 + tercet.exp(-x))
    return x * gate, gate * (1 + x * (1 - gate))


@tercet.kernel(reduce="sum")
def cross_entropy(probability: Any, target: Any) -> Any:
    return -target * tercet.log(tercet.maximum(probability, 1e-30))


class Network:
    def __init__(self, widths: tuple[int, ...], seed: int, device: tercet.Device) -> None:
        shapes = list(pairwise(widths))
        self.weights = [
            Parameter.normal(shape, std=(2 / shape[0]) ** 0.5, seed=seed * len(shapes) + layer, device=device)
            for layer, shape in enumerate(shapes)
        ]
        self.biases = [Parameter.zeros(outputs, device=device) for _, outputs in shapes]

    def forward(self, x: Matrix) -> tuple[Matrix, list[Matrix], list[Matrix]]:
        """The logits, each layer's input, and each activation's slope."""
        inputs, slopes = [x], []
        for weight, bias in zip(self.weights[:-1], self.biases):
            activation, slope = swish(inputs[-1] @ weight, bias)
            inputs.append(activation)
            slopes.append(slope)
        return inputs[-1] @ self.weights[-1] + self.biases[-1], inputs, slopes

    def backward(self, x: Matrix, targets: Matrix) -> Matrix:
        """Set every `.grad` for the batch's mean loss. Gives the summed loss, which stays on the device."""
        logits, inputs, slopes = self.forward(x)
        probabilities = tercet.softmax(logits)
        delta = (probabilities - targets) / len(x)
        for layer in reversed(range(len(self.weights))):
            self.weights[layer].grad = inputs[layer].T @ delta
            self.biases[layer].grad = delta.sum(axis=0)
            if layer:
                delta = delta @ self.weights[layer].T * slopes[layer - 1]
        loss: Matrix = cross_entropy(probabilities, targets)
        return loss


def train(data: Dataset, device: tercet.Device, epochs: int, batch_size: int, lr: float, seed: int) -> None:
    rows = (np.divide(x.reshape(len(x), -1), data.divisor, dtype=np.float32) for x in (data.train_x, data.test_x))
    images, test_images, labels, test_labels = (Matrix(x, device=device) for x in (*rows, data.train_y, data.test_y))
    targets = tercet.one_hot(labels, len(data.labels))
    network = Network((images.shape[1], *HIDDEN, len(data.labels)), seed, device)
    optimizer = Adam([*network.weights, *network.biases], lr=lr)
    generator = np.random.default_rng(seed)

    print(f"{len(labels):,} images, {len(data.labels)} classes; training on {device} ({device.info.description})")
    for epoch in range(epochs):
        start, total = time.perf_counter(), Matrix.zeros((), device=device)
        optimizer.lr = lr * (1 - epoch / epochs)
        order = generator.permutation(len(labels))
        for batch in np.split(order, range(batch_size, len(order), batch_size)):
            total += network.backward(images[batch], targets[batch])
            optimizer.step()
        loss, seconds = total.item() / len(labels), time.perf_counter() - start
        right = (network.forward(test_images)[0].argmax(axis=1) == test_labels).sum().item()
        print(f"epoch {epoch + 1}: loss {loss:.6f}, test accuracy {right / len(test_labels):.2%}, {seconds:.2f} s")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="mnist, fashion-mnist, a folder of IDX files, an .npz or a CSV file")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, opencl, opencl:1, numpy")
    parser.add_argument("--reproducible", action="store_true", help="the same bits on every exact device: no cuBLAS")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--batch-size", type=positive, default=128)
    parser.add_argument("--lr", type=float, default=3e-3, help="the first epoch's rate; it falls with each one")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        device = tercet.get_device(options.device, reproducible=options.reproducible)
        train(read_dataset(options.data), device, options.epochs, options.batch_size, options.lr, options.seed)
    except (OSError, ValueError, MemoryError, tercet.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
