"""Stochastic rounding and compact state: no bias, no stall, no blow-up, and the promised bytes."""

import ml_dtypes
import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.optim import SGD, Adagrad, Adam, RMSprop
from tests.arrays import FLOATS, HALVES, assert_close, assert_same_bits, bits, gradients, normal, train
from tests.backends import on
from tests.optim.running import put, state_of

ROUNDINGS = ["master", "stochastic", "nearest"]
COMPACT = ["bfloat16", "int8"]


def wide(array):
    return np.asarray(array).astype(np.float64)


def decoded(state, name, is_square):
    """Stored state as numbers, by the description in docs/precision.md."""
    if state[name].dtype != np.int8:
        return wide(state[name])
    codes = state[name].view(np.uint8).astype(np.int64)
    level, top = (codes, 254) if is_square else (codes & 127, 126)
    octaves, eighths = np.divmod(level - top, 8)
    size = np.where(level == 0, 0, (1 + eighths / 8) * 2.0**octaves) * state[f"{name}.scales"].repeat(256)[: level.size]
    return size if is_square else np.where(codes > 127, -size, size)


@on("cpu", "numpy")
@pytest.mark.parametrize("dtype", HALVES)
def test_updates_below_the_last_place_add_up_in_the_mean(device, dtype):
    ones = np.ones(4096, dtype)
    assert_close(wide(train(device, ones, [ones] * 100, lr=1e-4, rounding="stochastic")).mean(), 0.99, atol=4e-4)


@on("numpy")
@pytest.mark.parametrize("part", [0.01, 0.3, 0.5, 0.97])
@pytest.mark.parametrize(
    ("dtype", "low"),
    [("bfloat16", 1), ("bfloat16", -255), ("bfloat16", 0), *(("float16", x) for x in (1, -2047, 0, -(2.0**-20)))],
)
def test_a_value_goes_to_a_neighbour_as_often_as_it_is_near(device, dtype, low, part):
    count, start = 1 << 15, np.array(low, dtype)
    high = wide((bits(start) + np.uint16(1)).view(dtype))
    g = np.full(count, (low - high) * part, np.float32)
    p = wide(train(device, np.full(count, start), [g], SGD, lr=1.0, rounding="stochastic"))
    assert set(p) == {low, float(high)}
    assert abs(np.mean(p == high) - part) < 4 * (part * (1 - part) / count) ** 0.5


#: Within a block any two draws are independent, but not all together. So each block gives one sample.
SAMPLES = 1 << 14
PLACES = 256 * np.arange(SAMPLES) + np.random.default_rng(0).integers(128, size=SAMPLES)


def assert_uncorrelated(rows):
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / SAMPLES**0.5


@on("cpu")
def test_noise_is_independent_between_tensors_steps_seeds_and_neighbours(device):
    ones, rows = np.ones(256 * SAMPLES, "bfloat16"), []
    grads = put(device, np.full(ones.size, -(2.0**-8), np.float32)) * 2
    for seed in (0, 1, 2**32):
        params = put(device, ones, ones)
        opt = SGD(params, lr=1.0, rounding="stochastic", seed=seed)
        for _ in range(3):
            opt.step(grads)
            for p in params:
                rows.append(wide((coins := p.numpy())[PLACES]))
                p.copy_from(ones)
    assert_uncorrelated(rows + [wide(coins[(PLACES + shift) % ones.size]) for shift in (1, 2, 128, 256, 4096)])


@on("cpu")
def test_a_weight_and_its_moments_round_independently(device):
    p, g = put(device, np.ones(256 * SAMPLES, "bfloat16"), np.full(256 * SAMPLES, 1.3, np.float32))
    opt = Adam([p], lr=2e-3, amsgrad=True, rounding="stochastic", state_dtype="bfloat16")
    opt.step([g])
    moments = [value for name, value in state_of(opt).items() if name != "step"]
    assert_uncorrelated([wide(array[PLACES]) for array in (p.numpy(), *moments)])


@on("cpu")
def test_noise_does_not_depend_on_threads(device):
    start, grads = normal(0, 300_000, "bfloat16"), gradients(2, 300_000, "bfloat16")
    before, results = tercet.get_num_threads(), []
    try:
        for count in (1, 2):
            tercet.set_num_threads(count)
            results.append(train(device, start, grads, rounding="stochastic", state_dtype="int8"))
    finally:
        tercet.set_num_threads(before)
    assert_same_bits(*results)


@on("cpu", "numpy")
def test_noise_and_blocks_follow_names_and_indices_not_memory(device):
    start, grads = normal(0, (70, 130), "bfloat16"), gradients(3, (70, 130), "bfloat16")
    dense, other, turned = put(device, start, start, start.T.copy())
    options = {"lr": 0.01, "rounding": "stochastic", "state_dtype": "int8"}
    alone, second = Adam({"w": dense}, **options), Adam({"other": other, "w": turned.T}, **options)
    for g in grads:
        alone.step(put(device, g))
        second.step(put(device, g, g))
    assert_same_bits(turned.T.numpy(), dense.numpy())
    assert (bits(other.numpy()) != bits(dense.numpy())).mean() > 0.1


@on("cpu", "numpy")
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", HALVES)
class TestEachRounding:
    def test_every_pattern_survives_a_step_of_zero(self, device, dtype, rounding):
        weights = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        p = train(device, weights, [np.zeros(weights.size, np.float32)] * 2, SGD, rounding=rounding)
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(weights)
            assert np.isnan(p[is_nan]).all()
        assert_same_bits(p[~is_nan], weights[~is_nan])

    def test_nan_and_infinity_stay_so_when_narrowed(self, device, dtype, rounding):
        payloads = [0x7F800001, 0x7F80FFFF, 0x7FC00000, 0x7FFF8000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF]
        g = np.array([*payloads, 0x7F800000, 0xFF800000], np.uint32).repeat(500).view(np.float32)
        p = train(device, np.ones(g.size, dtype), [g, np.ones_like(g)], SGD, lr=1.0, rounding=rounding)
        with np.errstate(invalid="ignore"):
            assert np.isnan(p[:-1000]).all()
        assert_same_bits(p[-1000:], np.array([-np.inf, np.inf], dtype).repeat(500))

    def test_a_write_between_steps_is_respected(self, device, dtype, rounding):
        p, g = put(device, (100 * normal(0, 999)).astype(dtype), normal(1, 999))
        opt = SGD([p], lr=0.3, rounding=rounding)
        opt.step([g])
        written = normal(2, 999, dtype)
        written[:4] = 0.0, -0.0, np.inf, ml_dtypes.finfo(dtype).max
        p.copy_from(written)
        opt.step(put(device, np.zeros(999, np.float32)))
        assert_same_bits(p.numpy(), written)
        # What is left of the old master shows once the weight is subtracted from itself.
        opt.lr, finite = 1.0, np.where(np.isinf(written), 0, written).astype(np.float32)
        opt.step(put(device, finite))
        assert np.all(np.abs(wide(p.numpy()))[4:] <= np.abs(wide(written))[4:] * wide(ml_dtypes.finfo(dtype).eps) / 2)


@on("cpu", "numpy")
def test_a_bfloat16_and_its_residual_are_the_float32_exactly(device):
    ties = np.array([1 + 2.0**-8, -1 - 2.0**-8, 1 + 3 * 2.0**-8], np.float32)
    masters = np.concatenate([ties, normal(0, 999)])
    (p,) = put(device, np.zeros(masters.size, "bfloat16"))
    opt = SGD([p], lr=1.0)
    opt.step(put(device, -masters))
    upper = p.numpy().view(np.int16).astype(np.int32) << 16
    assert_same_bits((upper + state_of(opt)["residual"]).view(np.float32), masters)
    assert_close(p.numpy()[:3], [1 + 2.0**-7, -1 - 2.0**-7, 1 + 2.0**-6])


@on("numpy")
@pytest.mark.parametrize("gradient", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gradient_of_any_dtype_keeps_its_precision(device, dtype, gradient):
    real = "float64" if dtype == "float64" else "float32"
    start, grads = normal(0, 300, dtype), gradients(3, 300, gradient)
    expected = train(device, start, [g.astype(real) for g in grads], SGD, lr=0.1, momentum=0.9)
    assert_same_bits(train(device, start, grads, SGD, lr=0.1, momentum=0.9), expected)


@on("cpu")
@pytest.mark.parametrize("is_busy", [False, True], ids=["quiet", "beside busy neighbours"])
@pytest.mark.parametrize("state_dtype", COMPACT)
def test_compact_state_decays(device, state_dtype, is_busy):
    """Busy neighbours hold an 8-bit block's scale up, so that the codes themselves must fall."""
    p, first, later = put(device, np.zeros(8192, "float32"), np.ones(8192, "float32"), np.zeros(8192, "float32"))
    later[::2] = float(is_busy)
    opt = Adam([p], state_dtype=state_dtype)
    opt.step([first])
    for _ in range(1000):
        opt.step([later])
    assert_close(decoded(state_of(opt), "exp_avg_sq", True)[1::2].mean() / 1e-3, 0.368, atol=0.015)
    assert np.abs(decoded(state_of(opt), "exp_avg", False)[1::2]).max() < 1e-30


@on("cpu")
@pytest.mark.parametrize(("state_dtype", "most"), [("bfloat16", 0.04), ("int8", 0.25)])
@pytest.mark.parametrize(
    ("optimizer", "options"), [(Adam, {}), (Adam, {"amsgrad": True}), (Adagrad, {})], ids=["Adam", "AMSGrad", "Adagrad"]
)
def test_compact_state_tracks_float32_over_a_long_run(device, optimizer, options, state_dtype, most):
    """Gradients differ a hundredfold within a block, and each has a mean, so that the distance shows any drift."""
    sizes, generator = 10 ** np.linspace(-2, 0, 64).repeat(32).reshape(64, 32).T.ravel(), np.random.default_rng(0)
    grads = [(sizes * (1 + generator.standard_normal(sizes.size))).astype(np.float32) for _ in range(1500)]
    exact, compact = (
        train(device, np.zeros(sizes.size, np.float32), grads, optimizer, state_dtype=kind, **options)
        for kind in (None, state_dtype)
    )
    ratios = wide(compact) / wide(exact)
    assert abs(ratios.mean() - 1) < most / 2
    assert ratios.std() < most


@on("cpu")
@pytest.mark.parametrize("outlier", [1e2, 1e5, 1e12, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("state_dtype", COMPACT)
@pytest.mark.parametrize(("optimizer", "longest"), [(Adam, 3.2), (RMSprop, 10.001)])
def test_an_outlier_neither_blows_its_neighbours_up_nor_reaches_other_blocks(
    device, optimizer, longest, state_dtype, outlier
):
    """`longest` is the longest step of the exact algorithm, in units of the rate."""
    params = put(device, *[np.zeros(512, np.float32)] * 2)
    hit, spared = (optimizer([p], lr=1.0, state_dtype=state_dtype) for p in params)
    last = np.zeros(511)
    for step, g in enumerate(gradients(40, 512)):
        # With no gradient, a first moment that outlived its second would be divided by eps alone.
        g = g * np.float32(1e-3 * (step % 4 != 3))
        spared.step(put(device, g))
        g[0] = outlier if step in (2, 10) else g[0]
        hit.step(put(device, g))
        now = wide(params[0].numpy()[1:])
        assert np.abs(now - last).max() < longest
        last = now
    assert_same_bits(params[0].numpy()[256:], params[1].numpy()[256:])


@on("cpu", "numpy")
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_eight_bit_values_are_within_an_eighth_and_unbiased(device, size):
    g = normal(0, 20_000 + 77) * np.float32(size)
    (p,) = put(device, np.zeros_like(g))
    opt = SGD([p], momentum=0.9, state_dtype="int8")
    opt.step(put(device, g))
    stored = decoded(state_of(opt), "momentum_buffer", False)
    assert_close(stored, g, rtol=1 / 8, atol=5 * size * 2.0**-15)
    assert abs(np.mean((stored - g) * np.sign(g))) < 1e-3 * size
    # The kernel reads what this file decodes.
    opt.lr, before = 1.0, wide(p.numpy())
    opt.step(put(device, np.zeros_like(g)))
    assert_close(before - wide(p.numpy()), 0.9 * stored, rtol=1e-6, atol=1e-9 * size)


@on("numpy")
@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("float32", {}, 16),
        ("float64", {}, 32),
        ("float64", {"state_dtype": "float32"}, 24),
        ("float16", {}, 16),
        ("bfloat16", {}, 14),
        ("bfloat16", {"rounding": "nearest"}, 12),
        ("bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16"}, 8),
        ("bfloat16", {"rounding": "stochastic", "state_dtype": "int8"}, 6 + 8 / 256),
    ],
)
def test_the_reported_bytes_are_the_allocated_ones(device, dtype, options, expected, monkeypatch):
    p, g = (Matrix(np.ones((40, 256), dtype), device=device) for _ in range(2))
    asked, allocate = [], device.allocate
    monkeypatch.setattr(device, "allocate", lambda nbytes: asked.append(nbytes) or allocate(nbytes))
    opt = Adam([p], **options)
    opt.step([g])
    assert opt.bytes_per_parameter == expected
    assert opt.nbytes == (expected - 2 * p.dtype.itemsize) * 40 * 256
    assert 0 <= sum(asked) - opt.nbytes < 256


@pytest.mark.parametrize(("name", "value"), [("rounding", "nearest"), ("state_dtype", "int8")])
def test_storage_cannot_change_during_a_run(name, value):
    with pytest.raises(ValueError, match=f"{name} decides how state is stored"):
        setattr(Adam([np.ones(3, np.float16)]), name, value)
