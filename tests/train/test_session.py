import gc
import io
import itertools
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.kernels.update.rules import _one_minus_power
from tercet.optim import SGD
from tercet.train import Checkpoint, CsvLog, EarlyStopping, LossPlot, ProgressBar, State
from tests.backends import on, open_backend
from tests.train.sessions import Log, at, batches, bits, fail, hooked, mlp, poisoned, session

STEP, COMPLETED, STOPPED, ERROR = State.STEP_COMPLETED, State.COMPLETED, State.STOPPED, State.ERROR


@on("cpu", "cuda", slow=["pocl"])
def test_replay_equals_eager_with_a_schedule_dropout_a_short_batch_and_a_resume(device, tmp_path):
    data, eager_log, log = batches(4, 4, 4, 4, 3) * 3, Log(), Log()
    eager, whole, first = session(device, record=False, seed=5), session(device, seed=5), session(device, seed=5)
    eager.run(data, progress=eager_log)
    whole.run(data)
    first.run(data[:7], progress=log)
    first.save(tmp_path / "run.safetensors")
    second = tercet.TrainingSession.open(tmp_path / "run.safetensors", device=device)
    second.run(data[second.step :], progress=log)
    assert bits(eager) == bits(whole) == bits(second) != bits(first)
    assert log.values() == eager_log.values() and len(set(log.values())) == 15


def test_a_session_equals_a_loop_written_by_hand():
    trained, by_hand = session(seed=1), session()
    trained.run(batches(4, 4, 4, 2))
    for x, y in batches(4, 4, 4, 2):
        by_hand.loss(by_hand.model(x), y)
        by_hand.model.backward(by_hand.loss.backward())
        by_hand.optimizer.step()
    assert bits(trained) == bits(by_hand)


def test_the_seed_sets_the_dropout_masks():
    one, other = session(seed=1), session(seed=2)
    one.run(batches(4)), other.run(batches(4))
    assert bits(one) != bits(other)


def test_steps_are_replayed_without_calling_the_layers():
    calls = itertools.count()
    hooked(lambda _: next(calls)).run(batches(*[4] * 10))
    assert next(calls) == 2


@pytest.mark.parametrize(
    ("look", "reason"), [(lambda x: x.numpy(), r"reading a value .* line \d+"), (lambda x: x, "it changes seen")]
)
def test_a_model_that_cannot_be_replayed_runs_plainly_with_one_warning(look, reason):
    def run(**options):
        seen = []
        trained = hooked(lambda x: seen.append(look(x)), **options)
        assert trained.run(batches(*[4] * 6, 3, 3)) is COMPLETED
        return bits(trained), [np.asarray(x).tobytes() for x in seen]

    with pytest.warns(RuntimeWarning, match=f"the training step runs plainly.*{reason}") as caught:
        found = run()
    assert len(caught) == 1 and found == run(record=False) and len(found[1]) == 8


def test_progress_gets_each_step_and_the_last_is_completed():
    trained, log, seen = session(), Log(), []
    assert (trained.state, trained.ready, trained.error) == (State.READY, True, None)
    trained.run(batches(4, 4, 4), progress=log, user_data="mine", callbacks=[lambda s, *_: seen.append(s.user_data)])
    assert trained.run(batches(4), progress=log) is COMPLETED
    assert log == [(STEP, 1), (STEP, 2), (COMPLETED, 3), (COMPLETED, 4)] and seen == ["mine"] * 3
    assert all(isinstance(loss, tercet.Matrix) for loss in log.losses)
    assert (f"{STEP}", repr(STEP)) == ("step completed", "State.STEP_COMPLETED")


def test_a_model_left_in_evaluation_mode_is_trained_with_dropout():
    plain, evaluated = session(), session()
    plain.run(batches(4, 4, 4))
    evaluated.run(batches(4, 4, 4), progress=lambda s, *_: s.model.eval())
    assert bits(plain) == bits(evaluated)


def test_on_a_gpu_a_loss_is_read_only_after_its_callbacks(tmp_path, monkeypatch):
    trained, events, item = session(open_backend("cuda")), [], tercet.Matrix.item
    monkeypatch.setattr(tercet.Matrix, "item", lambda self: events.append(f"read {trained.step}") or item(self))
    callbacks = [CsvLog(tmp_path / "log.csv"), LossPlot(tmp_path / "loss.svg"), EarlyStopping()]
    trained.run(batches(4, 4, 4), callbacks=[*callbacks, lambda *a: events.append(f"report {a[3]}")])
    assert events[:5] == ["report 1", "read 1", "report 2", "read 2", "read 3"] and events[-1] == "report 3"
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4


@on("numpy", "cuda")
@pytest.mark.parametrize("place", [2, 4], ids=["in the middle", "last"])
def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(device, place, tmp_path):
    data, path, trained, log = batches(*[4] * 5), tmp_path / "run.safetensors", session(device), Log()
    good = session(device)
    good.run(data[:place])
    data[place] = poisoned(data[place])
    with pytest.raises(FloatingPointError, match=f"the loss is NaN at step {place + 1}"):
        trained.run(data, progress=log, callbacks=[Checkpoint(path, every=1)])
    assert log[-1] == (ERROR, place + 1) and "NaN" in trained.error
    for attempt in (lambda: trained.save(path), lambda: trained.run(data[:1])):
        with pytest.raises(FloatingPointError):
            attempt()
    trained.load(path)
    assert (bits(trained), trained.step, trained.error) == (bits(good), place, None)
    assert trained.run(data[:1]) is COMPLETED


def test_a_nan_loss_in_a_skipped_step_does_not_stop_the_run():
    trained, (a, b) = session(), batches(4, 4)
    trained.optimizer.skip_nonfinite = True
    assert trained.run([a, poisoned(a), b]) is COMPLETED
    assert (trained.step, trained.optimizer.steps) == (3, 2)


def test_an_error_is_reported_kept_and_raised_and_the_session_goes_on():
    trained, log, (a, b) = session(), Log(), batches(4, 4)
    with pytest.raises(IndexError, match="got 7"):
        trained.run([a, (b[0], np.full(4, 7))], progress=log)
    assert log == [(STEP, 1), (ERROR, 1)] and trained.error.startswith("IndexError: target: got 7")
    trained.run([b])
    untroubled = session()
    untroubled.run([a, b])
    assert trained.error is None and bits(trained) == bits(untroubled)


def test_every_callback_hears_of_the_end_when_one_fails():
    trained, log = session(), Log()
    with pytest.raises(OSError, match="disk"):
        trained.run(batches(4), callbacks=[fail, log])
    assert log == [(ERROR, 1)] and trained.ready


def test_stop_ends_at_a_step_boundary():
    trained, log = session(), Log()
    assert trained.run(batches(4, 4, 4, 4), progress=log, callbacks=[at(2, tercet.TrainingSession.stop)]) is STOPPED
    assert log == [(STEP, 1), (STEP, 2), (STOPPED, 2)]
    assert trained.run(batches(4, 4)) is COMPLETED


def test_a_background_run_can_be_saved_and_stopped():
    trained, begun, (batch,) = session(), threading.Event(), batches(4)
    trained.start(lambda: batch, progress=lambda *_: begun.set())
    try:
        assert begun.wait(60) and not trained.ready
        for call in (lambda: trained.run([batch]), lambda: trained.load("anything")):
            with pytest.raises(RuntimeError, match="is running"):
                call()
        trained.save(file := io.BytesIO())
    finally:
        trained.stop()
    assert trained.finish() is STOPPED and trained.ready
    opened, expected = tercet.TrainingSession.open(io.BytesIO(file.getvalue()), device="numpy"), session()
    expected.run([batch] * opened.step)
    assert bits(opened) == bits(expected)


def test_finish_raises_a_background_error_once():
    trained = session()
    trained.start(fail)
    with pytest.raises(OSError, match="disk"):
        trained.finish()
    assert trained.finish() is ERROR and trained.error == "OSError: the disk is gone"


def test_a_callback_cannot_wait_for_its_own_run():
    trained = session()
    trained.start(batches(4, 4), progress=at(1, tercet.TrainingSession.finish))
    with pytest.raises(RuntimeError, match="its own run"):
        trained.finish()


def test_leaving_the_block_stops_the_run_and_frees_the_replays():
    begun, (batch,) = threading.Event(), batches(4)
    with session() as trained:
        trained.start(lambda: batch, progress=at(3, lambda _: begun.set()))
        assert begun.wait(60) and trained._train._tracer.report().nbytes
    assert (trained.state, trained.ready, trained._train._tracer.report().nbytes) == (STOPPED, False, 0)
    with pytest.raises(RuntimeError, match="is closed"):
        trained.run([batch])


def test_a_background_error_does_not_hide_the_blocks_own():
    with pytest.raises(KeyError), session() as trained:
        trained.start(fail)
        raise KeyError
    assert trained.state is ERROR


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("count", [1, 3])
def test_ctrl_c_in_a_step_waits_for_its_end(ctrl_c, count):
    trained, expected, log, released = hooked(lambda _: (ctrl_c(), ctrl_c())), hooked(id), Log(), []
    with pytest.raises(KeyboardInterrupt):
        trained.run(batches(*[4] * count), progress=log, release=released.append)
    expected.run(batches(4))
    assert bits(trained) == bits(expected) and len(released) == 1
    assert log == [(STEP, 1), (STOPPED, 1)] and trained.ready


def test_ctrl_c_interrupts_a_feed_at_once_and_a_callback_when_repeated(ctrl_c):
    reached = []

    def press_twice(*_):
        for press in (1, 2):
            ctrl_c()
            reached.append(press)

    with pytest.raises(KeyboardInterrupt):
        session().run(press_twice)
    assert reached == []
    with pytest.raises(KeyboardInterrupt):
        session().run(batches(4, 4), progress=at(1, press_twice))
    assert reached == [1]


def traced_bytes():
    """Leaves out two bounded caches of the whole process, whose growth depends on the tests that ran before."""
    # Its table may double during the run, by more than the bound.
    _one_minus_power.cache_clear()
    # CPython's attribute cache keeps a string from NumPy's `array.ctypes` for each address that one has had.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def test_memory_stays_flat_over_many_steps(tmp_path):
    trained, data = session("cpu", batch_size=4), batches(6)
    callbacks = [ProgressBar(stream=io.StringIO()), CsvLog(tmp_path / "log.csv"), EarlyStopping(10**6)]
    trained.run(data * 20, callbacks=callbacks)
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):
            trained.run(data * 700, callbacks=callbacks)
            sizes.append(traced_bytes())
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": nn.MSELoss}, TypeError, "loss: got the class MSELoss"),
        ({"model": {}}, TypeError, "model: got dict"),
        ({"model": mlp()}, ValueError, "optimizer: .* not the model's"),
        ({"batch_size": 0}, ValueError, "batch_size: got 0"),
        ({"input_shape": (6, 0)}, ValueError, "input_shape: got 0"),
        ({"labels": "abc"}, TypeError, "labels: got str"),
        ({"labels": ["a", "b"]}, ValueError, "labels: got 2, expected 3"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        tercet.TrainingSession(**{"model": model, "loss": nn.MSELoss(), "optimizer": SGD(model.parameters())} | options)


@pytest.mark.parametrize("argument", ["data", "release", "progress", "callbacks"])
def test_a_wrong_argument_to_run_changes_nothing(argument):
    trained = session()
    with pytest.raises(TypeError, match=f"{argument}: got int"):
        trained.run(**{"data": batches(4), argument: 3})
    assert (trained.state, trained.ready) == (State.READY, True)
