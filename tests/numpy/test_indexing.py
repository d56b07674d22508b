"""Integer arrays and masks, to read and to write, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tercet
import tercet.numpy as tnp
from tercet import Matrix
from tercet.devices.runtime import recording
from tests.arrays import assert_same_bits, assert_same_bits_or_both_nan
from tests.backends import on, open_backend
from tests.matrix.strategies import some_view
from tests.numpy.comparing import far_device

BOTH_SCHEDULES = pytest.mark.parametrize("place", [lambda: open_backend("cpu"), far_device], ids=["cpu", "far"])


def random(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape) * 9).astype(dtype)


@st.composite
def advanced_indices(draw, shape):
    """Any mixture of entries. The integer arrays broadcast, but a mask's count need not fit them."""
    common, index, axis = draw(arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)), [], 0
    while axis < len(shape) and (not index or draw(st.integers(0, 4))):
        kind, length = draw(st.sampled_from("aaammsinbe")), shape[axis]
        if kind == "a" and length:
            own = tuple(draw(st.sampled_from([1, n])) for n in common[draw(st.integers(0, len(common))) :])
            dtype = draw(st.sampled_from(["int64", "int64", "int32", "int8"]))
            index.append(draw(arrays.arrays(dtype, own or (1,), elements=st.integers(-length, length - 1))))
        elif kind == "m":
            covered = shape[axis : axis + draw(st.integers(1, 2))]
            index.append(draw(arrays.arrays(bool, covered)))
            axis += len(covered) - 1
        elif kind == "i" and length:
            index.append(draw(st.integers(-length, length - 1)))
        elif kind in "nb":
            index.append(None if kind == "n" else draw(st.booleans()))
            axis -= 1
        elif kind == "e" and not any(item is ... for item in index):
            index.append(...)
            axis = len(shape) - 1
        else:
            index.append(draw(st.slices(length)))
        axis += 1
    return tuple(index)


def spelt_for(data, index, device):
    """Each array as a Matrix, a NumPy array or a list."""

    def spelt(item):
        way = data.draw(st.sampled_from("mmal")) if isinstance(item, np.ndarray) else "a"
        return Matrix(item, device=device) if way == "m" else item.tolist() if way == "l" and item.size else item

    items = tuple(map(spelt, index))
    return items[0] if len(items) == 1 and data.draw(st.booleans()) else items


@BOTH_SCHEDULES
@settings(max_examples=250)
@given(data=st.data(), shape=arrays.array_shapes(max_dims=4, max_side=4), verb=st.sampled_from(["get", "set", "add"]))
def test_any_index_of_any_view_is_numpys(place, data, shape, verb):
    whole = Matrix(expected_whole := random(shape), device=place())
    matrix, array = some_view(data, whole, expected_whole, broadcasts=False)
    index = data.draw(advanced_indices(array.shape))
    ours = spelt_for(data, index, place())
    try:
        chosen = np.asarray(array[index])
    except IndexError:
        with pytest.raises(IndexError):
            matrix[ours]
        return
    values = random(chosen.shape[data.draw(st.integers(0, chosen.ndim)) :], seed=1)
    if verb == "get":
        assert_same_bits(matrix[ours].numpy(), chosen)
    elif verb == "set":
        array[index], matrix[ours] = values, Matrix(values, device=place())
    else:
        np.add.at(array, index, np.broadcast_to(values, chosen.shape))
        tnp.add.at(matrix, ours, Matrix(values, device=place()))
    assert_same_bits(matrix.numpy(), array)


@on("cpu", slow=["pocl-gpu"])
@pytest.mark.parametrize("name", ["add", "maximum"])
@pytest.mark.parametrize(("rows", "columns", "count"), [(3, 1, 9001), (900, 3, 4200), (40, 16, 300), (9, 600, 50)])
def test_repeated_indices_count_in_their_order(device, name, rows, columns, count):
    """A reversed view makes the offsets negative. Past 4,096 rows, a run of equal indices takes two launches."""
    expected, values = random((rows, columns)), random((count, columns), seed=1)
    numbers, matrix = np.random.default_rng(2).integers(-rows, rows, count), Matrix(expected, device=device)
    for view in (np.s_[:], np.s_[::-1]):
        getattr(np, name).at(expected[view], numbers, values)
        getattr(tnp, name).at(matrix[view], Matrix(numbers, device=device), Matrix(values, device=device))
    assert_same_bits(matrix.numpy(), expected)


@BOTH_SCHEDULES
def test_the_indices_and_the_values_may_be_the_array_itself(place):
    order = np.random.default_rng(0).permutation(50)
    matrix, expected = Matrix(order, device=place()), order.copy()
    matrix[matrix], expected[order] = matrix[::-1], order[::-1]
    assert matrix.tolist() == expected.tolist()
    tnp.add.at(matrix, matrix, matrix)
    np.add.at(expected, expected.copy(), expected.copy())
    assert matrix.tolist() == expected.tolist()


@BOTH_SCHEDULES
@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_is_refused_before_anything_is_written(place, bad):
    matrix = Matrix.zeros((5, 3), device=place())
    for index in ([0, bad], Matrix([0, bad], device=place()), (Matrix([0, bad], device=place()), [1, 1])):
        for call in (matrix.__getitem__, lambda at: matrix.__setitem__(at, 1), lambda at: tnp.add.at(matrix, at, 1)):
            with pytest.raises(IndexError, match=f"index: got {bad}, expected values from -5 to 4"):
                call(index)
    assert not matrix.any()


@on("cpu", "numpy", "cuda")
def test_a_replay_follows_the_indices_and_a_bad_one_raises_before_any_write(device):
    whole = Matrix(expected := random((3, 4, 5)), device=device)
    rows, columns = Matrix([0, 0], device=device), Matrix([0, 0], "int32", device)

    def work():
        whole[1][rows, columns] = -1
        return whole[1][rows]

    step = tercet.jit(work)
    for places in ([0, 0], [1, 3], [3, 2]):
        rows[:], columns[:] = places, [0, -1]
        expected[1][places, [0, -1]] = -1
        assert_same_bits(step().numpy(), expected[1][places])
    rows[:] = [4, 0]
    with pytest.raises(IndexError, match="got 4, expected values from -4 to 3"):
        step()
    assert_same_bits(whole.numpy(), expected)


@on("numpy")
def test_a_mask_is_recorded_only_where_no_shape_depends_on_it(device):
    x = Matrix([1.0, -2.0, 3.0], device=device)
    step = tercet.jit(lambda: x.__setitem__(x < 0, 0))
    step(), step()
    x[0] = -1
    step()
    assert x.tolist() == [0, 0, 3]
    with pytest.raises(recording.RecordingError, match=r"counting the elements of a mask .*where"):
        tercet.jit(lambda: x[x > 0])()


@on("cpu", slow=["pocl-gpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8"])
@pytest.mark.parametrize("shape", [(3, 128), (3, 129), (2, 2500), (0, 200), (200, 0)])
def test_sorting_is_stable_with_nan_last(device, dtype, shape):
    values = abs(random(shape)).astype(dtype) if dtype == "uint8" else random(shape).round().astype(dtype)
    if dtype[0] == "f":
        values[:, ::7], values[:, 1::11], values[:, 2::13] = np.nan, -0.0, -np.inf
    for axis in (0, 1):
        expected = np.argsort(values, axis, "stable")
        assert_same_bits(tnp.argsort(Matrix(values, device=device), axis).numpy(), expected)
    assert_same_bits_or_both_nan(tnp.sort(Matrix(values, device=device)).numpy(), np.sort(values, kind="stable"))


@on("cpu")
@pytest.mark.parametrize("length", [1023, 1024, 1025, 2048, 3 * 1024 + 1, 4098 * 1024 + 5])
def test_running_totals_cross_their_blocks(device, length):
    values = np.random.default_rng(0).integers(0, 99, length).astype("int32")
    assert_same_bits(Matrix(values, device=device).cumsum().numpy(), values.cumsum(dtype="int64"))
    totals = (Matrix(values, "float32", device) / 7).cumsum().numpy()
    assert np.all(np.diff(totals) >= 0)
    np.testing.assert_allclose(totals, values.cumsum() / 7, 1e-5)
