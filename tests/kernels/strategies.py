"""Hypothesis strategies for views."""

import numpy as np
from hypothesis import strategies as st


def shapes(longest=5, shortest=0):
    return st.lists(st.integers(shortest, longest), max_size=4).map(tuple)


@st.composite
def embeddings(draw, shape):
    """The shape of a base array, and a function that takes a permuted, sliced view of `shape` from it."""
    order = draw(st.permutations(range(len(shape))))
    base, index = [], []
    for axis in order:
        step, before = draw(st.sampled_from([1, 1, 2, -1, -3])), draw(st.integers(0, 1))
        base.append(before + shape[axis] * abs(step))
        index.append((slice(before, None), slice(None, None, step)))

    def select(array):
        trimmed = array[(*(margin for margin, _ in index), ...)]
        return trimmed[(*(step for _, step in index), ...)].transpose(np.argsort(order))

    return tuple(base), select
