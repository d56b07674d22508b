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


def leave_activations_out(kind: Any) -> None:
    copyreg.pickle(kind, _pickled)
    kind.__copy__ = kind.__deepcopy__ = _copied
