"""Layout's properties against the offsets of all its elements."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tercet.kernels.dtypes import FLOAT32, FLOAT64
from tercet.kernels.layout import Layout
from tests.kernels.strategies import embeddings, shapes


@st.composite
def sliced(draw):
    base, select = draw(embeddings(draw(shapes())))
    view = select(np.empty(base, np.float32))
    return Layout(FLOAT32, view.shape, tuple(stride // 4 for stride in view.strides))


@st.composite
def tangled(draw):
    shape = draw(shapes())
    return Layout(FLOAT32, shape, tuple(draw(st.integers(-8, 8)) for _ in shape))


layouts = sliced() | tangled() | shapes().map(lambda shape: Layout.dense(FLOAT32, shape))


def offsets(layout):
    return [sum(i * stride for i, stride in zip(index, layout.strides)) for index in np.ndindex(layout.shape)]


@given(layouts)
def test_dense_means_consecutive_in_index_order(layout):
    assert layout.is_dense == (offsets(layout) == list(range(layout.size)))


@given(layouts)
def test_extent_is_tight(layout):
    places = offsets(layout)
    assert layout.extent == ((4 * min(places), 4 * max(places) + 4) if places else (0, 0))


@given(layouts.filter(lambda layout: layout.size))
def test_a_walk_visits_the_same_elements_in_the_same_order(layout):
    lengths, strides = zip(*reversed(layout.walk()))
    assert offsets(Layout(FLOAT32, lengths, strides)) == offsets(layout)
    assert len(lengths) == 1 or not layout.is_dense


@given(tangled())
def test_repeated_elements_are_never_missed(layout):
    assert layout.may_repeat_elements or len(set(offsets(layout))) == layout.size


@given(sliced())
def test_slices_and_transposes_repeat_nothing(layout):
    assert not layout.may_repeat_elements


@given(sliced())
def test_dense_like_has_no_gaps_and_the_same_order(layout):
    packed = layout.dense_like(FLOAT64)
    assert (packed.dtype, packed.shape) == (FLOAT64, layout.shape)
    assert sorted(offsets(packed)) == list(range(layout.size))
    assert packed.permuted(layout.memory_order).is_dense


@given(layouts, st.integers(1, 3))
def test_broadcast_is_numpys(layout, stretch):
    shape = (2, *(stretch if length == 1 else length for length in layout.shape))
    expected = np.broadcast_to(np.reshape(offsets(layout), layout.shape), shape)
    assert offsets(layout.broadcast(shape)) == expected.ravel().tolist()
