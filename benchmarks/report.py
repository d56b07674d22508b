"""The description of the machine, and the table."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Sequence
from contextlib import suppress

import tercet
from tercet.devices.backends.cpu import processor

from .harness import Bench, Row

_PACKAGES = ("numpy", "torch", "jax", "optax", "tinygrad", "pyopencl", "cupy", "cupy-cuda12x", "cupy-cuda13x")
_LINE = "{:<12} {:<34} {:>11} {:>7} {:>8} {:>14}  {:<8} {}"
HEADER = _LINE.format("workload", "subject", "median", "spread", "ratio", "target", "verdict", "").rstrip()


def describe(bench: Bench) -> dict[str, str]:
    versions = [f"tercet {tercet.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return {
        "device": f"{bench.device} ({bench.device.info.description})",
        "host": f"{processor.identity()[0]}, {tercet.get_num_threads()} thread(s), {platform.platform()}",
        "versions": ", ".join(versions),
        "method": f"medians of {bench.rounds} interleaved round(s); ratio = a subject's time / Tercet's; "
        f"spread = interquartile range",
    }


def _amount(value: float, unit: str) -> str:
    if unit == "x":
        return f"{value:.2f}x"
    if unit == "points":
        return f"{value:.1f} pt"
    if unit == "B":
        return f"{value:,.2f} B" if value < 100 else f"{value:,.0f} B"
    scale, name = (1e6, "us") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.{1 if value * scale >= 100 else 2}f} {name}"


def lines(workload: str, rows: Sequence[Row]) -> list[str]:
    result: list[str] = []
    for row in rows:
        if row.least_ratio is not None:
            target = f">= {row.least_ratio:g}x"
        else:
            target = "" if row.most is None else f"<= {_amount(row.most, row.unit)}"
        cells = (
            "" if result else workload,
            row.subject,
            "-" if row.value is None else _amount(row.value, row.unit),
            f"{(row.quartiles[1] - row.quartiles[0]) / row.value:.0%}" if row.quartiles and row.value else "",
            "" if row.ratio is None else _amount(row.ratio, "x"),
            target,
            {True: "met", False: "MISSED", None: "untested" if target else ""}[row.met],
            row.note,
        )
        result.append(_LINE.format(*cells).rstrip())
    return result
