"""Average models, weighted by the examples that each was trained on.

`tercet train` records that count. If no file has one, all weigh the same. Optimizer state is left out, and OUT can be
IN for the next round of `tercet train`.
"""

from __future__ import annotations

import argparse
import glob
import os
import sys
from collections import Counter

from .models import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a checkpoint, safetensors file or index, .npz or JSON"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="a checkpoint, unless it ends in .npz or .json"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--weights", metavar="W,W,...", help="a number for each file, in place of its count")
    choice.add_argument("--plain", action="store_true", help="weigh all files the same, whatever their counts")


def run(arguments: argparse.Namespace) -> int:
    from ..formats.weights import averaging

    paths, out = [path for word in arguments.files for path in _expanded(word)], arguments.output
    if not out:
        raise ValueError("OUT: got '', expected the path of a file")
    weights, how = ([1.0] * len(paths), "equally") if arguments.plain else (None, "equally, as none has a count")
    if arguments.weights is not None:
        weights, how = averaging.checked_weights(_numbers(arguments.weights), len(paths), "--weights"), "as given"
    # Both are allowed, but a wildcard does either by accident.
    places = Counter(map(os.path.realpath, paths))
    notes = [f"{place!r} was given {times} times, and counts as often" for place, times in places.items() if times > 1]
    if os.path.realpath(out) in places:
        notes.append(f"{out!r} was one of the files, and is part of the average")

    summary = averaging.average(paths, out, weights)
    if summary.examples:
        how = f"by their {summary.examples:,} examples"
    if summary.had_optimizer:
        notes.append("optimizer state is not averaged, and is left out")
    report("; ".join([f"Averaged {len(paths):,} file(s) into {out!r}, weighted {how}", *notes]))
    return 0


def _expanded(word: str) -> list[str]:
    """Windows' shells leave wildcards to the program. No name there has * or ?, but one may have brackets."""
    return (sys.platform == "win32" and sorted(glob.glob(word.replace("[", "[[]")))) or [word]


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"--weights: got {text!r}, expected numbers with commas between them, such as 3,1") from None
