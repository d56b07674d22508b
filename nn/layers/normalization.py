"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_number
from ...kernels.dtypes import arithmetic
from ...matrix.functions import sqrt
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from ...matrix.user_kernel import kernel
from ..description import built_in
from ..functional.arrays import (
    as_gradient,
    as_input,
    channels_last,
    check_layout,
    from_channels_last,
    gradient_of,
    new_parameter,
    saved,
)
from ..layer import Layer

_variance = kernel(lambda x, mean: (x - mean) * (x - mean), reduce="mean")
_inverse_deviation = kernel(lambda variance, eps: 1 / sqrt(variance + eps))
_blend = kernel(lambda old, new, keep, gain: keep * old + gain * new)
_normalize = kernel(lambda x, mean, scale, weight, bias: (x - mean) * scale * weight + bias)
_total_along_normalized = kernel(lambda g, x, mean, scale: g * ((x - mean) * scale), reduce="sum")
_chain_fixed = kernel(lambda g, scale, weight: g * scale * weight)


@kernel
def _chain(g: Any, x: Any, mean: Any, scale: Any, weight: Any, total: Any, along: Any, share: Any) -> Any:
    return (g - (total + (x - mean) * scale * along) * share) * scale * weight


@built_in
class BatchNorm(Layer):
    """Normalises each channel of (N, C), (N, C, L) or (N, C, H, W) input, as PyTorch's BatchNorm1d and 2d do.

    Training uses the batch's statistics and updates the running ones, which evaluation uses.
    """

    buffers = ("running_mean", "running_var", "num_batches_tracked")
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
        self.running_mean, self.running_var = (Matrix.empty(self.num_features, dtype, device) for _ in range(2))
        self.num_batches_tracked = Matrix.empty((), "int64", device)
        self._initialize(0)

    @staticmethod
    def _weight_shape(options: Mapping[str, Any]) -> list[Any]:
        return [options.get("num_features")]

    def _initialize(self, key: int) -> None:
        self.weight[...] = self.running_var[...] = 1
        self.bias[...] = self.running_mean[...] = self.num_batches_tracked[...] = 0

    def forward(self, x: Matrix) -> Matrix:
        given = as_input(x, "the input of BatchNorm", self.weight)
        if given.ndim < 2 or (x := channels_last(given, self.layout)).shape[-1] != self.num_features:
            expected = f"(N, {self.num_features}, ...)" if self.layout == "NCHW" else f"(N, ..., {self.num_features})"
            raise ValueError(f"the input of BatchNorm: got shape {given.shape}, expected {expected}")
        axes, count, real = tuple(range(x.ndim - 1)), x.size // self.num_features, arithmetic(x.dtype)
        if self.training:
            if count < 2:
                raise ValueError(
                    f"the input of BatchNorm: got shape {given.shape}, expected several values a channel in training"
                )
            mean = x.mean(axes, real)
            variance = _variance(x, mean, axis=axes)
            keep, gain = 1 - self.momentum, self.momentum
            _blend(self.running_mean, mean, keep, gain, out=self.running_mean)
            _blend(self.running_var, variance, keep, gain * count / (count - 1), out=self.running_var)
            self.num_batches_tracked += 1
        else:
            mean, variance = self.running_mean.astype(real), self.running_var.astype(real)
        self._input, self._mean, self._scale = given, mean, _inverse_deviation(variance, self.eps)
        self._used_batch = self.training
        y = _normalize(x, mean, self._scale, self.weight, self.bias, out=Matrix.empty(x.shape, x.dtype, x.device))
        return from_channels_last(y, self.layout)

    def backward(self, gradient: Matrix) -> Matrix:
        given = saved(self, "_input")
        x, g = channels_last(given, self.layout), channels_last(as_gradient(self, gradient, given), self.layout)
        axes, result = tuple(range(x.ndim - 1)), Matrix.empty(x.shape, x.dtype, x.device)
        total = g.sum(axes, arithmetic(x.dtype))
        along = _total_along_normalized(g, x, self._mean, self._scale, axis=axes)
        gradient_of(self.bias)[...], gradient_of(self.weight)[...] = total, along
        if self._used_batch:
            _chain(g, x, self._mean, self._scale, self.weight, total, along, self.num_features / x.size, out=result)
        else:
            _chain_fixed(g, self._scale, self.weight, out=result)
        return from_channels_last(result, self.layout)
