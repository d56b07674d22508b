"""16-bit parameters with the default float32 arithmetic, moments and master values."""

import ml_dtypes
import numpy as np
import pytest

from tercet import Matrix
from tercet.optim import Adam
from tests.arrays import HALVES, assert_close, assert_same_bits, bits, gradients, normal, train
from tests.backends import on
from tests.reference import reference_adam

pytestmark = pytest.mark.parametrize("dtype", HALVES)


def half_ulp(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def test_the_weight_is_the_rounded_reference(device, dtype):
    start, grads = normal(0, dtype=dtype), gradients(20, dtype=dtype)
    options = {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}
    expected = reference_adam(start, grads, **options).p
    assert_close(train(device, start, grads, **options), expected, rtol=half_ulp(dtype), atol=3e-6)


def test_the_master_is_a_float32_trajectory(device, dtype):
    start, grads = normal(0, dtype=dtype), gradients(20, dtype=dtype)
    single = train(device, start.astype(np.float32), [g.astype(np.float32) for g in grads], weight_decay=0.1)
    # Halfway between two bfloat16 values either is a nearest one.
    clear = bits(single) & 0xFFFF != 0x8000
    assert_same_bits(train(device, start, grads, weight_decay=0.1)[clear], single.astype(dtype)[clear])


def test_zero_and_tiny_gradients_give_no_nan(device, dtype):
    p = train(device, np.ones(2, dtype), [np.array([0, 1e-4], dtype)], lr=0.1)
    assert_same_bits(p, np.array([1, 0.9], dtype))


def test_updates_below_the_last_place_add_up(device, dtype):
    p, g = (Matrix(np.ones(4096, dtype), device=device) for _ in range(2))
    opt = Adam([p], lr=1e-4)
    for _ in range(100):
        opt.step([g])
    assert_same_bits(p.numpy(), np.full(4096, 0.99, dtype))


@on("cpu", "numpy")
def test_plain_rounding_loses_them(device, dtype):
    ones = np.ones(300, dtype)
    assert_same_bits(train(device, ones, [ones] * 100, lr=1e-4, rounding="nearest"), ones)


def test_every_weight_survives_a_step_of_zero(device, dtype):
    weights = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(weights)
        # A device that is not exact may flush bfloat16's subnormals, which are float32's.
        is_kept = ~is_nan & (device.info.exact or dtype == "float16" or bits(weights) & 0x7F80 != 0)
        p = train(device, weights, [np.zeros_like(weights)] * 2)
        assert np.isnan(p[is_nan]).all()
    assert_same_bits(p[is_kept], weights[is_kept])


def test_the_largest_gradients_do_not_overflow_float16(device, dtype):
    p = train(device, np.zeros(2, dtype), [np.array([60000, -60000], dtype)], lr=0.125)
    assert_same_bits(p, np.array([-0.125, 0.125], dtype))


def test_a_write_to_the_weight_beats_the_master(dtype):
    p, g = normal(0, dtype=dtype), normal(1, dtype=dtype)
    opt = Adam([p], lr=0.01)
    opt.step([g])
    written = normal(2, dtype=dtype)
    written[:4] = 0.0, -0.0, np.inf, -np.inf
    p[...] = written
    opt.lr = 0.0
    opt.step([g])
    assert_close(p, written)


@on("cpu", "numpy")
def test_a_float32_gradient_is_not_narrowed_first(device, dtype):
    """1e-10 is zero in float16."""
    p = train(device, np.zeros(2, dtype), [np.array([1e-10, -1e10], np.float32)], lr=0.125, eps=1e-15)
    assert_same_bits(p, np.array([-0.125, 0.125], dtype))
