"""Who does the work of `np.f(m)`, and what is said where nobody can."""

from functools import partial

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix
from tests.arrays import assert_same_bits
from tests.numpy.comparing import far_device

VALUES = np.array([[0.5, -2, 3], [4, 0.25, -1]], "float32")


def matrix(device="numpy"):
    return Matrix(VALUES, device=device)


@pytest.mark.parametrize(
    "line",
    [
        "np.sin(m)",
        "np.std(m, 0)",
        "np.stack([m, m])",
        "np.concatenate([m, m])",
        "np.where(m > 0, m, 0)",
        "np.clip(m, 0, 1)",
        "np.dot(m, m.T)",
        "np.cumsum(m)",
        "np.round(m)",
        "np.around(m)",
        "np.squeeze(m)",
        "np.ravel(m)",
        "np.take(m, [1])",
        "np.argsort(m)",
        "np.sort(m)",
        "np.zeros_like(m)",
        "np.swapaxes(m, 0, 1)",
        "np.prod(m, 0)",
        "np.any(m, 0)",
        "np.median(m, 0)",
        "np.add.reduce(m)",
        "np.linalg.norm(m, axis=0)",
        "np.linalg.pinv(m)",
        "np.repeat(m, 2)",
        "np.trace(m[None])",
    ],
)
def test_on_host_memory_numpy_gives_its_own_result(line):
    result, expected = (eval(line, {"np": np, "m": m}) for m in (matrix(), VALUES))
    assert type(result) is np.ndarray
    assert_same_bits(result, expected)


@pytest.mark.parametrize(
    "name",
    ["exp", "log", "tanh", "sqrt", "abs", "negative", "sum", "mean", "min", "max", "argmin", "argmax", "transpose"],
)
def test_what_has_always_given_a_matrix_there_still_does(name):
    assert type(getattr(np, name)(matrix())) is Matrix


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("np.median(m)", TypeError, r"tercet\.numpy has no median; write sort and an index, or copy .*\.numpy\(\)"),
        ("np.linalg.inv(m)", TypeError, r"has no linalg\.inv; copy to the host"),
        ("np.cbrt(m)", TypeError, "has no cbrt; write power"),
        ("np.add.reduceat(m, [0])", TypeError, r"has no add\.reduceat"),
        ("np.array([m, m])", TypeError, r"shares no memory with NumPy.*tercet\.numpy\.asarray"),
        ("m + np.ones(3)", (TypeError, ValueError), r"device"),
        ("np.stack([m, np.ones((2, 3))])", (TypeError, ValueError), r"device"),
        ("np.sin(m, where=m > 0)", TypeError, r"got the option where=.*tercet\.numpy\.where"),
        ("np.sum(m, where=m > 0)", TypeError, r"sum: got where=.*tercet\.numpy\.where"),
        ("np.fill_diagonal(m, 0)", TypeError, r"has no fill_diagonal; write m\[index\] = values"),
        ("[0] * m.argmax()", TypeError, r"repeat it or to scale it; write int\(m\)"),
        ("np.add.at(m.astype('int32'), [0], 0.5)", TypeError, "int32, which cannot hold a float64"),
        ("np.add.at(m.broadcast_to((2, 3)), [0], 1)", ValueError, "read-only"),
        ("np.stack([m, m.T])", ValueError, r"stack: got shape \(3, 2\) at position 1, expected \(2, 3\)"),
        ("np.split(m, 2, 1)", ValueError, "indices_or_sections: got 2, expected a divisor of the length 3"),
        ("np.squeeze(m, 0)", ValueError, r"axis: got 0 for shape \(2, 3\)"),
        ("np.cumsum(m, 2)", ValueError, "axis: got 2, which is out of range"),
        ("np.pad(m, 1, 'mean')", ValueError, "mode: got 'mean', expected one of 'constant'"),
        ("np.pad(m, -1)", ValueError, "pad_width: got"),
        ("np.einsum('ij,jk', m, m)", ValueError, "got the lengths 3 and 2 for j"),
        ("np.einsum('i;j', m)", ValueError, "subscripts: got 'i;j'"),
        ("np.linalg.norm(m, 2)", ValueError, "ord: got 2 for matrices"),
        ("np.repeat(m, [1, -1], 0)", ValueError, "repeats: got int64 values from -1"),
        ("m[m]", IndexError, "got dtype float32"),
        ("tnp.zeros(3, 'complex64')", TypeError, "dtype: got complex64"),
        ("tnp.arange(0, 1, 0)", ValueError, "step: got 0"),
        ("tnp.zeros((2**40, 2**40))", MemoryError, "cannot allocate"),
    ],
)
def test_a_refusal_says_what_came_and_what_to_do(line, error, message):
    m = matrix(far_device())
    with pytest.raises(error, match=message):
        eval(line, {"np": np, "tnp": tnp, "m": m})
    assert_same_bits(m.numpy(), VALUES)


def test_the_elementwise_functions_work_in_a_kernel():
    def function(xp, x):
        return xp.where(x > 0, xp.log1p(abs(x)), xp.clip(xp.sin(x), -0.5, 0)) + xp.floor(x) % 2

    for library in (np, tnp):
        fused = tercet.kernel(partial(function, library))
        assert_same_bits(fused(matrix()).numpy(), function(tnp, matrix()).numpy())


def test_importing_everything_from_tercet_hides_nothing():
    names = {}
    exec("from tercet import *", names)
    assert not names.keys() & {"numpy", "sum", "max", "round", "abs", "bool"}
