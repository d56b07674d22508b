"""Tells whether anything that a function can reach has changed.

A trace has those values built in. So each call checks that they are the same objects, and a trace that has changed one
is known to have effects in Python.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, KeysView
from contextlib import suppress
from functools import cached_property
from operator import getitem, is_
from typing import Any

import numpy as np

from ...devices.protocol import Buffer, Device
from ...devices.registry import open_device
from ...devices.runtime.overlap import ranges_meet
from ...devices.runtime.view import View
from ...kernels.dtypes import UINT8, Array
from ...kernels.layout import Layout
from .contents import Contents
from .reach import MOST_ITEMS, Reach
from .slots import MISSING, Slot, are_alike


class Watch:
    def __init__(self, roots: Iterable[tuple[str, object]], skipped: Collection[Hashable] = ()) -> None:
        """`skipped` are the identities of slots that somebody else looks after."""
        self._reach = reach = Reach(roots, skipped)
        self._skipped, self.arrays = skipped, reach.arrays
        self._numpy = [raw_view(array) for _, array in reach.arrays]
        #: Each short container with its name, and its items or keys in order.
        self._listed = [(name, x, list(x)) for name, x in reach.containers if len(x) <= MOST_ITEMS]
        self._spaces = [(name, space, {*space, *harmless}) for name, space, harmless in reach.namespaces]
        self._sized = [container for _, container in reach.containers] + [space for _, space, _ in self._spaces]
        # An order is lost on a check of each item, and a set has no slots at all.
        self._keyed = [x for _, x, _ in self._listed if isinstance(x, dict | set)]
        self.accept()

    def accept(self) -> None:
        """Take what is there now for `is_current`, where there are no `changes`."""
        items, attributes = ([x for x, _ in self._reach.slots.values() if x.is_item is kind] for kind in (True, False))
        self._items, self._attributes = (
            ([slot.holder for slot in part], [slot.key for slot in part], [slot.get() for slot in part])
            for part in (items, attributes)
        )
        self._lengths, self._keys = list(map(len, self._sized)), list(map(list, self._keyed))

    @cached_property
    def device(self) -> Device | None:
        """That of the weights, or else of an array that is not on the host, or else of any."""
        ranked = [((rank, device.info.memory == "host"), device) for rank, device in self._reach.devices]
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None

    @property
    def known(self) -> KeysView[int]:
        """The ids of all that it has met."""
        return self._reach.seen.keys()

    @property
    def slots(self) -> list[Slot]:
        return [slot for slot, _ in self._reach.slots.values()]

    def reaches(self, view: View) -> bool:
        return bool(self.numpy_arrays_in(view)) or any(ranges_meet(view, other) for other in self._reach.foreign)

    def numpy_arrays_in(self, view: View) -> list[tuple[str, Array]]:
        return [pair for pair, other in zip(self.arrays, self._numpy) if ranges_meet(view, other)]

    def is_current(self) -> bool:
        """Quickly, and so it may also be false where `changes` finds none."""
        holders, keys, values = self._items
        objects, names, attributes = self._attributes
        try:
            return (
                list(map(len, self._sized)) == self._lengths
                and all(map(is_, map(getitem, holders, keys), values))
                and all(map(is_, map(getattr, objects, names), attributes))
                and (not self._keyed or list(map(list, self._keyed)) == self._keys)
                and not any(map(sys.modules.__contains__, self._reach.unimported))
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def changes(self) -> list[tuple[Slot, Any]]:
        """The slots that hold something else now, each with what it held. A new key is one too."""
        found = [(slot, value) for slot, value in self._reach.slots.values() if not are_alike(slot.get(), value)]
        new = [
            Slot(space, key, True, f"{name}.{key}")
            for name, space, keys in self._spaces
            if isinstance(space, dict)
            for key in [*space]
            if key not in keys
        ]
        for name, container, before in self._listed:
            if isinstance(container, dict) and (keys := container.keys() - before):
                new += [Slot(container, key, True, f"{name}[{key!r}]") for key in container if key in keys]
        return found + [(slot, MISSING) for slot in new if slot.identity not in self._skipped]

    def reshaped(self) -> list[str]:
        """The names of what has changed in a way that `changes` does not tell."""
        lengths = zip(self._reach.containers, self._lengths)
        return [
            *(name for (name, x), length in lengths if length > MOST_ITEMS and len(x) != length),
            *(name for name, container, before in self._listed if not _has_the_form(container, before)),
            *(name for name, space, keys in self._spaces if not isinstance(space, dict) and space.keys() - keys),
            *(f"the module {name}" for name in self._reach.unimported if name in sys.modules),
        ]

    def undo(self) -> None:
        for slot, value in self.changes():
            if isinstance(slot.holder, dict) or not slot.is_item or slot.key < len(slot.holder):
                slot.set(value)
        for _, container, before in self._listed:
            if not _has_the_form(container, before):
                items = {key: container[key] for key in before} if isinstance(container, dict) else before
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)

    def interiors(self) -> Interiors:
        return Interiors(self._reach.generators, self.arrays)


def _has_the_form(container: Any, before: list[Any]) -> bool:
    if isinstance(container, dict):
        kept = container.keys() & before
        return [key for key in container if key in kept] == [key for key in before if key in kept]
    return container == set(before) if isinstance(container, set) else len(container) == len(before)


class Interiors:
    """What can change while every slot holds the same object: generators' states, and NumPy arrays' values."""

    def __init__(self, generators: dict[str, Any], arrays: Iterable[tuple[str, Array]]) -> None:
        self._generators = [(name, generator, _state_of(generator)) for name, generator in generators.items()]
        self._contents = [Contents(name, array, 0) for name, array in arrays]

    def drawn(self) -> list[str]:
        return [name for name, x, state in self._generators if [*_leaves(_state_of(x))] != [*_leaves(state)]]

    def changed(self) -> list[str]:
        return [contents.name for contents in self._contents if not contents.is_current()]

    def undo(self) -> None:
        drawn = self.drawn()
        for generator, state in (pair for name, *pair in self._generators if name in drawn):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)
        for contents in self._contents:
            contents.restore()


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    with suppress(NotImplementedError):
        is_pythons = generator is random or isinstance(generator, random.Random)
        return generator.getstate() if is_pythons else generator.get_state(legacy=False)
    return None


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, dict):
        for item in state.values():
            yield from _leaves(item)
    else:
        yield state.tobytes() if isinstance(state, np.ndarray) else state


def raw_view(array: Array) -> View:
    """The bytes that an array of any dtype spans."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return View(open_device("numpy"), Buffer(array, low), Layout.dense(UINT8, (high - low if array.size else 0,)))
