"""Slicing, reshaping, assignment, gathering and joining."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
from tercet import Matrix
from tests.backends import on
from tests.matrix.comparing import DTYPES, NUMPY_DTYPES, assert_is, pair, small
from tests.matrix.strategies import shapes, some_view, windows


@on("numpy", "cpu", "pocl")
@settings(max_examples=200)
@given(shapes, st.data())
def test_a_chain_of_views_shows_and_writes_what_numpys_does(device, shape, data):
    base = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    matrix = Matrix(base, device=device)
    view, model = some_view(data, matrix, base)
    assert_is(view, model)
    assert (view.ndim, view.size, view.nbytes) == (model.ndim, model.size, model.nbytes)
    if model.flags.writeable:
        # The write reaches the base exactly where NumPy's step was a view, and not a copy.
        view[...] = model[...] = -1 - small(model.shape) ** 2
    else:
        with pytest.raises(ValueError, match="read-only"):
            view[...] = 0
    assert_is(matrix, base)


@on("numpy", "cpu", "pocl")
@settings(max_examples=150)
@given(st.tuples(st.integers(1, 6), st.integers(1, 6)), st.data())
def test_overlapping_writes_give_numpys_result(device, shape, data):
    base = np.arange(36, dtype="float32").reshape(6, 6)
    matrix = Matrix(base, device=device)
    target, other = (data.draw(windows(6, shape)) for _ in range(2))
    source = data.draw(windows(6, (data.draw(st.sampled_from([1, shape[0]])), shape[1])))
    # Each pattern of strides is a kernel, which is slow to build in OpenCL.
    how = data.draw(st.sampled_from(["assign", "in place", "out"] if device.info.memory == "host" else ["assign"]))
    if how == "assign":
        target(matrix)[...] = source(matrix)
        target(base)[...] = source(base).copy()
    else:
        left = target if how == "in place" else other
        tercet.subtract(left(matrix), source(matrix), out=target(matrix))
        target(base)[...] = left(base) - source(base)
    assert_is(matrix, base)


@on("cpu", "pocl-gpu", "cuda")
def test_a_shift_by_one_across_many_groups(device):
    matrix, array = pair(device, 50_000)
    for x in (matrix, array):
        x[1:] += x[:-1]
        x[:-1] = x[1:]
    assert_is(matrix, array)


def test_overlap_is_seen_between_separately_wrapped_arrays():
    array = np.arange(10, dtype="float32")
    tercet.asmatrix(array[1:])[...] = tercet.asmatrix(array[:-1])
    assert array.tolist() == [0, *range(9)]
    tercet.asmatrix(array[:])[...] = tercet.asmatrix(array[:])
    assert array.tolist() == [0, *range(9)]


@on("numpy", "cpu")
def test_one_element_is_a_copy_as_numpys_scalar_is(device):
    matrix = Matrix(np.arange(6, dtype="float32"), device=device)
    matrix[0], matrix[1] = matrix[1], matrix[0]
    total = matrix[2]
    total += 10
    matrix[3] += 10
    matrix[4, ...][...] = -1
    assert matrix.tolist() == [1, 0, 2, 13, -1, 5]
    random.Random(0).shuffle(matrix)
    assert sorted(matrix.tolist()) == [-1, 0, 1, 2, 5, 13]


def test_it_is_a_sequence_of_rows_and_one_element_is_a_number():
    matrix, array = pair("numpy", (3, 2))
    assert [row.tolist() for row in matrix] == array.tolist()
    one = Matrix(2, device="numpy")
    assert (int(one), float(one), bool(one), f"{one:03d}", "abc"[one]) == (2, 2.0, True, "002", "c")
    for call in (len, iter, lambda x: "abc"[x.astype("float32")]):
        with pytest.raises(TypeError):
            call(one)
    with pytest.raises(ValueError, match=r"shape \(3, 2\), expected one element"):
        bool(matrix > 0)


@pytest.mark.parametrize("value", [7, 2.75, True, np.float64(3.5), [1, 2, 3], np.ones((1, 1, 2, 1)), [[1], [2]]])
@pytest.mark.parametrize("dtype", DTYPES)
def test_assignment_broadcasts_and_converts(dtype, value):
    matrix, array = pair("numpy", (4, 3), dtype)
    matrix[::2] = array[::2] = value
    assert_is(matrix, array)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m[3], IndexError, "got 3 for axis 0, which has length 3"),
        (lambda m: m[:, -5], IndexError, "got -5 for axis 1"),
        (lambda m: m[0, 0, 0], IndexError, r"for shape \(3, 4\)"),
        (lambda m: m[..., ...], IndexError, r"one \.\.\."),
        (lambda m: m[1.0], IndexError, "got float"),
        (lambda m: m[:, [0, 4]], IndexError, "got 4, expected values from -4 to 3"),
        (lambda m: m[m.T > 0], IndexError, r"\(4, 3\)"),
        (lambda m: m[[True, False]], IndexError, r"\(2,\)"),
        (lambda m: m[[0, 3]], IndexError, "got 3, expected values from -3 to 2"),
        (lambda m: m[Matrix([-4], device="numpy")], IndexError, "got -4"),
        (lambda m: m[np.array([2**64 - 1], "uint64")], IndexError, "expected values from"),
        (lambda m: m[::0], ValueError, "zero"),
        (lambda m: m.__setitem__([0, 3], 1), IndexError, "got 3"),
        (lambda m: m.__setitem__(0, [1, 2]), ValueError, r"got shape \(2,\), which does not broadcast to \(4,\)"),
        (lambda m: m.__setitem__(0, 128), OverflowError, "does not fit in int8"),
        (lambda m: m.__setitem__(0, float("nan")), OverflowError, "does not fit in int8"),
        (lambda m: m.__setitem__(0, "1"), TypeError, "expected real numbers"),
        (lambda m: m.reshape(5, -1), ValueError, "cannot hold the 12 elements"),
        (lambda m: m.reshape(-1, -1), ValueError, "cannot hold"),
        (lambda m: m.reshape(2.0, 6), TypeError, "whole number"),
        (lambda m: m.transpose(0, 0), ValueError, "each axis once"),
        (lambda m: m.transpose(0), ValueError, "each of the 2 axes"),
        (lambda m: m.broadcast_to((4,)), ValueError, "does not broadcast"),
        (lambda m: tercet.concatenate([m, m.T]), ValueError, r"got shape \(4, 3\) at position 1"),
        (lambda m: tercet.concatenate([m, m[0]]), ValueError, "at position 1"),
        (lambda m: tercet.concatenate([m], axis=2), np.exceptions.AxisError, "out of range"),
        (lambda m: tercet.concatenate([]), ValueError, "no arrays"),
        (lambda m: tercet.one_hot(abs(m), 3), IndexError, "expected values from 0 to 2"),
        (lambda m: tercet.one_hot(m, 9), IndexError, "got -"),
        (lambda m: tercet.one_hot(m.astype("float32"), 9), IndexError, "got dtype float32"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, error, message):
    matrix, array = pair("numpy", (3, 4), "int8")
    with pytest.raises(error, match=message):
        call(matrix)
    assert_is(matrix, array)


@on("numpy", "cpu")
@settings(max_examples=100)
@given(shapes, st.sampled_from([(), (0,), (1,), (7,), (2, 3)]), st.data())
def test_rows_are_gathered_into_a_copy(device, shape, index_shape, data):
    dtype, index_dtype = "float32", "int64"
    if device.info.name == "numpy":
        dtype, index_dtype = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(["int8", "int32", "int64"]))
    matrix, array = some_view(data, *pair(device, shape, dtype))
    matrix, array = (matrix, array) if array.ndim and len(array) else (matrix[None], array[None])
    reach = min(len(array), 100)
    index = np.random.default_rng(0).integers(-reach, reach, index_shape).astype(index_dtype)
    forms = [Matrix(index, device=device), *([index, index.tolist()] if index.ndim else [])]
    rows = matrix[data.draw(st.sampled_from(forms))]
    assert_is(rows, array[index])
    rows[...] = 1
    assert_is(matrix, array)


def test_narrow_row_numbers_reach_far_rows():
    matrix, array = pair("numpy", (300, 200))
    for index in (np.array([255, 128], "uint8"), np.array([-128, 127], "int8")):
        assert_is(matrix[Matrix(index, device="numpy")], array[index])


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(NUMPY_DTYPES)), min_size=1), st.integers(-3, 2))
def test_concatenate(parts, axis):
    pairs = [pair("numpy", (length, 2, 3), dtype, seed) for seed, (length, dtype) in enumerate(parts)]
    order = np.roll([0, 1, 2], axis).tolist()
    matrices, arrays = ([x.transpose(order) for x in kind] for kind in zip(*pairs))
    expected = np.concatenate(arrays, axis)
    assert_is(tercet.concatenate(matrices, axis), expected.astype("int32") if expected.dtype == "int16" else expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3)])
def test_one_hot(shape, dtype):
    labels = small(shape, "uint8", reach=255)
    assert_is(tercet.one_hot(Matrix(labels, device="numpy").T, 300, dtype), np.eye(300, dtype=dtype)[labels.T])
