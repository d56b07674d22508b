"""A pickle of a built-in layer leaves out its last batch, which is users' data and often far larger than the model."""

from __future__ import annotations

import copy
import copyreg
from typing import Any

#: The attributes in which built-in layers and losses keep arrays for their backward pass.
_ACTIVATIONS = frozenset(
    {"_input", "_output", "_image", "_padded", "_winners", "_factors", "_mean", "_scale"}
    | {"_prediction", "_target", "_operands"}
)


def _pickled(layer: object) -> tuple[Any, ...]:
    return object.__new__, (type(layer),), {name: x for name, x in vars(layer).items() if name not in _ACTIVATIONS}


def _copied(layer: object, memo: dict[int, Any] | None = None) -> object:
    """`copy` would go by `_pickled` too, but a copy can take over between the forward and the backward pass."""
    twin = object.__new__(type(layer))
    if memo is not None:
        memo[id(layer)] = twin
    vars(twin).update(vars(layer) if memo is None else copy.deepcopy(vars(layer), memo))
    return twin


class _OnlyForItsOwnClass:
    """A subclass gets None, which leaves its copies to `copy` and to its own `__getstate__`."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __get__(self, layer: object, kind: type) -> Any:
        return _copied.__get__(layer, kind) if kind is self._kind else None


def leave_activations_out(kind: Any) -> None:
    copyreg.pickle(kind, _pickled)
    kind.__copy__ = kind.__deepcopy__ = _OnlyForItsOwnClass(kind)
