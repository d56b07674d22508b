"""The dense layer, and flattening for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix, matmul
from ..description import built_in
from ..functional.arrays import as_gradient, as_input, draw_weights, gradient_of, new_parameter, saved
from ..layer import Layer, fresh_key


@built_in
class Linear(Layer):
    """`x @ weight.T + bias` over the last axis. The weight is (out_features, in_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.in_features = check_count(in_features, "in_features", 1)
        self.out_features = check_count(out_features, "out_features", 1)
        self.weight = new_parameter((self.out_features, self.in_features), dtype, device)
        self.bias = new_parameter((self.out_features,), dtype, device) if check_flag(bias, "bias") else None
        self._initialize(fresh_key())

    @staticmethod
    def _weight_shape(options: Mapping[str, Any]) -> list[Any]:
        return [options.get("out_features"), options.get("in_features")]

    def _declared_traits(self) -> Traits:
        return Traits(features=(self.in_features, self.out_features) if type(self) is Linear else None)

    def _initialize(self, key: int) -> None:
        draw_weights(self.weight, self.bias, key)

    def forward(self, x: Matrix) -> Matrix:
        x = as_input(x, "the input of Linear", self.weight)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"the input of Linear: got shape {x.shape}, expected (..., {self.in_features})")
        self._input = x
        y = x @ self.weight.T
        if self.bias is not None:
            y += self.bias
        return y

    def _fill_gradients(self, gradient: Matrix) -> Matrix:
        x = saved(self, "_input")
        gradient = as_gradient(self, gradient, x, (*x.shape[:-1], self.out_features))
        rows = gradient.reshape(-1, self.out_features)
        matmul(rows.T, x.reshape(-1, self.in_features), out=gradient_of(self.weight))
        if self.bias is not None:
            rows.sum(0, out=gradient_of(self.bias))
        return gradient

    def backward(self, gradient: Matrix) -> Matrix:
        return self._fill_gradients(gradient) @ self.weight


@built_in
class Flatten(Layer):
    """Joins all axes but the first, in index order."""

    _TRAITS = Traits(output_shape="flat")

    def forward(self, x: Matrix) -> Matrix:
        if x.ndim == 0:
            raise ValueError("the input of Flatten: got shape (), expected (batch, ...)")
        self._input = x
        return x.reshape(len(x), math.prod(x.shape[1:]))

    def backward(self, gradient: Matrix) -> Matrix:
        x = saved(self, "_input")
        return as_gradient(self, gradient, x, (len(x), math.prod(x.shape[1:]))).reshape(x.shape)
