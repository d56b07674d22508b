"""What a model's first and last layers say about its input and output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..devices.runtime.checks import check_count
from ..kernels.layout import Shape
from ..nn.layer import Layer, Sequential
from ..nn.layers.activations import LeakyReLU, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from ..nn.layers.convolution import Conv2d
from ..nn.layers.dropout import Dropout
from ..nn.layers.linear import Flatten, Linear
from ..nn.layers.normalization import BatchNorm
from ..nn.layers.pooling import AvgPool2d, MaxPool2d
from ..nn.losses import Loss, NLLLoss

_KEEP_SHAPE = (ReLU, LeakyReLU, Sigmoid, Tanh, Softmax, LogSoftmax, Dropout, BatchNorm)


def _shaping(layer: Layer) -> Iterator[Layer]:
    """The layers that change shapes, in the order in which they run."""
    if type(layer).forward is Sequential.forward:
        for _, child in layer._children():
            yield from _shaping(child)
    elif type(layer) not in _KEEP_SHAPE:
        yield layer


def _features(layers: Iterable[Layer], name: str) -> int | None:
    layer = next((layer for layer in layers if type(layer) is not Flatten), None)
    return getattr(layer, name) if type(layer) is Linear else None


def input_size(model: Layer) -> int | None:
    return _features(_shaping(model), "in_features")


def output_size(model: Layer) -> int | None:
    return _features(list(_shaping(model))[-1:], "out_features")


def input_shape(model: Layer) -> Shape | None:
    first = next(_shaping(model), None)
    return (first.in_features,) if type(first) is Linear else None


def sample_shape(model: Layer, loss: Loss, x: Shape, y: Shape) -> Shape:
    """The shape of one sample's input, from the shapes in an item that is either a sample or a batch."""
    if not x or not y or x[0] != y[0]:
        if x[1:] and y and type(next(_shaping(model), None)) is Linear:
            return x[-1:]
        if not (y and isinstance(loss, NLLLoss)):
            return x
    if isinstance(loss, NLLLoss):
        return x[1:]
    if isinstance(next(_shaping(model), None), Conv2d | MaxPool2d | AvgPool2d):
        return x[-3:]
    if (size := input_size(model)) is not None and (math.prod(x) == size) != (math.prod(x[1:]) == size):
        return x if math.prod(x) == size else x[1:]
    raise ValueError(
        f"data: got inputs of shape {x} with targets of shape {y}, which could be one sample or a batch; "
        f"give the session the input_shape of one sample"
    )


def check_input_shape(shape: Any) -> Shape | None:
    if shape is None:
        return None
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(check_count(length, "input_shape", 1) for length in lengths)


def check_labels(labels: Any, outputs: int | None) -> list[Any] | None:
    if labels is None:
        return None
    if isinstance(labels, str | bytes | set | frozenset | dict) or not isinstance(labels, Iterable):
        raise TypeError(f"labels: got {type(labels).__name__}, expected a list with the name of each class")
    names = [label.item() if hasattr(label, "item") else label for label in labels]
    if wrong := [name for name in names if not isinstance(name, str | int | float)]:
        raise TypeError(f"labels: got one of type {type(wrong[0]).__name__}, expected strings or numbers")
    # One output can stand for two classes.
    if outputs not in (None, len(names)) and (outputs, len(names)) != (1, 2):
        raise ValueError(f"labels: got {len(names)}, expected {outputs}, one for each of the model's outputs")
    return names
