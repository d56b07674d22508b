"""Normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...devices.runtime.checks import check_count, check_number, check_shape
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import arithmetic
from ...kernels.layout import Shape
from ...matrix.functions import sqrt, where
from ...matrix.matrix import Matrix
from ...matrix.namespace.ufuncs import isfinite
from ...matrix.user_kernel import kernel
from ...transforms.gradients.calls import stop_gradient
from ...transforms.gradients.steps import refuse
from .arrays import as_input, channels_last, check_layout, empty_like, from_channels_last, with_rule

_variance = kernel(lambda x, mean: (x - mean) * (x - mean), reduce="mean")
_inverse_deviation = kernel(lambda variance, eps: 1 / sqrt(variance + eps))
_are_finite = kernel(lambda variance: isfinite(variance), reduce="min")
_blend = kernel(lambda old, new, keep, gain, counts: where(counts, keep * old + gain * new, old))
_normalize = kernel(lambda x, mean, scale, weight, bias: (x - mean) * scale * weight + bias)
_total_along_normalized = kernel(lambda g, x, mean, scale: g * ((x - mean) * scale), reduce="sum")
_chain_fixed = kernel(lambda g, scale, weight: g * scale * weight)


@kernel
def _chain(g: Any, x: Any, mean: Any, scale: Any, weight: Any, total: Any, along: Any, share: Any) -> Any:
    return (g - (total + (x - mean) * scale * along) * share) * scale * weight


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    layout: str = "NCHW",
) -> Matrix:
    """Normalises each channel by the running statistics or, in training, by the batch's, and moves the running ones."""
    return normalized_by_batch(x, running_mean, running_var, weight, bias, training, momentum, eps, layout)[0]


def normalized_by_batch(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
    layout: str,
) -> tuple[Matrix, Matrix | None]:
    """Also gives whether the batch has counted. One that is not finite leaves the running statistics alone."""
    given = as_input(x, "x", None)
    if given.ndim < 2:
        raise ValueError(f"x: got shape {given.shape}, expected an axis of samples and one of channels")
    x = channels_last(given, check_layout(layout))
    axes, channels, real = tuple(range(x.ndim - 1)), x.shape[-1], arithmetic(x.dtype)

    def per_channel(array: Any, argument: str, default: float | None = None) -> Any:
        if array is None:
            return None if default is None else Matrix.full(channels, default, x.dtype, x.device)
        check_shape(unwrap(array := as_input(array, argument, x, any_float=True)), argument, (channels,))
        return array

    weight, bias = per_channel(weight, "weight", 1), per_channel(bias, "bias", 0)
    running = per_channel(running_mean, "running_mean"), per_channel(running_var, "running_var")
    refuse(running, "batch_norm: the running statistics have no gradient; pass tercet.stop_gradient of them")
    has_running, counts = all(array is not None for array in running), None
    if training:
        if (count := x.size // max(channels, 1)) < 2:
            raise ValueError(
                f"the input of BatchNorm: got shape {given.shape}, expected several values a channel in training"
            )
        variance = _variance(x, mean := x.mean(axes, real), axis=axes)
        if has_running:
            counts, gains = _are_finite(variance), (momentum, momentum * count / (count - 1))
            for old, new, gain in zip(running, stop_gradient((mean, variance)), gains):
                _blend(old, new, 1 - momentum, gain, counts, out=old)
    elif has_running:
        mean, variance = (array.astype(real) for array in running)
    else:
        raise ValueError("running_mean and running_var: got None, expected arrays outside training")
    scale = _inverse_deviation(variance, eps)

    def backward(needs: Sequence[bool], g: Matrix, x: Matrix, mean: Matrix, scale: Matrix, weight: Matrix) -> list[Any]:
        """The gradient for `x` takes in what would reach it through the mean and the scale."""
        total, along, result = g.sum(axes, real), _total_along_normalized(g, x, mean, scale, axis=axes), None
        if needs[0]:
            result = Matrix.empty(x.shape, x.dtype, x.device)
            if training:
                _chain(g, x, mean, scale, weight, total, along, channels / x.size, out=result)
            else:
                _chain_fixed(g, scale, weight, out=result)
        return [result, along, total]

    y = with_rule(
        lambda: _normalize(x, mean, scale, weight, bias, out=Matrix.empty(x.shape, x.dtype, x.device)),
        [x, weight, bias],
        backward,
        [x, mean, scale, weight],
    )
    return from_channels_last(y, layout), counts


def check_normalized_shape(shape: Any) -> Shape:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    if not lengths:
        raise ValueError(f"normalized_shape: got {shape!r}, expected at least one length")
    return tuple(check_count(length, "normalized_shape", 1) for length in lengths)


_mean_slope = kernel(lambda g, scale, weight: g * weight * scale, reduce="mean")
_mean_slope_along = kernel(lambda g, x, mean, scale, weight: g * weight * scale * ((x - mean) * scale), reduce="mean")


@kernel
def _chain_in_sample(g: Any, x: Any, mean: Any, scale: Any, weight: Any, level: Any, along: Any) -> Any:
    return g * weight * scale - (level + (x - mean) * scale * along)


def _normalized_by_sample(x: Matrix, shape: Any, weight: Any, bias: Any, eps: float, *, is_centred: bool) -> Matrix:
    """The statistics are at least float32. A derived gradient would pass over the values twice as often as this one."""
    shape, real = check_normalized_shape(shape), arithmetic(x.dtype)
    if x.shape[-len(shape) :] != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"the input of a normalisation: got shape {x.shape}, expected (..., {expected})")
    samples, axes = tuple(range(x.ndim - len(shape))), tuple(range(x.ndim - len(shape), x.ndim))

    def per_feature(array: Any, argument: str, default: float) -> Any:
        if array is None:
            return default
        check_shape(unwrap(array := as_input(array, argument, x, any_float=True)), argument, shape)
        return array

    weight, bias = per_feature(weight, "weight", 1.0), per_feature(bias, "bias", 0.0)
    mean = x.mean(axes, real, keepdims=True) if is_centred else Matrix.zeros((), real, x.device)
    scale = _inverse_deviation(_variance(x, mean, axis=axes, keepdims=True), check_number(eps, "eps"))

    def backward(needs: Sequence[bool], g: Matrix, x: Matrix, mean: Matrix, scale: Matrix, weight: Any) -> list[Any]:
        """The gradient for `x` takes in what would reach it through the mean and the scale."""
        weight, result = 1.0 if weight is None else weight, None
        if needs[0]:
            level = _mean_slope(g, scale, weight, axis=axes, keepdims=True) if is_centred else mean
            along = _mean_slope_along(g, x, mean, scale, weight, axis=axes, keepdims=True)
            result = _chain_in_sample(g, x, mean, scale, weight, level, along, out=empty_like(x))
        return [
            result,
            _total_along_normalized(g, x, mean, scale, axis=samples) if needs[1] else None,
            g.sum(samples, real) if needs[2] else None,
        ]

    return with_rule(
        lambda: _normalize(x, mean, scale, weight, bias, out=empty_like(x)),
        [x, weight, bias],
        backward,
        [x, mean, scale, weight],
    )


def layer_norm(
    x: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Matrix:
    """Brings the last axes, whose lengths are `normalized_shape`, to mean 0 and variance 1; then scales and shifts."""
    return _normalized_by_sample(as_input(x, "x", None), normalized_shape, weight, bias, eps, is_centred=True)


def rms_norm(x: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None) -> Matrix:
    """Divides the last axes by their root mean square, and scales. `eps` defaults to that of float32 or float64."""
    x = as_input(x, "x", None)
    eps = float(np.finfo(arithmetic(x.dtype)).eps) if eps is None else eps
    return _normalized_by_sample(x, normalized_shape, weight, None, eps, is_centred=False)
