"""Every element of every shape and view moves once, and nothing else does."""

import os

import numpy as np
import pytest

from tercet import Matrix
from tercet.kernels.skeletons.map import CHUNK
from tercet.optim import Adam
from tests.arrays import FLOATS, assert_close, assert_same_bits, gradients, normal, skip_without, train, window
from tests.backends import on
from tests.reference import reference_adam

LENGTHS = [*range(1, 131), 255, 256, 257, 1023, 1025, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 3]


def slices(lengths):
    """Slices of one buffer with a guard element before each, so that they start at every alignment."""
    ends = np.cumsum([length + 1 for length in lengths]).tolist()
    inside = np.ones(ends[-1] + 1, bool)
    inside[[0, *ends]] = False
    return [lambda a, end=end, n=n: a[end - n : end] for end, n in zip(ends, lengths)], inside


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_length_moves_and_spares_its_neighbours(device, dtype):
    skip_without(device, dtype)
    parts, inside = slices(LENGTHS)
    p, g = (Matrix(np.ones(inside.size, dtype), device=device) for _ in range(2))
    Adam([window(p, part) for part in parts], lr=0.25, eps=0.0, betas=(0.5, 0.75)).step([window(g, s) for s in parts])
    # Only a device that is not exact may round 1 / sqrt(1).
    assert_close(p.numpy(), np.where(inside, 0.75, 1), atol=0 if device.info.exact else 1e-7)


@pytest.mark.parametrize("dtype", FLOATS)
def test_simd_body_and_tail_agree(device, dtype):
    skip_without(device, dtype)
    parts, inside = slices(LENGTHS)
    start, grads = normal(0, inside.size, dtype), gradients(3, inside.size, dtype)
    p = Matrix(start, device=device)
    opt = Adam([window(p, part) for part in parts], lr=0.05)
    for g in grads:
        whole = Matrix(g, device=device)
        opt.step([window(whole, part) for part in parts])
    assert_same_bits(p.numpy(), np.where(inside, train(device, start, grads, lr=0.05), start))


def check_views(device, weight_view, gradient_view, dtype="float32"):
    """Steps through views of (70, 90) arrays must equal steps on dense copies, and change nothing else."""
    start, grads = normal(0, (70, 90), dtype), gradients(3, (70, 90), dtype)
    base = Matrix(start, device=device)
    opt = Adam([window(base, weight_view)], lr=0.05)
    for g in grads:
        opt.step([window(Matrix(g, device=device), gradient_view)])
    expected = start.copy()
    weight_view(expected)[...] = train(device, weight_view(start), map(gradient_view, grads), lr=0.05)
    assert not np.array_equal(expected, start)
    assert_same_bits(base.numpy(), expected)


VIEWS = {
    "Fortran gradient": (lambda a: a, lambda a: a.reshape(90, 70).T),
    "transposed weight": (lambda a: a.T, lambda a: a.reshape(90, 70)),
    "both transposed": (lambda a: a.T, lambda a: a.T),
    "permuted axes": (lambda a: a.reshape(7, 10, 90).transpose(1, 2, 0), lambda a: a.reshape(10, 90, 7)),
    "every other column": (lambda a: a[:, ::2], lambda a: a.reshape(140, 45)[:70]),
    "inner block": (lambda a: a[3:-3, 5:-5], lambda a: a.reshape(-1)[: 64 * 80].reshape(64, 80)),
    "reversed weight": (lambda a: a[::-1, ::-1], lambda a: a),
    "reversed gradient": (lambda a: a, lambda a: a[::-1]),
    "one column": (lambda a: a[:, 7:8], lambda a: a.reshape(-1, 1)[:70]),
    "one element in": (lambda a: a.reshape(-1)[1:], lambda a: a.reshape(-1)[:-1]),
    "broadcast gradient": (lambda a: a, lambda a: np.broadcast_to(a[3], (70, 90))),
}


@pytest.mark.parametrize("case", VIEWS)
def test_views_are_paired_by_index_and_updated_in_place(device, case):
    check_views(device, *VIEWS[case])


@on("cpu", "numpy")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_values_follow_a_strided_weight(device, dtype):
    check_views(device, lambda a: a[::-1, ::2].T, lambda a: a[:, :45].T, dtype)


@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (2, 3, 4), (1, 2) * 6])
def test_every_element_of_a_shape_moves(device, shape):
    start, grads = normal(0, shape), gradients(3, shape)
    p = train(device, start, grads, lr=0.05)
    assert p.shape == shape
    assert_close(p, reference_adam(start, grads, lr=0.05).p, atol=1e-6)


def test_empty_tensors_between_200_small_ones(device):
    parts, inside = slices([1 + n % 5 for n in range(200)])
    p, g = (Matrix(np.ones(inside.size, np.float32), device=device) for _ in range(2))

    def with_empties(whole):
        arrays = [Matrix(np.zeros(0, np.float32), device=device)]
        for part in parts:
            arrays += [window(whole, part), Matrix(np.zeros((3, 0), np.float32), device=device)]
        return arrays

    opt = Adam(with_empties(p), lr=0.25)
    for expected in (0.75, 0.5):
        opt.step(with_empties(g))
        assert_close(p.numpy(), np.where(inside, expected, 1), atol=3e-7)


@on("cpu")
def test_one_empty_tensor_among_200(device):
    p, g = np.zeros((200, 3), np.float32), list(np.ones((200, 3), np.float32))
    empty = np.zeros(0, np.float32)
    # Each plan costs milliseconds; the test above has an empty tensor at every position at once.
    for position in (*range(9), *range(9, 192, 13), *range(192, 201)):
        p[...] = 1
        rows = list(p)
        Adam([*rows[:position], empty, *rows[position:]], lr=0.25).step([*g[:position], empty, *g[position:]])
        assert_close(p, 0.75, atol=1e-7)


def test_only_empty_tensors(device):
    empty = np.zeros((0, 4), np.float32)
    assert train(device, empty, [empty, empty]).shape == (0, 4)


def test_interleaved_columns_are_separate_parameters(device):
    start, g = normal(0, (50, 40)), normal(1, (40, 50))
    base = Matrix(start, device=device)
    opt = Adam([window(base, lambda a, n=n: a[:, n]) for n in range(40)], lr=0.05)
    opt.step([Matrix(row, device=device) for row in g])
    assert_same_bits(base.numpy(), train(device, start, [g.T], lr=0.05))


def test_a_float64_gradient_is_converted(device):
    skip_without(device, "float64")
    start, grads = normal(0), gradients(3, dtype="float64")
    assert_same_bits(train(device, start, grads), train(device, start, [g.astype(np.float32) for g in grads]))


@on("cpu", "numpy")
@pytest.mark.parametrize(("dtype", "narrow"), [("float64", "float32"), ("float32", "float16"), ("float32", "bfloat16")])
def test_a_narrow_gradient_is_widened(device, dtype, narrow):
    start, grads = normal(0, dtype=dtype), gradients(3, dtype=narrow)
    assert_same_bits(train(device, start, grads), train(device, start, [g.astype(dtype) for g in grads]))


def test_gradients_are_never_written(device):
    values = normal(1)
    g = Matrix(values, device=device)
    opt = Adam([Matrix(normal(0), device=device)], weight_decay=0.1, maximize=True, amsgrad=True)
    for _ in range(2):
        opt.step([g], grad_scale=8.0)
    assert_same_bits(g.numpy(), values)


def test_a_parameter_may_be_its_own_gradient(device):
    start = normal(0)
    own, copied = Matrix(start, device=device), Matrix(start, device=device)
    first, second = Adam([own], lr=0.05), Adam([copied], lr=0.05)
    for _ in range(3):
        first.step([own])
        second.step([Matrix(copied.numpy(), device=device)])
    assert_same_bits(own.numpy(), copied.numpy())


@on("cpu")
@pytest.mark.skipif(not os.environ.get("TERCET_TEST_HUGE"), reason="takes 13 GB; set TERCET_TEST_HUGE=1")
def test_more_than_two_to_the_31_elements(device):
    size = 2**31 + 5
    p = np.ones(size, np.float16)
    # With compact state, no master, and the weight as its own gradient, this is as small as Adam gets.
    Adam([p], lr=0.25, rounding="nearest", state_dtype="bfloat16").step([p])
    assert p[[0, 2**31 - 1, 2**31, -1]].tolist() == [0.75] * 4
    assert p.view(np.uint16).min() == p.view(np.uint16).max()
