from contextlib import suppress

import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.optim import SGD
from tercet.train import State
from tests.backends import on
from tests.train.sessions import Log, at, batches, bits, fail, session

((X, Y),) = batches(11)


def cut(*sizes):
    """None stands for a single sample."""
    start = 0
    for size in sizes:
        yield (X[start], Y[start]) if size is None else (X[start : start + size], Y[start : start + size])
        start += 1 if size is None else size


def expected(device="numpy"):
    trained = session(device)
    trained.run(cut(4, 4, 3))
    return bits(trained)


@pytest.mark.parametrize("sizes", [[None] * 11, [11], [4, 4, 3], [3, 0, None, 5, 1, None]], ids=str)
def test_items_are_regrouped_and_the_short_batch_is_trained_on(sizes):
    trained, log, items = session(batch_size=4), Log(), cut(*sizes)
    trained.run(lambda: next(items, None), progress=log)
    assert bits(trained) == expected() and log[-1] == (State.COMPLETED, 3)


@on("numpy", "cuda")
def test_lists_and_device_arrays_are_regrouped_too(device):
    trained = session(device, batch_size=4)
    a, b, c = cut(None, 5, 5)
    trained.run([[a[0].tolist(), int(a[1])], tuple(tercet.Matrix(part, device=device) for part in b), c])
    assert bits(trained) == expected(device)


def test_a_full_batch_passes_without_a_copy(monkeypatch):
    trained, seen, data = session(batch_size=4), [], batches(4, 4)
    call = type(trained._train).__call__
    monkeypatch.setattr(type(trained._train), "__call__", lambda self, x, y: seen.append(x) or call(self, x, y))
    trained.run(data)
    assert [x is item[0] for x, item in zip(seen, data)] == [True, True]


@pytest.mark.parametrize(("batch_size", "sizes"), [(None, [4, 4, 3]), (4, [1] * 11), (4, [6, 5])], ids=str)
def test_a_feed_may_reuse_its_buffer_and_release_may_spoil_it(batch_size, sizes):
    x, y, events = np.empty_like(X), np.empty_like(Y), []

    def refill():
        for inputs, targets in cut(*sizes):
            events.append("fetch")
            x[: len(inputs)], y[: len(inputs)] = inputs, targets
            yield x[: len(inputs)], y[: len(inputs)]

    def spoil(item):
        events.append("release")
        item[0][...], item[1][...] = np.nan, -1

    trained = session(batch_size=batch_size)
    trained.run(refill(), release=spoil)
    assert bits(trained) == expected() and events == ["fetch", "release"] * len(sizes)


ENDINGS = {
    "completed": ({}, None, State.COMPLETED),
    "stopped": ({"progress": at(1, tercet.TrainingSession.stop)}, None, State.STOPPED),
    "callback fails": ({"progress": at(1, fail)}, None, State.ERROR),
    "feed fails": ({}, fail, State.ERROR),
    "no pair": ({}, lambda: "junk", State.ERROR),
    "step fails": ({}, lambda: (X[:4], Y[:4] + 9), State.ERROR),
    "nan": ({}, lambda: (X[:4] * np.nan, Y[:4]), State.ERROR),
}


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("ending", ENDINGS)
def test_each_item_is_released_exactly_once(ending, batch_size):
    (options, third, state), given, released = ENDINGS[ending], [], []

    def feed():
        if len(given) == 5:
            return None
        given.append(third() if third and len(given) == 2 else (X[:3], Y[:3]))
        return given[-1]

    trained = session(batch_size=batch_size)
    trained.start(feed, release=released.append, **options)
    with suppress(OSError, TypeError, IndexError, FloatingPointError):
        trained.finish()
    assert trained.state is state and len(given) >= 2 and list(map(id, released)) == list(map(id, given))


def test_a_release_that_fails_is_not_called_again_and_the_step_is_reported():
    released, log = [], Log()
    with pytest.raises(OSError, match="disk"):
        session().run(batches(4, 4), release=lambda item: fail(released.append(item)), progress=log)
    assert len(released) == 1 and log == [(State.STEP_COMPLETED, 1), (State.ERROR, 1)]


def test_only_one_item_is_fetched_ahead():
    fetched, counts = [], []
    data = (fetched.append(item) or item for item in cut(*[None] * 11))
    session(batch_size=4).run(data, progress=lambda *_: counts.append(len(fetched)))
    assert counts == [5, 9, 11]


@pytest.mark.parametrize(
    ("batch_size", "data", "message"),
    [
        (None, [], "got no samples"),
        (None, [(X[0], Y[0])], "item 1: .* single samples need a batch_size"),
        (4, [(X[0], Y[0]), (X[:2], Y[:3])], r"item 2: got inputs of shape \(2, 6\) and targets of shape \(3,\)"),
        (4, [(X[0, :5], Y[0])], r"item 1: got inputs of shape \(5,\), expected .* \(6,\)"),
        (4, [(X[0], Y[0]), (X[0], Y[:2])], "item 2: got targets of shape"),
    ],
)
def test_bad_data_is_reported_with_its_place(batch_size, data, message):
    with pytest.raises(ValueError, match=message):
        session(batch_size=batch_size).run(data)


def image_session(loss, convolves=False, **options):
    first = [nn.Conv2d(1, 1, 1, device="numpy")] if convolves else []
    model = nn.Sequential(*first, nn.Flatten(), nn.Linear(4, 1, device="numpy"))
    return tercet.TrainingSession(model, loss, SGD(model.parameters()), batch_size=2, **options)


@pytest.mark.parametrize(
    ("loss", "convolves", "x", "y", "shape"),
    [
        (nn.NLLLoss, False, (1, 2, 2), (), (1, 2, 2)),
        (nn.NLLLoss, False, (1, 2, 2), (1,), (2, 2)),
        (nn.MSELoss, False, (2, 2), (1,), (2, 2)),
        (nn.MSELoss, False, (3, 2, 2), (3, 1), (2, 2)),
        (nn.MSELoss, True, (1, 2, 2), (1,), (1, 2, 2)),
        (nn.MSELoss, True, (1, 1, 2, 2), (1, 1), (1, 2, 2)),
    ],
)
def test_the_input_shape_is_inferred(loss, convolves, x, y, shape):
    trained = image_session(loss(), convolves)
    trained.run([(np.ones(x), np.zeros(y, int))])
    assert (trained.input_shape, trained.input_size, trained.output_size) == (shape, 4, 1)


def test_an_ambiguous_item_asks_for_the_input_shape():
    data = [(np.ones((1, 2, 2)), np.ones(1))]
    with pytest.raises(ValueError, match="one sample or a batch; give the session the input_shape"):
        image_session(nn.MSELoss()).run(data)
    assert image_session(nn.MSELoss(), input_shape=(1, 2, 2)).run(data) is State.COMPLETED
