"""Give a model's loss and accuracy, or a regression's r2, on the test set, with dropout off.

Of data that has no test set, the share that training held out is scored; --holdout 1 scores every row.
"""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import replace

from ..train.recipes.epochs import evaluate
from ..train.recipes.networks import Weights
from . import settings as options
from .models import prepare
from .reproducible import device_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an archive, or a safetensors, .npz or gocunets JSON file")
    options.add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    scores_all = arguments.holdout == 1
    chosen = options.given(argparse.Namespace(**vars(arguments) | ({"holdout": None} if scores_all else {})))
    # Holding out another share than the training did would put training examples into the test set.
    settings = options.fresh(options.of_data(Weights.of(arguments.file).metadata, arguments.file) | chosen)
    settings = replace(settings, holdout=0.0) if scores_all else settings
    task = prepare(settings, arguments.file, device_for(arguments.device, settings.reproducible), only_scores=True)
    score = evaluate(task.model, task.loss, task.test)
    if not math.isfinite(score.loss):
        raise ValueError(f"{arguments.file!r}: got the loss {score.loss}, expected a finite one; see `tercet inspect`")
    task.report_baseline(score)
    print(json.dumps(score._asdict()) if arguments.json else score)
    return 0
