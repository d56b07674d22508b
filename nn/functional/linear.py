"""The dense layer's arithmetic."""

from __future__ import annotations

from typing import Any

from ...devices.runtime.view import unwrap
from ...matrix.matrix import Matrix
from ...transforms.gradients import formulas
from .arrays import as_input, as_operands, with_rule


def linear(x: Any, weight: Any, bias: Any = None) -> Matrix:
    """`x @ weight.T + bias` over the last axis."""
    x, weight = as_operands(x, weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"weight: got shape {weight.shape} for x of shape {x.shape}, expected (out, x's last length)")
    bias, turned = None if bias is None else as_input(bias, "bias", weight, any_float=True), weight.T
    layouts = unwrap(x).layout, unwrap(turned).layout

    def forward() -> Any:
        y = x @ turned
        if bias is not None:
            y += bias
        return y

    def backward(_: object, g: Matrix, x: Matrix | None, turned: Matrix | None) -> list[Matrix | None]:
        return [*formulas.matmul(g, x, turned, *layouts), g]

    # The tape would derive the same from two steps, which costs a small model a tenth more.
    return with_rule(
        forward, [x, turned, bias], backward, lambda needs: [x if needs[1] else None, turned if needs[0] else None]
    )
