"""The classifier that the command's files and `--model` stand for, and the data fitted to it."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..devices import Device
from ..formats.calls import load, read_weights
from ..formats.datasets import Dataset, read_for_model
from ..formats.weights import files
from ..kernels.layout import Shape
from ..matrix.matrix import Matrix
from ..nn import Layer, Loss, NLLLoss
from ..train import archive, recipes
from ..train.mpi.shutdown import rank_of_process
from ..train.recipes.batches import Examples
from .settings import Settings


@dataclass(frozen=True)
class Weights:
    """What a weight file says of itself."""

    path: str
    shapes: dict[str, Shape]
    metadata: dict[str, Any]
    labels: list[str] | None
    features: list[str] | None
    has_network: bool

    @classmethod
    def of(cls, path: str) -> Weights:
        with files.opened(path) as contents:
            facts = archive.facts_of(contents)
            return cls(
                path,
                {name: tensor.shape for name, tensor in contents.weights.items()},
                contents.metadata,
                _names((facts and facts.labels) or contents.metadata.get("labels")),
                _names(contents.metadata.get("features")),
                archive.has_network(contents),
            )

    def copy_into(self, model: Layer) -> None:
        if self.shapes == {name: array.shape for name, array in model.state_dict().items()}:
            # This converts: an average of weights is often float64.
            model.load_state_dict(read_weights(self.path))
        else:
            load(self.path, model)


@dataclass(frozen=True)
class Task:
    model: Layer
    loss: Loss
    #: A recipe, or the archive that described the network.
    name: str
    labels: list[str]
    #: As they are recorded, where the data or the weights name them.
    features: list[str] | None
    train: Examples
    test: Examples


def _names(value: Any) -> list[str] | None:
    return list(map(str, value)) if isinstance(value, list) else None


def report(text: str) -> None:
    if sys.stderr is not None and not rank_of_process():
        # A closed pipe is no reason to lose a run.
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)


def prepare(settings: Settings, path: str | None, device: Device) -> Task:
    """The model has the weights in `path`, or else those of `--model`'s archive, or else fresh ones."""
    weights = None if path is None else Weights.of(path)
    network = _network_for(settings.model, weights)
    described = [file for file in (weights, network) if isinstance(file, Weights)]
    labels = next((file.labels for file in described if file.labels), None)
    features = described[0].features if described else None
    dataset, features = read_for_model(settings.data, settings.label_column, settings.holdout, labels, features, report)
    sample, loss = dataset.train_x.shape[1:], NLLLoss()
    if isinstance(network, Weights):
        name, (model, loss, shape) = os.path.realpath(network.path), _build(network.path, device)
        shape = _sample_for(shape, sample, network.path, settings.data)
    else:
        # A client's data may lack the last classes of the shared model.
        bias = weights.shapes.get(f"{recipes.LAYERS[network][-1]}.bias", ()) if weights else ()
        classes = bias[0] if len(bias) == 1 and bias[0] else len(dataset.labels)
        name, (model, shape) = network, recipes.MODELS[network](sample, classes, device)
        model.initialize(settings.seed)
    if described:
        described[0].copy_into(model)
        owner = repr(described[0].path)
        if isinstance(divisor := described[0].metadata.get("divisor"), float) and divisor != dataset.divisor:
            # The values decide whether they are pixels, so one fraction or 256 in another file changes the scale.
            report(
                f"warning: {owner} was trained on values divided by {divisor:g}, and those of {settings.data!r} are "
                f"divided by {dataset.divisor:g}; check that both end on one scale"
            )
        dataset = replace(dataset, labels=_labels_for(_outputs(model, shape, owner), dataset, owner, settings.data))
    train, test = (
        Examples(x.reshape(-1, *shape), y, dataset.divisor)
        for x, y in ((dataset.train_x, dataset.train_y), (dataset.test_x, dataset.test_y))
    )
    return Task(model, loss, name, list(dataset.labels), features, train, test)


def _network_for(model: str | None, weights: Weights | None) -> str | Weights:
    if model in recipes.MODELS:
        return model
    if model is not None:
        if not os.path.exists(model):
            raise ValueError(f"--model: got {model!r}, expected {', '.join(recipes.MODELS)} or the path of an archive")
        if not (described := Weights.of(model)).has_network:
            raise ValueError(f"--model: {model!r} describes no network, expected an archive; give weights alone as IN")
        return described
    if weights is not None and weights.has_network:
        return weights
    return (weights and recipes.model_with(weights.shapes)) or "mlp"


def _build(path: str, device: Device) -> tuple[Layer, NLLLoss, Shape | None]:
    with files.opened(path) as contents:
        (model, loss), facts = archive.build_network(contents, device), archive.facts_of(contents)
    if not isinstance(loss, NLLLoss):
        raise ValueError(f"{path!r}: got a network with {loss!r}, expected a classifier: NLLLoss or CrossEntropyLoss")
    if not model.parameters():
        raise ValueError(f"{path!r}: got a network with no parameters, expected something to train")
    return model, loss, facts.input_shape if facts else None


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


def _labels_for(outputs: int, dataset: Dataset, owner: str, data: str) -> tuple[str, ...]:
    numbers, count = tuple(map(str, range(outputs))), len(dataset.labels)
    if count != outputs and dataset.labels != numbers[:count]:
        raise ValueError(f"{data!r}: got {count} classes, but the network of {owner} has {outputs} outputs")
    return dataset.labels if count == outputs else numbers
