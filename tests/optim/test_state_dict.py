"""A state dict goes by name, keeps its dtypes, and lets a run go on exactly; or it is refused whole."""

import json
import pickle

import numpy as np
import pytest

from tercet import Matrix
from tercet.optim import SGD, Adam, AdamW
from tercet.optim.schedules import Cosine, Exponential, StepDecay, Warmup
from tests.arrays import HALVES, assert_close, assert_same_bits, gradients, normal
from tests.backends import need, on
from tests.optim.running import RULES, frozen, put, snapshot, state_of
from tests.processes import run_python

SHAPES = {"a": (20, 15), "b": (20, 15), "scalar": (), "empty": (0, 3)}
WEIGHTS = [("float64", "master"), ("float32", "master")]
WEIGHTS += [(dtype, rounding) for dtype in HALVES for rounding in ("master", "stochastic", "nearest")]


def model(device="numpy", dtype="float32"):
    return {name: Matrix(normal(n, shape, dtype), device=device) for n, (name, shape) in enumerate(SHAPES.items())}


def advance(opt, params, steps):
    """Each step has its own gradients, and "b" has none at step 1."""
    for step in steps:
        grads = {
            name: Matrix(normal(100 * step + n, shape, params[name].dtype), device=params[name].device)
            for n, (name, shape) in enumerate(SHAPES.items())
        }
        opt.step(grads | {"b": None} if step == 1 else grads)
    return opt


def assert_resumes(first, second, optimizer, dtype, **options):
    """The second optimizer is made with the defaults, so all else must come from the state dict."""
    options |= {"lr": 0.05, "seed": 7, "schedule": Warmup(2, Cosine(9))}
    whole, halted = model(first, dtype), model(first, dtype)
    expected = advance(optimizer(whole, **options), whole, range(5))
    saved = advance(optimizer(halted, **options), halted, range(3)).state_dict()
    resumed = {name: Matrix(halted[name].numpy(), device=second) for name in SHAPES}
    opt = optimizer(resumed)
    opt.load_state_dict(saved)
    assert frozen(opt.state_dict()) == frozen(saved)
    assert snapshot(resumed, advance(opt, resumed, range(3, 5))) == snapshot(whole, expected)


@pytest.mark.parametrize("state_dtype", [None, "float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("dtype", "rounding"), WEIGHTS)
def test_every_mode_goes_on_exactly(dtype, rounding, state_dtype):
    assert_resumes("numpy", "numpy", AdamW, dtype, rounding=rounding, state_dtype=state_dtype, max_grad_norm=5.0)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_goes_on_exactly(rule):
    optimizer, options = RULES[rule]
    assert_resumes("numpy", "numpy", optimizer, "bfloat16", l1_penalty=0.1, maximize=True, **options)


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic", "state_dtype": "int8"}], ids=["master", "compact"])
@on("cpu", "pocl-gpu", "cuda")
def test_a_run_goes_on_exactly_on_another_device(device, options):
    if not device.info.exact:
        pytest.skip(f"{device} is not exact")
    assert_resumes(device, "numpy", Adam, "bfloat16", **options)
    assert_resumes("numpy", device, Adam, "bfloat16", **options)


def test_a_run_goes_on_exactly_in_a_new_process(tmp_path):
    p, grads = normal(0, 300, "bfloat16"), gradients(6, 300, "bfloat16")
    opt = Adam({"w": p}, 0.01, rounding="stochastic", state_dtype="int8", seed=3)
    for step, g in enumerate(grads):
        if step == 3:
            (tmp_path / "run").write_bytes(pickle.dumps((p, opt.state_dict(), grads[3:])))
        opt.step([g])
    script = """
        import os, pathlib, pickle, tercet
        p, saved, grads = pickle.loads(pathlib.Path(os.environ["RUN"]).read_bytes())
        opt = tercet.optim.Adam({"w": p})
        opt.load_state_dict(saved)
        for g in grads:
            opt.step([g])
        print(p.tobytes().hex())
    """
    assert run_python(script, RUN=tmp_path / "run") == p.tobytes().hex()


def test_state_and_options_are_matched_by_name():
    def make(order, **options):
        params = model()
        return params, Adam([{"params": {name: params[name]}, "lr": options.get(name, 1.0)} for name in order])

    (params, first), (others, second) = make(SHAPES, a=0.1, b=0.2), make(reversed(SHAPES))
    second.load_state_dict(advance(first, params, range(3)).state_dict())
    for name in SHAPES:
        others[name].copy_from(params[name])
    advance(first, params, [3])
    advance(second, others, [3])
    assert frozen([others, second.state_dict()["state"]]) == frozen([params, first.state_dict()["state"]])


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "expected"),
    [
        ("float16", None, {"master": "float32", "momentum_buffer": "float32"}),
        ("bfloat16", "bfloat16", {"residual": "int16", "momentum_buffer": "bfloat16"}),
        ("float64", None, {"momentum_buffer": "float64"}),
        ("float32", "int8", {"momentum_buffer": "int8", "momentum_buffer.scales": "float32"}),
    ],
)
def test_arrays_keep_their_dtypes_and_the_rest_is_plain_data(dtype, state_dtype, expected):
    opt = SGD(model(dtype=dtype), momentum=0.9, state_dtype=state_dtype, schedule=Warmup(3, StepDecay(2)))
    saved = opt.state_dict()
    assert {name: x.dtype.name for name, x in saved["state"]["a"].items() if name != "step"} == expected
    plain = json.loads(json.dumps({key: value for key, value in saved.items() if key != "state"}))
    opt.schedule = None
    opt.load_state_dict(plain | {"state": saved["state"]})
    assert frozen(opt.state_dict()) == frozen(saved)


@pytest.mark.parametrize("count", [2**24, 2**31, 2**53])
def test_a_large_step_count_goes_up_by_one(count):
    (p,) = put("numpy", np.zeros(3, np.float32))
    opt = Adam([p], lr=1.0, schedule=Exponential(1.0), state_dtype="bfloat16")
    saved = opt.state_dict()
    saved["steps"] = saved["state"]["0"]["step"] = count
    opt.load_state_dict(saved)
    opt.step(put("numpy", np.ones(3, np.float32)))
    assert opt.steps == state_of(opt)["step"] == count + 1
    assert_close(p.numpy(), -0.1 / 0.001**0.5, rtol=1e-6)


@on("cpu", "numpy")
def test_state_is_saved_and_loaded_by_index(device):
    g = normal(0, (20, 15))
    turned, dense, spaced = put(device, *(np.zeros(shape, np.float32) for shape in [(15, 20), (20, 15), (20, 30)]))
    opt = SGD([turned.T], momentum=0.5)
    opt.step(put(device, g))
    for p in (dense, spaced[:, ::2]):
        assert_same_bits(state_of(opt)["momentum_buffer"], g)
        saved, opt = opt.state_dict(), SGD([p])
        opt.load_state_dict(saved)
    assert_same_bits(state_of(opt)["momentum_buffer"], g)


def test_state_of_an_option_that_is_off_is_kept():
    params = model()
    first, second = advance(Adam(params, amsgrad=True), params, range(2)), Adam(model())
    first.amsgrad = False
    second.load_state_dict(first.state_dict())
    assert_same_bits(state_of(second, "a")["max_exp_avg_sq"], state_of(first, "a")["max_exp_avg_sq"])


def test_loading_rolls_a_running_optimizer_back_and_shares_no_memory():
    params = model()
    opt = advance(Adam(params, skip_nonfinite=True), params, range(2))
    saved, before = opt.state_dict(), frozen(opt.state_dict())
    for _ in range(2):
        opt.amsgrad, opt.lr = True, 0.5
        advance(opt, params, range(2, 4)).load_state_dict(saved)
        assert frozen(opt.state_dict()) == frozen(saved) == before


@on("numpy", "pocl", "cuda")
def test_views_follow_the_state_and_can_be_loaded_even_into_their_owner(device):
    params = model(device)
    opt = Adam(params)
    views = opt.state_dict(copy=False)["state"]
    copies = advance(opt, params, [0]).state_dict()
    assert_same_bits(views["a"]["exp_avg"].numpy(), copies["state"]["a"]["exp_avg"])
    with pytest.raises(ValueError, match="read-only"):
        views["a"]["exp_avg"].copy_from(params["a"])
    opt.load_state_dict(copies | {"state": views | {"a": views["b"] | {"step": 1}, "b": views["a"] | {"step": 1}}})
    assert frozen([state_of(opt, "b"), state_of(opt, "a")]) == frozen([copies["state"]["a"], copies["state"]["b"]])


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [unaligned, lambda x: x[()], lambda x: x.T.copy().T, lambda x: need("torch").tensor(x, requires_grad=True)],
    ids=["unaligned", "scalars", "Fortran", "torch"],
)
def test_arrays_of_other_kinds_load(convert):
    params, opt = model(), Adam(model())
    saved = advance(Adam(params), params, range(2)).state_dict()
    state = {
        name: {k: x if k == "step" else convert(x) for k, x in own.items()} for name, own in saved["state"].items()
    }
    opt.load_state_dict(saved | {"state": state})
    assert frozen(opt.state_dict()) == frozen(saved)


def test_a_users_schedule_is_not_saved_but_must_be_given_again():
    saved = Adam(model(), schedule=Warmup(3, lambda _: 0.5)).state_dict()
    with pytest.raises(ValueError, match="give this optimizer that schedule"):
        Adam(model()).load_state_dict(saved)
    opt = Adam(model(), schedule=Warmup(100, lambda _: 0.5))
    opt.load_state_dict(saved)
    assert [opt.schedule(step) for step in (2, 3)] == [1, 0.5]


def last(**changes):
    return lambda saved: saved["state"]["b"].update(changes)


def split_groups(saved):
    (group,) = saved["groups"]
    saved["groups"] = [group | {"params": ["a"], "lr": 1.0}, group | {"params": ["b", "scalar", "empty"]}]


REFUSALS = {
    "another optimizer": (lambda saved: saved.update(optimizer="Lion"), ValueError, "'Lion'"),
    "a missing key": (lambda saved: saved.pop("seed"), ValueError, "missing: 'seed'"),
    "another name": (lambda saved: saved["state"].update(c=saved["state"].pop("b")), ValueError, "'b'.*'c'"),
    "a missing moment": (lambda saved: saved["state"]["b"].pop("exp_avg"), ValueError, "'b'.*missing: 'exp_avg'"),
    "a shape": (
        last(exp_avg_sq=np.zeros((15, 20), np.float32)),
        ValueError,
        r"exp_avg_sq of parameter 'b'.*\(15, 20\)",
    ),
    "a dtype": (last(exp_avg_sq=np.zeros((20, 15))), ValueError, "'b'.*got float64"),
    "a list": (last(exp_avg_sq=[0.0]), ValueError, "exp_avg_sq of parameter 'b'"),
    "a master": (last(master=np.zeros((20, 15), np.float32)), ValueError, "unexpected: 'master'"),
    "a masked array": (last(exp_avg_sq=np.ma.zeros((20, 15), np.float32)), TypeError, "'b'.*masked"),
    "no memory": (lambda saved: last(exp_avg=need("torch").zeros(20, 15, device="meta"))(saved), ValueError, "meta"),
    "a negative count": (last(step=-1), ValueError, "step of parameter 'b'"),
    "a fractional count": (lambda saved: saved.update(steps=2.5), TypeError, "steps"),
    "a bad option": (lambda saved: saved["groups"][0].update(lr=-1.0), ValueError, "lr"),
    "an unknown option": (lambda saved: saved["groups"][0].update(foreach=True), ValueError, "foreach"),
    "a bad limit": (lambda saved: saved.update(max_grad_norm=0.0), ValueError, "max_grad_norm"),
    "a bad schedule": (lambda saved: saved.update(schedule={"kind": "cosine", "steps": 0}), ValueError, "schedule"),
    "an unknown schedule": (lambda saved: saved.update(schedule={"kind": "cyclic"}), ValueError, "cyclic"),
    "other groups": (split_groups, ValueError, "different options"),
    "a name in two groups": (lambda saved: saved.update(groups=saved["groups"] * 2), ValueError, "earlier group"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_state_dict_changes_nothing(case):
    (spoil, error, message), params, others = REFUSALS[case], model(), model()
    opt = advance(Adam(params), params, [5])
    before = snapshot(params, opt)
    saved = advance(Adam(others, 0.5, seed=3, schedule=Cosine(9)), others, range(2)).state_dict()
    spoil(saved)
    with pytest.raises(error, match=message):
        opt.load_state_dict(saved)
    assert snapshot(params, opt) == before
