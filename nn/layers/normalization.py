"""Normalisation over a batch, and within each sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag, check_number
from ...kernels.dtypes import FLOATS, arithmetic, as_dtype
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from ..description import built_in
from ..functional.arrays import WeightShapes, channels_last, check_layout, input_of, new_parameter
from ..functional.normalization import check_normalized_shape, layer_norm, normalized_by_batch, rms_norm
from ..layer import Layer


@built_in
class BatchNorm(Layer):
    """Normalises each channel of (N, C), (N, C, L) or (N, C, H, W) input, as PyTorch's BatchNorm1d and 2d do.

    Training uses the batch's statistics and updates the running ones, which evaluation uses. So does a frozen one.
    """

    buffers = ("running_mean", "running_var", "num_batches_tracked")
    #: In 16 bits the running statistics would stall or overflow.
    _WIDE = ("running_mean", "running_var")
    _TRAITS = Traits(output_shape="same", least_samples=2)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        layout: str = "NCHW",
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.num_features = check_count(num_features, "num_features", 1)
        self.eps = check_number(eps, "eps")
        self.momentum = check_number(momentum, "momentum", 0.0, 1.0, below=False)
        self.layout = check_layout(layout)
        self.weight, self.bias = (new_parameter((self.num_features,), dtype, device) for _ in range(2))
        self.running_mean, self.running_var = (
            Matrix.empty(self.num_features, arithmetic(self.weight.dtype), device) for _ in range(2)
        )
        self.num_batches_tracked = Matrix.empty((), "int64", device)
        self._initialize(0)

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        yield "weight", [options["num_features"]]

    def _initialize(self, key: int) -> None:
        self.weight[...] = self.running_var[...] = 1
        self.bias[...] = self.running_mean[...] = self.num_batches_tracked[...] = 0

    def forward(self, x: Matrix) -> Matrix:
        given = input_of(self, x, self.weight)
        if given.ndim < 2 or channels_last(given, self.layout).shape[-1] != self.num_features:
            expected = f"(N, {self.num_features}, ...)" if self.layout == "NCHW" else f"(N, ..., {self.num_features})"
            raise ValueError(f"the input of BatchNorm: got shape {given.shape}, expected {expected}")
        learns = self.training and (self.weight.requires_grad or self.bias.requires_grad)
        arrays = self.running_mean, self.running_var, self.weight, self.bias
        y, has_counted = normalized_by_batch(given, *arrays, learns, self.momentum, self.eps, self.layout)
        if has_counted is not None:
            self.num_batches_tracked += has_counted
        return y


class _SampleNorm(Layer):
    _TRAITS = Traits(output_shape="same")

    def __init__(
        self, normalized_shape: int | Sequence[int], is_affine: bool, dtype: object, device: str | Device | None
    ) -> None:
        self.normalized_shape = check_normalized_shape(normalized_shape)
        self.elementwise_affine = check_flag(is_affine, "elementwise_affine")
        dtype = as_dtype(dtype, FLOATS)
        self.weight = new_parameter(self.normalized_shape, dtype, device) if is_affine else None

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        if options["elementwise_affine"]:
            yield "weight", list(check_normalized_shape(options["normalized_shape"]))

    def _initialize(self, key: int) -> None:
        if self.weight is not None:
            self.weight[...] = 1


@built_in
class LayerNorm(_SampleNorm):
    """Brings the last axes, whose lengths are `normalized_shape`, to mean 0 and variance 1; then scales and shifts."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype, device)
        self.eps = check_number(eps, "eps")
        has_bias = check_flag(bias, "bias") and elementwise_affine
        self.bias = new_parameter(self.normalized_shape, dtype, device) if has_bias else None
        self._initialize(0)

    def _initialize(self, key: int) -> None:
        super()._initialize(key)
        if self.bias is not None:
            self.bias[...] = 0

    def forward(self, x: Matrix) -> Matrix:
        return layer_norm(input_of(self, x, self.weight), self.normalized_shape, self.weight, self.bias, self.eps)


@built_in
class RMSNorm(_SampleNorm):
    """Divides the last axes by their root mean square, and scales. `eps` defaults to that of float32 or float64."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype, device)
        self.eps = None if eps is None else check_number(eps, "eps")
        self._initialize(0)

    def forward(self, x: Matrix) -> Matrix:
        return rms_norm(input_of(self, x, self.weight), self.normalized_shape, self.weight, self.eps)
