"""Attention: a plain softmax between two products.

The order is part of the bits. The queries are scaled and multiplied by the keys; the masks are added to each other,
and their sum to those scores; and the softmax of that is multiplied by the values. 16-bit operands are widened to
float32 first, and only the result is rounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ...devices.runtime.checks import check_flag, check_number
from ...kernels.dtypes import BOOL, FLOATS, arithmetic
from ...matrix.functions import softmax, where
from ...matrix.matrix import Matrix
from ...matrix.user_kernel import kernel
from ...transforms.gradients.calls import stop_gradient
from .arrays import as_beside, as_input, as_operands, check_broadcast, counting, wide

_where_equal = kernel(lambda flag, hiding, value: where(flag == hiding, value, 0))
_where_later = kernel(lambda query, key, value: where(key > query, value, 0))
_unless_blind = kernel(lambda x, peak: where(peak == -math.inf, 0, x))


def as_mask(mask: Any, argument: str, query: Matrix, *, hiding: bool) -> Matrix:
    """What to add to the scores. Of bools, the value `hiding` gives minus infinity and the other zero."""
    mask, real = as_beside(mask, argument, query, "the query"), arithmetic(query.dtype)
    if mask.dtype == BOOL:
        return _where_equal(mask, hiding, real.type(-math.inf))  # type: ignore[no-any-return]
    if mask.dtype not in FLOATS:
        raise TypeError(f"{argument}: got dtype {mask.dtype}, expected bools, or floats to add to the scores")
    return mask.astype(real, copy=False)  # type: ignore[no-any-return]


def attend(
    query: Matrix,
    key: Matrix,
    value: Matrix,
    masks: Sequence[Matrix],
    is_causal: bool,
    scale: float | None = None,
    dropout: Callable[[Matrix], Matrix] | None = None,
    need_weights: bool = False,
) -> tuple[Matrix, Matrix | None]:
    """The result and, if they are needed, the weights before they are rounded. The operands have been checked."""
    scores = (wide(query) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ wide(key).mT
    terms, peak = [*masks], None
    if is_causal:
        queries, keys = (counting(scores, length) for length in scores.shape[-2:])
        terms.append(_where_later(queries[:, None], keys, scores.dtype.type(-math.inf)))
    if terms:
        mask = reduce(add, terms)
        if masks:
            # A query that may see no key would get NaN from the softmax. It sees them all, and its result is zeroed.
            peak = stop_gradient(mask := mask[None] if not mask.ndim else mask).max(-1, keepdims=True)
            mask = _unless_blind(mask, peak)
        scores = scores + mask
    weights = softmax(scores) if dropout is None else dropout(softmax(scores))
    y = weights @ wide(value)
    if peak is not None:
        y, weights = _unless_blind(y, peak), _unless_blind(weights, peak) if need_weights else weights
    return y.astype(query.dtype, copy=False), weights if need_weights else None


def _batch_of(query: Matrix, key: Matrix, value: Matrix) -> tuple[int, ...]:
    """The leading axes of the scores, after checking all three shapes."""
    shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) >= 2 and key.shape[-2:] == (value.shape[-2], query.shape[-1]) and all(key.shape[-2:]):
        try:
            np.broadcast_shapes(batch := np.broadcast_shapes(query.shape[:-2], key.shape[:-2]), value.shape[:-2])
            return batch
        except ValueError:
            pass
    raise ValueError(
        f"query, key and value: got shapes {shapes[0]}, {shapes[1]} and {shapes[2]}, expected (..., L, E), "
        f"(..., S, E) and (..., S, V), with leading axes that broadcast and with neither S nor E 0"
    )


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Matrix:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`. In a mask of bools, True marks what may be seen."""
    if check_number(dropout_p, "dropout_p"):
        raise ValueError(
            f"dropout_p: got {dropout_p!r}, expected 0, since a function has no seed; "
            f"use MultiheadAttention, or a Dropout layer on the softmax"
        )
    query, key = as_operands(query, key, ("query", "key"))
    value = as_input(value, "value", key)
    batch = _batch_of(query, key, value)
    masks = [] if attn_mask is None else [as_mask(attn_mask, "attn_mask", query, hiding=False)]
    for mask in masks:
        check_broadcast(mask, "attn_mask", (*batch, query.shape[-2], key.shape[-2]))
    scale = None if scale is None else check_number(scale, "scale", -math.inf, above=True)
    return attend(query, key, value, masks, check_flag(is_causal, "is_causal"), scale)[0]
