"""A model's buffers across a session's step, which may write into them or assign them, as in `self.n = self.n + 1`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..kernels.dtypes import FLOATS
from ..matrix.matrix import Matrix
from ..transforms import trees
from ..transforms.gradients.calls import stop_gradient
from .layer import Layer
from .members import members


def _slots(holder: Any, key: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each place that can be assigned to, in a buffer and in the lists and dicts that it is made of, with its value."""
    yield holder, key, (value := holder[key])
    for inner in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from _slots(value, inner)


def _all_slots(layers: Iterable[Layer]) -> list[tuple[Any, Any, Any]]:
    return [x for layer in layers for name in layer.buffers if name in vars(layer) for x in _slots(vars(layer), name)]


def _arrays(layer: Layer, name: str) -> dict[str, Any]:
    return {key: item for key, item in members(vars(layer).get(name), name) if item is not None}


class SavedBuffers:
    """The buffers as they are now, for a step that may be skipped."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._slots = _all_slots(layers)
        self._copies = [(x, x.copy()) for _, _, value in self._slots for x in _own_arrays(value)]

    def restore(self) -> None:
        for holder, key, value in self._slots:
            holder[key] = value
        for array, values in self._copies:
            array[...] = values


def _own_arrays(value: Any) -> list[Matrix]:
    """Those in a list or a dict have slots of their own."""
    return [] if isinstance(value, list | dict) else [x for x in trees.leaves(value) if isinstance(x, Matrix)]


@contextmanager
def keeping_their_form(layers: Iterable[Layer]) -> Iterator[None]:
    """Around a step. An array that is assigned gets the old one's dtype, and memory that nothing else uses."""
    layers = [layer for layer in layers if layer.buffers]
    before, slots = [(x, name, _arrays(x, name)) for x in layers for name in x.buffers], _all_slots(layers)
    try:
        yield
        for layer, name, old in before:
            new = _arrays(layer, name)
            changed = [key for key in old | new if new.get(key) is not old.get(key)]
            for key in changed if old else ():
                _check_fit(new.get(key), old.get(key), f"the buffer {key!r} of {type(layer).__name__}")
            copies = {id(new[key]): _own_copy(new[key], old.get(key)) for key in changed}
            for holder, key, value in _slots(vars(layer), name) if changed else ():
                if not isinstance(value, list | dict):
                    holder[key] = trees.mapped(lambda item, copies=copies: copies.get(id(item), item), value)  # type: ignore[misc]
    except BaseException:
        for holder, key, value in slots:
            holder[key] = value
        raise


def _own_copy(item: Any, like: Any) -> Any:
    return stop_gradient(item).astype((item if like is None else like).dtype) if isinstance(item, Matrix) else item


def _check_fit(new: Any, old: Any, label: str) -> None:
    are_arrays = isinstance(new, Matrix) and isinstance(old, Matrix)
    if not (are_arrays and new.shape == old.shape and (old.dtype in FLOATS or new.dtype not in FLOATS)):
        raise ValueError(f"{label}: got {_described(new)} during a step, expected {_described(old)} as before")


def _described(item: Any) -> str:
    return f"{item.dtype} of shape {item.shape}" if isinstance(item, Matrix) else type(item).__name__
