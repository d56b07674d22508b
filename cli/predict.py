"""Give a trained model's answer for each row or image, as CSV: a class and its probability, or a value.

The data needs no labels, and columns with names may come in any order.
"""

from __future__ import annotations

import argparse
import os
import re
import sys

from ..formats.datasets import sources
from ..formats.io import atomic
from ..kernels.dtypes import Array
from ..train.recipes import predictions
from . import settings as options
from .models import report
from .reproducible import device_for

#: A spreadsheet would run such a cell as a formula. A signed number is harmless.
_FORMULA = re.compile(r"\s*(?![+-][0-9]+(\.[0-9]+)?\Z)[=+@-]|[\t\r]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an archive, or a safetensors, .npz or gocunets JSON file")
    parser.add_argument("-o", "--output", metavar="OUT", help="the CSV file to write (default: standard output)")
    options.add_reading_arguments(parser)


def _cell(label: str) -> str:
    text = "'" + label if _FORMULA.match(label) else label
    # A spreadsheet may split at any of these, whatever the file's own separator is.
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;\t"\r\n]', text) else text


def _text(prediction: Array, probability: Array | None) -> str:
    if probability is None:
        lines = ["prediction", *map(repr, prediction.tolist())]
    else:
        labels = prediction.tolist()
        cells = {label: _cell(str(label)) for label in set(labels)}
        lines = ["prediction,probability", *(f"{cells[x]},{p:.7g}" for x, p in zip(labels, probability.tolist()))]
    return "\n".join(lines) + "\n"


def run(arguments: argparse.Namespace) -> int:
    settings, out = options.fresh(options.given(arguments)), None if arguments.output == "-" else arguments.output
    device, data = device_for(arguments.device, settings.reproducible), sources.file_to_predict(settings.data, report)
    if out is not None and os.path.isfile(out):
        for what, path in (("the data", data), ("the model", arguments.file), ("the model", settings.model)):
            if path and os.path.exists(path) and os.path.samefile(out, path):
                raise ValueError(f"OUT: got {out!r}, which is {what}, expected another file")
    answers = predictions.run(arguments.file, data, settings.model, options.choices_of(vars(settings)), device, report)
    if out is None:
        sys.stdout.write(_text(*answers))
    else:
        atomic.write_bytes(out, _text(*answers).encode())
        report(f"Wrote {len(answers[0]):,} prediction(s) to {out!r}")
    return 0
