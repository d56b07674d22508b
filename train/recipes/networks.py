"""The network that a weight file and the name of a model stand for, fitted to the shape of the data."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...devices import Device
from ...formats.calls import load, read_weights
from ...formats.datasets.record import Record
from ...formats.weights import files
from ...kernels.layout import Shape
from ...matrix.matrix import Matrix
from ...nn import CrossEntropyLoss, HuberLoss, L1Loss, Layer, Loss, MSELoss, NLLLoss
from .. import archive
from . import LAYERS, MODELS, model_with

REGRESSION_LOSSES = (MSELoss, L1Loss, HuberLoss)


@dataclass(frozen=True)
class Weights:
    """What a weight file says of itself."""

    path: str
    shapes: dict[str, Shape]
    metadata: dict[str, Any]
    record: Record
    has_network: bool
    #: The shape of a sample, if an archive has it.
    sample: Shape | None

    @classmethod
    def of(cls, path: str) -> Weights:
        with files.opened(path) as contents:
            facts = archive.facts_of(contents)
            return cls(
                path,
                {name: tensor.shape for name, tensor in contents.weights.items()},
                contents.metadata,
                Record.of(contents.metadata, facts and facts.labels),
                archive.has_network(contents),
                facts.input_shape if facts else None,
            )

    def copy_into(self, model: Layer) -> None:
        if self.shapes == {name: array.shape for name, array in model.state_dict().items()}:
            # This converts: an average of weights is often float64.
            model.load_state_dict(read_weights(self.path))
        else:
            load(self.path, model)


class Network(NamedTuple):
    model: Layer
    loss: Loss
    #: A recipe, or the archive that described the network.
    name: str
    #: The shape in which it takes a sample.
    sample: Shape
    outputs: int


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model before its data is read."""

    #: A recipe or an archive. None leaves the choice to the data.
    network: str | Weights | None
    #: The file with the starting weights: IN, or else the archive.
    weights: Weights | None
    record: Record

    @classmethod
    def of(cls, model: str | None, path: str | None) -> Blueprint:
        weights = None if path is None else Weights.of(path)
        network = _network_for(model, weights)
        if not (described := [file for file in (weights, network) if isinstance(file, Weights)]):
            return cls(network, None, Record())
        first, labels = described[0], next((file.record.labels for file in described if file.record.labels), None)
        needs_encoding = "table" in (network, model_with(first.shapes)) or described[-1].record.table
        if needs_encoding and first.record.table is None:
            # Fitting it afresh on other rows would give the weights inputs that they were not trained on.
            raise ValueError(
                f"{first.path!r}: got weights with no record of how a table's columns became inputs, expected a file "
                "that `tercet train --model table` wrote"
            )
        if first.record.table is not None and network in ("mlp", "cnn"):
            raise ValueError(f"--model: got {network}, but {first.path!r} holds a table model; leave it out")
        return cls(network, first, replace(first.record, labels=labels, inputs=_inputs(network, first)))

    def build(self, sample: Shape, classes: int, record: Record, seed: int, device: Device, data: str) -> Network:
        """With the files' weights, or else fresh ones. `record` is that of the data."""
        network = self.network or ("mlp" if record.table is None else "table")
        is_regression = record.quantity is not None
        if isinstance(network, Weights):
            name, (model, loss) = os.path.realpath(network.path), _from_archive(network.path, device)
            shape = _sample_for(network.sample, sample, network.path, data)
        else:
            # A client's data may lack the last classes of the shared model.
            bias = self.weights.shapes.get(f"{LAYERS[network][-1]}.bias", ()) if self.weights else ()
            classes = bias[0] if len(bias) == 1 and bias[0] else 1 if is_regression else classes
            name, (model, shape) = network, MODELS[network](sample, classes, device)
            loss = NLLLoss() if network != "table" else MSELoss() if is_regression else CrossEntropyLoss()
            model.initialize(seed)
        if self.weights is not None:
            self.weights.copy_into(model)
            classes = _outputs(model, shape, repr(self.weights.path))
            if record.table is not None and (
                is_regression == isinstance(loss, NLLLoss) or (is_regression and classes > 1)
            ):
                raise ValueError(
                    f"{self.weights.path!r}: got {classes} output(s) and {loss!r}, which do not fit its label"
                )
        return Network(model, loss, name, shape, classes)


def _inputs(network: str | Weights | None, weights: Weights) -> int | None:
    if isinstance(network, Weights):
        return math.prod(network.sample) if network.sample else None
    # gocunets JSON has positions for names.
    first = weights.shapes.get("fc1.weight") or next(iter(weights.shapes.values()), ())
    return math.prod(first[1:]) if network == "mlp" and len(first) > 1 else None


def _network_for(model: str | None, weights: Weights | None) -> str | Weights | None:
    if model == "table" and os.path.isfile(model):
        # An archive could have this name before the recipe did.
        with suppress(ValueError):
            if (described := Weights.of(model)).has_network and described.record.table is None:
                return described
    if model in MODELS:
        return model
    if model is not None:
        if not os.path.exists(model):
            raise ValueError(f"--model: got {model!r}, expected {', '.join(MODELS)} or the path of an archive")
        if not (described := Weights.of(model)).has_network:
            raise ValueError(f"--model: {model!r} describes no network, expected an archive; give weights alone as IN")
        return described
    if weights is None or weights.has_network:
        return weights
    return model_with(weights.shapes) or "mlp"


def _from_archive(path: str, device: Device) -> tuple[Layer, Loss]:
    with files.opened(path) as contents:
        model, loss = archive.build_network(contents, device)
    if not model.parameters():
        raise ValueError(f"{path!r}: got a network with no parameters, expected something to train")
    return model, loss


def _sample_for(wanted: Shape | None, sample: Shape, path: str, data: str) -> Shape:
    """Images may be flattened and rows folded, but one image is never read as another."""
    if wanted is None:
        return sample
    axes = [tuple(length for length in shape if length != 1) for shape in (wanted, sample)]
    if math.prod(wanted) != math.prod(sample) or (axes[0] != axes[1] and min(map(len, axes)) > 1):
        raise ValueError(f"{data!r}: got samples of shape {sample}, but the network in {path!r} takes {wanted}")
    return wanted


def _outputs(model: Layer, sample: Shape, owner: str) -> int:
    like = next(iter(model.parameters().values()))
    try:
        output = model.eval()(Matrix(np.zeros((1, *sample)), like.dtype, like.device))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{owner}: its network cannot take samples of shape {sample}: {error}") from None
    model.train()
    if output.ndim != 2:
        raise ValueError(f"{owner}: its network gives outputs of shape {output.shape[1:]}, expected one for each class")
    return int(output.shape[1])


def labels_for(outputs: int, labels: Sequence[str], owner: str, data: str) -> list[str]:
    """Classes that are numbers may stop short of the outputs."""
    numbers = list(map(str, range(outputs)))
    if len(labels) != outputs and list(labels) != numbers[: len(labels)]:
        raise ValueError(f"{data!r}: got {len(labels)} classes, but the network of {owner} has {outputs} outputs")
    return list(labels) if len(labels) == outputs else numbers
