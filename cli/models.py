"""The model that the command's files and `--model` stand for, and the data fitted to it."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass, replace

from ..devices import Device
from ..formats.datasets.labelled import Kind, read_labelled
from ..formats.datasets.record import Record
from ..formats.datasets.seen import Split
from ..nn import Layer, Loss, NLLLoss
from ..train.mpi.shutdown import rank_of_process
from ..train.recipes.batches import Examples
from ..train.recipes.epochs import RegressionScore, Score, baseline
from ..train.recipes.networks import Blueprint, labels_for
from .settings import Settings, choices_of


@dataclass(frozen=True)
class Task:
    model: Layer
    loss: Loss
    #: A recipe, or the archive that described the network.
    name: str
    #: None for a regression.
    labels: list[str] | None
    record: Record
    train: Examples
    #: Every row, where none is held out.
    test: Examples

    def report_baseline(self, score: Score | RegressionScore) -> None:
        if self.record.layout is not None:
            report(baseline(score, self.train, self.test, self.labels or ()))


def report(text: str) -> None:
    if sys.stderr is not None and not rank_of_process():
        # A closed pipe is no reason to lose a run.
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)


def _kind(blueprint: Blueprint) -> Kind:
    if blueprint.network is None:
        return "either"
    return "table" if blueprint.network == "table" or blueprint.record.table else "numbers"


def _check_scale(trained: Record, test: Examples, owner: str, data: str) -> None:
    if trained.divisor not in (None, test.divisor):
        # The values decide whether they are pixels, so one fraction or 256 in another file changes the scale.
        report(
            f"warning: {owner} was trained on values divided by {trained.divisor:g}, and those of {data!r} are "
            f"divided by {test.divisor:g}; check that both end on one scale"
        )
    else:
        trained.check_scale(test.x, test.divisor, owner, repr(data), report)


def _check_split(earlier: Split, split: Split, scored: int, owner: str, data: str, only_scores: bool) -> None:
    if why := earlier.leak(split, scored):
        report(f"warning: {data!r} {why}, so the score is too high: it counts rows that {owner} was trained on")
    elif only_scores and split.held_out and split.any_order != earlier.any_order:
        report(
            f"Note: {data!r} is not the file that {owner} was trained on; any rows from that file may be among "
            "those scored, and if there are none, --holdout 1 scores every row"
        )


def prepare(settings: Settings, path: str | None, device: Device, *, only_scores: bool = False) -> Task:
    """The model has the weights in `path`, or else those of `--model`'s archive, or else fresh ones."""
    blueprint, data = Blueprint.of(settings.model, path), settings.data
    trained, choices = blueprint.record, choices_of(vars(settings))
    if trained.table and trained.layout and choices.label == trained.label_column:
        # A table's label is found by its name, which also holds when the columns have moved.
        choices = replace(choices, label=None)
    found = read_labelled(data, choices, settings.holdout, trained, _kind(blueprint), report, only_scores=only_scores)
    dataset, record = found.dataset, found.summarised()
    train = Examples(dataset.train_x, dataset.train_y, dataset.divisor, record.table)
    test = replace(train, x=dataset.test_x, y=dataset.test_y) if len(dataset.test_y) else train
    model, loss, name, sample, outputs = blueprint.build(
        train.sample, len(dataset.labels), record, settings.seed, device, data
    )
    if record.table is None and not isinstance(loss, NLLLoss):
        raise ValueError(f"{name!r}: got a network with {loss!r}, expected a classifier: NLLLoss or CrossEntropyLoss")
    labels = list(dataset.labels) or None
    if blueprint.weights is not None:
        owner = repr(blueprint.weights.path)
        labels = labels and labels_for(outputs, labels, owner, data)
        earlier, split = trained.split, None if found.held is None else record.split
        if not (earlier and split and earlier.any_order == split.any_order):
            _check_scale(trained, test, owner, data)
        if earlier and split:
            _check_split(earlier, split, len(test.y), owner, data, only_scores)
    if blueprint.network is None and record.layout and not record.table and len(sample) == 1 and train.divisor == 1:
        report(
            "Note: mlp takes numbers as they are, and any label as a class; "
            "--model table standardises them, uses categories and can predict a quantity"
        )
    if record.table is None:
        train, test = (replace(examples, x=examples.x.reshape(-1, *sample)) for examples in (train, test))
    return Task(model, loss, name, labels, record, train, test)
