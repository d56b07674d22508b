"""The work grows in proportion to the tensors. It is counted here; benchmarks/suites/scale.py times it."""

import sys
import tracemalloc
from itertools import count

import numpy as np
import pytest

import tercet
from tercet.optim import Adam
from tests.backends import on
from tests.stress.loads import IS_FULL, guarded_adam, matrices

FEW, MANY = (1000, 100_000) if IS_FULL else (40, 200)


def calls(function):
    """Python's and C's, and the function's result."""
    counter = count()
    sys.setprofile(lambda *_: next(counter))
    try:
        result = function()
    finally:
        sys.setprofile(None)
    return next(counter), result


def life(params, gradients, path):
    """The calls for each tensor, in each phase."""
    model, counts = {str(number): p for number, p in enumerate(params)}, {}
    counts["construction"], optimizer = calls(lambda: guarded_adam(params))
    for phase in ("first step", "second step", "steady step"):
        counts[phase], _ = calls(lambda: optimizer.step(gradients))
    counts["state_dict"], state = calls(optimizer.state_dict)
    counts["load_state_dict"], _ = calls(lambda: optimizer.load_state_dict(state))
    counts["save"], _ = calls(lambda: tercet.save(path, model, optimizer))
    counts["load"], _ = calls(lambda: tercet.load(path, model, optimizer))
    grown = guarded_adam(params[:1])
    counts["add_group"], _ = calls(lambda: [grown.add_group([p]) for p in params[1:]])
    counts["step of many groups"], _ = calls(lambda: grown.step(gradients))
    assert (optimizer.steps, grown.steps) == (3, 1)
    return {phase: number / len(params) for phase, number in counts.items()}


@on("cpu", "pocl")
def test_each_phase_does_the_same_work_for_each_tensor(device, tmp_path):
    _, few, many = (
        life(matrices(device, [3] * size), matrices(device, [3] * size, 1), tmp_path / "run.safetensors")
        for size in (3, FEW, MANY)
    )
    assert {phase: (few[phase], many[phase]) for phase in few if many[phase] > 1.25 * few[phase]} == {}


def test_add_group_copies_nothing_of_the_earlier_ones():
    """A copy of a list is one call, so memory shows it where calls do not."""
    optimizer, peaks = Adam([np.zeros(1, np.float32) for _ in range(4000)]), []
    optimizer.add_group([np.zeros(1, np.float32)])
    for _ in range(5):
        tracemalloc.start()
        optimizer.add_group([np.zeros(1, np.float32)])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 8 * 4000


def columns(number):
    both = np.ones((3, 2 * number), np.float32).T
    return list(both[::2]), list(both[1::2])


def test_gradients_that_are_interleaved_with_the_parameters():
    def first_step(number):
        params, gradients = columns(number)
        return calls(lambda: Adam(params).step(gradients))[0] / number

    _, few, many = map(first_step, (3, FEW, MANY))
    assert many <= 1.25 * few


def test_an_overlap_among_many_columns_is_still_refused():
    params, gradients = columns(40)
    optimizer = Adam(params)
    with pytest.raises(ValueError, match="gradient of parameter 39 shares memory with parameter 7"):
        optimizer.step([*gradients[:-1], params[7]])
    optimizer.step([*gradients[:-1], params[-1]])


def test_add_group_refuses_exactly_the_slices_that_are_taken():
    random, base = np.random.default_rng(0), np.zeros(600, np.float32)
    optimizer, taken = Adam([base[:1]]), np.arange(600) == 0
    for start, length, stride in random.integers((0, 0, 1), (560, 5, 9), (400, 3)):
        part = slice(start, start + length * stride, stride)
        if taken[part].any():
            with pytest.raises(ValueError, match="share memory"):
                optimizer.add_group([base[part]])
        else:
            optimizer.add_group([base[part]])
            taken[part] = True
    assert 100 < len(optimizer.groups) < 350
