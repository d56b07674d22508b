"""The dense layer's arithmetic."""

from __future__ import annotations

from typing import Any

from ...matrix.matrix import Matrix
from .arrays import as_input, as_operands


def linear(x: Any, weight: Any, bias: Any = None) -> Matrix:
    """`x @ weight.T + bias` over the last axis."""
    x, weight = as_operands(x, weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"weight: got shape {weight.shape} for x of shape {x.shape}, expected (out, x's last length)")
    y: Matrix = x @ weight.T
    if bias is not None:
        y += as_input(bias, "bias", weight, any_float=True)
    return y
