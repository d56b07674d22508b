"""What is kept for one function and one set of objects among its arguments: a watch, and the replays under it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from ..programs.slots import MISSING, Slot
from ..programs.watch import Watch
from .arguments import Arguments
from .replay import Replay

MOST_KINDS_OF_CALL, _MOST_FOR_A_KIND = 64, 4

#: The tokens of a call's arguments, and the device, the layout and the writeability of each array.
Key = tuple[tuple[Hashable, ...], tuple[Any, ...]]


def _can_move(value: Any) -> bool:
    (parts := Arguments()).add([value], False)
    return not parts.objects


class Scope:
    def __init__(self, roots: Sequence[tuple[str, object]]) -> None:
        self._roots = roots
        #: Slots that keep changing. Each is read as one more argument, and written as one more result.
        self.moving: list[Slot] = []
        self._changes: Counter[Hashable] = Counter()
        #: Why the function is called plainly from now on, if it is.
        self.obstacle: str | None = None
        #: How many traces in a row could not be used again.
        self.failures = 0
        self.is_new = True
        self.start_again("it is the first call")

    def start_again(self, reason: str) -> None:
        self.watch = Watch(self._roots, {slot.identity for slot in self.moving})
        self.replays: dict[Key, list[Replay]] = {}
        #: Why there are none.
        self.reason = reason

    def catch_up(self) -> None:
        """With whatever has changed between two calls."""
        changes, reshaped = self.watch.changes(), self.watch.reshaped()
        if changes or reshaped:
            self.follow(changes, f"{changes[0][0].name if changes else reshaped[0]} has changed")
        else:
            self.watch.accept()

    def follow(self, changes: Sequence[tuple[Slot, Any]], reason: str, computed: Sequence[Slot] = ()) -> bool:
        """A slot that changes once is likely to stay, unless it is `computed` anew. Tells whether all can move."""
        can_all_move = True
        for slot, before in changes:
            self._changes[slot.identity] += 1
            is_replaced = any(slot is other for other in computed) and before is not None and before is not MISSING
            if not _can_move(slot.get()):
                can_all_move = False
            elif is_replaced or self._changes[slot.identity] > 1:
                self.moving.append(slot)
        if len(self._changes) > 4096:
            self._changes.clear()
        self.start_again(reason)
        return can_all_move

    def keep_still(self) -> None:
        """Watch again those moving slots that now hold something else than arrays and plain values."""
        stuck = next(slot for slot in self.moving if not _can_move(slot.get()))
        self.moving = [slot for slot in self.moving if _can_move(slot.get())]
        self.start_again(f"{stuck.name} has changed")

    def add(self, key: Key, replay: Replay) -> None:
        self.replays[key] = [replay, *self.replays.pop(key, ())][:_MOST_FOR_A_KIND]
        if len(self.replays) > MOST_KINDS_OF_CALL:
            del self.replays[next(iter(self.replays))]

    def kin(self, key: Key) -> list[Replay]:
        """The replays for calls that differ from this one in their arrays alone."""
        return [replay for other, replays in self.replays.items() if other[0] == key[0] for replay in replays]

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.moving, self.replays = obstacle, [], {}
