"""Buffers that a pass assigns to, as in `self.total = self.total + x`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..kernels.dtypes import FLOATS
from ..matrix.matrix import Matrix
from ..transforms.gradients.calls import stop_gradient
from .layer import Layer
from .options import members


def _slots(holder: Any, key: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each place that can be assigned to, in a buffer and in the lists and dicts that it is made of, with its value."""
    yield holder, key, (value := holder[key])
    for inner in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from _slots(value, inner)


def _arrays(layer: Layer, names: Iterable[str]) -> dict[str, Any]:
    return dict(members({name: vars(layer).get(name) for name in names}))


@contextmanager
def kept_in_place(layers: Iterable[Layer]) -> Iterator[None]:
    """Around a step. A new array's values are written into the old one, which is the one that a replay reads."""
    names = [(layer, [name for name in layer.buffers if vars(layer).get(name) is not None]) for layer in layers]
    before = [(layer, own, _arrays(layer, own)) for layer, own in names if own]
    slots = [slot for layer, own, _ in before for name in own for slot in _slots(vars(layer), name)]
    try:
        yield
        after = [_arrays(layer, own) for layer, own, _ in before]
    finally:
        for holder, key, value in slots:
            holder[key] = value
    changes = []
    for (layer, _, arrays), now in zip(before, after):
        for name in sorted(arrays.keys() | now.keys()):
            old, new = arrays.get(name), now.get(name)
            if new is old:
                continue
            if not (isinstance(new, Matrix) and isinstance(old, Matrix) and _fits(new, old)):
                raise ValueError(
                    f"the buffer {name!r} of {type(layer).__name__}: got {_described(new)} during a step, "
                    f"expected {_described(old)} as before"
                )
            changes.append((old, stop_gradient(new).copy()))
    for old, values in changes:
        old[...] = values


def _fits(new: Matrix, old: Matrix) -> bool:
    return new.shape == old.shape and (old.dtype in FLOATS or new.dtype not in FLOATS)


def _described(item: Any) -> str:
    return f"{item.dtype} of shape {item.shape}" if isinstance(item, Matrix) else type(item).__name__
