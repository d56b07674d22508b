"""What a function can reach without being handed it: its globals and closure, and what lies behind them."""

from __future__ import annotations

import dis
import gc
import random
import sys
import sysconfig
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, MappingView
from contextlib import suppress
from functools import cache, lru_cache, partial, partialmethod, singledispatchmethod
from importlib.util import resolve_name
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.protocol import Device
from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import Array
from ...matrix.io.stored import HasParameters, Watched, watched_in
from ...matrix.matrix import Matrix, Parameter
from ...matrix.rows import RowGradient
from .slots import MISSING, Slot, is_plain

#: Of a longer list or dict only the length is checked.
MOST_ITEMS = 10_000
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
#: Code that uses one of these can read attributes whose names it does not spell.
_REFLECTION = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", "eval"}
)
#: These name every attribute, and run only when an object is made, shown, compared or stored.
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_RARELY_CALLED = _CONSTRUCTORS | {
    "__repr__",
    "__str__",
    "__eq__",
    "__hash__",
    "__getstate__",
    "__setstate__",
    "__del__",
}
_OURS = frozenset({"tercet", "numpy", "builtins", "functools"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    names = (name for each in _codes_in(code) for name in (*each.co_names, *each.co_consts))
    return frozenset(name for name in names if isinstance(name, str) and name.isidentifier())


@lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> list[str]:
    """The modules that it imports when it runs. A relative one starts with its dots."""
    found = []
    for each in _codes_in(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        found += ["." * level.argval + x.argval for level, x in zip(steps, steps[2:]) if x.opname == "IMPORT_NAME"]
    return found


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
    return frozenset({*used, *vars(kind)} - _RARELY_CALLED)


def _holds_arrays(value: object, depth: int = 0) -> bool:
    if isinstance(value, list | tuple | dict) and len(value) <= MOST_ITEMS and depth < 8:
        return any(_holds_arrays(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, Matrix | HasParameters)


class Reach:
    """Only the attributes whose names some code on the way uses are followed, so the walk goes on until none is new."""

    def __init__(self, roots: Iterable[tuple[str, object]], skipped: Collection[Hashable]) -> None:
        """`skipped` are the identities of slots that somebody else looks after."""
        #: Each with what it holds, by its identity.
        self.slots: dict[Hashable, tuple[Slot, Any]] = {}
        self.containers: list[tuple[str, Any]] = []
        #: The attributes of each object and class, and the keys that may appear there without harm.
        self.namespaces: list[tuple[str, Any, Collection[str]]] = []
        self.arrays: list[tuple[str, Array]] = []
        #: Those of other libraries than NumPy.
        self.foreign: list[View] = []
        self.generators: dict[str, Any] = {}
        #: With 0 for a weight's, and 1 for another array's.
        self.devices: list[tuple[int, Device]] = []
        #: Modules that some code on the way will import, and which cannot be looked into before.
        self.unimported: list[str] = []
        self.seen: dict[int, object] = {}

        self._skipped, self._pending = skipped, deque(roots)
        self._own = {_package(getattr(self._pending[0][1], "__module__", None))} - _OURS
        self._names, self._users_names = {"forward", "backward"}, set[str]()
        self._classes: set[type] = set()
        #: Attributes that wait for their names to be used: those of users' objects, and those of libraries'.
        self._unnamed: list[Slot] = []
        self._unnamed_in_libraries: list[Slot] = []
        while self._pending:
            while self._pending:
                name, item = self._pending.popleft()
                if not is_plain(item) and id(item) not in self.seen:
                    self.seen[id(item)] = item
                    self._visit(name, item)
            is_reflective = not _REFLECTION.isdisjoint(self._users_names)
            self._unnamed = self._add_named(self._unnamed, None if is_reflective else self._names | self._users_names)
            self._unnamed_in_libraries = self._add_named(self._unnamed_in_libraries, self._users_names)
        self._unnamed = self._unnamed_in_libraries = []

    def _add_named(self, slots: list[Slot], names: Collection[str] | None) -> list[Slot]:
        """Gives those that still wait."""
        for slot in slots:
            if names is None or slot.key in names:
                self._add(slot)
        return [] if names is None else [slot for slot in slots if slot.key not in names]

    def _is_users(self, module: object) -> bool:
        return _package(module) in self._own or not _is_library(_package(module))

    def _add(self, slot: Slot) -> None:
        if slot.identity not in self._skipped and slot.identity not in self.slots and (x := slot.get()) is not MISSING:
            self.slots[slot.identity] = slot, x
            self._pending.append((slot.name, x))

    def _add_items(self, name: str, items: Iterable[Any]) -> None:
        self._pending += [(f"{name}[{at}]", item) for at, item in zip(range(MOST_ITEMS), items)]

    def _visit(self, name: str, item: Any) -> None:
        if isinstance(item, Matrix):
            self.devices.append((1 - isinstance(item, Parameter), item.device))
            self.foreign += [unwrap(item)] * (unwrap(item).storage is None)
            if isinstance(item, Parameter):
                self._add(Slot(unwrap(item).storage, "is_trained", False, f"{name}.requires_grad"))
                self._add(Slot(item, "grad", False, f"{name}.grad"))
        elif isinstance(item, np.ndarray):
            self.arrays.append((name, item))
            self._add_items(name, item.flat if item.dtype == object else ())
        elif isinstance(item, dict | list | deque | set | tuple):
            self._visit_container(name, item)
        elif isinstance(item, MappingProxyType | MappingView):
            self._pending += [(name, shown) for shown in gc.get_referents(item)]
        elif isinstance(item, FunctionType):
            self._visit_function(name, item)
        elif isinstance(item, MethodType | BuiltinMethodType):
            owner = name.rpartition(".")[0] or f"the owner of {name}"
            self._pending += [(name, getattr(item, "__func__", None)), (owner, item.__self__)]
        elif isinstance(item, partial | property | staticmethod | classmethod | RowGradient):
            parts = ("func", "args", "keywords", "fget", "fset", "__func__", "rows", "values")
            self._pending += [(name, getattr(item, part, None)) for part in parts]
        elif isinstance(item, ModuleType):
            if self._is_users(item.__name__):
                self._unnamed += [Slot(vars(item), key, True, f"{name}.{key}") for key in vars(item) if key[:2] != "__"]
                self.namespaces += [(name, vars(item), ("__warningregistry__",))] * (item.__name__ != "__main__")
        elif isinstance(item, type):
            self._visit_class(item)
            self._pending += [(name, getattr(item, key, None)) for key in _CONSTRUCTORS]
        elif isinstance(item, _GENERATORS):
            self.generators[name] = item
        elif is_device_array(item):
            with suppress(TypeError, ValueError):
                self.foreign.append(view_of(item, name))
        else:
            self._visit_object(name, item)

    def _visit_container(self, name: str, item: Any) -> None:
        if isinstance(item, tuple):
            self._add_items(name, item)
        else:
            self.containers.append((name, item))
            self._add_items(f"the keys of {name}", item if isinstance(item, dict | set) else ())
            if len(item) <= MOST_ITEMS and not isinstance(item, set):
                for key in list(item) if isinstance(item, dict) else range(len(item)):
                    self._add(Slot(item, key, True, f"{name}[{key!r}]"))
        if type(item).__module__ != "builtins":
            self._visit_object(name, item)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        # A wrapper takes its `__module__` from what it wraps, but not its globals.
        code, space = function.__code__, function.__globals__
        is_users = self._is_users(space.get("__name__"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            slot = Slot(cell, "cell_contents", False, variable)
            if is_users:
                self._add(slot)
            elif callable(value := slot.get()) and not isinstance(value, type):
                self._pending.append((variable, value))
        if not is_users:
            # This is where `functools.singledispatch` keeps its functions.
            self._pending.append((name, vars(function).get("registry")))
            return
        self._users_names |= (names := _names_in(code))
        for key in ("__code__", *(key for key in ("__defaults__", "__kwdefaults__") if getattr(function, key))):
            self._add(Slot(function, key, False, f"{function.__name__}.{key}"))
        self._unnamed += [Slot(vars(function), key, True, f"{name}.{key}") for key in vars(function)]
        self.namespaces.append((name, vars(function), ()))
        for key in sorted(space.keys() if "globals" in names else names & space.keys()):
            self._add(Slot(space, key, True, key))
        for relative in _imports_in(code):
            with suppress(ImportError):
                self._visit_import(resolve_name(relative, space.get("__package__")))
        if "random" in names:
            self.generators |= {"numpy.random": np.random, "the module random": random}

    def _visit_import(self, module: str) -> None:
        self.unimported += [module] * (module not in sys.modules)
        self._pending += [(name, sys.modules.get(name)) for name in (module, _package(module))]

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in self._classes:
                continue
            self._classes.add(base)
            if _package(base.__module__) == "tercet":
                self._names |= _names_in_class(base)
            if not self._is_users(base.__module__):
                continue
            # Copying or pickling an object notes the names of its slots in its class.
            self.namespaces.append((base.__name__, vars(base), ("__slotnames__", "__annotations__")))
            for key, member in vars(base).items():
                slot = Slot(base, key, False, f"{base.__name__}.{key}")
                # A class method and its kin are new objects each time that they are looked up.
                if isinstance(member, classmethod | partialmethod | singledispatchmethod):
                    self._pending.append((key, member))
                elif not key.startswith("__"):
                    self._unnamed.append(slot)
                elif callable(member):
                    # Python calls the others itself, for operators, `with` and the like.
                    (self._unnamed.append if key in _RARELY_CALLED else self._add)(slot)

    def _visit_object(self, name: str, item: Any) -> None:
        kind, (parts, unwatched) = type(item), watched_in(item)
        self._pending += parts
        if isinstance(item, Watched):
            self._own |= {_package(kind.__module__)} - _OURS
        attributes = vars(item) if isinstance(getattr(item, "__dict__", None), dict) else {}
        slots = [Slot(attributes, key, True, f"{name}.{key}") for key in attributes if key not in unwatched]
        if isinstance(item, UserDict | UserList | ChainMap):
            self._names |= {"data", "maps"}
        elif not (isinstance(item, Watched | SimpleNamespace | Namespace) or self._is_users(kind.__module__)):
            for slot in (slot for slot in slots if str(slot.key)[:1] != "_"):
                # Its methods are not looked into, but they will use the arrays and the functions that it holds.
                is_used = _package(kind.__module__) != "tercet" and isinstance(slot.get(), np.ndarray | FunctionType)
                (self._add if is_used else self._unnamed_in_libraries.append)(slot)
            return
        self._visit_class(kind)
        members = (key for base in kind.__mro__ for key, x in vars(base).items() if type(x) is MemberDescriptorType)
        self._unnamed += [Slot(item, key, False, f"{name}.{key}") for key in members if not key.startswith("__")]
        self.namespaces.append((name, attributes, unwatched))
        for slot in slots:
            is_weight = isinstance(item, HasParameters) and _holds_arrays(slot.get())
            (self._add if is_weight else self._unnamed.append)(slot)
