"""Overlap detection against the sets of bytes that views cover."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tercet
from tercet import Matrix
from tercet.devices import Buffer
from tercet.devices.interop.foreign import view_of
from tercet.devices.runtime.overlap import find_overlap, overlaps
from tercet.devices.runtime.view import View
from tercet.kernels.layout import Layout


@st.composite
def views(draw, room=40):
    """Nothing reads these, so they need no memory."""
    dtype = np.dtype(draw(st.sampled_from(["float16", "float32", "float64"])))
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 4, 0]), max_size=2)))
    strides = tuple(draw(st.integers(-7, 7)) for _ in shape)
    address = 4096 + dtype.itemsize * draw(st.integers(0, 2 * room // dtype.itemsize))
    return View(tercet.get_device("numpy"), Buffer(None, address), Layout(dtype, shape, strides))


def covered(view):
    dtype, shape, strides = view.layout
    starts = (view.buffer.address + dtype.itemsize * int(np.dot(index, strides)) for index in np.ndindex(shape))
    return {start + byte for start in starts for byte in range(dtype.itemsize)}


def check_search(found, candidates):
    places = [covered(view) for view in candidates]
    sharing = [(i, j) for i, j in itertools.combinations(range(len(places)), 2) if places[i] & places[j]]
    assert found in sharing if sharing else found is None


@given(views(), views())
def test_overlap_is_exact(a, b):
    assert overlaps(a, b) == overlaps(b, a) == bool(covered(a) & covered(b))


@given(st.lists(views(room=200), max_size=6))
def test_a_pair_is_found_if_there_is_one(candidates):
    check_search(find_overlap(candidates), candidates)


@given(views(), st.integers(0, 20), st.sampled_from([1, -1]))
def test_one_view_among_many_interleaved_columns(extra, position, direction):
    layout = Layout(np.dtype("float32"), (3,), (40 * direction,))
    first = 4096 if direction == 1 else 4096 + 2 * 40 * 4
    candidates = [View(extra.device, Buffer(None, first + 8 * column), layout) for column in range(20)]
    assert find_overlap(candidates) is None
    candidates.insert(position, extra)
    check_search(find_overlap(candidates), candidates)


def test_separate_allocations_never_overlap(device):
    a, b = (view_of(Matrix(np.zeros(9, np.float32), device=device), "array") for _ in range(2))
    assert find_overlap([a, b]) is None
    assert find_overlap([a, b, a]) == (0, 2)


@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_the_host_devices_share_one_address_space(name):
    matrix = Matrix(np.zeros(9, np.float32), device=name)
    assert overlaps(view_of(matrix, "matrix"), view_of(np.asarray(matrix)[8:], "array"))
