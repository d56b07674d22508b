"""Pairing named weights with the entries of a gocunets file, which has positions instead of names."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ....matrix.io.names import listed, shown
from ...io.refusal import Refusal
from .. import layouts
from ..contents import GOCUNETS, Contents
from ..tensor import Tensor

KINDS = ("CNN", "CNNTRANSPOSE", "BATCH", "ACTIVATION")
ROLES = ("weight", "bias", "xtra")
#: The name of the tensor in a file that is nothing else.
SINGLE = "tensor"
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Layer(NamedTuple):
    kind: str
    #: The name of the weight in each role that is used.
    names: dict[str, str]
    #: Known only for a model made of layers: whether its input is NHWC, and the last convolution's channels.
    is_channels_last: bool = False
    channels: int = 0


def _role(name: str) -> str:
    return name.rpartition(".")[2]


def is_statistic(name: str) -> bool:
    return _role(name) in _STATISTICS


def inferred_layers(weights: Mapping[str, Tensor]) -> list[Layer]:
    """Names that differ only after their last dot make a layer, whose kind follows from its weight's axes."""
    if wrong := [name for name in weights if _role(name) not in ROLES]:
        raise Refusal(f"gocunets JSON has no place for {listed(wrong)}; it holds LAYER.weight, .bias and .xtra only")
    groups: dict[str, dict[str, str]] = {}
    for name in weights:
        groups.setdefault(name.removesuffix(_role(name)), {})[_role(name)] = name

    def kind(names: dict[str, str]) -> str:
        if "weight" in names and len(weights[names["weight"]].shape) > 1:
            return "CNN"
        return "BATCH" if "weight" in names and "bias" in names else "ACTIVATION"

    return [Layer(kind(names), names) for names in groups.values()]


def recorded_layers(contents: Contents) -> list[Layer] | None:
    """The entries of weights that came from a gocunets file."""
    if (kinds := contents.sections.get(GOCUNETS)) is None:
        return None
    if not isinstance(kinds, list) or not all(kind in KINDS for kind in kinds):
        raise Refusal(f"the section {GOCUNETS!r}: got {shown(kinds)}, expected a list of {', '.join(KINDS)}")
    layers = [
        Layer(kind, {role: f"{number}.{role}" for role in ROLES if f"{number}.{role}" in contents.weights})
        for number, kind in enumerate(kinds)
    ]
    if others := contents.weights.keys() - {name for layer in layers for name in layer.names.values()}:
        raise Refusal(f"{listed(sorted(others))} belong to none of its {len(layers)} gocunets layers")
    return layers


def _fitted(tensor: Tensor, like: Tensor | None, is_channels_last: bool = False) -> Tensor:
    # A dense layer's inputs come in the order in which the image before it was flattened.
    is_flattened_last = is_channels_last and like is not None and len(like.shape) == 2
    tensor = layouts.channels_last(tensor) if is_flattened_last else layouts.standard(tensor)
    return tensor.rearranged(like.shape, np.asarray) if like is not None and tensor.size == like.size else tensor


def _check_order(tensor: Tensor, like: Tensor, ours: Layer, name: str) -> None:
    theirs, own = (
        layouts.NHWC if last else layouts.NCHW for last in (tensor.layout == layouts.NHWC, ours.is_channels_last)
    )
    if theirs != own and len(like.shape) <= 2 and layouts.hides_order(tensor, ours.channels):
        raise Refusal(
            f"its weight for {shown(name)} is {theirs} with dims {list(tensor.shape)}, which do not say how the image "
            f"was flattened, and the model is {own}; load the file into a model with layout={theirs!r}"
        )


def renamed(
    contents: Contents, model: Mapping[str, Tensor], own: list[Layer] | None = None
) -> dict[str, Tensor] | None:
    """The weights under the model's names and in its shapes, or None for a file that is matched by name.

    The model's running statistics, which such a file lacks, stand for themselves.
    """
    if contents.origin == GOCUNETS and list(contents.weights) == [SINGLE] and len(model) == 1:
        return {name: _fitted(contents.weights[SINGLE], like) for name, like in model.items()}
    if (recorded := recorded_layers(contents)) is None:
        return None
    result = {name: tensor for name, tensor in model.items() if is_statistic(name)}
    own = own or inferred_layers({name: tensor for name, tensor in model.items() if name not in result})
    saved = [layer for layer in recorded if layer.names]
    if len(saved) != len(own):
        raise Refusal(f"it has {len(saved)} layer(s) with weights, expected the model's {len(own)}")
    for theirs, ours in zip(saved, own):
        role, name = next(iter(ours.names.items()))
        if theirs.kind != ours.kind:
            raise Refusal(f"it has a {theirs.kind} layer where the model has {shown(name)}, expected {ours.kind}")
        prefix = name.removesuffix(role)
        if "weight" in theirs.names and (like := model.get(f"{prefix}weight")) is not None:
            _check_order(contents.weights[theirs.names["weight"]], like, ours, f"{prefix}weight")
        for role, name in theirs.names.items():
            result[prefix + role] = _fitted(contents.weights[name], model.get(prefix + role), ours.is_channels_last)
    return result


def warn_of_statistics(contents: Contents, stacklevel: int) -> None:
    if any(layer.kind == "BATCH" for layer in recorded_layers(contents) or ()):
        message = "gocunets files hold no running statistics for BATCH layers, so the model keeps its own"
        warnings.warn(message, stacklevel=stacklevel + 1)
