"""Signal handlers that wait until the work in hand is whole.

Python runs a handler between any two lines, and a handler may raise: Ctrl-C's does, and so does one that calls
`sys.exit` on SIGTERM. Blocking the signals would not help, since any other thread can receive them for the process.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, ClassVar

try:
    # The public module looks each handler up in an enumeration, which takes ten times as long as setting it.
    import _signal as signal  # type: ignore[import-not-found]
except ImportError:
    import signal

#: How many presses of Ctrl-C it takes to interrupt at once: the data source, a callback, and anything else.
#: SIGTERM waits as a first press does, however often it comes. Other signals wait only with NEVER, so that a user's
#: code can still be timed out by an alarm.
AT_ONCE, WHEN_REPEATED, NEVER = 1, 2, 1 << 62

_SIGNALS = sorted(signal.valid_signals())


class Interrupts:
    """Handlers run at the end of the block. A long one, such as a run, can lower its `patience` in places."""

    #: The blocks that have taken the handlers' places, the innermost last.
    _active: ClassVar[list[Interrupts]] = []
    #: The handlers of all signals at the last scan, and the numbers of those that are Python functions.
    _last_scan: ClassVar[tuple[list[Any], list[int]]] = [], []

    def __init__(self) -> None:
        self.patience = NEVER
        #: The call of its handler, for each signal that waits.
        self.caught: dict[int, Callable[[], object]] = {}
        self._presses = 0
        self._covered: set[int] = set()
        self._is_open = False

    def __enter__(self) -> Interrupts:
        # Setting handlers takes longer than a small step, so ones that will wait anyway are left in place.
        if threading.current_thread() is threading.main_thread() and not (
            self._active and self._active[-1].patience == NEVER
        ):
            try:
                self._is_open = True
                self._active.append(self)
                self.cover_handlers()
            except BaseException:
                # A handler that was not covered yet has raised.
                self.__exit__(None)
                raise
        return self

    def cover_handlers(self) -> None:
        """Stand in for each Python handler. A long block calls this again, since a user's code may set new ones."""
        if not self._is_open:
            return
        found = list(map(signal.getsignal, _SIGNALS))
        seen, numbers = Interrupts._last_scan
        if found != seen:
            Interrupts._last_scan = _, numbers = found, list(compress(_SIGNALS, map(callable, found)))
        for number in numbers:
            if not self._is_stand_in(handler := signal.getsignal(number)):
                self._covered.add(number)
                signal.signal(number, partial(_catch, self, handler))

    def _is_stand_in(self, handler: Any) -> bool:
        return type(handler) is partial and handler.func is _catch and handler.args[0] is self

    def __exit__(self, kind: Any, *_: object) -> None:
        if not self._is_open:
            return
        self.patience = NEVER
        if self in self._active:
            self._active.remove(self)
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self.caught.pop(signal.SIGINT, None)
        try:
            self._restore_handlers()
        finally:
            self._is_open = False
            self.deliver()

    def _restore_handlers(self) -> None:
        try:
            for number in self._covered:
                # A handler that was set inside the block stays.
                if self._is_stand_in(handler := signal.getsignal(number)):
                    signal.signal(number, handler.args[1])
        except BaseException:
            # A handler that was already back has raised.
            self._restore_handlers()
            raise

    @classmethod
    def stop_waiting(cls) -> None:
        """For a wait that may never end: let all signals but Ctrl-C through, so that an alarm can still end it."""
        if cls._active and threading.current_thread() is threading.main_thread():
            caught = cls._active[-1].caught
            for number in caught.keys() - {signal.SIGINT}:
                caught.pop(number)()

    def deliver(self) -> None:
        """Run the handler of each signal that waits, once, even if another raises."""
        if self.caught:
            self._presses = 0
            try:
                self.caught.pop(next(iter(self.caught)))()
            finally:
                self.deliver()


def _catch(block: Interrupts, handler: Callable[[int, Any], object], number: int, frame: Any) -> None:
    waits = number == signal.SIGINT or block.patience > (AT_ONCE if number == signal.SIGTERM else WHEN_REPEATED)
    if not (block._is_open and waits):
        handler(number, frame)
        return
    block.caught[number] = partial(handler, number, frame)
    block._presses += number == signal.SIGINT
    if block._presses >= block.patience:
        block.deliver()


def _close_in_child() -> None:
    """A child that is forked during a block may never reach its end, and would ignore its signals for ever."""
    for block in reversed(Interrupts._active):
        block.caught.clear()
        block.__exit__(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
