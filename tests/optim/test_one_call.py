"""Unscaling, clipping, the check for overflow and the update, in one call."""

import math
from itertools import product

import numpy as np
import pytest

from tercet import Matrix
from tercet.devices.interop.foreign import view_of
from tercet.kernels.skeletons.reduce import CHUNK
from tercet.optim import SGD, Adam
from tercet.optim.schedules import Exponential
from tests.arrays import FLOATS, assert_close, assert_same_bits, gradients, normal, train
from tests.backends import need, on, open_backend
from tests.optim.running import RULES, frozen, norm_of, put, snapshot

SIZES = (2 * CHUNK + 5, 1, 0, 300)


def zeros(device, sizes=SIZES, dtype="float32"):
    return put(device, *(np.zeros(size, dtype) for size in sizes))


def some(seed, sizes=SIZES, dtype="float32"):
    return [normal(seed + n, size, dtype) for n, size in enumerate(sizes)]


def test_the_norm_spans_groups_and_is_unscaled_but_not_clipped(device):
    params, grads = zeros(device), some(1)
    opt = SGD([{"params": params[:2]}, {"params": params[2:], "lr": 2.0}], lr=1.0, max_grad_norm=3.0)
    result = opt.step(put(device, *grads), grad_scale=8.0)
    assert (result.grad_norm, result.skipped) == (pytest.approx(norm_of(*grads) / 8, rel=3e-7), False)
    for p, g, lr in zip(params, grads, (1, 1, 2, 2)):
        assert_close(p.numpy(), -lr * 3 * g.astype(float) / norm_of(*grads), rtol=1e-6)


@on("numpy")
@pytest.mark.parametrize("limit", [1e-3, 5.0, 1e3])
def test_clipping_follows_pytorch(device, limit):
    torch = need("torch")
    starts = some(0, (50, 7), "float64")
    ours, theirs = put(device, *starts), [torch.tensor(start) for start in starts]
    opt, peer = Adam(ours, 0.1, weight_decay=0.1, max_grad_norm=limit), torch.optim.Adam(theirs, 0.1, weight_decay=0.1)
    for step in range(5):
        grads = [g * 10.0 ** (1 - step) for g in some(10 * step + 5, (50, 7), "float64")]
        for p, g in zip(theirs, grads):
            p.grad = torch.tensor(g)
        expected = torch.nn.utils.clip_grad_norm_(theirs, limit)
        peer.step()
        assert_close(opt.step(put(device, *grads)).grad_norm, expected.item(), rtol=1e-14)
    for p, expected in zip(ours, theirs):
        assert_close(p.numpy(), expected.numpy(), atol=1e-13)


@on("cpu", "numpy")
@pytest.mark.parametrize("options", [{"max_grad_norm": 1e3}, {"max_grad_norm": math.inf}, {"skip_nonfinite": True}])
def test_a_step_that_is_not_clipped_has_the_bits_of_a_plain_one(device, options):
    start, grads = normal(0), gradients(3)
    assert_same_bits(train(device, start, grads, SGD, **options), train(device, start, grads, SGD))


@on("cpu", "numpy")
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float16", 100), ("float16", 16_000), *(("float32", x) for x in (2.0**38, 1e19, 8e37)), ("float64", 1e200)],
)
def test_a_huge_norm_does_not_overflow(device, dtype, size):
    (p,) = zeros(device, [2])
    result = SGD([p], 1.0, max_grad_norm=1.0, skip_nonfinite=True).step(
        put(device, np.array([3 * size, 4 * size], dtype))
    )
    assert_close(p.numpy(), [-0.6, -0.8], rtol=1e-6)
    assert (result.grad_norm, result.skipped) == (pytest.approx(5 * size, rel=1e-6), False)


@on("cpu", "numpy")
def test_the_norm_is_accurate_at_every_magnitude(device):
    opt = SGD(zeros(device, [1000]), max_grad_norm=math.inf)
    for exponent in range(-140, 125, 3):
        g = np.ldexp(normal(0, 1000), exponent)
        assert_close(opt.step(put(device, g)).grad_norm, norm_of(g), rtol=3e-7)
    assert opt.step(zeros(device, [1000])).grad_norm == 0


@on("numpy")
@pytest.mark.parametrize("scale", [2.0**-100, 3.0, 65536.0, 2.0**100])
def test_the_scale_is_divided_out_before_the_limit_applies(device, scale):
    for size, expected in [(1, 0.6), (0.1, 0.3)]:
        (p,) = zeros(device, [2])
        g = np.array([3, 4], np.float32) * np.float32(size * scale)
        result = SGD([p], 1.0, max_grad_norm=1.0).step(put(device, g), grad_scale=scale)
        assert_close([result.grad_norm, p.numpy()[0]], [5 * size, -expected], rtol=1e-6)


@on("numpy")
def test_the_norm_spans_every_pairing_of_dtypes(device):
    pairings = list(product(FLOATS, FLOATS))
    params = put(device, *(np.zeros(50, dtype) for dtype, _ in pairings))
    grads = [normal(n, 50, dtype) for n, (_, dtype) in enumerate(pairings)]
    opt = SGD(params, 1.0, max_grad_norm=2.0, skip_nonfinite=True)
    for spoilt in range(len(grads)):
        assert opt.step(
            put(device, *(g + g.dtype.type(np.inf if n == spoilt else 0) for n, g in enumerate(grads)))
        ).skipped
    assert_close(opt.step(put(device, *grads)).grad_norm, norm_of(*grads), rtol=1e-7)
    for p, g in zip(params, grads):
        tolerance = {"rtol": 2.0**-8, "atol": 2.0**-25} if p.dtype.itemsize == 2 else {"rtol": 3e-7}
        assert_close(p.numpy(), -2 * g.astype(float) / norm_of(*grads), **tolerance)


@on("cpu", "numpy")
def test_the_norm_of_complex_gradients(device, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", device.info.name)
    p = np.zeros(2, np.complex64)
    assert SGD([p], 1.0, max_grad_norm=6.5).step([np.array([3 + 4j, 12j], np.complex64)]).grad_norm == 13
    assert_close(p.view(np.float32), [-1.5, -2, 0, -6], rtol=1e-6)


def spread_over(devices, dtypes):
    """The norms, flags and weights of a few steps, with each tensor on its own device."""
    params = [zeros(device, [size], dtype)[0] for device, size, dtype in zip(devices, SIZES, dtypes)]
    opt, results = SGD(params, 1.0, max_grad_norm=3.0, skip_nonfinite=True), []
    for step in range(5):
        grads = [g.astype(dtype) for g, dtype in zip(some(10 * step), dtypes)]
        grads[step % 2][-1] = np.inf if step in (1, 2) else 1
        placed = [Matrix(g, device=device) for g, device in zip(grads, devices)]
        results.append(opt.step([None, *placed[1:]] if step == 3 else placed))
    assert [result.skipped for result in results] == [False, True, True, False, False]
    return frozen([params, [result.grad_norm for result in results], opt.steps])


@on("cpu", "pocl", "pocl-gpu", "rusticl", "cuda")
def test_the_bits_do_not_depend_on_where_the_tensors_lie(device):
    if not device.info.exact:
        pytest.skip(f"{device} is not exact")
    dtypes = ["float32"] * 4
    expected = spread_over(["numpy"] * 4, dtypes)
    for devices in ([device] * 4, [device, "numpy"] * 2, ["numpy", device, device, open_backend("cpu")]):
        assert spread_over(devices, dtypes) == expected


@on("cpu", "cuda")
def test_nor_do_they_with_float64_on_one_of_two_devices(device):
    dtypes = ["float32", "float64", "float32", "float32"]
    assert spread_over([device, "numpy", device, "numpy"], dtypes) == spread_over(["numpy"] * 4, dtypes)


@on("cpu", "numpy")
def test_the_norm_does_not_depend_on_a_gradients_layout(device):
    g, opt = normal(0, (130, 150)), SGD(zeros(device, [(130, 150)]), max_grad_norm=1.0)
    dense, turned, spaced = put(device, g, g.T.copy(), g.repeat(2, axis=1))
    assert len({opt.step([view]).grad_norm for view in (dense, turned.T, spaced[:, ::2])}) == 1


def skipping_changes_nothing(device, optimizer, dtype="float32", **options):
    def run(spoil):
        params = put(device, *some(0, dtype=dtype))
        opt = optimizer(params, 0.1, skip_nonfinite=True, schedule=Exponential(0.5), **options)
        for step, bad in enumerate((np.inf, np.nan, -np.inf)):
            grads = some(10 * step, dtype=dtype)
            if spoil:
                spoilt = [*grads[:-1], np.append(grads[-1][1:], np.array([bad], dtype))]
                result = opt.step(put(device, *spoilt))
                assert result.skipped and not math.isfinite(result.grad_norm)
            assert not opt.step(put(device, *grads)).skipped
        return snapshot(params, opt)

    assert run(spoil=True) == run(spoil=False)


def test_a_skipped_step_leaves_weights_moments_counts_and_schedule(device):
    skipping_changes_nothing(device, Adam, weight_decay=0.1)


@on("cpu", "pocl-gpu", "cuda")
def test_a_skipped_step_leaves_compact_state_and_noise(device):
    skipping_changes_nothing(device, Adam, "bfloat16", rounding="stochastic", state_dtype="int8", max_grad_norm=1.0)


@on("numpy")
@pytest.mark.parametrize("rule", RULES)
def test_a_skipped_first_step_is_not_the_first(device, rule):
    optimizer, options = RULES[rule]
    skipping_changes_nothing(device, optimizer, "float16", **options)


@on("numpy")
@pytest.mark.parametrize("then", ["add_group", "stop skipping", "omit a gradient", "state_dict"])
def test_a_skip_is_not_counted_whatever_comes_next(device, then):
    params, (good, bad) = zeros(device, [1, 1]), put(device, np.ones(1, "float32"), np.full(1, np.inf, "float32"))
    opt, grads = SGD(params, skip_nonfinite=True), [good, good]
    opt.step(grads)
    opt.step([good, bad])
    if then == "add_group":
        opt.add_group(zeros(device, [1]))
        grads.append(good)
    elif then == "stop skipping":
        opt.skip_nonfinite = False
    elif then == "omit a gradient":
        grads[1] = None
    else:
        opt.load_state_dict(opt.state_dict())
    opt.step(grads)
    assert (opt.steps, opt.state_dict()["state"]["0"]["step"]) == (2, 2)


@on("numpy")
def test_without_skipping_an_infinity_is_reported_and_applied(device):
    (p,) = zeros(device, [2])
    result = SGD([p], 1.0, max_grad_norm=math.inf).step(put(device, np.array([1, np.inf], np.float32)))
    assert (result.grad_norm, result.skipped, p.numpy().tolist()) == (math.inf, False, [-1, -math.inf])


@on("numpy")
def test_the_limit_can_change_at_any_step(device):
    (p,), g = zeros(device, [1], "float64"), put(device, np.full(1, 1e6))
    opt = SGD([p], 1.0)
    for limit, norm in [(None, None), (1.0, 1e6), (20.0, 1e6), (None, None), (300.0, 1e6)]:
        opt.max_grad_norm = limit
        assert opt.step(g).grad_norm == norm
    assert_close(p.numpy(), -2_000_321, rtol=1e-14)
    assert opt.step([None]).grad_norm == 0


@pytest.mark.parametrize("skips", [False, True])
def test_each_result_keeps_its_own_values(device, skips):
    opt, sizes = SGD(zeros(device, [4, 1]), max_grad_norm=1.0, skip_nonfinite=skips), [1, 2, math.inf, 4, 5]
    results = []
    for step, size in enumerate(sizes, 1):
        # The other gradient comes and goes, so that plans are dropped too.
        grads = put(device, np.full(4, size, np.float32), np.zeros(1, np.float32) if step > 3 else None)
        results.append(opt.step(grads, grad_scale=2.0**step))
    del opt
    expected = [(2 * size / 2**step, skips and size == math.inf) for step, size in enumerate(sizes, 1)]
    assert [(result.grad_norm, result.skipped) for result in results] == expected


@pytest.fixture
def events(device, monkeypatch):
    """The waits on a device, and the addresses that each of its launches was given, in order."""
    log, kind = [], type(device)

    def note_wait(original):
        return lambda self, *arguments: (log.append("wait") if self is device else None, original(self, *arguments))[1]

    def bind(self, program, launch, buffers, scalars, original=kind.bind):
        command, addresses = original(self, program, launch, buffers, scalars), [b.address for b in buffers]
        return lambda: (log.append(addresses), command())

    for name in ("read", "synchronize"):
        monkeypatch.setattr(kind, name, note_wait(getattr(kind, name)))
    monkeypatch.setattr(kind, "bind", bind)
    return log


@on("pocl", "cuda")
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_step_that_cannot_be_skipped_never_waits(device, events, limit):
    params, grads = zeros(device), put(device, *some(1))
    opt = SGD(params, max_grad_norm=limit, schedule=Exponential(0.9))
    results = [opt.step(grads, grad_scale=2.0) for _ in range(4)]
    assert opt.steps == 4
    assert events and "wait" not in events
    assert not results[0].skipped
    assert events.count("wait") == (limit is not None)


@on("pocl", "cuda")
def test_a_step_that_can_be_skipped_waits_for_the_last_flag_only(device, events):
    params, grads = zeros(device), put(device, *some(1))
    opt = SGD(params, skip_nonfinite=True, schedule=Exponential(0.9))
    for step in range(4):
        events.clear()
        opt.step(grads)
        assert events.count("wait") == (step > 0)
        assert "wait" not in events[1:]


@on("cpu", "cuda")
@pytest.mark.parametrize(("options", "reads"), [({}, 1), ({"max_grad_norm": 1.0, "skip_nonfinite": True}, 2)])
def test_all_of_it_costs_one_extra_read_of_the_gradients(device, events, options, reads):
    params, grads = zeros(device, [CHUNK + 5, 9]), put(device, *some(1, [CHUNK + 5, 9]))
    opt = SGD(params, **options)
    for _ in range(2):
        events.clear()
        opt.step(grads, grad_scale=4.0)
        addresses = [address for event in events if event != "wait" for address in event]
        counts = [addresses.count(view_of(array, "array").buffer.address) for array in (*params, *grads)]
        assert counts == [1, 1, reads, reads]


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan])
def test_a_bad_limit_or_scale(value):
    with pytest.raises(ValueError, match="max_grad_norm"):
        SGD([np.ones(1)], max_grad_norm=value)
    with pytest.raises(ValueError, match="grad_scale"):
        SGD([np.ones(1)]).step([np.ones(1)], grad_scale=value)
