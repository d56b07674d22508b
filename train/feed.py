"""Items from an iterable or a callback, regrouped into batches and released."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..devices.interop.foreign import is_device_array, view_of
from ..devices.runtime.signals import AT_ONCE, NEVER, Interrupts
from ..kernels.layout import Shape
from ..matrix.functions import concatenate
from ..matrix.matrix import Matrix, wrap
from ..matrix.ops.values import host_values
from .batches import SINGLE, Several, Signature, arrays_of
from .pixels import Pixels

_END: Any = object()


def items_of(data: Any) -> Iterator[Any]:
    if isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        if not isinstance(data, str | bytes | dict) and not hasattr(data, "shape"):
            items: Iterator[Any] = iter(data)
            return items
    elif callable(data):
        return _until_none(data)
    raise TypeError(f"data: got {type(data).__name__}, expected an iterable of (x, y) pairs, or a function giving them")


def _until_none(feed: Callable[[], Any]) -> Iterator[Any]:
    while (item := feed()) is not None:
        yield item


def _array(data: Any, argument: str) -> Any:
    if type(data) is Several:
        return data.mapped(lambda array: _array(array, argument))
    if type(data) is np.ndarray or type(data) is Matrix:
        return data
    return wrap(view_of(data, argument)) if is_device_array(data) else host_values(data, None, argument)


def _copy(array: Any) -> Any:
    if type(array) is Several:
        return array.mapped(_copy)
    return array.numpy() if type(array) is Matrix and array.device.info.memory == "host" else array.copy()


def _joined(pieces: tuple[Any, ...]) -> Any:
    if any(type(piece) is Several for piece in pieces):
        if len({(getattr(piece, "form", None), len(arrays_of(piece))) for piece in pieces}) > 1:
            raise ValueError("data: got items with different arrays in one batch, expected the same ones in each")
        return Several(list(map(_joined, zip(*map(arrays_of, pieces)))), pieces[0].form)
    device = next((piece.device for piece in pieces if type(piece) is Matrix), None)
    if device is None:
        return np.concatenate(pieces)
    return concatenate([x.to(device) if type(x) is Matrix else Matrix(x, device=device) for x in pieces])


class Feed:
    """Holds one item at most. That is used up and released before the next is fetched, so its memory may be reused."""

    def __init__(
        self,
        items: Iterator[Any],
        release: Callable[[Any], object] | None,
        batch_size: int | None,
        sample_shape: Callable[[Shape, Shape], Shape],
        interrupts: Interrupts,
        signatures: tuple[Signature, Signature],
    ) -> None:
        self._signatures = signatures
        self._items, self._release, self._size = items, release, batch_size
        self._sample_shape, self._interrupts = sample_shape, interrupts
        self._item: Any = _END
        self._x: Any = None
        self._y: Any = None
        self._used = self._rows = self._count = 0
        self._has_ended = False

    def has_more(self) -> bool:
        """This ends the life of the batch that was taken last."""
        while self._used == self._rows:
            self.release()
            if self._has_ended:
                return False
            try:
                self._interrupts.patience = AT_ONCE
                if self._interrupts.caught:
                    self._interrupts.deliver()
                self._item = next(self._items, _END)
            finally:
                self._interrupts.patience = NEVER
            if self._item is _END:
                self._has_ended = True
            else:
                self._unpack(self._item)
        return True

    def _unpack(self, item: Any) -> None:
        self._count += 1
        inputs, targets = self._signatures
        if isinstance(item, tuple | list) and len(item) > 2 and inputs.accepts(*item[:-1]):
            item = Several(item[:-1], SINGLE), item[-1]
        if not isinstance(item, tuple | list) or len(item) != 2:
            length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
            raise TypeError(f"data, item {self._count}: got {type(item).__name__}{length}, expected a pair (x, y)")
        x, y = item
        if type(x) is not np.ndarray or type(y) is not np.ndarray:
            x, y = inputs.grouped(x), targets.grouped(y)
        if type(x) is not Pixels or self._size is not None:
            x = _array(np.asarray(x) if type(x) is Pixels else x, "data's inputs")
        y = _array(y, "data's targets")
        shape = x.shape
        if self._size is not None:
            sample = self._sample_shape(shape, y.shape)
            if shape == sample:
                x, y, shape = x[None], y[None], (1, *shape)
            elif shape[1:] != sample:
                raise ValueError(
                    f"data, item {self._count}: got inputs of shape {shape}, "
                    f"expected one sample of the session's input_shape {sample}, or a batch of those"
                )
        if not shape or shape[:1] != y.shape[:1]:
            hint = "; single samples need a batch_size" if self._size is None else ""
            raise ValueError(
                f"data, item {self._count}: got inputs of shape {shape} and targets of shape {y.shape}, "
                f"expected a batch with one target for each input{hint}"
            )
        if Several in (type(x), type(y)) and {a.shape[:1] for a in (*arrays_of(x), *arrays_of(y))} != {shape[:1]}:
            shapes = ", ".join(str(array.shape) for array in (*arrays_of(x), *arrays_of(y)))
            raise ValueError(
                f"data, item {self._count}: got arrays of shapes {shapes}, expected {shape[0]} rows in each"
            )
        self._x, self._y, self._used, self._rows = x, y, 0, shape[0]

    def _slice(self, most: int) -> tuple[Any, Any]:
        start = self._used
        self._used = end = min(start + most, self._rows)
        return (self._x, self._y) if end - start == self._rows else (self._x[start:end], self._y[start:end])

    def take(self) -> tuple[Any, Any]:
        """The next batch, once `has_more` has said that there is one."""
        wanted = self._size or self._rows
        if self._rows - self._used >= wanted:
            return self._slice(wanted)
        pieces: list[tuple[Any, Any]] = []
        while wanted and self.has_more():
            x, y = self._slice(wanted)
            if pieces and y.shape[1:] != (expected := pieces[0][1].shape[1:]):
                raise ValueError(
                    f"data, item {self._count}: got targets of shape {y.shape[1:]} each, expected {expected} as before"
                )
            pieces.append((_copy(x), _copy(y)))
            wanted -= len(x)
        inputs, targets = zip(*pieces)
        return _joined(inputs), _joined(targets)

    def release(self) -> None:
        item, self._item = self._item, _END
        self._x = self._y = None
        if item is not _END and self._release is not None:
            self._release(item)
