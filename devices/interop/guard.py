"""The guard of a plan: a quick check of whether the arrays of a call are like those that the plan was made for."""

from __future__ import annotations

import ctypes
import sys
import weakref
from array import array as words_array
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter, is_
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from ..backends.cpu import CpuDevice
from ..protocol import Device
from ..registry import opened_devices
from ..runtime.view import ViewOwner
from .foreign import imported_class, view_of

_WORDS_PER_ARRAY = 20
#: From guard.c: the words before the addresses, and the flag for a changed layout.
_HEAD, _NEW_LAYOUTS = 7, 2


class Snapshot:
    """What a guard saw of a list of arrays."""

    __slots__ = ("__weakref__", "addresses", "layouts")

    def __init__(self, layouts: Any, addresses: list[int]) -> None:
        #: Equal in two snapshots only if the arrays have the same devices and layouts, and None in the same places.
        self.layouts = layouts
        #: 0 where there is no array, or no address that lasts.
        self.addresses = addresses

    def matches(self, other: Snapshot | None) -> bool:
        return other is not None and self.layouts == other.layouts and self.addresses == other.addresses


class _Reader(NamedTuple):
    layout: Callable[[Any], Any]
    address: Callable[[Any], int]


def _of_tensor(tensor: Any) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg() or tensor.is_conj()


_NO_MEMORY = _Reader(type, lambda _: 0)
_MATRIX = _Reader(attrgetter("_view.device", "_view.layout"), attrgetter("_view.buffer.address"))
_NUMPY = _Reader(attrgetter("shape", "strides", "dtype", "flags.num"), lambda x: x.__array_interface__["data"][0])
_CUPY = _Reader(attrgetter("shape", "strides", "dtype", "data.device_id"), attrgetter("data.ptr"))
_PYOPENCL = _Reader(attrgetter("shape", "strides", "dtype", "queue"), lambda _: 0)


@cache
def _reader(kind: Any) -> _Reader | None:
    """None for a kind of array that only `view_of` can describe, which takes longer."""
    if kind is np.ndarray:
        return _NUMPY
    if issubclass(kind, ViewOwner):
        return _MATRIX
    if issubclass(kind, float | np.generic | None):
        return _NO_MEMORY
    if issubclass(kind, imported_class("torch", "Tensor")):
        return _Reader(_of_tensor, kind.data_ptr)
    if issubclass(kind, imported_class("cupy", "ndarray")):
        return _CUPY
    return _PYOPENCL if issubclass(kind, imported_class("pyopencl.array", "Array")) else None


def _describe(array: Any, near: Device) -> tuple[Any, int]:
    kind: Any = type(array)
    if reader := _reader(kind):
        return reader.layout(array), reader.address(array)
    view = view_of(array, "an array", near)
    return (view.device, view.layout, view.writeable), view.buffer.address


class ArrayGuard:
    """Takes snapshots of lists that have one array, or None, for each of some devices. It keeps no array alive."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        cpu = next((device for device in opened_devices() if isinstance(device, CpuDevice)), None)
        self._native = cpu and _native_guard(cpu)
        self._words: Any = None
        self._address = 0
        self._last: Snapshot | None = None
        #: The snapshot that `remember` was given, until one of its matrices is dropped, and weak references to those.
        self._remembered: list[Snapshot] = []
        self._matrices: list[Any] = []
        #: The layouts of the last list of tensors and, once they have come twice, PyTorch's own check for them.
        self._tensor_layouts: Any = None
        self._tensor_check: Callable[..., bool] | None = None

    def remember(self, arrays: list[Any], snapshot: Snapshot) -> bool:
        """If all arrays are matrices, which never change, `check` gives this snapshot for them without reading them."""
        if not all(isinstance(array, ViewOwner | None) for array in arrays):
            return False
        kept: list[Snapshot] = []
        self._remembered = kept
        self._matrices = [NoneType if x is None else weakref.ref(x, lambda _: kept.clear()) for x in arrays]
        kept.append(snapshot)
        return True

    def check(self, arrays: list[Any]) -> Snapshot:
        """An array that cannot be described gives layouts that equal no others."""
        for snapshot in self._remembered:
            if arrays[0] is self._matrices[0]() and all(map(is_, arrays, [get() for get in self._matrices])):
                return snapshot
        if self._native and (type(arrays[0]) is np.ndarray or arrays[0] is None):
            if self._words is None:
                self._words, self._address = _new_words(len(arrays), len(arrays) * _WORDS_PER_ARRAY + 256)
            # An interrupt straight after the call would leave the last snapshot out of date, so it is taken out first.
            last, self._last = self._last, None
            changes = self._native(arrays, self._address)
            if changes >= 0:
                self._last = last = last if last and not changes else self._from_words(arrays, changes, last)
                return last
        try:
            return self._check_in_python(arrays)
        except (TypeError, ValueError, RuntimeError):
            return Snapshot(object(), [])

    def _from_words(self, arrays: list[Any], changes: int, last: Snapshot | None) -> Snapshot:
        words, end = self._words, _HEAD + len(arrays)
        if last and not changes & _NEW_LAYOUTS:
            return Snapshot(last.layouts, words[_HEAD:end].tolist())
        # The words name dtypes by their addresses, so the snapshot keeps those alive.
        dtypes = [array.dtype for array in arrays if array is not None]
        return Snapshot((words[end : _HEAD + words[_HEAD - 1]].tobytes(), dtypes), words[_HEAD:end].tolist())

    def _check_in_python(self, arrays: list[Any]) -> Snapshot:
        if self._tensor_check is not None and self._tensor_check(*arrays):
            return Snapshot(self._tensor_layouts, list(map(self._tensor_layouts[0].data_ptr, arrays)))
        kinds = list(map(type, arrays))
        if kinds.count(kinds[0]) < len(kinds) or not (reader := _reader(kinds[0])):
            layouts, addresses = zip(*map(_describe, arrays, self._devices))
            return Snapshot((kinds, layouts), list(addresses))
        snapshot = Snapshot((kinds[0], list(map(reader.layout, arrays))), list(map(reader.address, arrays)))
        if reader.layout is _of_tensor:
            self._learn(arrays, snapshot.layouts)
        return snapshot

    def _learn(self, tensors: list[Any], layouts: Any) -> None:
        if layouts != self._tensor_layouts:
            self._tensor_layouts, self._tensor_check = layouts, None
        elif _has_tensor_check():
            # A check that fails on equal layouts tests more than they hold, such as `requires_grad`, so it is dropped.
            self._tensor_check = None if self._tensor_check else _tensor_check(tensors)


def _tensor_check(tensors: list[Any]) -> Callable[..., bool]:
    """Says whether other tensors are like these in all but address, eight times faster than Python can.

    It is the guard of `torch.compile`, and holds no reference to the tensors.
    """
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


@cache
def _has_tensor_check() -> bool:
    """That guard is private, so it is tried on every difference that matters."""
    torch = sys.modules["torch"]
    try:
        sample = torch.empty(3, 3, dtype=torch.complex64, device="cpu")
        others = sample.t(), sample[:2], sample.conj(), sample._neg_view(), sample.cdouble(), sample.to("meta"), None
        check = _tensor_check([sample])
        return check(sample.clone()) and not any(map(check, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _new_words(count: int, room: int) -> tuple[memoryview, int]:
    """The struct that guard.c fills, and its address."""
    get_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value or 0
    words = words_array("q", [get_item, object.__basicsize__, id(np.ndarray), id(None), count, room, 0])
    words.frombytes(bytes(8 * room))
    return memoryview(words), words.buffer_info()[0]


@cache
def _native_guard(cpu: CpuDevice) -> Callable[[list[Any], int], int] | None:
    """guard.c, if it reads this Python's and this NumPy's objects correctly."""
    native = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(("tercet_guard", cpu.runtime))
    # Checked in Python first, where a wrong guess about the struct cannot follow a wild pointer.
    sample = np.empty((3, 5), np.float32)
    fields = (ctypes.c_ssize_t * 7).from_address(id(sample) + object.__basicsize__)
    if (fields[0], fields[5]) != (sample.ctypes.data, id(sample.dtype)):
        return None
    words, address = _new_words(1, 8)
    native([sample], address)
    return native if words[_HEAD:].tolist() == [sample.ctypes.data, 2, id(sample.dtype), 0x500, 3, 20, 5, 4] else None
