import json
import math

import numpy as np
import pytest

from tercet.optim import SGD, LossScaler
from tests.arrays import assert_close
from tests.backends import need, on
from tests.optim.running import put

OVERFLOWS = [False, False, False, True, False, False, True, True, False, False, False, False, False, False, False]


def descent(device="numpy"):
    (p,) = put(device, np.zeros(1, np.float32))
    return p, SGD([p], lr=1.0)


def gradient(value, device="numpy"):
    return put(device, np.full(1, value, np.float32))


def scales(scaler, overflows):
    _, opt = descent()
    for overflow in overflows:
        yield scaler.scale
        scaler.step(opt, gradient(math.inf if overflow else 1))


def test_the_scale_follows_pytorchs():
    torch, options = need("torch"), {"growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 3}
    peer, p = torch.amp.GradScaler("cpu", 1024.0, **options), torch.zeros(1, requires_grad=True)
    opt, expected = torch.optim.SGD([p]), []
    for overflow in OVERFLOWS:
        expected.append(peer.get_scale())
        opt.zero_grad()
        peer.scale(p.sum() * (math.inf if overflow else 1)).backward()
        peer.step(opt)
        peer.update()
    assert list(scales(LossScaler(1024.0, **options), OVERFLOWS)) == expected


@on("cpu", "numpy")
def test_it_finds_a_scale_at_which_float16_neither_overflows_nor_loses_small_gradients(device):
    (p,), true = put(device, np.zeros(2, np.float32)), np.array([2.0**-30, 8.0])
    opt, scaler, skipped = SGD([p], lr=1.0), LossScaler(), []
    for _ in range(6):
        with np.errstate(over="ignore"):
            g = (true * scaler.scale).astype(np.float16)
        skipped.append(scaler.step(opt, put(device, g)).skipped)
    assert (skipped, scaler.scale, opt.steps) == ([True] * 4 + [False] * 2, 4096, 2)
    assert_close(p.numpy(), -2 * true)
    assert opt.skip_nonfinite is False


@pytest.mark.parametrize(("first", "after"), [(math.inf, 4), (1, 16)])
def test_two_optimizers_share_one_scale_for_one_loss(first, after):
    (_, one), (p, other), scaler = descent(), descent(), LossScaler(8.0, growth_interval=1)
    scale = scaler.scale
    scaler.step(one, gradient(first * scale))
    scaler.step(other, gradient(scale))
    assert (p.numpy().item(), scaler.scale) == (-1, after)


def test_gradients_are_divided_by_the_scale_that_was_last_read():
    (p, opt), scaler = descent(), LossScaler(8.0, growth_interval=1)
    scale = scaler.scale
    for _ in range(3):
        scaler.step(opt, gradient(scale))
        assert "LossScaler" in repr(scaler)
    assert (p.numpy().item(), scaler.scale) == (-3, 64)


@pytest.mark.parametrize(("overflow", "end"), [(True, 2.0**-64), (False, 2.0**64)])
def test_the_scale_stays_usable(overflow, end):
    scaler = LossScaler(1.0, growth_factor=2.0**30, backoff_factor=2.0**-30, growth_interval=1)
    assert list(scales(scaler, [overflow] * 6))[-2:] == [end, end]


@pytest.mark.parametrize("stop", [2, 4, 10])
def test_it_resumes_exactly(stop):
    options = {"growth_factor": 3.0, "backoff_factor": 0.25, "growth_interval": 3}
    first, second = LossScaler(64.0, **options), LossScaler()
    seen = list(scales(first, OVERFLOWS[:stop]))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert seen + list(scales(second, OVERFLOWS[stop:])) == list(scales(LossScaler(64.0, **options), OVERFLOWS))


def test_a_refused_step_or_state_changes_nothing():
    (_, opt), scaler = descent(), LossScaler(8.0)
    before = scaler.state_dict()
    with pytest.raises(ValueError, match="grads"):
        scaler.step(opt, [])
    for state, message in [({"scale": 2.0}, "missing"), (before | {"scale": 2.0, "good_steps": -1}, "good_steps")]:
        with pytest.raises(ValueError, match=message):
            scaler.load_state_dict(state)
    assert (scaler.state_dict(), opt.skip_nonfinite) == (before, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("scale", 0.0), ("scale", math.inf), ("growth_factor", 0.5), ("backoff_factor", 2.0), ("growth_interval", 0)],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=name):
        LossScaler(**{name: value})
