"""Functions with a gradient rule of the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from ...devices.runtime import listening
from ...devices.runtime.checks import check_same_device
from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import FLOATS
from ...matrix.matrix import Matrix
from ...matrix.namespace.making import zeros_like
from ...matrix.rows import RowGradient
from .. import trees
from .calls import Function, stop_gradient
from .passes import as_matrix
from .steps import followers, hiding, note


def copied(item: Any, like: View) -> Any:
    """Results get memory of their own, so that none is taken for an argument or for another's."""
    matrix = as_matrix(np.asarray(item) if isinstance(item, np.generic) else item, like.device)
    if isinstance(matrix, float):
        return Matrix.full((), matrix, like.layout.dtype, like.device)
    return matrix.copy() if isinstance(matrix, Matrix) else matrix


def checked(gradient: Any, like: View, name: str) -> Matrix:
    """What a user's rule has given for an input. A broadcast of the input's shape is summed later."""
    shape = like.layout.shape
    g = copied(gradient, like)
    if (
        not isinstance(g, Matrix)
        or g.ndim < len(shape)
        or any(n not in (1, m) for n, m in zip(shape[::-1], g.shape[::-1]))
    ):
        raise ValueError(f"{name}: got shape {getattr(g, 'shape', None)}, expected {shape}")
    check_same_device(unwrap(g), name, like, "the input")
    return g if g.dtype in FLOATS else g.astype(like.layout.dtype)


def custom_gradient(rule: Function) -> Callable[[Function], Function]:
    """A decorator. `rule(gradient, result, *args)` gives the gradient of each argument, or None for a constant.

    The function itself is not differentiated, so it may call any library. Second derivatives go through the rule.
    """
    if not callable(rule):
        raise TypeError(f"rule: got {type(rule).__name__}, expected a function of (gradient, result, *args)")

    def decorate(function: Function) -> Function:
        @wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if not listening.tapes or not followers(
                [unwrap(x) for x in trees.leaves([args, kwargs]) if isinstance(x, Matrix)]
            ):
                with hiding(name):
                    return function(*args, **kwargs)
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            return _call(function, rule, name, bound.args, bound.kwargs)

        name = getattr(function, "__name__", "a function") + ", which has a gradient rule of its own,"
        return call

    return decorate


def _call(function: Function, rule: Function, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    device = next(x.device for x in trees.leaves([args, options]) if isinstance(x, Matrix))
    args = trees.mapped(lambda item: as_matrix(item, device), args)
    inputs = [unwrap(item) if isinstance(item, Matrix) else None for item in trees.leaves(args)]
    tapes = followers(inputs)
    lists: list[list[View | None]] = [[] for _ in tapes]
    for (tape, _), kept in zip(tapes, lists):
        tape.keep(kept, inputs)
    like = next(unwrap(x) for x in trees.leaves([args, options]) if isinstance(x, Matrix) and x.dtype in FLOATS)
    with hiding(name):
        outcome = trees.mapped(lambda item: copied(item, like), function(*stop_gradient(args), **options))
    results = [unwrap(item) if isinstance(item, Matrix) else None for item in trees.leaves(outcome)]
    forms = trees.mapped(lambda item: None if isinstance(item, Matrix) else item, (outcome, args))

    def backward(needs: Sequence[bool], *arrays: Matrix | None) -> Sequence[Any]:
        count = len(trees.leaves(forms[0]))
        own, outputs = arrays[count:-count], arrays[-count:]
        filled = [x if x is not None else other for x, other in zip((*outputs, *own), trees.leaves(forms))]
        result, given = trees.refilled(forms, filled)
        incoming = [zeros_like(y) if g is None and y is not None else g for g, y in zip(arrays, outputs)]
        found = rule(trees.refilled(forms[0], incoming), result, *given, **options)
        found = (found,) if not isinstance(found, tuple) or (len(given) == 1 and isinstance(given[0], tuple)) else found
        label = f"the gradients from the rule of {name.partition(',')[0]}"
        if len(found) > len(given) or (
            len(found) < len(given) and any(needs[len(trees.leaves(given[: len(found)])) :])
        ):
            raise ValueError(f"{label}: got {len(found)}, expected a tuple of {len(given)}, one for each argument")
        pairs = []
        for at, argument in enumerate(given):
            part = found[at] if at < len(found) else None
            pairs += trees.matching(
                trees.mapped(lambda _: None, argument) if part is None else part, argument, f"{label}[{at}]"
            )
        return [
            g if g is None or not is_needed or isinstance(g, RowGradient) else checked(g, unwrap(x), own_label)  # type: ignore[arg-type]
            for (own_label, g), x, is_needed in zip(pairs, own, needs)
        ]

    note(tapes, lists, len(inputs), results, backward)
    for (tape, _), kept in zip(tapes, lists):
        tape.keep(kept, results)
    return outcome
