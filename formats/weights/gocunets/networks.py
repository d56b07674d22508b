"""What a model made of layers adds to its arrays in a gocunets file: each entry's kind, and where channels lie."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ....matrix.io.stored import Network, traits_of
from .. import layouts
from ..contents import GOCUNETS, Contents
from ..tensor import Tensor
from .positions import Layer, inferred_layers, is_statistic


def entries_of(model: Network, weights: Mapping[str, Tensor]) -> list[Layer]:
    trained = {name: tensor for name, tensor in weights.items() if not is_statistic(name)}
    by_path = {next(iter(entry.names.values())).rpartition(".")[0]: entry for entry in inferred_layers(trained)}
    is_last, channels = False, 0
    for path, layer in model.layers().items():
        traits = traits_of(layer)
        if traits.is_channels_last is not None:
            is_last = traits.is_channels_last
        if (entry := by_path.get(path)) is None:
            continue
        # Two vectors alone do not make a batch normalisation.
        kind = "ACTIVATION" if entry.kind == "BATCH" and not traits.has_running_statistics else entry.kind
        kind = "CNNTRANSPOSE" if traits.is_transposed else kind
        by_path[path] = Layer(kind, entry.names, is_last, channels)
        if kind == "CNNTRANSPOSE":
            channels = getattr(layer, "out_channels", 0)
        elif kind == "CNN" and traits.output_shape != "same":
            shape = weights[entry.names["weight"]].shape
            is_last, channels = (is_last, shape[0]) if len(shape) > 2 else (False, 0)
    return list(by_path.values())


def _as_stored(tensor: Tensor, entry: Layer) -> Tensor:
    if len(tensor.shape) == 2:
        # A dense weight's inputs are already in the layout's order. Of height and width only the product is known.
        outputs, inputs = tensor.shape
        channels = entry.channels if entry.channels and inputs % entry.channels == 0 else inputs or 1
        if not entry.is_channels_last:
            return tensor.rearranged((outputs, channels, inputs // channels, 1), np.asarray)
        return replace(tensor.rearranged((outputs, inputs // channels, 1, channels), np.asarray), layout=layouts.NHWC)
    tensor = layouts.channels_last(tensor) if entry.is_channels_last else tensor
    return tensor.rearranged(layouts.with_four_axes(tensor), np.asarray)


def by_position(model: Network, contents: Contents) -> Contents:
    """The contents as a gocunets file holds them."""
    entries = entries_of(model, contents.weights)
    if any(map(is_statistic, contents.weights)):
        message = "gocunets files hold no running statistics for BATCH layers, so the model's are not saved"
        warnings.warn(message, stacklevel=3)
    weights = {
        f"{number}.{role}": _as_stored(contents.weights[name], entry)
        for number, entry in enumerate(entries)
        for role, name in entry.names.items()
    }
    return replace(contents, weights=weights, sections=contents.sections | {GOCUNETS: [e.kind for e in entries]})
