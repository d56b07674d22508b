"""The ready-made models and optimizer settings of `tercet train`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial

from ...devices.protocol import Device
from ...kernels.layout import Shape
from ...nn import Conv2d, Dropout, Flatten, Layer, Linear, LogSoftmax, MaxPool2d, ReLU, Sequential
from ...optim import SGD, Adagrad, Adam, AdamW, Lion, Optimizer, RMSprop
from . import table

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": partial(SGD, lr=0.01),
    "adam": Adam,
    "adamw": AdamW,
    "rmsprop": RMSprop,
    "adagrad": Adagrad,
    "lion": Lion,
}


def mlp(sample: Shape, classes: int, device: Device) -> tuple[Layer, Shape]:
    """The network of FEDn's MNIST example, under its names."""
    model = Sequential(
        flatten=Flatten(),
        fc1=Linear(math.prod(sample), 64, device=device),
        relu1=ReLU(),
        dropout=Dropout(0.5),
        fc2=Linear(64, 32, device=device),
        relu2=ReLU(),
        fc3=Linear(32, classes, device=device),
        log_softmax=LogSoftmax(),
    )
    return model, sample


def cnn(sample: Shape, classes: int, device: Device) -> tuple[Layer, Shape]:
    """A flat sample, as in a CSV file of pixels, is taken for a square image."""
    side = math.isqrt(math.prod(sample))
    image = (1, side, side) if sample == (side * side,) else sample
    if len(image) != 3 or min(image[1:]) < 4:
        raise ValueError(
            f"the cnn model: got samples of shape {sample}, expected images of at least 4 by 4 pixels, "
            f"as (channels, rows, columns) or as a square number of columns"
        )
    channels, rows, columns = image
    model = Sequential(
        conv1=Conv2d(channels, 16, 3, padding=1, device=device),
        relu1=ReLU(),
        pool1=MaxPool2d(2),
        conv2=Conv2d(16, 32, 3, padding=1, device=device),
        relu2=ReLU(),
        pool2=MaxPool2d(2),
        flatten=Flatten(),
        fc1=Linear(32 * (rows // 4) * (columns // 4), 128, device=device),
        relu3=ReLU(),
        fc2=Linear(128, classes, device=device),
        log_softmax=LogSoftmax(),
    )
    return model, image


#: Each gives a model, and the shape in which that takes a sample.
MODELS = {"mlp": mlp, "cnn": cnn, "table": table.table}
#: The layers that have weights, in order.
LAYERS = {
    "mlp": ("fc1", "fc2", "fc3"),
    "cnn": ("conv1", "conv2", "fc1", "fc2"),
    "table": ("table_fc1", "table_fc2", "table_fc3"),
}


def model_with(names: Collection[str]) -> str | None:
    """The recipe whose weights have these names."""
    for model, layers in LAYERS.items():
        if set(names) == {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}:
            return model
    return None
