"""The layout tests in SGD's form. Adam would hide a gradient of the wrong size; here every value is exact."""

import os

import numpy as np
import pytest

from tercet import Matrix
from tercet.optim import SGD
from tests.arrays import FLOATS, assert_same_bits, normal, skip_without, window
from tests.backends import on
from tests.optim.running import put
from tests.optim.test_parameter_layouts import LENGTHS, slices


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_length_moves_and_spares_its_neighbours(device, dtype):
    skip_without(device, dtype)
    parts, inside = slices(LENGTHS)
    p, g = (Matrix(np.ones(inside.size, dtype), device=device) for _ in range(2))
    SGD([window(p, part) for part in parts], lr=0.25).step([window(g, part) for part in parts])
    assert_same_bits(p.numpy(), np.where(inside, 0.75, 1).astype(dtype))


@on("cpu", "numpy")
@pytest.mark.parametrize("select", [lambda a: a.T, lambda a: a[:, ::2], lambda a: a[1:, ::-1]])
def test_a_view_and_a_fortran_order_gradient_pair_by_index(device, select):
    expected = normal(0, (30, 46))
    base, g = Matrix(expected, device=device), normal(1, select(expected).shape)
    opt = SGD([window(base, select)], lr=0.25, momentum=0.5)
    for buffer in (g, 0.5 * g + g):
        opt.step([Matrix(g.T.copy(), device=device).T])
        select(expected)[...] -= 0.25 * buffer
    assert_same_bits(base.numpy(), expected)


@on("cpu", "numpy", "pocl-gpu", "cuda")
def test_decay_nesterov_and_clipping_leave_the_gradient_unchanged(device):
    p, g = put(device, normal(0), normal(1))
    opt = SGD([p], 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, max_grad_norm=1.0)
    for _ in range(2):
        assert opt.step([g], grad_scale=4.0).grad_norm > 1
    assert_same_bits(g.numpy(), normal(1))


@on("cpu")
@pytest.mark.skipif(not os.environ.get("TERCET_TEST_HUGE"), reason="takes 9 GB; set TERCET_TEST_HUGE=1")
def test_more_than_two_to_the_31_elements(device):
    p, g = (np.ones(2**31 + 5, np.float16) for _ in range(2))
    result = SGD([p], lr=0.25, rounding="nearest", skip_nonfinite=True).step([g])
    assert p[[0, 2**31 - 1, 2**31, -1]].tolist() == [0.75] * 4
    assert p.view(np.uint16).min() == p.view(np.uint16).max()
    assert result.grad_norm == pytest.approx(p.size**0.5, rel=1e-6)
