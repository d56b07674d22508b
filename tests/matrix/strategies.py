"""Random views, as functions that apply to a Matrix and to a NumPy array alike."""

import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tercet import Matrix

shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=5) | arrays.array_shapes(min_side=0)


def _factors(draw, size):
    lengths = []
    for _ in range(draw(st.integers(0, 3))):
        lengths.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0] or [0, 2])))
        size //= lengths[-1] or 1
    return tuple(draw(st.permutations([*lengths, size])))


def _broadcast(x, shape):
    return x.broadcast_to(shape) if isinstance(x, Matrix) else np.broadcast_to(x, shape)


@st.composite
def steps(draw, shape, broadcasts=True):
    kind = draw(st.sampled_from(["slice", "slice", "transpose", "reshape", *["broadcast"] * broadcasts]))
    if kind == "slice":
        index = draw(arrays.basic_indices(shape, allow_newaxis=True, max_dims=5))
        index = index if isinstance(index, tuple) else (index,)
        # With `...`, NumPy gives an array even for one element.
        index = index if ... in index else (*index, ...)
        return lambda x: x[index]
    if kind == "transpose":
        order = draw(st.permutations(range(len(shape))))
        return lambda x: x.transpose(order)
    if kind == "reshape":
        lengths = _factors(draw, math.prod(shape))
        return lambda x: x.reshape(lengths)
    wider = (*[2] * (len(shape) < 4), *(draw(st.integers(1, 3)) if n == 1 else n for n in shape))
    return lambda x: _broadcast(x, wider)


def some_view(data, matrix, array, broadcasts=True):
    """The same short chain of views of both."""
    for _ in range(data.draw(st.integers(0, 3))):
        step = data.draw(steps(array.shape, broadcasts))
        matrix, array = step(matrix), step(array)
    return matrix, array


@st.composite
def windows(draw, side, shape):
    """A two-axis view of a square array, with the given shape, in any direction and perhaps transposed."""
    is_turned, index = draw(st.booleans()), []
    for length in shape:
        step = draw(st.integers(1, min(2, (side - 1) // max(length - 1, 1))))
        start = draw(st.integers(0, side - 1 - (length - 1) * step))
        index.append(
            (slice(start, start + (length - 1) * step + 1, step), slice(None, None, draw(st.sampled_from([1, -1]))))
        )
    spans, directions = zip(*index)
    return lambda x: (x.T if is_turned else x)[spans][directions]
