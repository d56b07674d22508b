"""Reductions, `stats()` and softmax."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
from tercet import Matrix
from tercet.kernels.skeletons.reduce import CHUNK
from tests.arrays import assert_close, assert_same_bits, normal
from tests.backends import on, open_backend
from tests.matrix.comparing import DTYPES, NUMPY_DTYPES, assert_equals, assert_is, pair, small
from tests.matrix.strategies import shapes, some_view


def axes_of(rank):
    if not rank:
        return st.sampled_from([None, ()])
    one = st.integers(-rank, rank - 1)
    return st.none() | one | st.lists(one, unique_by=lambda axis: axis % rank).map(tuple)


@on("numpy", "cpu")
@settings(max_examples=300)
@given(shapes, st.booleans(), st.data())
def test_any_axes_of_any_view(device, shape, keepdims, data):
    is_free = device.info.name == "numpy"
    name = data.draw(st.sampled_from(["sum", "min", "max", "argmin", "argmax"] if is_free else ["sum", "argmax"]))
    dtype = data.draw(st.sampled_from(NUMPY_DTYPES if is_free else ["float32"]))
    matrix, array = some_view(data, *pair(device, shape, dtype))
    axis = data.draw(axes_of(array.ndim).filter(lambda axis: "arg" not in name or not isinstance(axis, tuple)))
    try:
        expected = np.asarray(getattr(array, name)(axis, keepdims=keepdims))
    except ValueError:
        with pytest.raises(ValueError, match=f"{name}: got shape .* expected at least one element"):
            getattr(matrix, name)(axis, keepdims=keepdims)
    else:
        expected = expected.astype("int64") if expected.dtype == "uint64" else expected
        assert_equals(getattr(matrix, name)(axis, keepdims=keepdims), expected)


@given(shapes.filter(all), st.sampled_from(NUMPY_DTYPES), st.data())
def test_means_and_norms(shape, dtype, data):
    matrix, array = pair("numpy", shape, dtype)
    axis, exact, result = data.draw(axes_of(array.ndim)), array.astype("float64"), array.mean().dtype
    for found, expected in [
        (matrix.mean(axis), exact.mean(axis)),
        (matrix.norm(1, axis), abs(exact).sum(axis)),
        (matrix.norm(2, axis), np.sqrt((exact**2).sum(axis))),
        (matrix.norm(math.inf, axis), abs(exact).max(axis)),
    ]:
        assert (found.dtype, found.shape) == (result, expected.shape)
        assert_close(found.numpy(), expected, rtol=np.finfo(result).eps)


@on("cpu", "pocl-gpu")
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_longer_than_a_chunk_sum_in_one_order_however_they_lie(device, axis):
    array = normal(0, (5, 2 * CHUNK + 3))
    found = Matrix(array if axis else array.T, device=device).sum(axis).numpy()
    assert_close(found, array.sum(1, "float64"), atol=1e-4)
    assert_same_bits(found, Matrix(array, device=open_backend("numpy")).sum(1).numpy())


def test_nothing_to_reduce():
    matrix = Matrix.empty((0, 3), device="numpy")
    assert_is(matrix.mean(0), np.full(3, np.nan, "float32"))
    for order in (1, 2, math.inf):
        assert_is(matrix.norm(order, 0), np.zeros(3, "float32"))
    assert_is(np.array(matrix.stats()) * Matrix(1.0, device="numpy"), [math.nan, math.nan, math.nan, 0, 0])
    assert tercet.softmax(matrix, 0).shape == (0, 3)


def test_the_first_extreme_and_the_first_nan_win_across_chunks():
    array = np.zeros(3 * CHUNK, "float32")
    array[[CHUNK + 130, CHUNK + 257, 2 * CHUNK]] = 1
    matrix = Matrix(array, device="numpy")
    assert (int(matrix.argmax()), int(matrix.argmin())) == (CHUNK + 130, 0)
    matrix[2 * CHUNK + 5 :] = math.nan
    assert int(matrix.argmax()) == int(matrix.argmin()) == 2 * CHUNK + 5
    assert all(math.isnan(x) for x in (matrix.min(), matrix.max(), *(matrix.norm(n) for n in (1, 2, math.inf))))
    assert int(Matrix([-math.inf] * 3, device="numpy").argmax()) == 0


def test_argmax_over_several_axes_is_a_flat_index_within_them():
    matrix, array = pair("numpy", (3, 4, 5))
    assert_is(matrix.argmax((2, 0)), array.transpose(1, 0, 2).reshape(4, -1).argmax(1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "bool"])
def test_narrow_dtypes_accumulate_in_wide_ones(dtype):
    ones = Matrix.ones(4096, dtype, "numpy")
    assert (ones.sum().item(), ones.mean().item(), ones.norm().item()) == (4096, 1, 64)


def test_dtype_and_out():
    matrix = Matrix([[100.9, 100.9], [1.5, -1.5]], "float32", "numpy")
    assert_is(matrix.sum(1, "int8"), np.array([-56, 0], "int8"))
    assert_is((matrix > 2).mean(dtype="float32"), np.float32(0.5))
    assert_is(np.max(matrix, axis=0, keepdims=True), np.full((1, 2), 100.9, "float32"))
    row = matrix[0]
    assert matrix.min(1, out=row) is row
    assert_is(row, np.array([100.9, -1.5], "float32"))


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 2.0**120), ("float32", 2.0**-140), ("float64", 2.0**1000)])
def test_squares_neither_overflow_nor_underflow(dtype, scale):
    matrix = Matrix([3 * scale, 0, -4 * scale], dtype, "numpy")
    assert matrix.norm().item() == matrix.stats().l2 == 5 * scale


@pytest.mark.parametrize("dtype", DTYPES)
def test_stats(dtype):
    matrix, array = pair("numpy", (3, CHUNK), dtype)
    x = array[:, 1::2].astype("float64")
    assert_close(matrix[:, 1::2].stats(), [x.min(), x.max(), x.mean(), abs(x).sum(), np.linalg.norm(x)], rtol=2e-7)


def test_stats_keep_large_integers_exact():
    assert Matrix([2**62 + 1, -(2**62) - 1], device="numpy").stats()[:2] == (-(2**62) - 1, 2**62 + 1)


@on("numpy", "cpu", "pocl-gpu")
@pytest.mark.parametrize("place", [0, 129, CHUNK, 2 * CHUNK + 2])
def test_stats_hide_neither_nan_nor_infinity(device, place):
    array = small(2 * CHUNK + 3)
    array[place] = math.nan
    assert all(map(math.isnan, Matrix(array, device=device).stats()))
    array[place] = -math.inf
    assert Matrix(array, device=device).stats() == (-math.inf, 5, -math.inf, math.inf, math.inf)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-6), ("float16", 1e-3), ("int32", 1e-14)])
def test_softmax_of_large_values(dtype, rtol, axis):
    array = (small((4, 3, 5), reach=2) + 1000).astype(dtype)
    weights = np.exp(array.T.astype("float64") - 1000)
    found = tercet.softmax(Matrix(array, device="numpy").T, axis)
    assert found.dtype == array.mean().dtype
    assert_close(found.numpy(), weights / weights.sum(axis, keepdims=True), rtol=rtol)


def test_softmax_masks_with_minus_infinity_and_keeps_nan_to_its_row():
    found = tercet.softmax(Matrix([[3, -math.inf, 3], [1, math.nan, 2]], device="numpy"))
    assert_is(found, [[0.5, 0, 0.5], [math.nan] * 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.sum(2), np.exceptions.AxisError, "axis: got 2, which is out of range for 2 axes"),
        (lambda m: m.sum((0, -2)), ValueError, "each axis once"),
        (lambda m: m.sum(1.0), TypeError, "axis: got 1.0"),
        (lambda m: m.sum(0, True), TypeError, "dtype: got True"),
        (lambda m: m.max(0, True), TypeError, "out: got bool"),
        (lambda m: m.sum(0, keepdims="yes"), TypeError, "keepdims"),
        (lambda m: m.sum(0, out=m), ValueError, r"out: got shape \(2, 3\), expected \(3,\)"),
        (lambda m: m.mean(dtype="int32"), TypeError, "dtype: got int32"),
        (lambda m: m.norm("fro"), ValueError, "expected 1, 2 or math.inf"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pair("numpy", (2, 3))[0])
