"""The dense layer, and flattening for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from .. import functional
from ..description import built_in
from ..functional.arrays import WeightShapes, draw_weights, input_of, new_parameter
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
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        yield "weight", [options["out_features"], options["in_features"]]

    def _declared_traits(self) -> Traits:
        return Traits(features=(self.in_features, self.out_features) if type(self) is Linear else None)

    def _initialize(self, key: int) -> None:
        draw_weights(self.weight, self.bias, key)

    def forward(self, x: Matrix) -> Matrix:
        x = input_of(self, x, self.weight)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"the input of Linear: got shape {x.shape}, expected (..., {self.in_features})")
        return functional.linear(x, self.weight, self.bias)


@built_in
class Flatten(Layer):
    """Joins all axes but the first, in index order."""

    _TRAITS = Traits(output_shape="flat")

    def forward(self, x: Matrix) -> Matrix:
        if (x := x if isinstance(x, Matrix) else input_of(self, x)).ndim == 0:
            raise ValueError("the input of Flatten: got shape (), expected (batch, ...)")
        return x.reshape(len(x), math.prod(x.shape[1:]))
