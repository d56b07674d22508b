"""Callbacks that report on a run: a progress bar, a CSV log and a loss plot. Of several ranks, only rank 0 does."""

from __future__ import annotations

import math
import os
import shutil
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from ...devices.runtime.checks import check_count
from ...matrix.matrix import Matrix
from ..state import State
from .control import check_path
from .loss_reader import LossReader

if TYPE_CHECKING:
    from ..session import TrainingSession

#: Seconds between redraws on a terminal, between writes of a log, and between lines or plots in a file.
_REDRAW, _FLUSH, _SELDOM = 0.1, 1.0, 10.0
_BAR = 20
_HEADER = b"step,loss,seconds"
_POINTS = 1024


class ProgressBar:
    """Shows a run's steps, out of `total` where that is known, on standard error or another stream.

    A terminal gets one line that is redrawn. Anything else gets a line every ten seconds and one at the end.
    """

    def __init__(self, total: int | None = None, *, label: str = "", stream: TextIO | None = None) -> None:
        self.total = None if total is None else check_count(total, "total", 1)
        self.label, self._stream = str(label), stream
        self._first: int | None = None
        self._began = self._due = 0.0
        self._width = 0

    def __call__(self, session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        if session.rank:
            return
        now, has_ended = time.monotonic(), state is not State.STEP_COMPLETED
        if self._first is not None and now < self._due and not has_ended:
            return
        if is_first := self._first is None:
            self._first, self._began, self._width = step - (loss is not None), now, 0
        text = self._text(step - (self._first or 0), loss, now - self._began, state)
        self._first, self._due = None if has_ended else self._first, now + _SELDOM
        stream = self._stream or sys.stderr
        # A closed pipe is no reason to lose a run.
        with suppress(OSError, ValueError):
            if stream is not None and stream.isatty():
                text, self._due = text[: shutil.get_terminal_size().columns - 1], now + _REDRAW
                print("\r" + text.ljust(self._width), end="\n" * has_ended, file=stream, flush=True)
                self._width = len(text)
            elif stream is not None and (has_ended or not is_first):
                print(text, file=stream, flush=True)

    def _text(self, done: int, loss: Matrix | None, seconds: float, state: State) -> str:
        parts = [f"step {done}"]
        if self.total is not None:
            parts = [f"[{'#' * (_BAR * min(done, self.total) // self.total):<{_BAR}}] {done}/{self.total}"]
        if loss is not None:
            parts.append(f"loss {loss.item():.4g}")
        if done > 1 and seconds > 0:
            # The clock starts after the first step, which may have compiled kernels.
            parts.append(f"{(rate := (done - 1) / seconds):.{0 if rate >= 100 else 2}f} steps/s")
            if self.total is not None and done < self.total and state is State.STEP_COMPLETED:
                parts.append(f"{(self.total - done) / rate:.0f} s left")
        if state is not State.STEP_COMPLETED:
            parts.append(str(state))
        return f"{self.label} {', '.join(parts)}".lstrip()


class CsvLog:
    """Writes a row for each step: its number, its loss, and the seconds since this log's first step.

    A resumed run keeps the rows before its first step and replaces the rest, so each step appears once.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = check_path(path)
        if os.path.isfile(self.path):
            with open(self.path, "rb") as file:
                if (head := file.readline(80).rstrip()) not in (b"", _HEADER):
                    raise ValueError(f"{self.path}: it starts with {head!r}, expected a new file or an earlier log")
        self._reader = LossReader()
        self._rows: list[str] = []
        self._last: int | None = None
        self._began = self._due = 0.0

    def __call__(self, session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        if session.rank:
            return
        now = time.monotonic()
        for number, value in self._reader.read(session, state, loss, step):
            if self._last != number - 1:
                self._began = now if self._last is None else self._began
                self._cut_before(number)
            self._last = number
            self._rows.append(f"{number},{value!r},{now - self._began:.3f}\n")
        if self._rows and (now >= self._due or state is not State.STEP_COMPLETED):
            self._flush()
            self._due = now + _FLUSH

    def _flush(self) -> None:
        rows, self._rows = self._rows, []
        with open(self.path, "ab") as file:
            file.write("".join(rows).encode())

    def _cut_before(self, step: int) -> None:
        end = 0
        if os.path.isfile(self.path):
            with open(self.path, "r+b") as file:
                for line in file:
                    number = line.partition(b",")[0]
                    # A kill may have left half a row.
                    if not line.endswith(b"\n") or (end and not (number.isdigit() and int(number) < step)):
                        break
                    end += len(line)
                file.truncate(end)
        self._rows = [] if end else [f"{_HEADER.decode()}\n"]


class LossPlot:
    """Draws the loss as an SVG file, every ten seconds and at the end of a run. Long runs show means of steps."""

    def __init__(self, path: str | os.PathLike[str], *, title: str = "Training loss") -> None:
        self.path, self.title = check_path(path), str(title)
        if not self.path.lower().endswith(".svg"):
            raise ValueError(f"path: got {self.path!r}, expected a name that ends in .svg")
        self._reader = LossReader()
        #: For each point: its last step, the mean of its losses, and their count.
        self._points: list[tuple[int, float, int]] = []
        self._span = 1
        self._due = time.monotonic() + _SELDOM

    def __call__(self, session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        if session.rank:
            return
        for number, value in self._reader.read(session, state, loss, step):
            if math.isfinite(value):
                self._add(number, value)
        if state is not State.STEP_COMPLETED or time.monotonic() >= self._due:
            from ...formats.io import atomic
            from ...formats.pictures import svg

            text = svg.line_plot([point[:2] for point in self._points], self.title, "step", "loss")
            atomic.write_bytes(self.path, text.encode())
            self._due = time.monotonic() + _SELDOM

    def _add(self, step: int, value: float) -> None:
        points = self._points
        # After a load the steps go back.
        while points and points[-1][0] >= step:
            points.pop()
        if points and points[-1][2] < self._span:
            points[-1] = _merged(points[-1], (step, value, 1))
            return
        if len(points) == _POINTS:
            points[:], self._span = map(_merged, points[::2], points[1::2]), 2 * self._span
        points.append((step, value, 1))


def _merged(a: tuple[int, float, int], b: tuple[int, float, int]) -> tuple[int, float, int]:
    count = a[2] + b[2]
    return b[0], a[1] * (a[2] / count) + b[1] * (b[2] / count), count
