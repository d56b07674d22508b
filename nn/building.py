"""Built-in layers and losses as plain data, so that an archive can hold a network without holding code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..devices.protocol import Device
from .description import BUILT_IN, is_built_in, options_of
from .layer import Layer, Sequential
from .losses import Loss

MAX_DEPTH, MAX_LAYERS = 32, 10_000
_SAME, _TIED = "same", "tied"


def _check_built_in(item: object) -> None:
    if not is_built_in(item):
        raise TypeError(
            f"got a {type(item).__name__}, expected built-in layers and losses: an archive holds data, not code"
        )


def _as_data(option: Any) -> Any:
    """An array may have been assigned as a loss's weights."""
    if isinstance(option, tuple | list):
        return list(map(_as_data, option))
    return option.tolist() if hasattr(option, "tolist") else option


def describe(item: Layer | Loss) -> dict[str, Any]:
    """A layer that stands twice, and a weight that is tied, name the place where they stand first."""
    layers: dict[int, str] = {}
    arrays: dict[int, str] = {}

    def described(item: Any, path: str) -> dict[str, Any]:
        kind = type(item).__name__
        _check_built_in(item)
        if layers.setdefault(id(item), path) != path:
            return {"type": _SAME, "as": layers[id(item)].removesuffix(".")}
        if isinstance(item, Sequential):
            return {"type": kind, "layers": [[name, described(x, f"{path}{name}.")] for name, x in item._children()]}
        for inner in item.layers().values() if isinstance(item, Layer) else ():
            _check_built_in(inner)
        own = item.state_dict().items() if isinstance(item, Layer) else ()
        tied = {name: arrays[id(x)] for name, x in own if arrays.setdefault(id(x), path + name) != path + name}
        options = {name: _as_data(value) for name, value in options_of(item).items()}
        return {"type": kind} | options | ({_TIED: tied} if tied else {})

    return described(item, "")


def _split(data: Any, base: type, place: str) -> tuple[Any, dict[str, Any]]:
    kinds = {name: kind for name, kind in BUILT_IN.items() if issubclass(kind, base)}
    name = data.get("type") if isinstance(data, Mapping) else data
    if not isinstance(data, Mapping) or not isinstance(name, str) or name not in kinds:
        raise ValueError(f"{place}: got {repr(name)[:60]}, expected a dict whose type is one of {', '.join(kinds)}")
    return kinds[name], {key: value for key, value in data.items() if key != "type"}


@contextmanager
def _blaming(kind: type, place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place} ({kind.__name__}): {error}") from None


def _make(kind: Any, options: Mapping[str, Any], place: str) -> Any:
    with _blaming(kind, place):
        return kind(**options)


def _weights_of(kind: Any, options: Mapping[str, Any], place: str) -> Iterator[tuple[str, Any, list[Any]]]:
    """The name, dtype and shape of each. They come one by one, since the data may ask for any number of them."""
    with _blaming(kind, place):
        bound = inspect.signature(kind).bind(**options)
        bound.apply_defaults()
        for name, shape in kind._weight_shapes(bound.arguments):
            yield name, bound.arguments["dtype"], shape


def _earlier(known: Mapping[str, Any], name: Any, place: str) -> Any:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{place}: got {repr(name)[:60]}, expected the name of something that stands before it")
    return known[name]


def _tie(layer: Layer, tied: Any, arrays: Mapping[str, Any], place: str) -> None:
    own = layer.state_dict()
    for name, first in tied.items() if isinstance(tied, Mapping) else [(tied, None)]:
        mine, theirs = _earlier(own, name, place), _earlier({**arrays, **own}, first, place)
        if (type(mine), mine.dtype, mine.shape) != (type(theirs), theirs.dtype, theirs.shape):
            raise ValueError(f"{place}: got {name!r} tied to {first!r}, expected arrays of one kind, dtype and shape")
        holder, _, attribute = name.rpartition(".")
        setattr(layer.layers()[holder], attribute, theirs)


def build_loss(data: Any) -> Loss:
    loss: Loss = _make(*_split(data, Loss, "the loss"), "the loss")
    return loss


def build_layer(data: Any, device: Device, check_weight: Callable[[str, Any, list[Any]], None]) -> Layer:
    """A layer with fresh weights. Anything wrong with the data is a `ValueError` that gives its place.

    Before a weight is allocated, `check_weight` gets its name, and the dtype and the shape that the data asks for.
    """
    count = 0
    #: By name: each layer with the number of layers that it holds, and each array.
    layers: dict[str, tuple[Layer, int]] = {}
    arrays: dict[str, Any] = {}

    def build(data: Any, place: str, path: str, depth: int) -> Any:
        before, layer = count, build_anew(data, place, path, depth)
        layers[path.removesuffix(".")] = layer, count - before
        return layer

    def build_anew(data: Any, place: str, path: str, depth: int) -> Any:
        nonlocal count
        is_repeat = isinstance(data, Mapping) and data.get("type") == _SAME
        layer, size = _earlier(layers, data.get("as"), place) if is_repeat else (None, 1)
        count += size
        if depth > MAX_DEPTH or count > MAX_LAYERS:
            raise ValueError(f"the network: got more than {MAX_LAYERS:,} layers or {MAX_DEPTH} levels, expected fewer")
        if is_repeat:
            return layer
        kind, options = _split(data, Layer, place)
        if kind is not Sequential:
            tied = options.pop(_TIED, {})
            for name, dtype, shape in _weights_of(kind, options, place):
                check_weight(path + name, dtype, shape)
                options["device"] = device
            _tie(layer := _make(kind, options, place), tied, arrays, place)
            # The layers inside it count too, or its repeats could multiply them without limit.
            count += len(layer.layers()) - 1
            arrays.update({path + name: array for name, array in layer.state_dict().items()})
            return layer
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
