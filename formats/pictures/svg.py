"""A line plot as SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 690, 40, 370
# Beyond this the span of an axis could overflow.
_LIMIT = 1e300


def _ticks(values: Sequence[float], least: float) -> list[float]:
    """Round numbers that cover the values, at least `least` apart."""
    low, high = min(values, default=0.0), max(values, default=1.0)
    rough = max((high - low) / 6, abs(high) * 1e-4, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [number * gap for number in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    # XML cannot hold control characters, even escaped.
    safe = html.escape("".join(letter if letter.isprintable() else " " for letter in text))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{safe}</text>'


def line_plot(points: Sequence[tuple[int, float]], title: str, x_name: str, y_name: str) -> str:
    xs, ys = [x for x, _ in points], [min(max(y, -_LIMIT), _LIMIT) for _, y in points]
    across, up = _ticks(xs, 1.0), _ticks(ys, 1 / _LIMIT if any(ys) else 1.0)

    def column(x: float) -> float:
        return _LEFT + (x - across[0]) / (across[-1] - across[0]) * (_RIGHT - _LEFT)

    def row(y: float) -> float:
        return _BOTTOM - (y - up[0]) / (up[-1] - up[0]) * (_BOTTOM - _TOP)

    grid = [f"M{column(x):.1f} {_TOP}V{_BOTTOM}" for x in across] + [f"M{_LEFT} {row(y):.1f}H{_RIGHT}" for y in up]
    line = " ".join(f"{column(x):.1f},{row(y):.1f}" for x, y in zip(xs, ys))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="{"".join(grid)}" stroke="#ddd"/>',
        f'<polyline points="{line}" fill="none" stroke="#1f5fa8" stroke-width="1.5" stroke-linejoin="round"/>',
        *([f'<circle cx="{column(xs[-1]):.1f}" cy="{row(ys[-1]):.1f}" r="3" fill="#1f5fa8"/>'] if points else []),
        _text((_LEFT + _RIGHT) / 2, _TOP - 16, title),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, x_name),
        _text(_LEFT - 8, _TOP - 16, y_name, "end"),
        *(_text(column(x), _BOTTOM + 18, f"{x:,.0f}") for x in across),
        *(_text(_LEFT - 8, row(y) + 4, f"{y:.5g}", "end") for y in up),
        "</svg>\n",
    ]
    return "\n".join(parts)
