"""Verify a weight file, and show its metadata and the statistics of each tensor."""

from __future__ import annotations

import argparse
import json
import math
import sys
from typing import Any

from ..formats.weights.contents import OPTIMIZER, Contents
from ..formats.weights.summary import summary
from ..formats.weights.tensor import Tensor

_TEXTS, _NUMBERS = ("name", "dtype", "shape", "layout"), ("min", "max", "mean", "l1", "l2")
_LONGEST_VALUE = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint, a safetensors file or index, .npz or gocunets JSON")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from ..formats.weights import files

    with files.opened(arguments.file) as contents:
        contents.verify()
        report = _report(contents)
    if arguments.json:
        print(json.dumps(_strict(report), indent=2, allow_nan=False))
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print("\n".join(_lines(report)).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _row(name: str, tensor: Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape, "layout": tensor.layout, **summary(tensor)}


def _report(contents: Contents) -> dict[str, Any]:
    state: list[dict[str, Any]] = []

    def outline(value: Any, path: str) -> Any:
        """Each tensor joins the table, and leaves its name there in its place."""
        if isinstance(value, Tensor):
            state.append(_row(path, value))
            return path
        if isinstance(value, dict):
            return {key: outline(item, f"{path}/{key}") for key, item in value.items()}
        return [outline(item, f"{path}/{n}") for n, item in enumerate(value)] if isinstance(value, list) else value

    return {
        "format": contents.origin,
        "metadata": contents.metadata,
        "sections": {name: outline(section, name) for name, section in contents.sections.items()},
        "weights": [_row(name, tensor) for name, tensor in contents.weights.items()],
        "state": state,
    }


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _printable(text: str) -> str:
    """Text from a file must not reach the terminal as control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _pair(key: str, value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _printable(f"{key}: {text[:_LONGEST_VALUE]}" + "..." * (len(text) > _LONGEST_VALUE))


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else _printable(str(value))


def _lines(report: dict[str, Any]) -> list[str]:
    count = sum(math.prod(row["shape"]) for row in report["weights"])
    lines = [f"format: {report['format']}", f"weights: {count:,} values in {len(report['weights']):,} tensor(s)"]
    for name, section in report["sections"].items():
        if name == OPTIMIZER and isinstance(section, dict):
            section = {key: value for key, value in section.items() if key not in ("groups", "state")}
        lines.append(_pair(name, section))
    lines.append("metadata:" if report["metadata"] else "metadata: none")
    lines += [f"  {_pair(key, value)}" for key, value in report["metadata"].items()]

    rows = [*report["weights"], *report["state"]]
    columns = [key for key in (*_TEXTS, *_NUMBERS) if key != "layout" or any(row[key] for row in rows)]
    table = [columns, *([_cell(row[key]) for key in columns] for row in rows)]
    widths = [min(max(map(len, column)), _LONGEST_VALUE) for column in zip(*table)]
    aligners = [str.ljust if key in _TEXTS else str.rjust for key in columns]
    return [*lines, "", *("  ".join(a(cell, w) for a, cell, w in zip(aligners, row, widths)) for row in table)]
