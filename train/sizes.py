"""What a model's first and last layers say about its input and output."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from ..devices.runtime.checks import check_count
from ..kernels.layout import Shape
from ..matrix.io.stored import Traits
from ..nn.layer import Layer, traits_in_order
from ..nn.losses import Loss, NLLLoss


def _shaping(model: Layer) -> list[Traits]:
    """Those of the layers that may change shapes, in the order in which they run."""
    return [traits for traits in traits_in_order(model) if traits.output_shape != "same"] or [Traits()]


def input_size(model: Layer) -> int | None:
    features = next((traits.features for traits in _shaping(model) if traits.output_shape != "flat"), None)
    return features[0] if features else None


def output_size(model: Layer) -> int | None:
    features = _shaping(model)[-1].features
    return features[1] if features else None


def input_shape(model: Layer) -> Shape | None:
    features = _shaping(model)[0].features
    return features[:1] if features else None


def sample_shape(model: Layer, loss: Loss, x: Shape, y: Shape) -> Shape:
    """The shape of one sample's input, from the shapes in an item that is either a sample or a batch."""
    if len(x) == 3 and y == x[1:] and _shaping(model)[0].takes_images:
        # One image, with a label for each pixel.
        return x
    if not x or not y or x[0] != y[0]:
        if x[1:] and y and input_shape(model):
            return x[-1:]
        if not (y and isinstance(loss, NLLLoss)):
            return x
    if isinstance(loss, NLLLoss):
        return x[1:]
    if _shaping(model)[0].takes_images:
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
