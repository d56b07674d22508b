"""Runs a layer or a loss beside PyTorch's, which always computes in float64 from the same rounded values."""

import numpy as np

import tercet
from tercet import Matrix, nn
from tercet.transforms import trees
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


def randomized(ours, theirs, device, dtype):
    """Give both the same random parameters, by way of PyTorch's state dict. Small ones keep gates from saturating."""
    state = theirs.state_dict()
    state = {name: tensor(normal(seed, tuple(state[name].shape), dtype)) / 4 for seed, name in enumerate(state, 10)}
    theirs.load_state_dict(state)
    ours.to(device, dtype).load_state_dict(state)
    assert list(ours.state_dict()) == list(state)


def compare_calls(ours, theirs, arguments, device="numpy", dtype="float32", *, tolerance=None, **options):
    """Two layers or two functions, with NumPy arrays anywhere in the arguments, and arrays anywhere in the results.

    The gradients are those of the parameters, and of each float array among the positional arguments.
    """
    torch, is_layer = need("torch"), isinstance(ours, nn.Layer)
    if is_layer:
        randomized(ours, theirs, device, dtype)

    def placed(x):
        return Matrix(x, dtype if x.dtype.kind == "f" else None, device) if isinstance(x, np.ndarray) else x

    def as_theirs(x):
        if not isinstance(x, Matrix):
            return x
        return tensor(x.numpy()).requires_grad_() if x.dtype.name == dtype else torch.from_numpy(x.numpy())

    arguments, options = trees.mapped(placed, (arguments, options))
    tensors, named = trees.mapped(as_theirs, (arguments, options))
    floats = {at: x for at, x in enumerate(trees.leaves(arguments)) if isinstance(x, Matrix) and x.dtype.name == dtype}

    def call(arrays):
        leaves = dict(enumerate(trees.leaves(arguments))) | arrays
        return ours(*trees.refilled(arguments, list(leaves.values())), **options)

    if is_layer:
        results, pull = call({}), lambda g: (dict(enumerate(trees.leaves(ours.backward(g)))),)
    else:
        results, pull = tercet.vjp(call, floats)
    incoming, total = [], 0
    for seed, (y, expected) in enumerate(
        zip(trees.leaves(results), trees.leaves(theirs(*tensors, **named)), strict=True)
    ):
        assert (y is None) == (expected is None)
        incoming.append(None if y is None else Matrix(normal(seed + 50, y.shape, dtype), device=device))
        if y is not None:
            assert_matches(y, expected, dtype, tolerance)
            total = total + (expected * tensor(incoming[-1].numpy())).sum()
    total.backward()
    (found,) = pull(trees.refilled(results, incoming))
    for at in floats:
        assert_matches(found[at], trees.leaves(tensors)[at].grad, dtype, tolerance)
    for name, parameter in theirs.named_parameters() if is_layer else ():
        assert_matches(ours.parameters()[name].grad, parameter.grad, dtype, tolerance)
