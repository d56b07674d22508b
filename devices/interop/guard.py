"""Looks over many arrays quickly, to learn whether a plan that was made for others still fits them."""

from __future__ import annotations

import ctypes
import sys
from array import array as words_array
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..backends.cpu import CpuDevice
from ..registry import opened_devices
from ..runtime.view import View
from .foreign import is_instance, view_of

_WORDS_PER_ARRAY = 20
#: From guard.c: the words before the addresses, and the flag for a changed layout.
_HEAD, _NEW_LAYOUTS = 7, 2
_new = tuple.__new__


class Snapshot(NamedTuple):
    #: Equal between two surveys only if the arrays have the same devices and layouts, and None in the same places.
    layouts: Any
    #: 0 for None.
    addresses: list[int]


class _Reader(NamedTuple):
    layout: Callable[[Any], Any]
    address: Callable[[Any], int]


def _of_view(array: Any) -> Any:
    view = view_of(array, "an array")
    return view.device, view.layout, view.writeable


def _of_tensor(tensor: Any) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg() or tensor.is_conj()


_NOTHING = _Reader(lambda _: None, lambda _: 0)
_MATRIX = _Reader(attrgetter("_view.device", "_view.layout", "_view.writeable"), attrgetter("_view.buffer.address"))
_NUMPY = _Reader(
    attrgetter("shape", "strides", "dtype", "flags.num"),
    lambda array: array.__array_interface__["data"][0],
)
_CUPY = _Reader(attrgetter("shape", "strides", "dtype", "data.device_id"), attrgetter("data.ptr"))
_ANY = _Reader(_of_view, lambda array: view_of(array, "an array").buffer.address)
_readers: dict[type, _Reader] = {type(None): _NOTHING, np.ndarray: _NUMPY}


def _reader(array: Any) -> _Reader:
    kind = type(array)
    if kind not in _readers:
        if type(getattr(array, "_view", None)) is View:
            _readers[kind] = _MATRIX
        elif is_instance(array, "torch", "Tensor"):
            _readers[kind] = _Reader(_of_tensor, kind.data_ptr)
        else:
            _readers[kind] = _CUPY if is_instance(array, "cupy", "ndarray") else _ANY
    return _readers[kind]


class ArrayGuard:
    """Surveys lists of one length. An array that cannot be described gives layouts that equal nothing."""

    def __init__(self, count: int) -> None:
        self._count = count
        cpu = next((device for device in opened_devices() if isinstance(device, CpuDevice)), None)
        self._native = cpu and _native_guard(cpu)
        self._words: Any = None
        self._address = 0
        self._last: Snapshot | None = None
        #: The layouts of the last list of tensors and, once they have come twice, PyTorch's own check for them.
        self._tensor_layouts: Any = None
        self._tensor_check: Callable[..., bool] | None = None

    def survey(self, arrays: list[Any]) -> Snapshot:
        """While NumPy arrays stay as they are, this gives the very same object."""
        if self._native and (type(arrays[0]) is np.ndarray or arrays[0] is None):
            if self._words is None:
                self._words, self._address = _new_words(self._count, self._count * _WORDS_PER_ARRAY + 256)
            # Put aside, since an interrupt after the call would leave it out of date.
            last, self._last = self._last, None
            news = self._native(arrays, self._address)
            if news == 0 and last is not None:
                self._last = last
                return last
            if news >= 0:
                words, end = self._words, _HEAD + self._count
                is_alike = last is not None and not news & _NEW_LAYOUTS
                layouts = last.layouts if last and is_alike else words[end : _HEAD + words[_HEAD - 1]].tobytes()
                self._last = found = _new(Snapshot, (layouts, words[_HEAD:end].tolist()))
                return found
        try:
            if self._tensor_check is not None and self._tensor_check(*arrays):
                return Snapshot(self._tensor_layouts, list(map(self._tensor_layouts[0].data_ptr, arrays)))
            kinds = list(map(type, arrays))
            if kinds.count(kinds[0]) == len(kinds):
                layout, address = _reader(arrays[0])
                survey = Snapshot((kinds[0], list(map(layout, arrays))), list(map(address, arrays)))
                if layout is _of_tensor:
                    self._learn(arrays, survey.layouts)
                return survey
            pairs = [(_reader(array), array) for array in arrays]
            return Snapshot((kinds, [r.layout(array) for r, array in pairs]), [r.address(array) for r, array in pairs])
        except (TypeError, ValueError, RuntimeError):
            return Snapshot(object(), [])

    def _learn(self, tensors: list[Any], layouts: Any) -> None:
        if layouts != self._tensor_layouts:
            self._tensor_layouts, self._tensor_check = layouts, None
        elif _has_tensor_check():
            # A check that has just failed minds something that does not matter here, such as `requires_grad`.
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
    survey = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(("tercet_guard", cpu.runtime))
    # Checked in Python first, where a wrong guess about the struct cannot follow a wild pointer.
    sample = np.empty((3, 5), np.float32)
    fields = (ctypes.c_ssize_t * 7).from_address(id(sample) + object.__basicsize__)
    if (fields[0], fields[5]) != (sample.ctypes.data, id(sample.dtype)):
        return None
    words, address = _new_words(1, 8)
    survey([sample], address)
    return survey if words[_HEAD:].tolist() == [sample.ctypes.data, 2, id(sample.dtype), 0x500, 3, 20, 5, 4] else None
