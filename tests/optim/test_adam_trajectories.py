"""Adam and AdamW against a float64 reference, against PyTorch, and against values worked out by hand."""

import inspect

import numpy as np
import pytest

from tercet import Matrix
from tercet.devices.runtime.memory import download, from_host
from tercet.kernels.update.rules import one_minus_power
from tercet.optim import Adam, AdamW
from tests.arrays import FLOATS, SIZE, assert_close, assert_same_bits, gradients, normal, skip_without, train
from tests.backends import need, on
from tests.reference import ReferenceAdam, reference_adam

STEPS = 20
#: Weights stay below 8, where each step may round by half a unit in the last place, and rarely all one way.
TOLERANCE = {"float64": 1e-14, "float32": 3e-6}
OPTIONS = {
    "defaults": {},
    "eps 1e-7": {"eps": 1e-7},
    "large eps": {"eps": 0.1},
    "no eps": {"eps": 0.0},
    "beta1 0.5": {"betas": (0.5, 0.9)},
    "beta1 0.3": {"betas": (0.3, 0.99)},
    "beta1 0": {"betas": (0.0, 0.999)},
    "both betas 0": {"betas": (0.0, 0.0), "eps": 1e-3},
    "maximize": {"maximize": True},
    "coupled decay": {"weight_decay": 0.1, "eps": 1e-2},
    "decoupled decay": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "maximize with coupled decay": {"maximize": True, "weight_decay": 0.1, "eps": 1e-2},
    "amsgrad": {"amsgrad": True, "betas": (0.9, 0.8)},
    "all": {
        "amsgrad": True,
        "maximize": True,
        "weight_decay": 0.1,
        "decoupled_weight_decay": True,
        "betas": (0.4, 0.8),
    },
}


def check_against_reference(device, dtype, options):
    start, grads = normal(0, dtype=dtype), gradients(STEPS, dtype=dtype)
    expected = reference_adam(start, grads, lr=0.05, **options).p
    assert_close(train(device, start, grads, lr=0.05, **options), expected, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("case", OPTIONS)
def test_float32_follows_the_reference(device, case):
    check_against_reference(device, "float32", OPTIONS[case])


@on("cpu", "numpy")
@pytest.mark.parametrize("case", OPTIONS)
def test_float64_follows_the_reference(device, case):
    check_against_reference(device, "float64", OPTIONS[case])


def test_float64_holds_no_float32_arithmetic(device):
    skip_without(device, "float64")
    start, grads = normal(0, dtype="float64"), gradients(100, dtype="float64")
    assert_close(train(device, start, grads, lr=0.01), reference_adam(start, grads, lr=0.01).p, atol=1e-14)


def test_float32_update_is_accurate_by_itself(device):
    """From zero no large weight hides an error such as 1 - 0.999 computed in float32, which is 1.3e-5."""
    grads = [np.abs(g) + np.float32(0.01) for g in gradients(5)]
    start = np.zeros(SIZE, np.float32)
    assert_close(train(device, start, grads), reference_adam(start, grads).p, rtol=6e-7)


@pytest.mark.parametrize("eps", [1e-8, 1e-7])
def test_eps_counts_beside_tiny_gradients(device, eps):
    start, grads = np.zeros(SIZE, np.float32), [g * np.float32(1e-7) for g in gradients(STEPS)]
    expected = reference_adam(start, grads, lr=0.05, eps=eps).p
    assert_close(train(device, start, grads, lr=0.05, eps=eps), expected, atol=5e-7)


@on("cpu")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("name", "case"),
    [("Adam", case) for case in OPTIONS] + [("AdamW", case) for case in ("defaults", "maximize", "amsgrad")],
)
def test_follows_pytorch(device, dtype, name, case):
    torch = need("torch")
    start, grads = normal(0, dtype=dtype), gradients(STEPS, dtype=dtype)
    theirs = torch.tensor(start, dtype=torch.float64)
    opt = getattr(torch.optim, name)([theirs], lr=0.05, foreach=False, **OPTIONS[case])
    for g in grads:
        theirs.grad = torch.tensor(g, dtype=torch.float64)
        opt.step()
    ours = train(device, start, grads, {"Adam": Adam, "AdamW": AdamW}[name], lr=0.05, **OPTIONS[case])
    assert_close(ours, theirs.numpy(), atol=TOLERANCE[dtype])


@pytest.mark.parametrize("optimizer", [Adam, AdamW])
def test_defaults_and_positions_are_pytorchs(optimizer):
    torch = need("torch")
    theirs = getattr(torch.optim, optimizer.__name__)
    opt, defaults = optimizer([np.zeros(1, np.float32)]), theirs([torch.zeros(1)]).defaults
    for name in ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay"):
        assert getattr(opt, name) == defaults[name]
    assert list(inspect.signature(optimizer).parameters)[:6] == list(inspect.signature(theirs).parameters)[:6]


@pytest.mark.parametrize(("steps", "expected"), [(1, -0.1), (10, -1.0)])
def test_steps_count_from_one(device, steps, expected):
    ones = np.ones(3, np.float32)
    assert_close(train(device, 0 * ones, [ones] * steps, lr=0.1), expected, rtol=5e-7)


def test_eps_is_added_after_the_corrected_root(device):
    p = train(device, np.zeros(2, np.float32), [np.array([1e-8, 1], np.float32)], lr=0.1)
    assert_close(p, [-0.05, -0.1], rtol=5e-7)


def test_adamw_decays_before_it_steps(device):
    ones = np.ones(3, np.float32)
    assert_close(train(device, ones, [ones], AdamW, lr=0.1, weight_decay=0.5), 0.85, rtol=2e-7)


@pytest.mark.parametrize("dtype", FLOATS)
def test_state_starts_at_zero_in_recycled_memory(device, dtype):
    skip_without(device, dtype)
    start, grads = normal(0, dtype=dtype), gradients(2, dtype=dtype)
    expected = train(device, start, grads, lr=0.1)
    p, queued = Matrix(start, device=device), [Matrix(g, device=device) for g in grads]
    dirty = [Matrix(np.full(SIZE * width, 0xFF, np.uint8), device=device) for width in (2, 4, 8) for _ in range(8)]
    device.synchronize()
    del dirty
    opt = Adam([p], lr=0.1)
    for g in queued:
        opt.step([g])
    assert_same_bits(p.numpy(), expected)


def test_options_change_at_every_step_and_nothing_compiles(device, monkeypatch):
    start, grads = normal(0), gradients(STEPS)
    p, reference = Matrix(start, device=device), ReferenceAdam(start)
    opt = Adam([p])
    for n, g in enumerate(grads):
        changes = {
            "lr": 0.05 / (1 + n),
            "betas": (0.9 - 0.04 * n, 0.999 - 0.01 * n),
            "eps": 1e-2 * (1 + n),
            "weight_decay": 0.1 * (n % 3),
            "decoupled_weight_decay": n % 2 == 0,
            "maximize": n % 5 == 0,
        }
        for name, value in changes.items():
            setattr(opt, name, value)
            setattr(reference, name, value)
        opt.step([Matrix(g, device=device)])
        reference.step(g)
        monkeypatch.setattr(type(device), "compile", lambda *_: pytest.fail("a kernel was compiled after step 1"))
    assert_close(p.numpy(), reference.p, atol=TOLERANCE["float32"])
    assert_close(train(device, np.zeros(7, np.float32), [np.ones(7, np.float32)]), -1e-3, rtol=5e-7)


def test_grad_scale_is_divided_out_before_decay_and_eps(device):
    start, grads = normal(0), gradients(5)
    options = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.1}
    p = Matrix(start, device=device)
    opt = Adam([p], **options)
    for n, g in enumerate(grads):
        opt.step([Matrix(g * 4**n, device=device)], grad_scale=4**n)
    assert_same_bits(p.numpy(), train(device, start, grads, **options))


def test_complex_is_two_reals(device):
    """Matrix has no complex dtype, so this takes the arrays of the device's own library."""
    p, g = (from_host(device, np.full(3, value, np.complex64)) for value in (0, 3 + 4j))
    Adam([device.export(p.buffer, p.layout)], lr=0.1).step([device.export(g.buffer, g.layout)])
    assert_close(download(p).view(np.float32), -0.1, rtol=5e-7)


@pytest.mark.parametrize(("dtype", "real"), [("complex64", "float32"), ("complex128", "float64")])
def test_complex_pairs_by_index(dtype, real):
    start, grads = normal(0, (40, 30, 2), real), gradients(3, (40, 30, 2), real)
    p = start.copy().view(dtype)[..., 0]
    opt = Adam([p], lr=0.05)
    for g in grads:
        opt.step([np.asfortranarray(g.view(dtype)[..., 0])])
    assert_close(np.stack([p.real, p.imag], -1), reference_adam(start, grads, lr=0.05).p, atol=TOLERANCE[real])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_spoils_its_own_element_only(device, bad):
    start, grads = normal(0), gradients(3)
    clean = train(device, start, grads)
    grads[1][17] = bad
    p = train(device, start, grads)
    assert np.isnan(p[17])
    assert_same_bits(np.delete(p, 17), np.delete(clean, 17))


def test_an_infinite_weight_stays_infinite_without_decay(device):
    start = np.array([np.inf, -np.inf], np.float32)
    assert_same_bits(train(device, start, gradients(2, 2)), start)


@pytest.mark.parametrize("beta", [0.0, 0.3, 0.9, 0.999, 1 - 2.0**-30])
def test_bias_correction_has_no_cancellation(beta):
    for step in (1, 2, 63, 64, 65, 1000, 2**24 + 1, 2**62):
        expected = -np.expm1(step * np.log1p(beta - 1)) if beta else 1.0
        assert_close(one_minus_power(beta, step), expected, rtol=2e-15)
