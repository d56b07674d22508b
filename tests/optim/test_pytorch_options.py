"""A group may hold whatever PyTorch's step computes with, and a state dict holds it in plain types."""

import enum
import math
from collections import UserList

import numpy as np
import pytest

from tests.optim.drop_in import USUAL, assert_agree, pytorch, run, snapshot, through_a_file, torch, twins, weights


@pytest.mark.parametrize("name", USUAL)
def test_a_scheduler_may_end_just_below_zero(name):
    pair = twins(name, lr=1e-3, **USUAL[name])
    for opt in pair:
        scheduler = torch.optim.lr_scheduler.LinearLR(opt, end_factor=0.0, total_iters=10)
        for step in range(12):
            run([opt], [step])
            scheduler.step()
        assert -1e-18 < opt.param_groups[0]["lr"] < 0
    assert_agree(*pair)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"lr": -0.05, "weight_decay": -0.1, "eps": -1e-9}),
        ("AdamW", {"weight_decay": -0.1, "betas": (-0.5, 0.9)}),
        ("AdamW", {"amsgrad": 0, "maximize": 1, "weight_decay": False}),
        ("SGD", {"momentum": -0.5, "nesterov": None}),
        ("SGD", {"momentum": 0.0, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "nesterov": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", ["assigned", "added", "loaded"])
def test_a_group_may_hold_what_only_the_constructor_refuses(way, name, options):
    pair = twins(name)
    run(pair)
    for opt in pair:
        if way == "assigned":
            opt.param_groups[0].update(options)
        elif way == "added":
            opt.add_param_group({"params": weights(), **options})
        else:
            saved = opt.state_dict()
            saved["param_groups"][0].update(options)
            opt.load_state_dict(saved)
    run(pair, [4, 5])
    assert_agree(*pair)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"lr": -1e-20}),
        ("Adam", {"eps": -1e-9}),
        ("AdamW", {"betas": (-0.5, 0.9)}),
        ("SGD", {"weight_decay": -0.1}),
        ("SGD", {"nesterov": 1}),
    ],
    ids=str,
)
def test_the_constructor_refuses_what_pytorchs_does(name, options):
    with pytest.raises(ValueError):
        getattr(torch.optim, name)(weights(), **options)
    with pytest.raises(ValueError, match=f"{next(iter(options))}.*got"):
        getattr(pytorch, name)(weights(), **options)


def test_the_constructor_takes_any_truth_value_and_one_element_in_any_shape():
    ours = pytorch.AdamW(weights(), torch.tensor([[0.125]]), (torch.tensor([[[0.5]]]), 0.75), amsgrad=0, maximize=1)
    theirs = torch.optim.AdamW(weights(), 0.125, (0.5, 0.75), maximize=True)
    run([ours, theirs])
    assert_agree(ours, theirs)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_rate_that_is_not_finite_is_refused(value):
    opt = pytorch.AdamW(weights())
    run([opt])
    before, opt.param_groups[0]["lr"] = snapshot(opt), value
    with pytest.raises(ValueError, match=f"lr: got {value}, expected a finite number$"):
        opt.step()
    assert snapshot(opt) == before


@pytest.mark.parametrize("way", ["append", "replace", "strip", "clear"])
def test_groups_that_lack_tercets_options_get_the_optimizers(way):
    pair = pytorch.AdamW(weights(), seed=3), torch.optim.AdamW(weights())
    run(pair)
    for opt in pair:
        (group,) = torch.optim.AdamW(weights(), lr=0.2).param_groups
        if way == "append":
            opt.param_groups.append(group)
        elif way == "strip":
            opt.param_groups[0] = group | {"params": opt.param_groups[0]["params"]}
        else:
            opt.param_groups = [group] if way == "replace" else []
    run(pair, [4, 5])
    assert_agree(*pair)
    assert all(group["seed"] == 3 for group in pair[0].param_groups)


@pytest.mark.parametrize(("name", "flag"), [("AdamW", "amsgrad"), ("SGD", "nesterov")])
def test_a_state_dict_from_before_a_flag_loads(name, flag):
    ours, theirs = twins(name, **USUAL[name])
    run([ours, theirs])
    saved = theirs.state_dict()
    del saved["param_groups"][0][flag]
    ours.load_state_dict(saved)
    run([ours, theirs], [4])
    assert_agree(ours, theirs)


class Number(float):
    """As a YAML reader that remembers the formatting gives."""


class Rounding(str, enum.Enum):
    NEAREST = "nearest"


@pytest.mark.parametrize("way", ["constructor", "group", "assigned"])
@pytest.mark.parametrize("container", [UserList, np.array])
def test_a_state_dict_holds_plain_types(container, way):
    given = {"lr": Number(0.25), "betas": container([0.5, 0.75]), "eps": np.float32(0.125), "amsgrad": np.False_}
    given |= {"rounding": Rounding.NEAREST, "seed": np.int64(3)}
    if way == "group":
        opt = pytorch.AdamW([{"params": weights(), **given}])
    else:
        opt = pytorch.AdamW(weights(), **(given if way == "constructor" else {}))
        opt.param_groups[0].update(given if way == "assigned" else {})
    torch.optim.lr_scheduler.StepLR(opt, 5)
    run([opt], [0])
    (saved,) = through_a_file(opt.state_dict())["param_groups"]
    assert [saved[name] for name in (*given, "initial_lr")] == [0.25, (0.5, 0.75), 0.125, False, "nearest", 3, 0.25]


@pytest.mark.parametrize("container", [list, UserList])
def test_the_constructor_copies_the_betas(container):
    betas = container([0.5, 0.75])
    opt = pytorch.AdamW(weights(), betas=betas)
    betas[0] = 0.9
    assert list(opt.param_groups[0]["betas"]) == [0.5, 0.75]
