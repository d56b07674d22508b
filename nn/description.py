"""Built-in layers and losses as plain data, so that an archive can hold a network without holding code."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from ..devices.protocol import Device
from .layer import Layer, Sequential
from .layers.activations import LeakyReLU, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from .layers.convolution import Conv2d
from .layers.dropout import Dropout
from .layers.linear import Flatten, Linear
from .layers.normalization import BatchNorm
from .layers.pooling import AvgPool2d, MaxPool2d
from .losses import BCELoss, CrossEntropyLoss, HuberLoss, Loss, MSELoss, NLLLoss

MAX_DEPTH, MAX_LAYERS = 32, 10_000
_WITH_WEIGHTS = (Linear, Conv2d, BatchNorm)
_WITHOUT_WEIGHTS = (Flatten, ReLU, LeakyReLU, Sigmoid, Tanh, Softmax, LogSoftmax, Dropout, MaxPool2d, AvgPool2d)
_LAYERS: dict[str, Any] = {kind.__name__: kind for kind in (Sequential, *_WITH_WEIGHTS, *_WITHOUT_WEIGHTS)}
_LOSSES: dict[str, Any] = {kind.__name__: kind for kind in (NLLLoss, CrossEntropyLoss, MSELoss, BCELoss, HuberLoss)}


def options_of(item: Any) -> dict[str, Any]:
    """The arguments that would make a built-in layer or loss again; none for a user's own."""
    if type(item) not in (*_WITH_WEIGHTS, *_WITHOUT_WEIGHTS, *_LOSSES.values()):
        return {}
    derived: dict[str, Any] = {"bias": lambda: item.bias is not None, "dtype": lambda: item.weight.dtype.name}
    names = [name for name in inspect.signature(type(item)).parameters if name != "device"]
    return {name: derived[name]() if name in derived else getattr(item, name) for name in names}


def describe(item: Layer | Loss) -> dict[str, Any]:
    kind = type(item).__name__
    if (_LAYERS | _LOSSES).get(kind) is not type(item):
        raise TypeError(f"got a {kind}, expected built-in layers and losses: an archive holds data, not code")
    if isinstance(item, Sequential):
        return {"type": kind, "layers": [[name, describe(layer)] for name, layer in item._children()]}
    return {"type": kind} | {k: list(v) if isinstance(v, tuple) else v for k, v in options_of(item).items()}


def _split(data: Any, kinds: Mapping[str, Any], place: str) -> tuple[Any, dict[str, Any]]:
    name = data.get("type") if isinstance(data, Mapping) else data
    if not isinstance(data, Mapping) or not isinstance(name, str) or name not in kinds:
        raise ValueError(f"{place}: got {repr(name)[:60]}, expected a dict whose type is one of {', '.join(kinds)}")
    return kinds[name], {key: value for key, value in data.items() if key != "type"}


def _make(kind: Any, options: Mapping[str, Any], place: str) -> Any:
    try:
        return kind(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place} ({kind.__name__}): {error}") from None


def build_loss(data: Any) -> Loss:
    loss: Loss = _make(*_split(data, _LOSSES, "the loss"), "the loss")
    return loss


def build_layer(data: Any, device: Device) -> Layer:
    """A layer with fresh weights. Anything wrong with the data is a `ValueError` that gives its place."""
    count = 0

    def build(data: Any, place: str, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_LAYERS:
            raise ValueError(f"the network: got more than {MAX_LAYERS:,} layers or {MAX_DEPTH} levels, expected fewer")
        kind, options = _split(data, _LAYERS, place)
        if kind is not Sequential:
            return _make(kind, options | ({"device": device} if kind in _WITH_WEIGHTS else {}), place)
        pairs = options.get("layers")
        if not isinstance(pairs, list) or not all(
            isinstance(p, list) and len(p) == 2 and isinstance(p[0], str) for p in pairs
        ):
            raise ValueError(f"{place}: got {repr(pairs)[:60]}, expected its layers as a list of [name, layer] pairs")
        if len({name for name, _ in pairs}) < len(pairs):
            raise ValueError(f"{place}: got one name for two layers, expected each name once")
        return _make(kind, {name: build(inner, f"layer {name!r}", depth + 1) for name, inner in pairs}, place)

    layer: Layer = build(data, "the network", 0)
    return layer
