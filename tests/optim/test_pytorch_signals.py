"""A signal handler may run anywhere in a step, and may raise anything."""

import itertools
import math
import signal
import sys
from contextlib import suppress

import pytest

from tests.optim.drop_in import give_gradients, parameters, pytorch, run, snapshot, torch, weights


def signalled(call, moment, handler):
    """Call, with SIGTERM at the start or the end of its `moment`-th inner call. Say whether it made so many."""
    moments, was_sent = itertools.count(), []

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            was_sent.append(True)
            signal.raise_signal(signal.SIGTERM)

    usual = signal.signal(signal.SIGTERM, handler)
    try:
        with suppress(SystemExit):
            sys.setprofile(watch)
            call()
            sys.setprofile(None)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGTERM, usual)
    return bool(was_sent)


def prepared(case):
    """An optimizer whose next step is the one under test. Its last parameter has no gradient."""
    tensors = weights(shapes=[(5,), (3,)]) + weights(
        torch.float64 if case == "two-kernels" else torch.float32, shapes=[(4,)]
    )
    opt = pytorch.AdamW(tensors, skip_nonfinite="skip" in case)
    run([opt], range(2))
    if case == "shared":
        opt.state[tensors[0]]["step"].share_memory_()
    for step in (2, 3, 4):
        give_gradients(tensors, step)
        tensors[1].grad = None
        if (case, step) in (("after-a-skip", 3), ("skipped", 4)):
            tensors[0].grad[0] = math.nan
        if step < 4:
            opt.step()
    return opt


@pytest.mark.parametrize(
    ("handling", "case"),
    [
        ("exits", "plain"),
        ("saves", "plain"),
        ("exits", "after-a-skip"),
        pytest.param("saves", "after-a-skip", marks=pytest.mark.slow),
        *(
            pytest.param(handling, case, marks=pytest.mark.slow)
            for handling in ("exits", "saves")
            for case in ("two-kernels", "skipped", "shared")
        ),
    ],
)
def test_a_step_is_whole_or_absent_wherever_a_signal_comes(handling, case):
    reference = prepared(case)
    stages = [snapshot(reference)]
    for _ in range(2):
        reference.step()
        stages.append(snapshot(reference))

    def handler(*_):
        if handling == "exits":
            sys.exit(143)
        saved.append(snapshot(opt))

    outcomes = set()
    for moment in itertools.count():
        opt, saved = prepared(case), []
        moving = parameters(opt)[0]
        version = moving._version
        if not signalled(opt.step, moment, handler):
            break
        assert all(found in stages[:2] for found in saved), moment
        assert snapshot(opt) in (stages[:2] if handling == "exits" else stages[1:2]), moment
        taken = stages.index(snapshot(opt))
        assert moving._version > version or not taken, moment
        opt.step()
        assert snapshot(opt) == stages[taken + 1], moment
        outcomes.add(stages.index(saved[0]) if saved else taken)
    assert outcomes == ({0} if case == "skipped" else {0, 1})


def test_a_first_step_that_fails_after_the_update_keeps_its_state(monkeypatch):
    def fail_once(tensors):
        monkeypatch.undo()
        raise MemoryError

    opt, reference = pytorch.AdamW(weights()), pytorch.AdamW(weights())
    run([reference], [0])
    monkeypatch.setattr("tercet.optim.pytorch.link.mark_written", fail_once)
    with pytest.raises(MemoryError):
        run([opt], [0])
    assert snapshot(opt) == snapshot(reference)


def test_a_signal_waits_for_the_end_of_a_load():
    opt = pytorch.AdamW(weights())
    run([opt])
    before, saved, usual_setstate = snapshot(opt), opt.state_dict(), opt.__setstate__
    opt.__setstate__ = lambda state: (usual_setstate(state), signal.raise_signal(signal.SIGTERM))
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit):
            opt.load_state_dict(saved)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert snapshot(opt) == before
