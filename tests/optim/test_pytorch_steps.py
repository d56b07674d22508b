"""The drop-in classes step as PyTorch's do, in all the ways in which PyTorch's are driven."""

import gc
import inspect
import math
import subprocess
import sys
import weakref

import pytest

import tercet
from tercet.devices.interop import guard
from tests.optim.drop_in import (
    HAS_NAMES,
    USUAL,
    assert_agree,
    close,
    everywhere,
    give_gradients,
    named,
    normal,
    on_cuda,
    parameters,
    pytorch,
    run,
    snapshot,
    torch,
    twins,
    weights,
)

CASES = {
    "Adam": ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
    "Adam-amsgrad": ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.9, 0.5)}),
    "Adam-decoupled": ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "AdamW": ("AdamW", {}),
    "AdamW-fused": ("AdamW", {"fused": True}),
    "SGD": ("SGD", {"weight_decay": 0.1, "foreach": True}),
    "SGD-damped": ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    "SGD-nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
}


@pytest.mark.parametrize("name", USUAL)
def test_the_signature_and_defaults_are_pytorchs(name):
    def described(library):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]

    assert described(pytorch)[: len(described(torch.optim))] == described(torch.optim)
    ours, theirs = twins(name)
    assert isinstance(ours, torch.optim.Optimizer)
    assert theirs.defaults.items() <= ours.defaults.items()


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_follows_pytorch_in_place(case, place):
    name, options = CASES[case]
    if not options.keys() <= inspect.signature(getattr(torch.optim, name)).parameters.keys():
        pytest.skip("this version of PyTorch lacks an option")
    ours, theirs = twins(name, lambda: weights(place=place), **options)
    addresses = [p.data_ptr() for p in parameters(ours)]
    run([ours, theirs], range(8))
    assert_agree(ours, theirs)
    assert [p.data_ptr() for p in parameters(ours)] == addresses


@everywhere
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_follows_pytorch_in_other_dtypes(name, dtype, place):
    pair = twins(name, lambda: weights(dtype, place, [(37, 19), (3, 1), (), (0, 2)]), **USUAL[name])
    run(pair)
    assert_agree(*pair)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float32], ids=str)
@pytest.mark.parametrize("earlier_steps", [0, 4])
def test_a_lazily_conjugated_or_negated_gradient(earlier_steps, dtype):
    ours, theirs = twins("AdamW", lambda: weights(dtype, shapes=[(5,)]))
    run([ours, theirs], range(earlier_steps))
    conjugated = normal(9, (5,), torch.complex64).conj()
    gradient = conjugated if dtype.is_complex else conjugated.imag
    for opt, given in ((ours, gradient), (theirs, gradient.resolve_conj())):
        parameters(opt)[0].grad = given
        opt.step()
    assert_agree(ours, theirs)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.int8, "seed": 5}),
        (torch.float32, {"l1_penalty": 0.1, "max_grad_norm": 2.0}),
    ],
)
def test_tercets_options_give_the_bits_of_tercets_own_class(dtype, options, place):
    ours = pytorch.AdamW(weights(dtype, place), **options)
    plain = weights(dtype, place)
    core = tercet.optim.AdamW(plain, **options)
    for step in range(4):
        run([ours], [step])
        give_gradients(plain, step)
        assert core.step().grad_norm == ours.last_step.grad_norm
    assert all(map(torch.equal, parameters(ours), plain))


def test_bfloat16_weights_do_not_stall():
    p = torch.nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    opt = pytorch.Adam([p], lr=1e-4)
    for _ in range(100):
        p.grad = torch.ones_like(p)
        opt.step()
    assert torch.equal(p, torch.full_like(p, 0.99))


def grouped():
    first, second, third = weights()
    return [{"params": [first], "lr": 0.2}, {"params": []}, {"params": [second, third], "weight_decay": 0.3}]


@pytest.mark.parametrize("name", USUAL)
def test_groups_are_read_at_each_step(name):
    pair = twins(name, grouped, **USUAL[name])
    for opt in pair:
        run([opt])
        opt.param_groups[0]["lr"] = 0.01
        opt.param_groups[2].update(weight_decay=0.0, maximize=True)
        run([opt], range(4, 6))
        opt.add_param_group({"params": weights(shapes=[(7,)])[0], "lr": 0.3})
        run([opt], range(6, 10))
        opt.param_groups[1]["params"].append(opt.param_groups[2]["params"].pop())
        run([opt], range(10, 14))
        opt.param_groups[0] = {**opt.param_groups[0], "lr": 0.1}
        del opt.param_groups[3]
        run([opt], range(14, 16))
    assert_agree(*pair)


def test_momentum_can_be_switched_on_and_off():
    pair = twins("SGD", dampening=0.5)
    for turn, momentum in enumerate([0, 0.9, 0, 0.5]):
        for opt in pair:
            opt.param_groups[0]["momentum"] = momentum
        run(pair, range(3 * turn, 3 * turn + 3))
        assert_agree(*pair)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_scheduler_drives_the_rate_and_the_momentum(name):
    pair = twins(name)
    for opt in pair:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)
        for step in range(9):
            run([opt], [step])
            scheduler.step()
    assert_agree(*pair)


@everywhere
def test_tensor_options_are_followed_when_they_change_in_place(place):
    lr, beta = torch.tensor(0.125, device=place), torch.tensor(0.75)
    ours = pytorch.AdamW(weights(place=place), lr, (beta, torch.tensor(0.5)))
    theirs = torch.optim.AdamW(weights(place=place), 0.125, (0.75, 0.5))
    for opt in (ours, theirs):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        for step in range(4):
            run([opt], [step])
            scheduler.step()
    beta.fill_(0.25)
    theirs.param_groups[0]["betas"] = 0.25, 0.5
    run([ours, theirs], [4])
    assert ours.param_groups[0]["lr"] is lr
    assert_agree(ours, theirs)


def test_a_closure_runs_with_gradients_on_and_gives_the_result():
    def closure():
        opt.zero_grad()
        loss = sum(p.sin().sum() for p in parameters(opt))
        loss.backward()
        return loss

    pair, losses = twins("Adam"), []
    for opt in pair:
        with torch.no_grad():
            losses.append([opt.step(closure), opt.step(closure=closure)][-1])
        assert opt.step() is None
    close(*losses)
    assert_agree(*pair)


@pytest.mark.parametrize("kind", ["step_pre", "step_post", "optimizer_step_pre", "optimizer_step_post"])
def test_a_step_hook_runs_once_on_its_side_of_the_update(kind):
    opt, seen = pytorch.Adam(weights()), []
    run([opt])
    owner = sys.modules["torch.optim.optimizer"] if kind.startswith("optimizer") else opt
    with getattr(owner, f"register_{kind}_hook")(lambda o, *_: seen.append(int(o.state[parameters(o)[0]]["step"]))):
        opt.step()
    opt.step()
    assert seen == [4 if kind.endswith("pre") else 5]


def test_a_hook_runs_once_around_the_step_of_a_subclass():
    class Own(pytorch.Adam):
        def step(self, closure=None):
            super().step(closure)
            calls.append("step")

    opt, calls = Own(weights()), []
    opt.register_step_post_hook(lambda *_: calls.append("hook"))
    run([opt], [0])
    assert calls == ["step", "hook"]


def test_a_pre_hook_can_replace_the_arguments():
    opt = pytorch.Adam(weights())
    opt.register_step_pre_hook(lambda _, args, __: (args, {"closure": lambda: 7}))
    assert opt.step() == 7


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_the_step():
    opt = pytorch.AdamW(weights())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run([opt], [0])
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]


def test_a_compiled_function_may_step():
    ours, theirs = twins("AdamW")
    compiled = torch.compile(lambda: ours.step(), backend="eager")
    for step in range(4):
        give_gradients(parameters(ours), step)
        compiled()
    run([theirs])
    assert_agree(ours, theirs)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad(set_to_none):
    pair = twins("AdamW")
    run(pair)
    for opt in pair:
        opt.zero_grad(set_to_none)
        opt.step()
    assert_agree(*pair)


@pytest.mark.parametrize("steps", [1, 4])
def test_no_gradient_outlives_zero_grad(steps):
    opt = pytorch.AdamW(weights(), max_grad_norm=1.0)
    run([opt], range(steps))
    storages = [weakref.ref(p.grad.untyped_storage()) for p in parameters(opt)]
    assert all(storage() is not None for storage in storages)
    opt.zero_grad()
    assert all(storage() is None for storage in storages)


def test_a_dropped_optimizer_frees_its_state_without_the_collector():
    opt = pytorch.AdamW(weights())
    run([opt])
    storage = weakref.ref(opt.state[parameters(opt)[0]]["exp_avg"].untyped_storage())
    gc.disable()
    try:
        del opt
        assert storage() is None
    finally:
        gc.enable()


def test_a_steady_step_makes_no_new_link_or_plan():
    opt = pytorch.AdamW(grouped(), max_grad_norm=1.0)
    run([opt])
    link, plan = opt._link, opt._link._passes[0][0]._plan
    opt.param_groups[0].update(lr=0.3, betas=(0.5, 0.6))
    opt.max_grad_norm = 2.0
    opt.state_dict()
    run([opt])
    assert opt._link is link and link._passes[0][0]._plan is plan


@pytest.mark.parametrize("earlier_steps", [0, 4])
def test_a_backward_pass_from_before_the_step_fails(earlier_steps):
    moving, resting, _ = tensors = weights()
    opt = pytorch.Adam(tensors)
    run([opt], range(earlier_steps))
    give_gradients(tensors, 9)
    resting.grad = None
    stale, sound = moving.square().sum(), resting.square().sum()
    opt.step()
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_tensors_that_were_made_in_inference_mode_are_updated():
    with torch.inference_mode():
        pair = twins("AdamW")
        run(pair)
    ours, theirs = pair
    ours.step()
    with torch.inference_mode():
        theirs.step()
    assert_agree(*pair)


@everywhere
def test_a_channels_last_model_trains_as_with_pytorch(place):
    pair = []
    for library in (pytorch, torch.optim):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Conv2d(4, 2, 3)).double()
        model.to(place, memory_format=torch.channels_last)
        pair.append(opt := library.AdamW(named(model.parameters()), lr=0.01))
        for step in range(4):
            opt.zero_grad()
            model(normal(step, (2, 3, 8, 8), torch.float64, place)).square().sum().backward()
            opt.step()
        assert opt.state[model[0].weight]["exp_avg"].stride() == model[0].weight.stride() == (27, 1, 9, 3)
    assert_agree(*pair)


@everywhere
@pytest.mark.parametrize("has_check", [True, False])
@pytest.mark.parametrize("what", ["gradient", "layout", "address"])
def test_memory_may_change_between_steady_steps(what, has_check, place, monkeypatch):
    assert guard._has_tensor_check(), "the quick check does not work with this PyTorch"
    monkeypatch.setattr(guard, "_has_tensor_check", lambda: has_check)
    pair = twins("AdamW", lambda: weights(place=place, shapes=[(6, 6), (6, 6)]), foreach=False)
    run(pair)
    for opt in pair:
        p = parameters(opt)[1]
        if what == "gradient":
            p.grad = p.grad.t()
        else:
            p.data = p.data.t() if what == "layout" else p.data.clone()
        opt.step()
    assert_agree(*pair)


def test_a_parameter_that_is_listed_twice_is_updated_once():
    tensors = weights()
    with pytest.warns(UserWarning, match="duplicate"):
        ours = pytorch.AdamW([*tensors, tensors[0]])
    theirs = torch.optim.AdamW(weights())
    for step in range(4):
        give_gradients(tensors, step)
        ours.step()
        ours.load_state_dict(ours.state_dict())
    run([theirs])
    for p, q in zip(tensors, parameters(theirs)):
        close(p, q)


def sharing(place="cpu"):
    first, bias, _ = weights(place=place)
    return [first, torch.nn.Parameter(first.data.t()), bias, torch.nn.Parameter(first.data[3:9])]


@everywhere
def test_parameters_that_share_memory_are_updated_in_turn(place):
    pair = twins("AdamW", lambda: sharing(place), foreach=False)
    run(pair)
    assert_agree(*pair)


def test_parameters_that_share_memory_are_refused_with_a_norm():
    with pytest.raises(ValueError, match=r"parameter 0 and parameter 1 share memory.*one Parameter"):
        run([pytorch.AdamW(sharing(), max_grad_norm=1.0)])


def with_frozen():
    first, second, third = weights()
    return [first, torch.nn.Parameter(torch.arange(5), requires_grad=False), second.requires_grad_(False), third]


def test_state_comes_with_the_first_gradient():
    ours, theirs = pair = twins("AdamW", with_frozen)
    ours.step()
    assert not ours.state
    run(pair)
    assert list(ours.state_dict()["state"]) == [0, 3]
    for opt in pair:
        parameters(opt)[2].requires_grad_()
        parameters(opt)[0].requires_grad_(False).grad = None
    run(pair, range(4, 8))
    assert_agree(ours, theirs)


def test_gradients_may_come_and_go():
    pair = twins("AdamW")
    for opt in pair:
        for step in range(9):
            give_gradients(parameters(opt), step)
            parameters(opt)[step % 3].grad = None
            opt.step()
    assert_agree(*pair)


@everywhere
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_the_model_may_be_moved_and_cast_before_the_first_step(start, place):
    pair = []
    for library in (pytorch, torch.optim):
        model = torch.nn.ParameterList(weights(place=start))
        pair.append(library.AdamW(model.parameters()))
        if start == "meta":
            for p, values in zip(model, weights()):
                torch.utils.swap_tensors(p, values)
        model.to(place, torch.float64)
    run(pair)
    assert_agree(*pair)


@everywhere
def test_state_follows_a_model_that_is_moved_and_cast_later(place):
    pair = twins("AdamW")
    run(pair)
    old = weakref.ref(parameters(pair[0])[0].untyped_storage())
    for opt in pair:
        torch.nn.ParameterList(parameters(opt)).to(place, torch.float64)
    assert old() is None
    pair[1].load_state_dict(pair[1].state_dict())
    run(pair, range(4, 8))
    for p, q in zip(*map(parameters, pair)):
        close(p.float(), q.float())


@on_cuda
def test_one_norm_spans_the_cpu_and_a_gpu(place):
    ours = pytorch.AdamW([*weights(), *weights(place=place)], max_grad_norm=2.0)
    plain = pytorch.AdamW([*weights(), *weights()], max_grad_norm=2.0)
    run([ours, plain])
    assert ours.last_step.grad_norm == plain.last_step.grad_norm
    assert snapshot(ours) == snapshot(plain)


@everywhere
def test_clipping_is_that_of_clip_grad_norm(place):
    ours = pytorch.SGD([{"params": p} for p in weights(place=place)], 0.1, 0.9, max_grad_norm=3.0)
    theirs = torch.optim.SGD(weights(place=place), 0.1, 0.9)
    assert ours.last_step is None
    for step, limit in enumerate([3.0, 3.0, 1.0, None, 100.0]):
        ours.max_grad_norm = limit
        run([ours], [step])
        give_gradients(parameters(theirs), step)
        norm = float(torch.nn.utils.clip_grad_norm_(parameters(theirs), limit or math.inf))
        theirs.step()
        assert ours.last_step.grad_norm == (limit and pytest.approx(norm, rel=1e-6))
    assert_agree(ours, theirs)


@everywhere
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("looks", [True, False])
def test_a_skipped_step_changes_and_counts_nothing(name, looks, place):
    ours = getattr(pytorch, name)(weights(place=place), skip_nonfinite=True, **USUAL[name])
    theirs = getattr(torch.optim, name)(weights(place=place), **USUAL[name])
    results = []
    for step in range(6):
        give_gradients(parameters(ours), step)
        if step in (0, 3, 5):
            parameters(ours)[1].grad[2] = math.nan
        else:
            run([theirs], [step])
        ours.step()
        results.append(ours.last_step)
        if looks:
            assert_agree(ours, theirs)
    assert_agree(ours, theirs)
    assert [result.skipped for result in results] == [True, False, False, True, False, True]


@everywhere
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler(fused, unscales, place):
    ours = pytorch.SGD(weights(place=place), 0.1, 0.9, fused=fused)
    theirs = torch.optim.SGD(weights(place=place), 0.1, 0.9)
    scales = []
    for opt in (ours, theirs):
        scaler = torch.amp.GradScaler(place, init_scale=1024.0, growth_interval=2)
        for step in range(7):
            opt.zero_grad()
            loss = sum(p.sin().sum() for p in parameters(opt)) * (math.inf if step in (0, 4) else 1)
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
            if opt is ours and fused:
                assert ours.last_step.skipped == (step in (0, 4))
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1]
    assert_agree(ours, theirs)


@everywhere
def test_a_grad_scaler_serves_float16_weights(place):
    p = torch.nn.Parameter(torch.ones(16, dtype=torch.float16, device=place))
    opt, scaler = pytorch.SGD([p], lr=2.0**25, max_grad_norm=math.inf), torch.amp.GradScaler(place)
    # Unscaled, this gradient is zero in float16.
    scaler.scale(p.float().sum() * 2.0**-27).backward()
    scaler.step(opt)
    assert opt.last_step.grad_norm == 2.0**-25
    assert torch.equal(p, torch.full_like(p, 0.75))


@pytest.mark.parametrize("make", [weights, sharing])
@pytest.mark.parametrize("earlier_steps", [0, 4])
def test_a_sparse_gradient_is_refused_and_changes_nothing(make, earlier_steps):
    opt = pytorch.AdamW(named(make()))
    run([opt], range(earlier_steps))
    before = snapshot(opt)
    give_gradients(parameters(opt), 9)
    parameters(opt)[1].grad = parameters(opt)[1].grad.to_sparse()
    with pytest.raises(TypeError, match=f"gradient of parameter {repr('b') if HAS_NAMES else 1}: got a sparse"):
        opt.step()
    assert snapshot(opt) == before


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("capturable", True, ValueError),
        ("differentiable", True, ValueError),
        ("lr", math.nan, ValueError),
        ("lr", torch.ones(2), TypeError),
        ("betas", (0.9, 1.0), ValueError),
        ("rounding", "up", ValueError),
        ("state_dtype", torch.float16, ValueError),
        ("max_grad_norm", 0.0, ValueError),
        ("seed", 1.5, TypeError),
    ],
)
def test_a_bad_option_is_refused_wherever_it_is_given(name, value, error):
    with pytest.raises(error, match=f"{name}.*got"):
        pytorch.AdamW(weights(), **{name: value})
    ours, theirs = twins("AdamW")
    run([ours, theirs])
    with pytest.raises((error, ValueError), match=f"{name}.*got"):
        ours.add_param_group({"params": weights(), name: value})
    (group,), before = ours.param_groups, snapshot(ours)
    good, group[name] = group[name], value
    for _ in range(2):
        with pytest.raises(error, match=f"{name}.*got"):
            ours.step()
    assert snapshot(ours) == before
    group[name] = good
    run([ours, theirs], [4])
    assert_agree(ours, theirs)


def test_the_norm_is_not_an_option_of_one_group():
    opt = pytorch.AdamW(grouped())
    run([opt])
    opt.param_groups[2]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match=r"max_grad_norm: got None in one group and 1\.0 in another"):
        opt.step()


def test_without_pytorch_the_import_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import tercet.optim.pytorch"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ModuleNotFoundError: tercet.optim.pytorch needs PyTorch" in done.stderr


@on_cuda
def test_a_step_runs_on_the_current_stream(place):
    pair = twins("AdamW", lambda: weights(place=place, shapes=[(1 << 20,)]))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for opt in pair:
            (p,) = parameters(opt)
            for _ in range(4):
                # A step on another stream would run before this gradient is there.
                torch.cuda._sleep(20_000_000)
                p.grad = p.detach().cos() + 2
                opt.step()
        assert_agree(*pair)
