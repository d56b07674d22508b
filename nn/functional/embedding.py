"""Looking up the rows of a table."""

from __future__ import annotations

from typing import Any

from ...devices.runtime.checks import check_count, check_flag
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import INT64, INTEGERS, as_dtype
from ...matrix.functions import where
from ...matrix.matrix import Matrix
from ...matrix.ops.indexing import whole_numbers
from ...matrix.rows import RowGradient
from ...matrix.user_kernel import kernel
from ...transforms.gradients.calls import stop_gradient
from .arrays import as_beside, as_input, taken, with_rule

_last_real_row = kernel(lambda row, padding: where(row == padding, -1, row), reduce="max")
_redirected = kernel(lambda row, padding, other: where((row == padding) & (other >= 0), other, row))
_for_padding = kernel(lambda row, padding, instead, value: where(row == padding, instead, value))


def check_padding_idx(padding_idx: Any, rows: int) -> int | None:
    return None if padding_idx is None else check_count(padding_idx, "padding_idx", -rows, rows - 1) % rows


def _row_gradient(rows: Matrix, g: Matrix, padding: int | None) -> RowGradient:
    """An optimizer would decay the padding row if that were listed, and a replay needs a list of fixed length.

    So the padding's entries become zeros for a row that is listed anyway, unless there is nothing but padding.
    """
    if padding is None or not rows.size:
        return RowGradient(rows, g)
    return RowGradient(
        _redirected(rows, padding, _last_real_row(rows, padding)), _for_padding(rows[..., None], padding, 0.0, g)
    )


def embedding(x: Any, weight: Any, padding_idx: int | None = None, *, sparse: bool = False) -> Matrix:
    """The row of `weight` for each integer in `x`. With `sparse`, the weight's gradient is a `RowGradient`."""
    if isinstance(x, Matrix) and not isinstance(weight, Matrix):
        weight = as_beside(weight, "weight", x, "x")
    weight = as_input(weight, "weight", None)
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"weight: got shape {weight.shape}, expected (num_embeddings, embedding_dim) with neither 0")
    rows, argument = as_beside(x, "x", weight, "the weight"), "the input of an embedding"
    as_dtype(rows.dtype, INTEGERS, argument)
    rows, padding = rows.astype(INT64, copy=False), check_padding_idx(padding_idx, len(weight))
    whole_numbers(unwrap(rows), None, 0, len(weight), argument)
    if check_flag(sparse, "sparse"):
        return with_rule(
            lambda: taken(weight, 0, rows), [weight], lambda _, g, rows: [_row_gradient(rows, g, padding)], [rows]
        )
    y = taken(weight, 0, rows)
    return y if padding is None else _for_padding(rows[..., None], padding, stop_gradient(y), y)
