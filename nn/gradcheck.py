"""Checks a backward pass against finite differences."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.protocol import DeviceInfo
from ..devices.registry import host_device
from ..devices.runtime.checks import check_count, check_number
from ..kernels.dtypes import FLOAT64, FLOATS, INTEGERS
from ..matrix.matrix import Matrix
from ..matrix.namespace.making import zeros_like
from ..matrix.namespace.ufuncs import add
from ..matrix.rows import RowGradient
from .layer import Layer, reseed, takes_integers
from .losses import Loss

_STEP = 1e-6


def check_gradients(
    layer: Layer | Loss, x: Any, target: Any = None, *, tolerance: float = 1e-5, samples: int = 32, seed: int = 0
) -> dict[str, float]:
    """Raise `AssertionError` unless `backward` agrees with central differences, for the input and each parameter.

    It works on a float64 copy of the layer, on the device of `x` if that has float64, with a random incoming gradient.
    Of each array it tries `samples` elements and one random direction through all of them. A loss needs a `target`.
    Returns the worst error of each, relative to the size of its gradient.
    """
    tolerance, samples = check_number(tolerance, "tolerance", above=True), check_count(samples, "samples")
    if not isinstance(layer, Layer | Loss) or isinstance(layer, Loss) == (target is None):
        raise TypeError(f"layer: got {type(layer).__name__}, expected a Layer with no target, or a Loss with one")
    random = np.random.default_rng(check_count(seed, "seed"))
    device = x.device if isinstance(x, Matrix) and x.device.info.float64 else host_device()
    twin, x = _copy_of(layer), Matrix(x, None if str(getattr(x, "dtype", "")) in INTEGERS.names else FLOAT64, device)
    is_whole = x.dtype not in FLOATS and isinstance(twin, Layer) and takes_integers(twin)
    x = x if is_whole else x.astype(FLOAT64)
    arrays: dict[str, Matrix] = {} if is_whole else {"input": x}
    if isinstance(twin, Loss):
        target = Matrix(target, device=device)
        target = target.astype(FLOAT64) if target.dtype in FLOATS else target
        weights = np.ones(())

        def output() -> Matrix:
            return twin(x, target)

        output()
        gradients: dict[str, Any] = {"input": twin.backward()}
    else:
        parameters = {name: p for name, p in twin.to(device, FLOAT64).parameters().items() if p.requires_grad}
        arrays |= parameters

        def output() -> Matrix:
            reseed(twin, seed, 0)
            return twin(x)  # type: ignore[no-any-return]

        weights = random.standard_normal(output().shape)
        for parameter in parameters.values():
            # A backward pass that adds to the old gradient, or forgets one, must not pass.
            parameter.grad = Matrix.full(parameter.shape, np.nan, FLOAT64, device)
        gradients = {"input": twin.backward(Matrix(weights, device=device))}
        gradients |= {name: parameter.grad for name, parameter in parameters.items()}

    found = {}
    for name, gradient in ((name, gradients[name]) for name in arrays):
        if isinstance(gradient, RowGradient):
            add.at(dense := zeros_like(arrays[name]), gradient.rows, gradient.values)
            gradient = dense
        if not isinstance(gradient, Matrix) or gradient.shape != arrays[name].shape:
            came = f"shape {gradient.shape}" if isinstance(gradient, Matrix) else type(gradient).__name__
            raise AssertionError(f"the gradient of {name}: got {came}, expected a Matrix of shape {arrays[name].shape}")
        found[name] = gradient.numpy().astype(FLOAT64)
    errors = {name: _worst_error(arrays[name], found[name], output, weights, samples, random) for name in arrays}
    if wrong := [f"{name} by {error:.2g}" for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(f"{type(layer).__name__}.backward is off from finite differences: {', '.join(wrong)}")
    return errors


def _copy_of(layer: Layer | Loss) -> Layer | Loss:
    """Devices that it keeps hold compiled code, which cannot be copied and need not be."""
    owners: list[object] = [*layer.layers().values()] if isinstance(layer, Layer) else [layer]
    items = [item for owner in owners for item in vars(owner).values()]
    kept = [x for x in items if isinstance(getattr(x, "info", None), DeviceInfo)]
    return copy.deepcopy(layer, {id(item): item for item in kept})


def _worst_error(
    array: Matrix, gradient: Any, output: Callable[[], Matrix], weights: Any, samples: int, random: np.random.Generator
) -> float:
    if array.size == 0:
        return 0.0
    start = array.numpy()
    # Rounding in the outputs limits what a difference can show, which matters where the true gradient is zero.
    floor = 1e-3 * float(np.linalg.norm(output().numpy() * weights))
    direction = random.standard_normal(array.shape)
    directions = [direction / np.linalg.norm(direction)]
    for place in random.choice(array.size, min(samples, array.size), replace=False):
        directions.append((np.arange(array.size) == place).reshape(array.shape))
    measured = []
    for direction in directions:
        array.copy_from(start + _STEP * direction)
        above = output().numpy()
        array.copy_from(start - _STEP * direction)
        measured.append(np.sum((above - output().numpy()) * weights) / (2 * _STEP))
    array.copy_from(start)
    claimed = np.array([np.sum(gradient * direction) for direction in directions])
    return float(np.max(np.abs(claimed - measured)) / max(np.max(np.abs(measured)), floor, 1e-300))
