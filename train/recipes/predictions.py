"""Running a trained file on new data."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...devices import Device
from ...formats.datasets.choices import Choices
from ...formats.datasets.classes import is_whole
from ...formats.datasets.samples import Report
from ...formats.datasets.unlabelled import read_inputs
from ...kernels.dtypes import FLOAT32, FLOAT64, Array
from ...matrix.functions import softmax
from ...nn import NLLLoss
from .batches import Examples
from .epochs import outputs_of
from .networks import REGRESSION_LOSSES, Blueprint, labels_for


def _as_array(labels: list[str]) -> Array:
    """Whole numbers stay numbers, so that they can be compared with a column of labels."""
    are_numbers = all(is_whole(label) and str(int(label)) == label for label in labels)
    return np.array(list(map(int, labels)), np.int64) if are_numbers else np.array(labels)


def run(
    file: str, data: Any, model: str | None, choices: Choices, device: Device, report: Report
) -> tuple[Array, Array | None]:
    """Each row's class and its probability, or its value and None."""
    blueprint = Blueprint.of(model, file)
    record = blueprint.record
    x, divisor, name = read_inputs(data, choices, record, report)
    examples = Examples(x, x[:0], divisor, record.table)
    if record.inputs not in (None, math.prod(examples.sample)):
        raise ValueError(
            f"{name}: got {len(x):,} sample(s) of shape {examples.sample}, expected {record.inputs:,} values "
            f"in each for {file!r}"
        )
    # Weights that have only positions for names end with the last layer's bias.
    last = [(), *(blueprint.weights.shapes.values() if blueprint.weights else ())][-1]
    network = blueprint.build(examples.sample, math.prod(last) or 1, record, 0, device, name)
    is_classifier = isinstance(network.loss, NLLLoss)
    if not (is_classifier or (isinstance(network.loss, REGRESSION_LOSSES) and network.outputs == 1)):
        raise ValueError(
            f"{file!r}: got a network with {network.loss!r} and {network.outputs} output(s), expected NLLLoss or "
            "CrossEntropyLoss, or one output with MSELoss, L1Loss or HuberLoss"
        )
    record.check_scale(x, divisor, repr(file), name, report)
    if record.table is None:
        examples = replace(examples, x=x.reshape(-1, *network.sample))

    # For a classifier, the best class's probability.
    values, best = np.empty(len(x), np.float64), np.empty(len(x), np.int64)
    for rows, output in outputs_of(network.model, examples):
        if is_classifier:
            best[rows] = output.numpy().argmax(axis=1)
            output = softmax(output if output.dtype == FLOAT64 else output.astype(FLOAT32), axis=1)
        values[rows] = output.numpy().max(axis=1)
    if (wrong := np.flatnonzero(~np.isfinite(values))).size:
        raise ValueError(
            f"{file!r}: got the output {values[wrong[0]]} for row {wrong[0] + 1:,} of {name}, expected a finite one; "
            "check that row, and see `tercet inspect`"
        )
    if is_classifier:
        if not record.labels:
            report(f"{file!r} does not name its classes, so they are numbered from 0")
        labels = labels_for(network.outputs, record.labels or (), repr(file), file)
        return _as_array(labels)[best], values.astype(np.float32)
    return (values if record.quantity is None else record.quantity.restored(values)), None
