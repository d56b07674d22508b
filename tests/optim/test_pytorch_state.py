"""The drop-in's `state`, its state dicts, and its copies."""

import copy
import math
import pickle
import re
import weakref
from collections import defaultdict

import pytest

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
    through_a_file,
    torch,
    twins,
    weights,
)

MODES = {
    "float32": ("AdamW", torch.float32, {}),
    "complex": ("AdamW", torch.complex64, {}),
    "complex-int8": ("AdamW", torch.complex64, {"state_dtype": "int8"}),
    "residual": ("AdamW", torch.bfloat16, {}),
    "master": ("AdamW", torch.float16, {}),
    "all-bfloat16": ("AdamW", torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.bfloat16, "seed": 3}),
    "int8": ("AdamW", torch.bfloat16, {"rounding": "stochastic", "state_dtype": "int8", "seed": 5}),
    "clipped": ("AdamW", torch.float32, {"l1_penalty": 0.1, "max_grad_norm": 2.0, "skip_nonfinite": True}),
    "SGD": ("SGD", torch.float32, USUAL["SGD"]),
    "SGD-stochastic": ("SGD", torch.bfloat16, {"rounding": "stochastic"}),
}


def successor(opt, kind, **options):
    """A new optimizer over copies of the weights, which has loaded the state dict."""
    new = kind([torch.nn.Parameter(p.detach().clone()) for p in parameters(opt)], **options)
    new.load_state_dict(through_a_file(opt.state_dict(), map_location="cpu"))
    return new


def in_mode(mode, place="cpu"):
    name, dtype, options = MODES[mode]
    opt = getattr(pytorch, name)(weights(dtype, place), lr=0.05, **options)
    run([opt])
    return opt


def test_held_state_tensors_stay_current():
    ours, theirs = pair = twins("AdamW")
    run(pair, [0])
    held = dict(ours.state[parameters(ours)[0]])
    run(pair, [1, 2, 3])
    assert list(held) == ["step", "exp_avg", "exp_avg_sq"]
    assert held["step"].item() == 4
    close(held["exp_avg"], theirs.state[parameters(theirs)[0]]["exp_avg"])


def test_a_held_count_stays_current_when_the_optimizer_changes():
    opt = in_mode("float32")
    held = opt.state[parameters(opt)[0]]["step"]
    opt.add_param_group({"params": weights()})
    run([opt], [4, 5])
    assert held.item() == 6


def test_one_count_that_is_put_into_two_entries_becomes_two():
    opt = in_mode("float32")
    first, second, _ = parameters(opt)
    opt.state[second]["step"], first.grad = opt.state[first]["step"], None
    opt.step()
    assert [opt.state[p]["step"].item() for p in (first, second)] == [4, 5]


def _swap_moments(opt, p, entry):
    entry["exp_avg"].abs_()
    entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg_sq"], entry["exp_avg"]


def _swap_entries(opt, p, entry):
    other = parameters(opt)[1]
    opt.state[p], opt.state[other] = opt.state[other], entry


def _swap_data_and_keep_the_old(opt, p, entry):
    opt.old, entry["exp_avg"].data = entry["exp_avg"].data, torch.ones_like(p)


def _grow(opt, p, entry):
    """As Gaussian splatting does when it adds points."""
    opt.param_groups[0]["params"][0] = grown = torch.nn.Parameter(torch.cat([p.detach()] * 2))
    opt.state[grown] = opt.state.pop(p)
    entry.update({name: torch.cat([entry[name], torch.zeros_like(p)]) for name in ("exp_avg", "exp_avg_sq")})


EDITS = {
    "clear": lambda opt, p, entry: opt.state.clear(),
    "assign": lambda opt, p, entry: setattr(opt, "state", defaultdict(dict)),
    "delete": lambda opt, p, entry: opt.state.pop(p),
    "empty": lambda opt, p, entry: entry.clear(),
    "new-entry": lambda opt, p, entry: opt.state.update({p: {name: 2 * x for name, x in entry.items()}}),
    "new-tensor": lambda opt, p, entry: entry.update(exp_avg=torch.ones_like(p)),
    "transposed": lambda opt, p, entry: entry.update(exp_avg=entry["exp_avg"].t()),
    "in-place": lambda opt, p, entry: entry["exp_avg"].zero_(),
    "data": lambda opt, p, entry: setattr(entry["exp_avg"], "data", torch.ones_like(p)),
    "data-kept": _swap_data_and_keep_the_old,
    "step-in-place": lambda opt, p, entry: entry["step"].fill_(40),
    "new-step": lambda opt, p, entry: entry.update(step=torch.tensor(1.0)),
    "swapped-moments": _swap_moments,
    "swapped-entries": _swap_entries,
    "grown": _grow,
}


@everywhere
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_state_acts_as_in_pytorch(edit, place):
    pair = twins("AdamW", lambda: weights(place=place, shapes=[(6, 6)] * 3), foreach=False)
    for opt in pair:
        run([opt], [0])
        entry = opt.state[p := parameters(opt)[0]]
        run([opt], [1, 2, 3])
        EDITS[edit](opt, p, entry)
    run(pair, range(4, 7))
    assert_agree(*pair)


@pytest.mark.parametrize("buffer", [None, torch.ones(37, 19)], ids=["none", "ones"])
def test_a_momentum_buffer_can_be_replaced(buffer):
    pair = twins("SGD", **USUAL["SGD"])
    run(pair)
    for opt in pair:
        opt.state[parameters(opt)[0]]["momentum_buffer"] = copy.deepcopy(buffer)
    run(pair, [4, 5])
    assert_agree(*pair)


def test_what_others_keep_in_the_state_is_left_alone():
    opt = in_mode("float32")
    p = parameters(opt)[0]
    opt.state["note"], opt.state[p]["average"] = 7, torch.arange(3)
    run([opt])
    new = successor(opt, pytorch.AdamW)
    run([new])
    assert new.state["note"] == 7
    assert torch.equal(new.state[parameters(new)[0]]["average"], torch.arange(3))


def test_clearing_the_state_frees_it_at_once():
    opt = in_mode("float32")
    storage = weakref.ref(opt.state[parameters(opt)[0]]["exp_avg"].untyped_storage())
    opt.state.clear()
    assert storage() is None


@on_cuda
def test_state_that_is_offloaded_frees_the_gpu_and_comes_back(place):
    offloaded, plain = in_mode("int8", place), in_mode("int8", place)
    before = torch.cuda.memory_allocated()
    for entry in offloaded.state.values():
        entry.update({name: value.cpu() for name, value in entry.items()})
    assert torch.cuda.memory_allocated() < before
    run([offloaded, plain], [4, 5])
    assert snapshot(offloaded) == snapshot(plain)


def test_state_made_in_inference_mode_can_be_edited():
    opt = pytorch.AdamW(weights())
    give_gradients(parameters(opt), 0)
    with torch.inference_mode():
        opt.step()
    assert not any(value.is_inference() for value in opt.state[parameters(opt)[0]].values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"exp_avg": torch.ones(3)}, ValueError, r"exp_avg of parameter 1: got shape \(3,\), expected \(19,\)"),
        ({"exp_avg": [0.0] * 19}, TypeError, "exp_avg of parameter 1: got list"),
        ({"exp_avg": torch.ones(19, dtype=torch.int32)}, TypeError, "got dtype torch.int32"),
        ({"exp_avg": torch.ones(19, dtype=torch.int8)}, ValueError, "without their scales"),
        ({"exp_avg_sq": None}, ValueError, "got 'exp_avg' without 'exp_avg_sq'"),
        ({"step": None}, ValueError, "without 'step'"),
        ({"step": torch.tensor(-1.0)}, ValueError, "step of parameter 1"),
        ({"step": 1.5}, ValueError, "whole number"),
    ],
)
def test_bad_state_is_refused_and_changes_nothing(change, error, message):
    opt = in_mode("float32")
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][1].update(change)
    saved["param_groups"][0]["lr"] = 7.0
    run([opt], [4])
    before = snapshot(opt)
    with pytest.raises(error, match=message):
        opt.load_state_dict(saved)
    assert snapshot(opt) == before and opt.param_groups[0]["lr"] == 0.05

    entry = opt.state[parameters(opt)[1]]
    good = dict(entry)
    entry.update(change)
    with pytest.raises(error, match=message):
        opt.step()
    entry.update(good)
    assert snapshot(opt) == before


def test_state_whose_memory_was_released_is_refused():
    opt = in_mode("float32")
    opt.state[parameters(opt)[0]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="exp_avg of parameter 0: got a tensor whose memory is missing"):
        opt.step()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: torch.optim.SGD(weights()).state_dict(), "without 'betas'"),
        (lambda: torch.optim.AdamW(weights()[:2]).state_dict(), r"sizes \[2\], expected \[3\]"),
        (lambda: torch.nn.Linear(1, 1).state_dict(), "expected 'state' and 'param_groups'"),
    ],
)
def test_the_state_dict_of_something_else_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        pytorch.AdamW(weights()).load_state_dict(other())


@everywhere
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("Adam", torch.float32, {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", torch.float32, {"fused": True}),
        ("AdamW", torch.complex64, {"foreach": True}),
        ("SGD", torch.float32, USUAL["SGD"]),
        ("SGD", torch.float32, {}),
    ],
)
def test_state_dicts_move_to_and_from_pytorch(name, dtype, options, place):
    opt, theirs = twins(name, lambda: weights(dtype, place), **options)
    for turn, library in enumerate([torch.optim, pytorch, torch.optim, pytorch]):
        run([opt, theirs], range(2 * turn, 2 * turn + 2))
        assert_agree(opt, theirs)
        opt = successor(opt, getattr(library, name))
    run([opt, theirs], [8, 9])
    assert_agree(opt, theirs)


def test_pytorch_continues_rightly_after_only_skipped_steps():
    ours = pytorch.SGD(weights(), skip_nonfinite=True, **USUAL["SGD"])
    give_gradients(parameters(ours), 0)
    parameters(ours)[0].grad[0] = math.inf
    ours.step()
    pair = successor(ours, torch.optim.SGD), torch.optim.SGD(weights(), **USUAL["SGD"])
    run(pair)
    assert_agree(*pair)


def test_saved_state_lies_as_its_parameter_does():
    p = torch.nn.Parameter(normal(0, (4, 3, 2, 2)).to(memory_format=torch.channels_last))
    opt = pytorch.AdamW([p], state_dtype="bfloat16")
    run([opt])
    saved = opt.state_dict()["state"][0]["exp_avg"]
    assert saved.stride() == p.stride() and torch.equal(saved, opt.state[p]["exp_avg"])


@everywhere
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_copy_goes_on_with_the_same_bits_and_shares_nothing(way, mode, place):
    opt = in_mode(mode, place)
    if way == "state_dict":
        new = successor(opt, type(opt))
    else:
        model = torch.nn.ParameterList(parameters(opt))
        model, new = copy.deepcopy((model, opt)) if way == "deepcopy" else pickle.loads(pickle.dumps((model, opt)))
        assert all(p is q for p, q in zip(model, parameters(new), strict=True))
    before = snapshot(opt)
    assert snapshot(new) == before
    run([new], [4, 5])
    assert snapshot(opt) == before
    run([opt], [4, 5])
    assert snapshot(new) == snapshot(opt) != before


def test_loading_copies_and_can_go_back_in_time():
    opt = in_mode("residual")
    saved, start = copy.deepcopy(opt.state_dict()), [p.detach().clone() for p in parameters(opt)]
    ends = []
    for _ in range(3):
        run([opt], [4, 5])
        ends.append(snapshot(opt))
        opt.load_state_dict(saved)
        for p, values in zip(parameters(opt), start):
            p.data.copy_(values)
    assert ends[0] == ends[1] == ends[2]


def test_counts_go_past_what_float32_holds():
    opt = in_mode("float32")
    opt.state[parameters(opt)[0]]["step"] = 2**24
    run([opt], [4])
    new = successor(opt, pytorch.AdamW)
    run([new], [5, 6])
    steps = [entry["step"] for entry in new.state_dict()["state"].values()]
    assert [step.item() for step in steps] == [2**24 + 3, 7, 7]
    assert steps[1].dtype == torch.float32


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_pytorch_fails_on_8_bit_state_instead_of_misreading_it(name):
    ours = getattr(pytorch, name)(weights(), state_dtype="int8", **USUAL[name])
    run([ours])
    theirs = successor(ours, getattr(torch.optim, name))
    with pytest.raises(TypeError, match="codes that were cast"):
        ours.load_state_dict(theirs.state_dict())
    with pytest.raises((TypeError, AttributeError), match="dict"):
        run([theirs], [4])


@everywhere
@pytest.mark.parametrize(("state_dtype", "error"), [("bfloat16", 2**-8), ("int8", 2**-4)])
def test_pytorchs_state_is_converted_to_compact_state_and_back(state_dtype, error, place):
    theirs = torch.optim.AdamW(weights(place=place))
    run([theirs])
    ours = successor(theirs, pytorch.AdamW, state_dtype=state_dtype)
    assert ours.state[parameters(ours)[0]]["exp_avg"].dtype == getattr(torch, state_dtype)
    saved = ours.state_dict()
    saved["param_groups"][0]["state_dtype"] = None
    ours.load_state_dict(saved)
    back = successor(ours, torch.optim.AdamW)
    for p, q in zip(parameters(back), parameters(theirs)):
        assert back.state[p].keys() == theirs.state[q].keys()
        for name in ("exp_avg", "exp_avg_sq"):
            expected = theirs.state[q][name]
            floor = 2**-15 * expected.abs().max().item() if name == "exp_avg" else 0
            torch.testing.assert_close(back.state[p][name], expected, rtol=error, atol=floor)


def test_the_storage_options_can_change_between_steps():
    opt = in_mode("int8")
    opt.param_groups[0].update(rounding="master", state_dtype=None)
    run([opt], [4])
    dtypes = {name: value.dtype for name, value in opt.state[parameters(opt)[0]].items()}
    assert dtypes == {
        "step": torch.float64,
        "residual": torch.int16,
        "exp_avg": torch.float32,
        "exp_avg_sq": torch.float32,
    }
    assert opt.state[parameters(opt)[0]]["step"] == 5


def test_a_residual_that_has_been_through_pytorch_is_dropped():
    theirs = successor(in_mode("residual"), torch.optim.AdamW)
    ours = successor(theirs, pytorch.AdamW)
    entry = ours.state[parameters(ours)[0]]
    assert not entry["residual"].any()
    assert torch.equal(entry["exp_avg"], theirs.state[parameters(theirs)[0]]["exp_avg"].float())


def test_loading_keeps_what_makes_the_class_and_what_was_not_saved():
    saved = torch.optim.Adam(weights(), lr=0.3, capturable=True).state_dict()
    saved["param_groups"][0]["initial_lr"] = 0.5
    opt = pytorch.AdamW(named(weights()), max_grad_norm=2.0)
    opt.load_state_dict(saved)
    expected = {"lr": 0.3, "initial_lr": 0.5, "max_grad_norm": 2.0, "decoupled_weight_decay": True, "capturable": False}
    assert expected.items() <= opt.param_groups[0].items()
    assert opt.param_groups[0].get("param_names") == (["a", "b", "c"] if HAS_NAMES else None)


def test_a_group_that_is_added_after_loading_shares_the_loaded_norm():
    opt = successor(in_mode("clipped"), pytorch.AdamW)
    opt.add_param_group({"params": weights()})
    assert [group["max_grad_norm"] for group in opt.param_groups] == [2.0, 2.0]


def test_state_dict_hooks_see_the_saved_form_and_may_replace_it():
    opt, calls = in_mode("int8"), []
    opt.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    opt.register_state_dict_post_hook(lambda _, saved: {"wrapped": copy.deepcopy(saved)}, prepend=True)
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    opt.register_load_state_dict_post_hook(lambda o: calls.append(snapshot(o)), prepend=True)
    before, saved = snapshot(opt), opt.state_dict()
    assert saved["wrapped"]["state"][0]["exp_avg"].keys() == {"codes", "scales"}
    opt.state.clear()
    opt.load_state_dict(saved)
    assert calls == ["saving", before]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_a_pickle_names_only_the_public_module_so_that_files_may_move(name):
    weight = torch.ones(300, requires_grad=True)
    weight.grad, opt = torch.ones(300), getattr(pytorch, name)([weight], state_dtype="int8", max_grad_norm=1.0)
    opt.step()
    assert set(re.findall(rb"c(tercet[\w.]*)\n", pickle.dumps(opt, protocol=2))) == {b"tercet.optim.pytorch"}
