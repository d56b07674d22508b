"""Draws the README's chart from the tables in docs/benchmarks.md: `python -m benchmarks.chart`."""

from __future__ import annotations

import math
import re
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parent.parent / "docs"
_SERIES = {"JAX, jitted": "#1f6fb2", "PyTorch, the faster of eager and compiled": "#d9822b"}
_TICKS = (0.5, 1, 2, 5, 10, 20, 50)
_LEFT, _RIGHT, _TOP, _ROW, _BAR = 250, 730, 64, 36, 13

#: A label, the section of the page, and how the first cell of the row starts.
_BARS = {
    "Logistic regression, a step": ("Whole steps", "Logistic"),
    "MLP, a step": ("Whole steps", "MLP"),
    "SIREN, a step": ("Whole steps", "SIREN"),
    "Transformer, a step": ("Whole steps", "Transformer"),
    "Matrix factors, a step": ("Whole steps", "Matrix factors"),
    "A small CNN, an epoch": ("Convolutional", "`cnn`"),
    "ResNet-18, inference on 8 images": ("Convolutional", "ResNet-18, 8"),
    "An ODE's gradient, 1,000 steps": ("Loops", "Lotka"),
}


def figures(page: str, section: str, row: str) -> list[str]:
    """A row's ratios as the page prints them, without their x: JAX's, and the least of PyTorch's if it has any."""
    lines = page.split(f"\n## {section}")[1].split("\n## ")[0].splitlines()
    cells = next(line for line in lines if line.startswith(f"| {row}")).split("|")[2:]
    jax, *torch = (found[1] for cell in cells if (found := re.match(r" \**([\d.]+)x", cell)))
    return [jax, *sorted(torch, key=float)[:1]]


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
        _text(16, 24, "How many times as fast as its peers, on two cores of an AMD Zen 3", more=' font-weight="bold"'),
    ]
    for number, (name, colour) in enumerate(_SERIES.items()):
        parts += [f'<rect x="{_LEFT + 140 * number}" y="36" width="12" height="12" fill="{colour}"/>']
        parts += [_text(_LEFT + 140 * number + 18, 47, name)]
    for tick in _TICKS:
        parts += [f'<path d="M{_x(tick):g} {_TOP - 6}V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"/>']
        parts += [_text(_x(tick), bottom + 18, f"{tick:g}x", "middle")]
    for number, (label, place_on_page) in enumerate(_BARS.items()):
        parts += [_text(16, _TOP + _ROW * number + _BAR + 5, label)]
        for place, (ratio, colour) in enumerate(zip(figures(page, *place_on_page), _SERIES.values())):
            y = _TOP + _ROW * number + (_BAR + 1) * place
            start, end = sorted((_x(1), _x(float(ratio))))
            parts += [f'<rect x="{start:g}" y="{y}" width="{end - start:.1f}" height="{_BAR}" fill="{colour}"/>']
            parts += [_text(end + 5, y + _BAR - 2, f"{ratio}x", more=' font-size="12"')]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "benchmarks.md").read_text(encoding="utf-8")), encoding="utf-8")
