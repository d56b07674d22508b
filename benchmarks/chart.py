"""Draws the README's chart from the tables in docs/benchmarks.md: `python -m benchmarks.chart`."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parent.parent / "docs"
_SERIES = {"Two CPU cores": "#1f6fb2", "NVIDIA H100": "#d9822b"}
_TICKS = (0.5, 1, 2, 5, 10, 20, 50)
_LEFT, _RIGHT, _TOP, _ROW, _BAR = 290, 730, 64, 36, 13


class Cell(NamedTuple):
    section: str
    #: How the row's first cell starts.
    row: str
    #: Among the rows that start so, and among the ratios in that row, counted from 0.
    table: int = 0
    ratio: int = 0


#: A label, and where its figure stands for each series.
_BARS = {
    "Adam step, 1,000 tensors": (Cell("Adam", "1,000 tensors"), Cell("Adam", "1,000 tensors", 1)),
    "Adam step, 6 tensors": (Cell("Adam", "6 tensors"), Cell("Adam", "6 tensors", 2)),
    "Adam step, GPT-2's 124M values": (Cell("Adam", "GPT-2"), Cell("Adam", "124M")),
    "The same, all in bfloat16": (Cell("Low precision", "All bfloat16"), Cell("Low precision", "All bfloat16", 0, 2)),
    "The same, with 8-bit state": (Cell("Low precision", "8-bit"), Cell("Low precision", "8-bit", 0, 2)),
    "Drop-in AdamW, 1,000 tensors": (Cell("The PyTorch", "`step`, 1,000"), Cell("The PyTorch", "`step`, 1,000", 0, 2)),
    "An epoch of a small mlp": (Cell("Training", "`mlp`, Adam"), Cell("Training", "`mlp`, Adam", 0, -1)),
    "An epoch of a small cnn": (Cell("Training", "`cnn`, Adam"), Cell("Training", "`cnn`, Adam", 0, -1)),
}


def figure(page: str, cell: Cell) -> str:
    """A ratio as the page prints it, without its x."""
    section = page.split(f"\n## {cell.section}")[1].split("\n## ")[0]
    row = [line for line in section.splitlines() if line.startswith(f"| {cell.row}")][cell.table]
    ratios = [re.match(r" \**([\d.]+)x", text) for text in row.split("|")[2:]]
    return [found[1] for found in ratios if found][cell.ratio]


def _x(ratio: float) -> float:
    return round(
        _LEFT + (_RIGHT - _LEFT) * math.log(ratio / _TICKS[0] * 1.5) / math.log(_TICKS[-1] / _TICKS[0] * 1.5), 1
    )


def _text(x: float, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def draw(page: str) -> str:
    bottom = _TOP + _ROW * len(_BARS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 30}" font-family="sans-serif" '
        f'font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(16, 24, "How many times as fast as PyTorch with its fused optimizers", more=' font-weight="bold"'),
    ]
    for number, (name, colour) in enumerate(_SERIES.items()):
        parts += [f'<rect x="{_LEFT + 140 * number}" y="36" width="12" height="12" fill="{colour}"/>']
        parts += [_text(_LEFT + 140 * number + 18, 47, name)]
    for tick in _TICKS:
        parts += [f'<path d="M{_x(tick):g} {_TOP - 6}V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"/>']
        parts += [_text(_x(tick), bottom + 18, f"{tick:g}x", "middle")]
    for number, (label, cells) in enumerate(_BARS.items()):
        parts += [_text(16, _TOP + _ROW * number + _BAR + 5, label)]
        for place, (cell, colour) in enumerate(zip(cells, _SERIES.values())):
            ratio, y = figure(page, cell), _TOP + _ROW * number + (_BAR + 1) * place
            start, end = sorted((_x(1), _x(float(ratio))))
            parts += [f'<rect x="{start:g}" y="{y}" width="{end - start:.1f}" height="{_BAR}" fill="{colour}"/>']
            parts += [_text(end + 5, y + _BAR - 2, f"{ratio}x", more=' font-size="12"')]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "benchmarks.md").read_text(encoding="utf-8")), encoding="utf-8")
