"""Any signal's handler waits until a step or a load is whole, and none is lost or left replaced."""

import itertools
import os
import signal
import sys

import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.devices.runtime.signals import Interrupts
from tercet.optim import SGD, Adam, LossScaler
from tercet.train import Checkpoint
from tests.processes import run_python

NUMBERS = signal.SIGINT, signal.SIGTERM, signal.SIGABRT
BATCH = np.ones((4, 2), np.float32), np.zeros((4, 1), np.float32)


def leave(number, _):
    sys.exit(number)


@pytest.fixture(autouse=True)
def _handlers_that_exit():
    before = [signal.signal(number, leave) for number in NUMBERS]
    yield
    for number, handler in zip(NUMBERS, before):
        signal.signal(number, handler)


def at_each_moment(make_call):
    """Sends SIGTERM at the first of a call's own calls, then at the second, and so on, and yields after each."""
    for moment in itertools.count(1):
        counter, call = itertools.count(1), make_call()
        # Python runs handlers when a function begins, and after a built-in one.
        events = "call", "c_return"
        try:
            sys.setprofile(lambda _, e, __: e in events and next(counter) == moment and signal.raise_signal(NUMBERS[1]))  # noqa: B023
            call()
            sys.setprofile(None)
        except SystemExit:
            sys.setprofile(None)
            assert [signal.getsignal(number) for number in NUMBERS] == [leave] * 3, moment
            yield
        else:
            assert moment > 5 and next(counter) <= moment, "the signal was lost"
            return


@pytest.mark.parametrize("second", ["cpu", "numpy"])
def test_a_step_over_two_dtypes_is_whole_or_absent(second):
    params = [tercet.Matrix.zeros(3, "float32", "cpu"), tercet.Matrix.zeros(3, "float64", second)]
    optimizer, ones = SGD(params, lr=1.0), [p + 1 for p in params]
    optimizer.step(ones)
    outcomes = set()
    for _ in at_each_moment(lambda: lambda: optimizer.step(ones)):
        assert params[0].numpy()[0] == params[1].numpy()[0] == -optimizer.steps
        outcomes.add(optimizer.steps)
    # On the CPU alone the step ends with one native call, after which there is no moment left.
    assert 1 in outcomes and (second == "cpu" or len(outcomes) > 1)


def test_a_loss_scaler_counts_every_step_that_is_taken():
    p = np.zeros(3, np.float32)
    optimizer, scaler, gradients = Adam([p]), LossScaler(), [np.ones_like(p)]
    scaler.step(optimizer, gradients)
    for _ in at_each_moment(lambda: lambda: scaler.step(optimizer, gradients)):
        assert scaler.state_dict()["good_steps"] == optimizer.steps and not optimizer.skip_nonfinite


def test_a_layer_loads_all_its_weights_or_none():
    layer, values = nn.Linear(1, 1, device="cpu"), itertools.count()

    def make_call():
        value = next(values)
        return lambda: layer.load_state_dict({"weight": np.full((1, 1), value), "bias": np.full(1, value)})

    make_call()()
    for _ in at_each_moment(make_call):
        assert layer.weight.item() == layer.bias.item()


def test_each_signal_that_waited_is_handled_once_though_the_first_raises():
    handled = []
    for number in NUMBERS:
        signal.signal(number, lambda number, _: (handled.append(number), sys.exit()))
    with pytest.raises(SystemExit), Interrupts():
        for number in (*NUMBERS[::-1], *NUMBERS):
            signal.raise_signal(number)
        handled.append("the end")
    assert handled == ["the end", *NUMBERS[::-1]]


class Signalling(nn.ReLU):
    is_armed = False

    def forward(self, x):
        if self.is_armed:
            signal.raise_signal(signal.SIGTERM)
        return super().forward(x)


def new_session():
    model = nn.Sequential(nn.Linear(2, 1, device="cpu"), layer := Signalling())
    return tercet.TrainingSession(model, nn.MSELoss(), SGD(model.parameters()), record=False), layer


def test_a_handler_that_a_callback_sets_waits_too_may_call_the_old_one_and_stays():
    (session, layer), seen = new_session(), []

    def chained(number, frame):
        seen.append((session.step, session.optimizer.steps))
        previous[0](number, frame)

    def arm(*_):
        if not previous:
            previous.append(signal.signal(signal.SIGTERM, chained))
            layer.is_armed = True

    previous = []
    with pytest.raises(SystemExit):
        session.run([BATCH] * 5, progress=arm)
    assert seen == [(2, 2)] and session.state is tercet.train.State.STOPPED
    assert signal.getsignal(signal.SIGTERM) is chained


def test_only_ctrl_c_and_sigterm_wait_for_a_callback():
    def callback(number):
        return lambda _, state, *__: (
            state.name == "STEP_COMPLETED" and (signal.raise_signal(number), ends.append(number))
        )

    ends = []
    for number in NUMBERS:
        with pytest.raises(SystemExit):
            new_session()[0].run([BATCH] * 2, progress=callback(number))
    assert ends == [signal.SIGINT, signal.SIGTERM]


def test_repeated_sigterm_does_not_spoil_the_last_checkpoint(tmp_path):
    def terminate(_, state, *__):
        for _ in range(3 * (state.name != "STEP_COMPLETED")):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        new_session()[0].run([BATCH] * 2, callbacks=[terminate, Checkpoint(tmp_path / "last")])
    assert tercet.read_weights(tmp_path / "last")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_another_thread_forks_during_a_step_obeys_its_signals():
    script = """
    import os, signal, threading, warnings
    from tercet.devices.runtime.signals import Interrupts

    def fork():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    warnings.simplefilter("ignore", DeprecationWarning)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
    with Interrupts():
        (thread := threading.Thread(target=fork)).start()
        thread.join()
    """
    assert run_python(script) == "143"
