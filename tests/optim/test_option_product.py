"""Every option with every dtype works or raises; none is ignored.

Each pair of values meets in some case. TERCET_TEST_FULL=1 runs the whole product, which takes over an hour.
"""

import os
from itertools import combinations, product

import numpy as np
import pytest

from tests.arrays import FLOATS, HALVES, gradients, normal
from tests.optim.formulas import FORMULAS, follow
from tests.optim.running import RULES, frozen, norm_of, put, state_of
from tests.optim.test_own_optimizer import AdaBelief, adabelief

ALL_RULES = RULES | {"a user's": (AdaBelief, {"betas": (0.75, 0.875)})}
LEVELS = {
    "rule": list(ALL_RULES),
    "weights": ["float64", "float32", *product(HALVES, ("master", "stochastic", "nearest"))],
    "gradients": FLOATS,
    "state_dtype": [None, "float32", "bfloat16", "int8"],
    "decay": [None, "coupled", "decoupled"],
    "l1_penalty": [0.0, 0.1],
    "maximize": [False, True],
    "max_grad_norm": [None, 2.0],
    "skip_nonfinite": [False, True],
    "grad_scale": [1.0, 48.0],
}
SIZE, STEPS, LR = 300, 4, 0.125
#: The error that storage may add to a step, relative to the weight or the state.
SPACING = {"float64": 1e-13, "float32": 3e-6, "float16": 2.0**-11, "bfloat16": 2.0**-8, "int8": 2.0**-4}


def is_refused(case):
    return case["rule"] == "RMSprop-centered" and case["state_dtype"] in ("bfloat16", "int8")


def pairwise(rule, seen):
    """For each kind of weight a case whose other values, one by one, make the most new pairs."""
    for weights in LEVELS["weights"]:
        chosen = [("rule", rule), ("weights", weights)]
        for name in list(LEVELS)[2:]:
            candidates = [(name, level) for level in LEVELS[name]]
            chosen.append(max(candidates, key=lambda new: sum(8.0 ** -seen.get((old, new), 0) for old in chosen)))
        for pair in combinations(chosen, 2):
            seen[pair] = seen.get(pair, 0) + 1
        yield dict(chosen)


_seen = {}
PAIRWISE = {rule: list(pairwise(rule, _seen)) for rule in ALL_RULES}


def cases(rule):
    if not os.environ.get("TERCET_TEST_FULL"):
        return PAIRWISE[rule]
    return (dict(zip(LEVELS, values)) for values in product([rule], *list(LEVELS.values())[1:]))


def test_every_pair_of_values_meets():
    met = {pair for own in PAIRWISE.values() for case in own for pair in combinations(case.items(), 2)}
    fields = [[(name, level) for level in levels] for name, levels in LEVELS.items()]
    assert met == {pair for first, second in combinations(fields, 2) for pair in product(first, second)}


def run(case, seed=0):
    """The weight, its state, and the float64 reference."""
    optimizer, own = ALL_RULES[case["rule"]]
    dtype, rounding = case["weights"] if isinstance(case["weights"], tuple) else (case["weights"], "master")
    options = own | {name: case[name] for name in ("l1_penalty", "maximize", "max_grad_norm")}
    options |= {"weight_decay": 0.3 * bool(case["decay"]), "decoupled_weight_decay": case["decay"] == "decoupled"}
    storage = {"rounding": rounding, "state_dtype": case["state_dtype"], "seed": seed}
    start, scale = normal(0, SIZE, dtype), case["grad_scale"]
    grads = [(g * scale).astype(case["gradients"]) for g in gradients(STEPS, SIZE, "float64")]
    (p,) = put("numpy", start)
    opt = optimizer([p], LR, skip_nonfinite=case["skip_nonfinite"], **storage, **options)
    for g in grads:
        if case["skip_nonfinite"]:
            assert opt.step(put("numpy", np.append(g[1:], np.array([np.inf], g.dtype))), grad_scale=scale).skipped
        result = opt.step(put("numpy", g), grad_scale=scale)
    is_measured = case["skip_nonfinite"] or case["max_grad_norm"]
    assert result.grad_norm == (pytest.approx(norm_of(g) / scale, rel=1e-6) if is_measured else None)
    formula = FORMULAS.get(optimizer.__name__, adabelief)
    return p.numpy(), state_of(opt), follow(formula, start, [g.astype(float) / scale for g in grads], LR, **options)


def check(case):
    p, state, expected = run(case)
    rounding = case["weights"][1] if p.itemsize == 2 else None
    real = "float64" if p.dtype == np.float64 else "float32"
    master = {"float16": "master", "bfloat16": "residual"}[p.dtype.name] if rounding == "master" else None
    assert state.pop("step") == STEPS
    assert state.keys() & {"master", "residual"} == {master} - {None}
    moments = {value.dtype.name for name, value in state.items() if name != master and "." not in name}
    assert moments == (set() if case["rule"] == "SGD" else {case["state_dtype"] or real})

    # Where a sign or a division is on an edge, rounding decides a whole step; so one value in twenty may miss.
    weight_error = (
        np.abs(expected) * SPACING[p.dtype.name] * {"nearest": STEPS, "stochastic": 2 * STEPS}.get(rounding, 1)
    )
    step_error = max(SPACING[name] for name in [*moments, real, p.dtype.name if master is None else real])
    assert np.isfinite(p).all()
    assert np.mean(np.abs(p.astype(float) - expected) <= weight_error + 2 * STEPS * LR * step_error) >= 0.95

    is_noisy = rounding == "stochastic" or bool(moments & {"bfloat16", "int8"})
    other, other_state, _ = run(case, seed=1)
    assert (frozen([p, {"step": STEPS} | state]) != frozen([other, other_state])) == is_noisy


@pytest.mark.parametrize("rule", ALL_RULES)
def test_it_works_or_raises(rule):
    for case in cases(rule):
        print(case)
        if is_refused(case):
            with pytest.raises(ValueError, match="centered: got state_dtype"):
                run(case)
        else:
            check(case)


@pytest.mark.parametrize("rule", ALL_RULES)
def test_switching_any_one_option_off_changes_the_weights(rule):
    """Compact storage widens the tolerance above, which could then hide a small term."""
    for case in PAIRWISE[rule]:
        if not is_refused(case):
            weights = frozen(run(case)[0])
            for name in ("decay", "l1_penalty", "maximize", "max_grad_norm"):
                assert not case[name] or frozen(run(case | {name: LEVELS[name][0]})[0]) != weights, (name, case)
