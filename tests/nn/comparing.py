"""Runs a layer or a loss beside PyTorch's, which always computes in float64 from the same rounded values."""

import numpy as np

from tercet import Matrix
from tests.arrays import assert_close, normal
from tests.backends import need

#: As a share of the largest expected value. For 16 bits that is two roundings, and for the others some dozens.
TOLERANCE = {"float64": 1e-14, "float32": 4e-6, "float16": 2.0**-9, "bfloat16": 2.0**-6}


def their(name, *arguments, **options):
    return getattr(need("torch").nn, name)(*arguments, **options).double()


def tensor(array):
    return need("torch").from_numpy(np.array(array, np.float64))


def whole(seed, shape, dtype="float32"):
    """Small integers, whose sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def assert_matches(result, expected, dtype, tolerance=None):
    expected = expected.detach().numpy()
    assert (result.shape, result.dtype.name) == (expected.shape, dtype)
    tolerance = TOLERANCE[dtype] if tolerance is None else tolerance
    assert_close(result.numpy(), expected, atol=tolerance * np.abs(expected).max(initial=0))


def compare_layers(ours, theirs, shape, device, dtype="float32", *, draw=normal, tolerance=None, layout="NCHW"):
    """Two passes from random parameters; the second would show a gradient that was added to and not replaced."""
    ours.to(device, dtype)
    for seed, parameter in enumerate(ours.parameters().values(), 10):
        parameter.copy_from(draw(seed, parameter.shape, dtype))
    theirs.load_state_dict({name: tensor(array.numpy()) for name, array in ours.state_dict().items()})

    def turned(array):
        return array.movedim(1, -1) if layout == "NHWC" else array

    def placed(array):
        return Matrix(turned(array).detach().numpy(), dtype, device)

    for seed in (0, 2):
        theirs.zero_grad()
        x = tensor(draw(seed, shape, dtype)).requires_grad_()
        y = theirs(x)
        y.backward(gradient := tensor(draw(seed + 1, tuple(y.shape), dtype)))
        assert_matches(ours(placed(x)), turned(y), dtype, tolerance)
        assert_matches(ours.backward(placed(gradient)), turned(x.grad), dtype, tolerance)
        for name, parameter in theirs.named_parameters():
            assert_matches(ours.parameters()[name].grad, parameter.grad, dtype, tolerance)


def both_passes(layer, x, gradient, device):
    y = layer(Matrix(x, "float32", device)).numpy()
    return y, layer.backward(Matrix(gradient, "float32", device)).numpy()


def their_passes(module, x, gradient):
    x = tensor(x).requires_grad_()
    y = module(x)
    y.backward(tensor(gradient))
    return y.detach().numpy(), x.grad.numpy()
