"""Each optimizer against PyTorch's unfused float64 form, or against its paper where PyTorch has none."""

import inspect
from itertools import product

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.optim import SGD, Adagrad, Lion, RMSprop
from tests.arrays import assert_close, assert_same_bits, gradients, normal, train
from tests.backends import need, on
from tests.optim.formulas import FORMULAS, follow, lion
from tests.optim.running import RULES, put, state_of

SIZE = 37
_COMMON = {"weight_decay": (0.0, 0.1), "maximize": (False, True)}
_ADAM = {"betas": ((0.9, 0.999), (0.3, 0.5), (0.0, 0.0)), "eps": (1e-8, 0.1), "amsgrad": (False, True), **_COMMON}
LEVELS = {
    "Adam": _ADAM | {"decoupled_weight_decay": (False, True)},
    "AdamW": _ADAM,
    "SGD": {"momentum": (0.0, 0.9, 1.5), "dampening": (0.0, 0.4), "nesterov": (False, True), **_COMMON},
    "RMSprop": {"alpha": (0.99, 0.3), "eps": (1e-8, 0.1), "momentum": (0.0, 0.8), "centered": (False, True), **_COMMON},
    "Adagrad": {"lr_decay": (0.0, 0.2), "initial_accumulator_value": (0.0, 0.5), "eps": (1e-10, 0.1), **_COMMON},
}


@pytest.fixture(scope="module")
def torch():
    return need("torch")


class Pair:
    """Tercet's optimizer and PyTorch's, each over its own copy of one array."""

    def __init__(self, torch, device, name, start, **options):
        self.torch, self.device = torch, device
        self.theirs = torch.tensor(start, dtype=torch.complex128 if start.dtype.kind == "c" else torch.float64)
        self.peer = getattr(torch.optim, name)([self.theirs], foreach=False, **options)
        self.ours = start.copy()
        self.opt = getattr(tercet.optim, name)([self.ours], **options)

    def step(self, g):
        self.theirs.grad = None if g is None else self.torch.tensor(g, dtype=self.theirs.dtype)
        self.peer.step()
        self.opt.step([g])

    def change(self, **options):
        self.peer.param_groups[0].update(options)
        self.opt.groups[0].update(options)

    def assert_agree(self, tolerance=1e-12):
        state = state_of(self.opt)
        pairs = [(self.ours.view(self.ours.real.dtype), self.theirs)]
        pairs += [(state[key], value) for key, value in self.peer.state[self.theirs].items() if key != "step"]
        for ours, theirs in pairs:
            theirs = theirs.numpy().view(np.float64)
            assert_close(ours.reshape(-1), theirs, atol=tolerance * np.abs(theirs).max())


@pytest.fixture
def pair(torch, device, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", device.info.name)
    return lambda name, start, **options: Pair(torch, device, name, start, **options)


@on("numpy")
@pytest.mark.parametrize("name", LEVELS)
def test_every_combination_of_options_follows_pytorch(pair, torch, name):
    start, grads = normal(0, SIZE, "float64"), gradients(6, SIZE, "float64")
    for values in product(*LEVELS[name].values()):
        options = dict(zip(LEVELS[name], values), lr=0.05)
        if options.get("nesterov") and (options["dampening"] or not options["momentum"]):
            for library in (torch.optim, tercet.optim):
                with pytest.raises(ValueError, match=r"(?i)nesterov"):
                    library.SGD([torch.zeros(1)], **options)
            continue
        both = pair(name, start, **options)
        for g in (*grads[:3], None, *grads[3:]):
            both.step(g)
        both.assert_agree()


@on("cpu")
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "Lion"])
def test_float32_follows_pytorchs_float64(pair, rule):
    optimizer, options = RULES[rule]
    both = pair(optimizer.__name__, normal(0), **options | {"lr": 0.01, "weight_decay": 0.1, "maximize": True})
    for g in gradients(20):
        both.step(g)
    both.assert_agree(1e-5)


@on("numpy")
@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-12), ("complex64", 1e-5)])
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "Lion"])
def test_complex_parameters_follow_pytorch(pair, rule, dtype, tolerance):
    def pairs(reals):
        return reals.view(np.complex128).astype(dtype)

    optimizer, options = RULES[rule]
    both = pair(optimizer.__name__, pairs(normal(0, 40, "float64")), **options | {"lr": 0.05, "weight_decay": 0.1})
    for g in gradients(6, 40, "float64"):
        both.step(pairs(g))
    both.assert_agree(tolerance)


#: The optimizer, its first options, the changes after each three steps, and state that PyTorch would not add itself.
SWITCHES = {
    "momentum on": ("SGD", {"dampening": 0.5}, [{"momentum": 0.9}], ()),
    "momentum off and on": ("SGD", {"momentum": 0.9, "dampening": 0.5}, [{"momentum": 0}, {"momentum": 0.5}], ()),
    "nesterov on and off": ("SGD", {"momentum": 0.9}, [{"nesterov": True}, {"nesterov": False, "dampening": 0.3}], ()),
    "decay and maximize": ("SGD", {"momentum": 0.5}, [{"weight_decay": 0.3}, {"maximize": True, "lr": 0.2}], ()),
    "decay decoupled": ("Adam", {"weight_decay": 0.2}, [{"decoupled_weight_decay": True}], ()),
    "amsgrad on": ("Adam", {"betas": (0.5, 0.5)}, [{"amsgrad": True}, {"betas": (0.9, 0.3)}], ["max_exp_avg_sq"]),
    "centered on": ("RMSprop", {"alpha": 0.7}, [{"centered": True}, {"alpha": 0.9}], ["grad_avg"]),
    "RMSprop's momentum on": ("RMSprop", {}, [{"momentum": 0.6}, {"momentum": 0}], ["momentum_buffer"]),
    "rate decay on": ("Adagrad", {"initial_accumulator_value": 0.5}, [{"lr_decay": 0.3}, {"eps": 0.1}], ()),
}


@on("numpy")
@pytest.mark.parametrize("case", SWITCHES)
def test_options_that_change_during_a_run(pair, torch, case):
    name, options, changes, added = SWITCHES[case]
    both = pair(name, normal(0, SIZE, "float64"), lr=0.05, **options)
    for phase, change in enumerate([{}, *changes]):
        both.change(**change)
        for g in gradients(3, SIZE, "float64", seed=10 * phase + 1):
            both.step(g)
        for key in added:
            both.peer.state[both.theirs].setdefault(key, torch.zeros_like(both.theirs))
    both.assert_agree()


@on("numpy")
def test_momentum_that_warms_up_from_zero_starts_undamped(pair):
    both = pair("SGD", normal(0, SIZE, "float64"), lr=0.05, momentum=0.9, dampening=0.5)
    for momentum, g in zip((0, 0, 0.3, 0.6, 0.9), gradients(5, SIZE, "float64")):
        both.change(momentum=momentum)
        both.step(g)
    both.assert_agree()


@pytest.mark.parametrize("optimizer", [SGD, RMSprop, Adagrad])
def test_defaults_and_positions_are_pytorchs(torch, optimizer):
    ours, theirs = (
        inspect.signature(kind).parameters for kind in (optimizer, getattr(torch.optim, optimizer.__name__))
    )
    shared = [(p.name, p.default) for p in ours.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert shared == [(p.name, p.default) for p in theirs.values()][: len(shared)]


@on("numpy")
@pytest.mark.parametrize("betas", [(0.9, 0.99), (0.3, 0.6), (0.0, 0.0)])
def test_lion_follows_its_paper(device, betas):
    start, grads = normal(0, 300, "float64"), gradients(20, 300, "float64")
    options = {"lr": 0.01, "betas": betas, "weight_decay": 0.5}
    expected = follow(lion, start, grads, decoupled_weight_decay=True, **options)
    assert_close(train(device, start, grads, Lion, **options), expected, atol=1e-14)


@on("cpu", "numpy")
def test_lion_steps_by_the_rate_or_not_at_all(device):
    p = train(device, np.ones(4, np.float32), [np.array([1e-30, -1e30, 0, -0.0], np.float32)], Lion, lr=0.25)
    assert_same_bits(p, np.array([0.75, 1.25, 1, 1], np.float32))


@on("numpy")
@pytest.mark.parametrize("is_decoupled", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_the_l1_penalty_joins_the_gradient_after_clipping_and_maximizing(device, rule, is_decoupled):
    (optimizer, options), start, grads = RULES[rule], normal(0, 99, "float64"), gradients(6, 99, "float64")
    start[:2] = 0.0, -0.0
    options = options | {"lr": 0.05, "l1_penalty": 0.2, "weight_decay": 0.1, "decoupled_weight_decay": is_decoupled}
    options |= {"maximize": True, "max_grad_norm": 3.0}
    expected = follow(FORMULAS[optimizer.__name__], start, grads, **options)
    assert_close(train(device, start, grads, optimizer, **options), expected, atol=1e-13)


@on("cpu", "numpy")
def test_the_l1_penalty_can_be_switched_and_leaves_zero_alone(device):
    p = Matrix(np.array([1, -1, 0], np.float32), device=device)
    opt = SGD([p], lr=0.5)
    for penalty, size in [(0, 1), (0.5, 0.75), (0, 0.75), (0.25, 0.625)]:
        opt.l1_penalty = penalty
        opt.step(put(device, np.zeros(3, np.float32)))
        assert_close(p.numpy(), [size, -size, 0])


@pytest.mark.parametrize(
    ("optimizer", "name", "value"),
    [
        (SGD, "momentum", -0.1),
        (SGD, "dampening", np.nan),
        (SGD, "nesterov", True),
        (SGD, "l1_penalty", -1.0),
        (RMSprop, "alpha", 1.01),
        (RMSprop, "alpha", -0.1),
        (RMSprop, "eps", np.inf),
        (Adagrad, "lr_decay", -0.1),
        (Adagrad, "initial_accumulator_value", -0.1),
        (Lion, "betas", (0.9, 1.0)),
    ],
)
def test_a_bad_option_is_refused_wherever_it_is_given(optimizer, name, value):
    opt = optimizer([np.zeros(3)])
    before = dict(opt.groups[0])
    for give in (
        lambda: optimizer([np.zeros(3)], **{name: value}),
        lambda: opt.add_group([np.zeros(3)], **{name: value}),
        lambda: setattr(opt, name, value),
    ):
        with pytest.raises(ValueError, match=name):
            give()
    assert [dict(group) for group in opt.groups] == [before]
