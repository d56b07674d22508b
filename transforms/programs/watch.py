"""What a function can reach without being handed it: the names in its globals and closure, and what lies behind them.

A trace has those values built in. So each call checks that they are the same objects, and a trace that has changed one
is known to have effects in Python.
"""

from __future__ import annotations

import random
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from operator import getitem, is_
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.protocol import Buffer, Device
from ...devices.registry import open_device
from ...devices.runtime.overlap import address_space, byte_range
from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import UINT8
from ...kernels.layout import Layout
from ...matrix.io.stored import HasParameters, Watched, watched_in
from ...matrix.matrix import Matrix, Parameter
from ...matrix.rows import RowGradient

#: Of a longer list or dict only the length is checked.
MOST_ITEMS = 10_000
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_PLAIN = (int, float, complex, str, bytes, range, frozenset, Enum, np.dtype, np.generic, type(None), type(...))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CALLED = frozenset({"__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "forward", "backward"})
_OURS = frozenset({"tercet", "numpy", "builtins", "functools"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def is_plain(value: object) -> bool:
    """Whether it never changes, and any equal value would do as well."""
    return isinstance(value, _PLAIN) or value is MISSING or type(value) is slice


def plain_key(value: Any) -> tuple[type, Any]:
    """It tells 1 from 1.0 and 0.0 from -0.0, and a NaN is equal to itself."""
    is_spelt = isinstance(value, float | complex | np.generic | slice)
    return type(value), repr(value) if is_spelt else value


def are_alike(a: object, b: object) -> bool:
    return a is b or (is_plain(a) and is_plain(b) and plain_key(a) == plain_key(b))


class Slot(NamedTuple):
    """A place that holds a value: an item of a container, or else an attribute."""

    holder: Any
    key: Any
    is_item: bool
    name: str

    @property
    def identity(self) -> Hashable:
        return id(self.holder), self.key

    def get(self) -> Any:
        try:
            return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if value is not MISSING:
            self.holder.__setitem__(self.key, value) if self.is_item else setattr(self.holder, self.key, value)
        elif self.get() is not MISSING:
            self.holder.__delitem__(self.key) if self.is_item else delattr(self.holder, self.key)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _package(module: object) -> str:
    return str(module).partition(".")[0]


@cache
def _is_library(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = path.startswith(_INSTALLED) or "site-packages" in path
    return package != "__main__" and (package == "tercet" or package in sys.stdlib_module_names or is_installed)


@cache
def _names_in_class(kind: type) -> frozenset[str]:
    """For one of Tercet's own, whose methods are not looked into one by one."""
    members = (getattr(member, "fget", getattr(member, "__wrapped__", member)) for member in vars(kind).values())
    used = (name for x in members if isinstance(x, FunctionType) for name in _names_in(x.__code__))
    return frozenset({*used, *vars(kind)})


def _holds_arrays(value: object, depth: int = 0) -> bool:
    if isinstance(value, list | tuple | dict) and len(value) <= MOST_ITEMS and depth < 8:
        return any(_holds_arrays(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, Matrix | HasParameters)


def _state_of(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    with suppress(NotImplementedError):
        state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)
        return repr(hash(state) if isinstance(state, tuple) else [np.asarray(x).tobytes() for x in _leaves(state)])
    return ""


def _leaves(state: Any) -> Iterator[Any]:
    for item in state.values():
        yield from _leaves(item) if isinstance(item, dict) else [item]


class Watch:
    def __init__(self, roots: Iterable[tuple[str, object]], skipped: Collection[Hashable] = ()) -> None:
        """`skipped` are the identities of slots that somebody else looks after."""
        self._skipped = skipped
        self._slots: dict[Hashable, tuple[Slot, Any]] = {}
        #: Each with its name and a copy, for an attribute dict only of the keys.
        self._containers: list[tuple[Any, str, Any]] = []
        self.arrays: list[tuple[str, np.ndarray[Any, Any]]] = []
        self._foreign: list[View] = []
        self._generators: dict[str, Any] = {}
        self._devices: list[tuple[int, Device]] = []
        self._walk(list(roots))
        self._numpy = [raw_view(array) for _, array in self.arrays]
        self._sized = [container for container, _, _ in self._containers]
        self.accept()

    def accept(self) -> None:
        """Take what is there now for `is_current`, where there are no `changes`."""
        items, attributes = (
            [slot for slot, _ in self._slots.values() if slot.is_item is kind] for kind in (True, False)
        )
        self._items, self._attributes = (
            ([slot.holder for slot in part], [slot.key for slot in part], [slot.get() for slot in part])
            for part in (items, attributes)
        )
        self._lengths = list(map(len, self._sized))

    # Walking

    def _walk(self, roots: list[tuple[str, object]]) -> None:
        """Only the attributes whose names some code on the way uses are followed, so this goes on until none is new."""
        self._own = {_package(getattr(root, "__module__", None)) for _, root in roots[:1]} - _OURS
        self._seen: dict[int, object] = {}
        self._names = set(_CALLED)
        self._unnamed: list[Slot] = []
        self._pending = deque(roots)
        while self._pending:
            while self._pending:
                name, item = self._pending.popleft()
                if not is_plain(item) and id(item) not in self._seen:
                    self._seen[id(item)] = item
                    self._visit(name, item)
            waiting, self._unnamed = self._unnamed, []
            for slot in waiting:
                self._add(slot) if slot.key in self._names else self._unnamed.append(slot)
        self._unnamed = []

    def _is_users(self, module: object) -> bool:
        return _package(module) in self._own or not _is_library(_package(module))

    def _add(self, slot: Slot) -> None:
        if slot.identity not in self._skipped and slot.identity not in self._slots and (x := slot.get()) is not MISSING:
            self._slots[slot.identity] = slot, x
            self._pending.append((slot.name, x))

    def _visit(self, name: str, item: Any) -> None:
        if isinstance(item, Matrix):
            self._devices.append((1 - isinstance(item, Parameter), item.device))
            self._foreign += [unwrap(item)] * (unwrap(item).storage is None)
            if isinstance(item, Parameter):
                self._add(Slot(unwrap(item).storage, "is_trained", False, f"{name}.requires_grad"))
                self._add(Slot(item, "grad", False, f"{name}.grad"))
        elif isinstance(item, np.ndarray):
            self.arrays.append((name, item))
        elif isinstance(item, dict | list | deque | set):
            self._visit_container(name, item)
        elif isinstance(item, tuple):
            self._pending += [(f"{name}[{at}]", member) for at, member in enumerate(item[:MOST_ITEMS])]
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType | BuiltinMethodType):
            owner = name.rpartition(".")[0] or ("self" if isinstance(item, MethodType) else f"the owner of {name}")
            self._pending += [(name, getattr(item, "__func__", None)), (owner, item.__self__)]
        elif isinstance(item, partial | property | staticmethod | classmethod | RowGradient):
            parts = ("func", "args", "keywords", "fget", "__func__", "rows", "values")
            self._pending += [(name, getattr(item, part, None)) for part in parts]
        elif isinstance(item, ModuleType):
            if self._is_users(item.__name__):
                self._unnamed += [Slot(vars(item), key, True, f"{name}.{key}") for key in vars(item)]
        elif isinstance(item, type):
            self._visit_class(item)
        elif isinstance(item, _GENERATORS):
            self._generators[name] = item
        elif is_device_array(item):
            with suppress(TypeError, ValueError):
                self._foreign.append(view_of(item, name))
        else:
            self._visit_object(name, item)

    def _visit_container(self, name: str, item: Any) -> None:
        is_short = len(item) <= MOST_ITEMS
        self._containers.append((item, name, (dict if isinstance(item, dict) else list)(item) if is_short else None))
        if is_short and not isinstance(item, set):
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                self._add(Slot(item, key, True, f"{name}[{key!r}]"))

    def _visit_function(self, function: FunctionType) -> None:
        # A wrapper takes its `__module__` from what it wraps, but not its globals.
        code, is_users = function.__code__, self._is_users(function.__globals__.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            slot = Slot(cell, "cell_contents", False, name)
            if is_users:
                self._add(slot)
            elif callable(value := slot.get()):
                self._pending.append((name, value))
        if is_users:
            self._names |= (names := set(_names_in(code)))
            self._pending += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]
            for name in sorted(names & function.__globals__.keys()):
                self._add(Slot(function.__globals__, name, True, name))
            if "random" in names:
                self._generators |= {"numpy.random": np.random, "the module random": random}

    def _visit_class(self, kind: type) -> None:
        self._pending += [(base.__name__, base) for base in kind.__bases__]
        if _package(kind.__module__) == "tercet":
            self._names |= _names_in_class(kind)
        for key, member in vars(kind).items() if self._is_users(kind.__module__) else ():
            if isinstance(member, classmethod):
                self._pending.append((key, member))
            elif callable(member) or not key.startswith("__"):
                self._unnamed.append(Slot(kind, key, False, f"{kind.__name__}.{key}"))

    def _visit_object(self, name: str, item: Any) -> None:
        kind, (parts, unwatched) = type(item), watched_in(item)
        self._pending += parts
        if isinstance(item, Watched):
            self._own |= {_package(kind.__module__)} - _OURS
        elif not (isinstance(item, SimpleNamespace | Namespace) or self._is_users(kind.__module__)):
            return
        self._pending.append((kind.__name__, kind))
        members = (key for base in kind.__mro__ for key, x in vars(base).items() if type(x) is MemberDescriptorType)
        self._unnamed += [Slot(item, key, False, f"{name}.{key}") for key in members if not key.startswith("__")]
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            self._containers.append((attributes, name, {*attributes, *unwatched}))
            for key, value in list(attributes.items()):
                if key not in unwatched:
                    is_weight = isinstance(item, HasParameters) and _holds_arrays(value)
                    (self._add if is_weight else self._unnamed.append)(Slot(attributes, key, True, f"{name}.{key}"))

    # Questions

    @cached_property
    def device(self) -> Device | None:
        """That of the weights, or else of an array that is not on the host, or else of any."""
        ranked = [((rank, device.info.memory == "host"), device) for rank, device in self._devices]
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def knows(self, item: object) -> bool:
        return id(item) in self._seen

    def reaches(self, view: View) -> bool:
        return self.shows_to_numpy(view) or _meets(view, self._foreign)

    def shows_to_numpy(self, view: View) -> bool:
        return _meets(view, self._numpy)

    def is_current(self) -> bool:
        """Quickly, and so it may also be false where `changes` finds none."""
        holders, keys, values = self._items
        objects, names, attributes = self._attributes
        try:
            return (
                list(map(len, self._sized)) == self._lengths
                and all(map(is_, map(getitem, holders, keys), values))
                and all(map(is_, map(getattr, objects, names), attributes))
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def changes(self) -> list[tuple[Slot, Any]]:
        """The slots that hold something else now, each with what it held. A new key is one too."""
        found = [(slot, value) for slot, value in self._slots.values() if not are_alike(slot.get(), value)]
        for container, name, before in self._containers:
            if isinstance(container, dict) and before is not None:
                form = "{}.{}" if isinstance(before, set) else "{}[{!r}]"
                new = [Slot(container, key, True, form.format(name, key)) for key in [*container] if key not in before]
                found += [(slot, MISSING) for slot in new if slot.identity not in self._skipped]
        return found

    def resized(self) -> list[str]:
        """The names of the containers that have grown or shrunk in a way that `changes` does not tell."""
        return [
            name
            for (container, name, before), length in zip(self._containers, self._lengths)
            if len(container) != length and (before is None or not isinstance(container, dict))
        ]

    def random_states(self) -> list[tuple[str, str]]:
        return [(name, _state_of(generator)) for name, generator in self._generators.items()]

    def undo(self) -> None:
        for (container, _, before), length in zip(self._containers, self._lengths):
            if len(container) != length and isinstance(before, list):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(before)
        for slot, value in self.changes():
            slot.set(value)


def raw_view(array: np.ndarray[Any, Any]) -> View:
    """The bytes that an array of any dtype spans."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return View(open_device("numpy"), Buffer(array, low), Layout.dense(UINT8, (high - low if array.size else 0,)))


def _meets(view: View, others: Iterable[View]) -> bool:
    space, (low, high) = address_space(view), byte_range(view)
    ranges = (byte_range(other) for other in others if address_space(other) == space)
    return any(max(low, start) < min(high, end) for start, end in ranges)
