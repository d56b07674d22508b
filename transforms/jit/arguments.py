"""A call's arguments, taken apart: the arrays that a replay is given, and all else, which decides what is replayed."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ...devices.interop.foreign import NUMPY_TYPES, is_device_array, numpy_view, view_of
from ...devices.protocol import Device
from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import SUPPORTED
from ...matrix.io.stored import Watched
from ...matrix.matrix import Matrix
from ...matrix.rows import RowGradient
from .. import trees
from ..gradients.passes import as_matrix
from ..programs.slots import is_plain, plain_key

#: What stands for an array among the tokens.
ARRAY = "an array"
_NO_ARRAYS = Watched, Matrix, tuple, list, dict, int, float, str, FunctionType


def children(item: Any) -> Sequence[Any] | None:
    """None for a leaf."""
    if isinstance(item, (tuple, list)):
        return item
    if isinstance(item, dict):
        return list(item.values())
    return (item.rows, item.values) if type(item) is RowGradient else None


def rebuilt(like: Any, items: Sequence[Any]) -> Any:
    """A new container of the same type and keys."""
    if isinstance(like, dict):
        twin = copy.copy(like)
        twin.update(zip(like, items))
        return twin
    return RowGradient(*items) if type(like) is RowGradient else getattr(like, "_make", type(like))(items)


def is_movable(item: Any) -> bool:
    """Whether another array can take this Matrix's place. A gradient follows a Parameter's memory by its identity."""
    if type(item) is not Matrix:
        return False
    return (storage := unwrap(item)[4]) is None or not (storage if storage.parent is None else storage.root).is_trained


class Arguments:
    __slots__ = ("arrays", "containers", "met", "objects", "tokens", "watched")

    def __init__(self, watched: Collection[int] = ()) -> None:
        #: The ids of what the function can also reach by name. Such a container is handed over as it is.
        self.watched = watched
        #: The position of each array and container by its id, since one that comes twice is still one object.
        self.met: dict[int, int] = {}
        #: The structure, and the values that are no arrays.
        self.tokens: list[Any] = []
        self.arrays: list[Any] = []
        #: Those that count by their identity, such as layers and functions.
        self.objects: list[Any] = []
        #: The lists and dicts, which the function may change.
        self.containers: list[Any] = []

    def add(self, items: Sequence[Any], takes_any_array: bool = True, depth: int = 0) -> None:
        """Unless it `takes_any_array`, those of other libraries stay as they are. Every call pays for this loop."""
        token, array, met = self.tokens.append, self.arrays.append, self.met
        for item in items:
            kind = type(item)
            if id(item) in met:
                token(met[id(item)])
            elif kind is Matrix and not is_movable(item):
                token((unwrap(item).storage, unwrap(item).buffer.address, *unwrap(item)[2:4]))
            elif kind is Matrix or (kind in NUMPY_TYPES and takes_any_array and item.dtype in SUPPORTED):
                met[id(item)] = len(met)
                token(ARRAY)
                array(item)
            elif item is None or kind is bool or kind is int or kind is str:
                token((kind, item))
            elif (inner := item if kind is tuple or kind is list else children(item)) is not None:
                if depth > trees.MAX_DEPTH:
                    trees.check_depth(depth)
                if kind is not tuple and isinstance(item, (list, dict)):
                    if id(item) in self.watched:
                        token(("watched", id(item)))
                        continue
                    self.containers.append(item)
                token((kind, *item) if isinstance(item, dict) else (kind, len(inner)))
                self.add(inner, takes_any_array, depth + 1)
                if kind is not tuple and isinstance(item, (list, dict)):
                    met[id(item)] = len(met)
            elif takes_any_array and _is_foreign_array(item):
                token(ARRAY)
                array(item)
            elif isinstance(item, Watched) or not is_plain(item):
                token(kind)
                self.objects.append(item)
            else:
                token(plain_key(item))

    def add_part(self, name: str, part: Any, takes_any_array: bool) -> None:
        """The named arguments or the slots' values, where there are any."""
        self.tokens.append(name)
        self.add([part], takes_any_array)

    @property
    def identities(self) -> tuple[Any, ...]:
        """A method is a new object each time that it is looked up."""
        return tuple([(id(x.__self__), id(x.__func__)) if type(x) is MethodType else id(x) for x in self.objects])

    def device(self) -> Device | None:
        """That of the first Matrix, or of the first array that is not on the host."""
        for array in self.arrays:
            if type(array) is Matrix:
                return array.device
            if (
                type(array) not in NUMPY_TYPES
                and is_device_array(array)
                and (device := view_of(array, "an argument").device).info.memory != "host"
            ):
                return device
        return None


class Twins:
    """Builds the arguments again with other arrays in place of those that `Arguments.add` has found."""

    def __init__(self, arguments: Arguments, arrays: Sequence[Matrix], is_traced: bool) -> None:
        """A trace may be abandoned, so it gets copies of all lists and dicts. A plain call gets as few as it can."""
        self._arguments, self._arrays, self._is_traced = arguments, iter(arrays), is_traced
        self._made: dict[int, Any] = {}
        #: The twin of each of the arguments' containers.
        self.containers: list[Any] = []

    def of(self, item: Any, takes_any_array: bool) -> Any:
        if id(item) in self._made:
            return self._made[id(item)]
        at, is_mutable = len(self.containers), isinstance(item, list | dict)
        if is_movable(item) or (takes_any_array and _is_foreign_array(item)):
            twin = next(self._arrays)
        elif (inner := children(item)) is None or (is_mutable and id(item) in self._arguments.watched):
            return item
        else:
            self.containers += [None] * is_mutable
            items = [self.of(each, takes_any_array) for each in inner]
            twin = rebuilt(item, items) if self._is_traced or not all(map(is_, items, inner)) else item
            self.containers[at : at + is_mutable] = [twin] * is_mutable
        if id(item) in self._arguments.met:
            self._made[id(item)] = twin
        return twin


def _is_foreign_array(item: Any) -> bool:
    if type(item) in NUMPY_TYPES or isinstance(item, np.generic):
        return item.dtype in SUPPORTED
    return not isinstance(item, _NO_ARRAYS) and is_device_array(item)


def view_for(array: Any, device: Device) -> View:
    """A host array goes to `device`, as a copy if need be. A write to that copy would be lost, so none is allowed."""
    if type(array) is Matrix:
        return unwrap(array)
    if type(array) in NUMPY_TYPES and device.info.memory == "host" and (flags := array.flags).aligned:
        return numpy_view(array, device, flags.writeable)
    if isinstance(array, np.generic):
        return unwrap(as_matrix(np.array(array), device))
    view = unwrap(as_matrix(array, device))
    is_copy = view.storage is not None or (type(array) in NUMPY_TYPES and view.buffer.handle is not array)
    return view._replace(writeable=False) if is_copy else view
