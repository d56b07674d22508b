"""A call's arguments, taken apart: the arrays that a replay is given, and all else, which decides what is replayed."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array, numpy_view, view_of
from ...devices.protocol import Device
from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import SUPPORTED
from ...matrix.io.stored import Watched
from ...matrix.matrix import Matrix
from ...matrix.rows import RowGradient
from .. import trees
from ..gradients.passes import as_matrix
from ..programs.watch import is_plain, plain_key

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
    __slots__ = ("arrays", "containers", "objects", "tokens")

    def __init__(self) -> None:
        #: The structure, and the values that are no arrays.
        self.tokens: list[Any] = []
        self.arrays: list[Any] = []
        #: Those that count by their identity, such as layers and functions.
        self.objects: list[Any] = []
        #: The lists and dicts, which the function may change.
        self.containers: list[Any] = []

    def add(self, items: Sequence[Any], takes_any_array: bool = True, depth: int = 0) -> None:
        """Unless it `takes_any_array`, those of other libraries stay as they are. Every call pays for this loop."""
        token, array = self.tokens.append, self.arrays.append
        for item in items:
            kind = type(item)
            if kind is Matrix:
                if is_movable(item):
                    token(ARRAY)
                    array(item)
                else:
                    token((unwrap(item).storage, unwrap(item).buffer.address, *unwrap(item)[2:4]))
            elif kind is np.ndarray and takes_any_array and item.dtype in SUPPORTED:
                token(ARRAY)
                array(item)
            elif item is None or kind is bool or kind is int or kind is str:
                token((kind, item))
            elif (inner := item if kind is tuple or kind is list else children(item)) is not None:
                if depth > trees.MAX_DEPTH:
                    trees.check_depth(depth)
                token((kind, *item) if isinstance(item, dict) else (kind, len(inner)))
                if kind is not tuple and isinstance(item, (list, dict)):
                    self.containers.append(item)
                self.add(inner, takes_any_array, depth + 1)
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
                type(array) is not np.ndarray
                and is_device_array(array)
                and (device := view_of(array, "an argument").device).info.memory != "host"
            ):
                return device
        return None


def twin_of(item: Any, arrays: Iterator[Matrix], takes_any_array: bool, containers: list[Any]) -> Any:
    """The item with other arrays in place of those that `add` finds. Its lists and dicts are new, and are noted."""
    if is_movable(item) or (takes_any_array and _is_foreign_array(item)):
        return next(arrays)
    if (inner := children(item)) is None:
        return item
    at, is_mutable = len(containers), isinstance(item, list | dict)
    containers += [None] * is_mutable
    twin = rebuilt(item, [twin_of(each, arrays, takes_any_array, containers) for each in inner])
    containers[at : at + is_mutable] = [twin] * is_mutable
    return twin


def _is_foreign_array(item: Any) -> bool:
    if type(item) is np.ndarray or isinstance(item, np.generic):
        return item.dtype in SUPPORTED
    return not isinstance(item, _NO_ARRAYS) and is_device_array(item)


def view_for(array: Any, device: Device) -> View:
    """A host array goes to `device`, as a copy if need be. A write to that copy would be lost, so none is allowed."""
    if type(array) is Matrix:
        return unwrap(array)
    if type(array) is np.ndarray and device.info.memory == "host" and (flags := array.flags).aligned:
        return numpy_view(array, device, flags.writeable)
    if isinstance(array, np.generic):
        return unwrap(as_matrix(np.array(array), device))
    view = unwrap(as_matrix(array, device))
    is_copy = view.storage is not None or (type(array) is np.ndarray and view.buffer.handle is not array)
    return view._replace(writeable=False) if is_copy else view
