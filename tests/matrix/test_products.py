"""The forms of `@`. Small whole numbers make every product exact."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import tercet
from tercet import Matrix
from tests.backends import on
from tests.matrix.comparing import NUMPY_DTYPES, assert_equals, assert_is, pair, small


def laid_out(data, device, shape, seed):
    """Both with the given shape, from memory whose axes lie in any order, spaced or reversed."""
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    both = pair(device, [shape[axis] * abs(step) for axis, step in zip(order, steps)], seed=seed)
    return [x[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order).tolist()) for x in both]


@on("numpy", "cpu", "pocl-gpu")
@settings(max_examples=120)
@given(mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=0, max_side=7), st.data())
def test_vectors_batches_and_views(device, shapes, data):
    (a, x), (b, y) = (laid_out(data, device, shape, seed) for seed, shape in enumerate(shapes.input_shapes))
    assert_equals(a @ b, x @ y)


@on("cpu", "pocl-gpu", "cuda")
@pytest.mark.parametrize(("m", "k", "n"), [(67, 45, 131), (3, 2100, 5), (1, 300, 1)])
def test_each_transposed_form_past_a_tile(device, m, k, n):
    x, y = small((m, k)), small((k, n), seed=1)
    for a, b in itertools.product(*([Matrix(v, device=device), Matrix(v.T, device=device).T] for v in (x, y))):
        assert_equals(a @ b, x @ y)


@on("numpy", "cpu")
def test_no_operand_is_copied(device, monkeypatch):
    a, b = pair(device, (4, 30, 20))[0], pair(device, (10, 60))[0]
    sizes, allocate = [], device.allocate
    monkeypatch.setitem(vars(device), "allocate", lambda nbytes: (sizes.append(nbytes), allocate(nbytes))[1])
    product = a.transpose(0, 2, 1) @ b[:, ::2].T
    assert sizes == [product.nbytes]


def test_dtypes_are_numpys_and_integers_wrap():
    for first, second in itertools.product(NUMPY_DTYPES, repeat=2):
        x, y = small((3, 20), first, reach=9), small((20, 4), second, 1, reach=9)
        expected = x @ y if (x @ y).dtype != "int16" else x.astype("int32") @ y
        assert_equals(Matrix(x, device="numpy") @ Matrix(y, device="numpy"), expected)


@on("numpy", "cpu")
def test_out_may_be_strided_or_an_operand(device):
    (a, x), (out, model) = pair(device, (40, 40)), pair(device, (40, 80))
    view = out[:, ::2]
    assert tercet.matmul(a, a.T, out=view) is view
    model[:, ::2] = x @ x.T
    assert_equals(out, model)
    a @= a
    assert_equals(a, x @ x)


@on("numpy", "cpu")
def test_zero_times_infinity_is_nan(device):
    product = Matrix([[0, 1], [1, 1]], "float32", device) @ Matrix([[np.inf, 1], [1, 1]], "float32", device)
    assert_is(product, np.array([[np.nan, 1], [np.inf, 2]], "float32"))


def test_a_numpy_array_on_either_side():
    a, x = pair("numpy", (3, 3))
    assert_equals(x.T @ a, x.T @ x)
    assert_equals(a @ x.T, x @ x.T)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m @ m, ValueError, r"got shapes \(2, 3\) and \(2, 3\)"),
        (lambda m: m @ m[0, 0], ValueError, r"and \(\)"),
        (lambda m: m @ 2, ValueError, r"use \* to scale"),
        (lambda m: m.broadcast_to((2, 2, 3)) @ m.T.broadcast_to((3, 3, 2)), ValueError, "batch axes"),
        (lambda m: tercet.matmul(m, m.T, out=m), ValueError, r"got shape \(2, 3\), expected \(2, 2\)"),
        (lambda m: tercet.matmul(m, m.T, out=np.zeros((2, 2), "int32")), TypeError, "cannot hold a float32"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pair("numpy", (2, 3))[0])


@on("cpu", "pocl")
@pytest.mark.parametrize("rows", [47, 48, 101, 256])
def test_a_transposed_operand_that_is_packed_many_rows_at_a_time(device, rows):
    """Its k is 1,024 bytes apart, and takes two passes; B is turned in registers but for its last k."""
    generator = np.random.default_rng(rows)
    a, b = (generator.integers(-4, 5, shape).astype(np.float32) for shape in ((333, 256), (40, 333)))
    found = Matrix(a, device=device)[:, :rows].T @ Matrix(b, device=device).T
    assert np.array_equal(found.numpy(), a[:, :rows].T @ b.T)
