"""Ctrl-C that waits until the work in hand is whole."""

from __future__ import annotations

import threading
from typing import Any, ClassVar

try:
    # The public module looks each handler up in an enumeration, which takes ten times as long as setting it.
    import _signal as signal  # type: ignore[import-not-found]
except ImportError:
    import signal

#: How many presses it takes to interrupt at once: the data source, a callback, and anything else.
AT_ONCE, WHEN_REPEATED, NEVER = 1, 2, 1 << 62


class Interrupts:
    """Ctrl-C takes effect at the end of the block. A long one, such as a run, can lower its `patience` in places."""

    #: The one whose handler is set.
    _active: ClassVar[list[Interrupts]] = []

    def __init__(self) -> None:
        self.patience = NEVER
        self.caught: list[Any] = []
        self._handler: Any = None

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is not threading.main_thread():
            return self
        # Setting a handler takes longer than a small step, so one that will wait anyway is left in place.
        if not (self._active and self._active[-1].patience == NEVER) and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._catch)
            self._active.append(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._handler is not None:
            self._active.pop()
            signal.signal(signal.SIGINT, self._handler)
            if kind is not KeyboardInterrupt:
                self.deliver()

    def _catch(self, *arguments: Any) -> None:
        self.caught.append(arguments)
        if len(self.caught) >= self.patience:
            self.deliver()

    def deliver(self) -> None:
        if self.caught:
            arguments = self.caught[0]
            self.caught.clear()
            self._handler(*arguments)
