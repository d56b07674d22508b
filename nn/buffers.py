"""Buffers that a pass assigns to, as in `self.total = self.total + x`.

A replay reads and writes the same memory each time, so the new values go into the old array. The first array may be
the user's, or stand in two places, so the first assignment replaces it by one that a session may overwrite.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from ..devices.runtime.view import unwrap
from ..kernels.dtypes import FLOATS
from ..matrix.matrix import Matrix
from ..transforms import trees
from ..transforms.gradients.calls import stop_gradient
from .layer import Layer
from .options import members, note_change

_owned: WeakSet[Any] = WeakSet()


def _slots(holder: Any, key: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each place that can be assigned to, in a buffer and in the lists and dicts that it is made of, with its value."""
    yield holder, key, (value := holder[key])
    for inner in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from _slots(value, inner)


def _arrays(layer: Layer, name: str) -> dict[str, Any]:
    return {key: item for key, item in members(vars(layer).get(name), name) if item is not None}


def _owned_copy(item: Any, like: Any) -> Any:
    if not isinstance(item, Matrix):
        return item
    copy = stop_gradient(item).astype((item if like is None else like).dtype)
    _owned.add(unwrap(copy).storage)
    return copy


@contextmanager
def kept_in_place(layers: Iterable[Layer], replaced: list[tuple[Matrix, Matrix]]) -> Iterator[None]:
    """Around a step. Each array that takes an old one's place is added to `replaced`, with the old one."""
    before = [(layer, name, _arrays(layer, name)) for layer in layers for name in layer.buffers]
    slots = [slot for layer, name, _ in before if name in vars(layer) for slot in _slots(vars(layer), name)]
    places = Counter(unwrap(array).storage for _, _, old in before for array in old.values())
    free = {storage for storage, count in places.items() if count == 1 and storage in _owned}
    writes, replacements = [], []
    try:
        yield
        for layer, name, old in before:
            new = _arrays(layer, name)
            changed = [key for key in old | new if new.get(key) is not old.get(key)]
            for key in changed if old else ():
                _check_fit(new.get(key), old.get(key), f"the buffer {key!r} of {type(layer).__name__}")
            if all(key in old and unwrap(old[key]).storage in free for key in changed):
                writes += [(old[key], stop_gradient(new[key]).copy()) for key in changed]
            else:
                copies = {key: _owned_copy(item, old.get(key)) for key, item in members(vars(layer)[name], name)}
                replacements.append((layer, name, trees.refilled(vars(layer)[name], list(copies.values()))))
                replaced += [(copies[key], array) for key, array in old.items()]
    finally:
        for holder, key, value in slots:
            holder[key] = value
    for array, values in writes:
        array[...] = values
    for layer, name, value in replacements:
        vars(layer)[name] = value
        note_change()


def _check_fit(new: Any, old: Any, label: str) -> None:
    are_arrays = isinstance(new, Matrix) and isinstance(old, Matrix)
    if not (are_arrays and new.shape == old.shape and (old.dtype in FLOATS or new.dtype not in FLOATS)):
        raise ValueError(f"{label}: got {_described(new)} during a step, expected {_described(old)} as before")


def _described(item: Any) -> str:
    return f"{item.dtype} of shape {item.shape}" if isinstance(item, Matrix) else type(item).__name__
