"""A line on the terminal while the compiler keeps a program waiting."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress

PATIENCE_SECONDS = 2.0
#: Builds with shorter gaps between them are one wait.
_GAP_SECONDS, _TICK_SECONDS = 1.0, 0.25


def is_shown() -> bool:
    with suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


class _Line:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        #: Builds that have yet to start.
        self.waiting: Sized = ()
        self._running = self._done = self._width = 0
        self._began = self._ended = -_GAP_SECONDS

    def enter(self) -> None:
        with self.lock:
            if not self._running and time.monotonic() - self._ended > _GAP_SECONDS:
                self._began, self._done = time.monotonic(), 0
            self._running += 1
        self.draw()

    def draw(self) -> None:
        with self.lock:
            if self._running and (seconds := time.monotonic() - self._began) > PATIENCE_SECONDS:
                left = f", {len(self.waiting) + self._running} left" if self.waiting else ""
                text = f"tercet: compiling kernels, which are then cached: {self._done} done{left}, {seconds:.0f} s"
                self._write(text)

    def leave(self) -> None:
        """The line goes as soon as the program goes on, since that may print."""
        with self.lock:
            self._running, self._done, self._ended = self._running - 1, self._done + 1, time.monotonic()
            if self._width and not self._running:
                self._write("")

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            print(f"\r{text.ljust(self._width)}\r", end="", file=sys.stderr, flush=True)
        self._width = len(text)


_line = _Line()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_line.__init__)  # type: ignore[misc]


@contextmanager
def expecting(builds: Sized) -> Iterator[None]:
    """Around work on a queue of builds."""
    try:
        _line.waiting = builds
        yield
    finally:
        _line.waiting = ()


@contextmanager
def compiling() -> Iterator[None]:
    """Around one run of a compiler."""
    if not is_shown():
        yield
        return
    has_ended = threading.Event()

    def tick() -> None:
        while not has_ended.wait(_TICK_SECONDS):
            _line.draw()

    try:
        _line.enter()
        with suppress(RuntimeError):
            threading.Thread(target=tick, name="tercet-progress", daemon=True).start()
        yield
    finally:
        has_ended.set()
        _line.leave()
