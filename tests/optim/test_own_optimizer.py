"""An optimizer that a user defines gets every device, dtype and option, and clear errors."""

import json
import math
from typing import ClassVar

import numpy as np
import pytest

import tercet
from tercet.optim import Optimizer
from tests.arrays import assert_close, assert_same_bits, gradients, normal, train
from tests.backends import on
from tests.optim.formulas import follow
from tests.optim.running import put, snapshot


class AdaBelief(Optimizer):
    defaults: ClassVar = {"betas": (0.9, 0.999), "eps": 1e-8}
    squares = ("belief",)

    @staticmethod
    def coefficients(options, step):
        b1, b2 = options["betas"]
        rate = options["lr"] / (1 - b1**step)
        return {"b1": b1, "b2": b2, "rate": rate, "unbias": 1 / (1 - b2**step), "eps": options["eps"]}

    @staticmethod
    def update(p, g, state, c):
        state.mean = c.b1 * state.mean + (1 - c.b1) * g
        state.belief = c.b2 * state.belief + (1 - c.b2) * (g - state.mean) ** 2 + c.eps
        return p - c.rate * state.mean / (tercet.sqrt(state.belief * c.unbias) + c.eps)


def adabelief(g, s, t, lr, betas, eps=1e-8):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["s"] = betas[1] * s["s"] + (1 - betas[1]) * (g - s["m"]) ** 2 + eps
    return lr * s["m"] / (1 - betas[0] ** t) / (np.sqrt(s["s"] / (1 - betas[1] ** t)) + eps)


def define(**members):
    hooks = {name: staticmethod(value) if callable(value) else value for name, value in members.items()}
    return type("Mine", (Optimizer,), {"update": staticmethod(lambda p, g, state, c: p - c.lr * g), **hooks})


OPTIONS = {"lr": 0.01, "betas": (0.75, 0.875), "weight_decay": 0.1, "maximize": True}


def test_it_runs_on_every_device(device):
    start, grads = normal(0), gradients(5)
    p = train(device, start, grads, AdaBelief, **OPTIONS)
    assert_close(p, follow(adabelief, start, grads, **OPTIONS), atol=3e-6)
    if device.info.exact:
        assert_same_bits(p, train("numpy", start, grads, AdaBelief, **OPTIONS))


@on("numpy")
def test_it_gets_every_common_option(device):
    start, grads = normal(0, 99, "float64"), gradients(5, 99, "float64")
    options = OPTIONS | {"l1_penalty": 0.1, "decoupled_weight_decay": True, "max_grad_norm": 2.0}
    (p,) = put(device, start)
    opt = AdaBelief([p], **options | {"lr": 0.04}, skip_nonfinite=True, schedule=lambda _: 0.25)
    for g in grads:
        assert opt.step(put(device, g * np.inf)).skipped
        opt.step(put(device, g * 8), grad_scale=8)
    assert_close(p.numpy(), follow(adabelief, start, grads, **options), atol=1e-13)


@on("numpy")
def test_it_resumes_with_compact_state(device):
    params, grads = put(device, normal(0, 300, "bfloat16")), gradients(4, 300)
    options = OPTIONS | {"rounding": "stochastic", "state_dtype": "int8"}
    saved = AdaBelief(params, **options).state_dict()
    for g in grads:
        opt = AdaBelief(params)
        opt.load_state_dict(saved)
        opt.step(put(device, g))
        saved = opt.state_dict()
    assert set(saved["state"]["0"]) == {"step", "mean", "mean.scales", "belief", "belief.scales"}
    assert_same_bits(params[0].numpy(), train(device, normal(0, 300, "bfloat16"), grads, AdaBelief, **options))


@on("numpy")
def test_one_hook_is_enough(device):
    assert_close(train(device, np.ones(3), [np.ones(3)] * 2, define(defaults={"lr": 0.25})), 0.5)


@on("numpy")
def test_the_step_count_runs_on_when_a_switch_brings_in_state(device):
    def update(p, g, state, c):
        if c.is_warm:
            state.total = state.total + g
        return p + c.step

    optimizer = define(coefficients=lambda _, step: {"step": step, "is_warm": step > 3}, update=update)
    assert_close(train(device, np.zeros(3), [np.ones(3)] * 6, optimizer), 1 + 2 + 3 + 4 + 5 + 6)


@on("numpy")
def test_options_of_any_kind_and_name_survive_a_state_dict(device):
    defaults = {"alpha": 5.0, "eps": (1e-30, 1e-3), "betas": (0.9, 0.99, 0.999), "momentum": True, "lr_decay": None}
    optimizer = define(defaults=defaults | {"period": 5, "limit": math.inf, "kind": "plain"})
    changes = {"alpha": 8.0, "eps": (0.1, 0.2), "period": 7, "kind": "other"}
    first, second = optimizer(put(device, np.ones(3)), **changes), optimizer(put(device, np.ones(3)))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert dict(second.groups[0]) == dict(first.groups[0])
    assert changes.items() <= second.groups[0].items() and type(second.period) is int


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("gain", "1", TypeError), ("gain", math.nan, ValueError), ("on", 1, TypeError), ("pair", (1,), TypeError)],
)
def test_an_option_must_be_like_its_default(name, value, error):
    with pytest.raises(error, match=name):
        define(defaults={"gain": 1.0, "on": False, "pair": (1.0, 2.0)})([np.ones(3)], **{name: value})


def many_states(p, g, state, c):
    return p + sum(getattr(state, name) for name in "abcdef")


MISTAKES = {
    "a branch": ({"update": lambda p, g, state, c: p if g > 0 else -p}, "tercet.where"),
    "a branch on a number": ({"update": lambda p, g, state, c: p if c.lr else -p}, "tercet.where"),
    "math": ({"update": lambda p, g, state, c: math.sqrt(p)}, "math module"),
    "NumPy": ({"update": lambda p, g, state, c: np.cbrt(p)}, "numpy.cbrt cannot be traced"),
    "no return": ({"update": lambda p, g, state, c: None}, "Mine.update returned NoneType"),
    "self": ({"update": lambda self, p, g, state, c: p}, r"Mine.update: .*\(p, g, state, c\), without self"),
    "self in coefficients": ({"coefficients": lambda self, options, step: {}}, r"coefficients: .*\(options, step\)"),
    "an array in the state": ({"update": lambda p, g, state, c: setattr(state, "m", np.zeros(3)) or p}, "ndarray"),
    "a reserved name": ({"update": lambda p, g, state, c: p + state.step}, "state name 'step'"),
    "too much state": ({"update": many_states}, "6 state values"),
    "squares as a string": ({"squares": "belief"}, r"\('belief',\)"),
    "a missing coefficient": ({"update": lambda p, g, state, c: p - c.rate * g}, "rate.*coefficients"),
    "a pair as a coefficient": ({"coefficients": lambda *_: {"lr": 1.0, "pair": (1, 2)}}, "coefficients.*pair"),
    "no coefficients": ({"coefficients": lambda *_: None}, "coefficients"),
    "an option that is taken": ({"defaults": {"seed": 1}}, "seed"),
}


@on("numpy")
@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_says_what_is_wrong(device, case):
    members, message = MISTAKES[case]
    with pytest.raises(TypeError, match=message):
        train(device, np.ones(3), [np.ones(3)], define(**members))


def test_an_optimizer_without_a_rule():
    with pytest.raises(NotImplementedError, match=r"update\(p, g, state, c\)"):
        Optimizer([np.ones(3)])


@on("numpy")
def test_a_hook_that_raises_changes_nothing(device):
    params = put(device, normal(0, 9))
    opt = define(defaults={"divisor": 2.0}, coefficients=lambda options, _: {"lr": 1 / options["divisor"]})(params)
    opt.step(put(device, normal(1, 9)))
    before, opt.divisor = snapshot(params, opt), 0.0
    with pytest.raises(ZeroDivisionError):
        opt.step(put(device, normal(1, 9)))
    opt.divisor = 2.0
    assert snapshot(params, opt) == before
