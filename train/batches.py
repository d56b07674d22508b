"""The inputs or the targets of a batch, where a model or a loss takes several arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..kernels.layout import Shape
from ..nn.layer import Layer, Sequential
from ..nn.losses import Loss
from ..nn.passes import has_own_backward, has_own_forward

_MOST_ARRAYS = 64


class Form(NamedTuple):
    """How the arrays are passed."""

    #: The keys of a dict, or None for a tuple.
    keys: tuple[Any, ...] | None
    #: Whether each array is an argument, or else the dict or tuple is one.
    is_spread: bool

    def arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.keys is None:
            return (tuple(arrays) if self.is_spread else (tuple(arrays),)), {}
        named = dict(zip(self.keys, arrays))
        return ((), named) if self.is_spread else ((named,), {})


SINGLE = Form(None, True)


class Several:
    """Arrays with one row for each sample. It is sliced as one array is, and has the shape of the first."""

    def __init__(self, arrays: Sequence[Any], form: Form) -> None:
        self.arrays, self.form = arrays, form

    @property
    def shape(self) -> Shape:
        return self.arrays[0].shape  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> Several:
        return self.mapped(lambda array: array[index])

    def mapped(self, function: Callable[[Any], Any]) -> Several:
        return Several(list(map(function, self.arrays)), self.form)


def arrays_of(part: Any) -> Sequence[Any]:
    return part.arrays if type(part) is Several else (part,)


class Signature:
    """What a model's `forward` takes, or a loss's after the prediction."""

    def __init__(self, owner: Layer | Loss) -> None:
        self._signature, self._before = inspect.signature(owner.forward), [None] * isinstance(owner, Loss)
        while type(owner) is Sequential and len(owner):
            owner = owner[0]
        # For others a tuple of arrays has always been one batch of samples.
        self._takes_tuples = has_own_forward(owner) and not has_own_backward(owner)

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        try:
            self._signature.bind(*self._before, *args, **kwargs)
        except TypeError:
            return False
        return True

    def grouped(self, part: Any) -> Any:
        """A dict, a tuple or a list as `Several`, unless it is the values of one array."""
        if isinstance(part, dict) and part:
            is_spread = all(type(key) is str for key in part) and self.accepts(**part)
            return Several(list(part.values()), Form(tuple(part), is_spread))
        if not isinstance(part, tuple | list) or not 1 < len(part) <= _MOST_ARRAYS:
            return part
        are_arrays = isinstance(part, tuple) and all(hasattr(item, "shape") for item in part)
        if self.accepts(*part) and (not self.accepts(None) or (are_arrays and self._takes_tuples)):
            return Several(part, SINGLE)
        return Several(part, Form(None, False)) if are_arrays and self._takes_tuples else part
