"""Built-in layers and losses as plain data, so that an archive can hold a network without holding code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..devices.protocol import Device
from .description import BUILT_IN, is_built_in, options_of
from .layer import Layer, Sequential
from .losses import Loss

MAX_DEPTH, MAX_LAYERS = 32, 10_000


def describe(item: Layer | Loss) -> dict[str, Any]:
    kind = type(item).__name__
    if not is_built_in(item):
        raise TypeError(f"got a {kind}, expected built-in layers and losses: an archive holds data, not code")
    if isinstance(item, Sequential):
        return {"type": kind, "layers": [[name, describe(layer)] for name, layer in item._children()]}
    return {"type": kind} | {k: list(v) if isinstance(v, tuple) else v for k, v in options_of(item).items()}


def _split(data: Any, base: type, place: str) -> tuple[Any, dict[str, Any]]:
    kinds = {name: kind for name, kind in BUILT_IN.items() if issubclass(kind, base)}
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
    loss: Loss = _make(*_split(data, Loss, "the loss"), "the loss")
    return loss


def build_layer(data: Any, device: Device, check_weight: Callable[[str, Any, list[Any]], None]) -> Layer:
    """A layer with fresh weights. Anything wrong with the data is a `ValueError` that gives its place.

    Before a weight is allocated, `check_weight` gets its name, and the dtype and the shape that the data asks for.
    """
    count = 0

    def build(data: Any, place: str, path: str, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_LAYERS:
            raise ValueError(f"the network: got more than {MAX_LAYERS:,} layers or {MAX_DEPTH} levels, expected fewer")
        kind, options = _split(data, Layer, place)
        if kind is not Sequential:
            if (shape := kind._weight_shape(options)) is not None:
                check_weight(f"{path}weight", options.get("dtype", "float32"), list(shape))
                options["device"] = device
            return _make(kind, options, place)
        pairs = options.get("layers")
        if not isinstance(pairs, list) or not all(
            isinstance(p, list) and len(p) == 2 and isinstance(p[0], str) for p in pairs
        ):
            raise ValueError(f"{place}: got {repr(pairs)[:60]}, expected its layers as a list of [name, layer] pairs")
        if len({name for name, _ in pairs}) < len(pairs):
            raise ValueError(f"{place}: got one name for two layers, expected each name once")
        inner = {name: build(layer, f"layer {name!r}", f"{path}{name}.", depth + 1) for name, layer in pairs}
        return _make(kind, inner, place)

    layer: Layer = build(data, "the network", "", 0)
    return layer
