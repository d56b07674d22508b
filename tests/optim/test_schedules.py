"""Schedules against their formulas and PyTorch's, and how an optimizer applies them."""

import math
import warnings

import numpy as np
import pytest

from tercet.optim import SGD, AdamW
from tercet.optim.schedules import Cosine, Exponential, StepDecay, Warmup
from tests.arrays import assert_close, assert_same_bits, gradients, normal
from tests.backends import need, on
from tests.optim.running import put


def values(schedule, count):
    return [schedule(step) for step in range(count)]


@pytest.mark.parametrize(("steps", "final"), [(1, 0.0), (7, 0.1), (1000, 0.0), (10, 2.0)])
def test_cosine(steps, final):
    expected = [final + (1 - final) * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps + 1)]
    assert_close(values(Cosine(steps, final), steps + 1), expected, atol=1e-15)
    assert [Cosine(steps, final)(step) for step in (0, steps, steps + 1, 2**62)] == [1, final, final, final]


def test_cosine_keeps_falling_to_its_last_step():
    schedule = Cosine(10**9)
    assert schedule(10**9 - 1) == pytest.approx((math.pi / 2e9) ** 2, rel=1e-14, abs=0)
    assert schedule(1) <= 1


@pytest.mark.parametrize("gamma", [0.0, 0.5, 0.999, 1 - 1e-7, 1.0, 1.00001])
@pytest.mark.parametrize("step", [0, 1, 2, 63, 1000, 2**24 + 1])
def test_powers(gamma, step):
    # Each squaring doubles the rounding error so far.
    tolerance = (step + 1) * 2.0**-52
    assert_close(Exponential(gamma)(step), math.pow(gamma, step), rtol=tolerance)
    assert_close(StepDecay(7, gamma)(step), math.pow(gamma, step // 7), rtol=tolerance)


def test_warmup():
    assert values(Warmup(4), 6) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert values(Warmup(2, then=Exponential(0.5)), 5) == [0.5, 1, 1, 0.5, 0.25]
    assert values(Warmup(0, then=Exponential(0.5)), 2) == [1, 0.5]


PYTORCH = [
    (Cosine(20, 0.1), lambda s, opt: s.CosineAnnealingLR(opt, 20, 0.1)),
    (StepDecay(3), lambda s, opt: s.StepLR(opt, 3)),
    (Exponential(0.9), lambda s, opt: s.ExponentialLR(opt, 0.9)),
    (Warmup(5), lambda s, opt: s.LinearLR(opt, 1 / 5, total_iters=4)),
    (
        Warmup(5, Cosine(15)),
        lambda s, opt: s.SequentialLR(opt, [s.LinearLR(opt, 1 / 5, total_iters=4), s.CosineAnnealingLR(opt, 15)], [5]),
    ),
]


@pytest.mark.parametrize(("schedule", "make"), PYTORCH, ids=[repr(schedule) for schedule, _ in PYTORCH])
def test_they_equal_pytorchs(schedule, make):
    torch = need("torch")
    opt, rates = torch.optim.SGD([torch.zeros(1)], lr=1.0), []
    scheduler = make(torch.optim.lr_scheduler, opt)
    for _ in range(21):
        rates.append(opt.param_groups[0]["lr"])
        opt.step()
        # Some releases warn about their own call inside SequentialLR.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scheduler.step()
    assert_close(values(schedule, 21), rates, atol=1e-14)


@on("numpy")
def test_a_schedule_multiplies_every_groups_rate_and_its_decoupled_decay(device):
    def make(**options):
        a, b = put(device, normal(0, 9), normal(1, 9))
        return a, b, AdamW([{"params": [a], "lr": 0.1}, {"params": [b], "lr": 0.02}], weight_decay=0.5, **options)

    schedule = Warmup(2, Cosine(4))
    (*scheduled, first), (*manual, second) = make(schedule=schedule), make()
    for step, g in enumerate(gradients(6, 9)):
        for group, base in zip(second.groups, (0.1, 0.02)):
            group["lr"] = base * schedule(step)
        for opt in (first, second):
            opt.step(put(device, g, g))
    for ours, expected in zip(scheduled, manual):
        assert_same_bits(ours.numpy(), expected.numpy())
    assert [group["lr"] for group in first.groups] == [0.1, 0.02]


@on("numpy")
def test_any_callable_sees_the_steps_applied_so_far(device):
    seen, (p,) = [], put(device, np.zeros(1))
    opt = SGD([p], lr=1.0, skip_nonfinite=True, schedule=lambda step: seen.append(step) or np.float32(10**step))
    for g in (1, np.inf, 1, np.nan, np.nan, 1):
        opt.step(put(device, np.full(1, g, np.float64)))
    opt.schedule = None
    opt.step(put(device, np.full(1, 0.5)))
    assert (seen, p.numpy().item(), opt.steps) == ([0, 1, 1, 2, 2, 2], -111.5, 4)


@on("numpy")
@pytest.mark.parametrize(("factor", "error"), [(-0.1, ValueError), (math.nan, ValueError), (None, TypeError)])
def test_a_bad_factor_changes_nothing(device, factor, error):
    (p,) = put(device, np.ones(1))
    opt = SGD([p], schedule=lambda _: factor)
    with pytest.raises(error, match="schedule's factor for step 0"):
        opt.step(put(device, np.ones(1)))
    assert (p.numpy().item(), opt.steps) == (1, 0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Cosine(0), ValueError, "steps"),
        (lambda: Cosine(0.5), TypeError, "steps"),
        (lambda: Cosine(5, -1), ValueError, "final"),
        (lambda: Warmup(-1), ValueError, "steps"),
        (lambda: Warmup(5, 0.5), TypeError, "then"),
        (lambda: StepDecay(0), ValueError, "every"),
        (lambda: Exponential(math.nan), ValueError, "gamma"),
        (lambda: SGD([np.ones(1)], schedule=Cosine), TypeError, "schedule"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
