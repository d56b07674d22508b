"""Users' own models in a session, and changes to a model after its session was made."""

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix, Parameter, TrainingSession, nn
from tercet.optim import SGD, Adam
from tests.arrays import assert_same_bits
from tests.backends import on

RANDOM = np.random.default_rng(0)
X, IDS, Y = RANDOM.normal(size=(12, 3)).astype("f"), RANDOM.integers(0, 7, 12), RANDOM.normal(size=(12, 1)).astype("f")


def linear(inputs=3, outputs=1, device="numpy"):
    return nn.Linear(inputs, outputs, device=device)


def session_of(model, loss=None, **options):
    return TrainingSession(model.initialize(0), loss or nn.MSELoss(), Adam(model.parameters(), 0.1), **options)


def values(model):
    return {name: array.tolist() for name, array in model.state_dict().items()}


class Rating(nn.Layer):
    def __init__(self, device="numpy"):
        self.table, self.head = Parameter.normal((7, 3), seed=0, device=device), linear(device=device)

    def forward(self, x, ids, keep=None):
        hidden = np.sin(x) * self.table[ids] + tercet.one_hot(ids, 7) @ self.table
        return self.head(hidden if keep is None else np.where(keep[:, None], hidden, 0))


class OnePair(Rating):
    def forward(self, pair):
        return super().forward(*(pair.values() if isinstance(pair, dict) else pair))


@on("cpu", slow=["pocl", "cuda"])
def test_a_model_with_only_a_forward_pass_is_replayed_with_the_bits_of_grad(device):
    model, by_hand = Rating(device), Rating(device).initialize(0)
    session_of(model).run([((X, IDS), Y)] * 5)
    optimizer = Adam(by_hand.parameters(), 0.1)
    for _ in range(5):
        optimizer.step(tercet.grad(lambda m, x, ids: nn.functional.mse_loss(m(x, ids), Y))(by_hand, X, IDS))
    assert values(model) == values(by_hand)


@pytest.mark.parametrize(
    ("make", "items"),
    [
        (Rating, [(X, IDS, Y)]),
        (Rating, [([X, Matrix(IDS)], Y)]),
        (Rating, [({"ids": IDS, "x": X, "keep": np.ones(12, bool)}, Y)]),
        (Rating, [((x, int(number)), y) for x, number, y in zip(X, IDS, Y)]),
        (Rating, [((X[:5], IDS[:5]), Y[:5]), ((X[5:], IDS[5:]), Y[5:])]),
        (OnePair, [((X, IDS), Y)]),
        (OnePair, [({"a": X, "b": IDS}, Y)]),
    ],
)
def test_several_inputs_may_come_in_any_form(make, items):
    expected, model = Rating(), make()
    session_of(expected).run([((X[at : at + 4], IDS[at : at + 4]), Y[at : at + 4]) for at in (0, 4, 8)])
    session_of(model, batch_size=4, input_shape=3 if "ids" not in str(items[0])[:9] else ()).run(items)
    assert values(model) == values(expected)


def test_arrays_of_different_lengths_are_refused():
    with pytest.raises(
        ValueError, match=r"item 1: got arrays of shapes \(12, 3\), \(5,\), \(12, 1\), expected 12 rows"
    ):
        session_of(Rating()).run([((X, IDS[:5]), Y)])


def test_several_outputs_and_targets():
    class Two(nn.Layer):
        def __init__(self):
            self.mean, self.spread = linear(), linear()

        def forward(self, x):
            return self.mean(x), self.spread(x)

    class Weighted(nn.Loss):
        def forward(self, prediction, target, counts):
            mean, spread = prediction
            return np.mean(np.where(counts[:, None], (mean - target) ** 2 * np.exp(-spread) + spread, 0))

    losses = []
    session_of(Two(), Weighted()).run([(X, (Y, IDS > 1))] * 20, progress=lambda *call: losses.append(call[2].item()))
    assert losses[-1] < losses[0] - 0.1


class Seen(nn.Layer):
    def __init__(self):
        self.weight = Parameter.ones(1, "bfloat16", "numpy")

    def forward(self, x):
        self.dtype, self.ids = x.dtype.name, x.astype("int64")
        return self.weight * tnp.ones((len(x), 1), "bfloat16", device="numpy")


class SeenByHand(Seen):
    def backward(self, gradient):
        self.weight.grad = gradient.sum(0)


@pytest.mark.parametrize(
    ("kind", "choice", "dtype"), [(Seen, None, "int32"), (SeenByHand, None, "bfloat16"), (SeenByHand, True, "int32")]
)
def test_ids_arrive_whole(kind, choice, dtype):
    layer = kind()
    layer.takes_integers = choice
    session_of(nn.Sequential(layer)).run([(np.array([50_001], "int32"), Y[:1])] * 3)
    assert (layer.dtype, layer.ids.tolist()) == (dtype, [50_001])


def test_integers_are_still_converted_for_layers_of_floats():
    models = linear(), linear()
    for model, x in zip(models, (IDS.reshape(4, 3), IDS.reshape(4, 3).astype("f"))):
        session_of(model).run([(x, Y[:4])])
    assert values(models[0]) == values(models[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "weight", Parameter(model[0].weight)),
        lambda model: model.__setitem__(0, linear(3, 3)),
        lambda model: model.to(dtype="float64"),
    ],
)
@pytest.mark.parametrize("is_during_a_run", [False, True])
def test_a_replaced_weight_is_refused_until_the_optimizer_has_it(change, is_during_a_run, tmp_path):
    session = session_of(model := nn.Sequential(linear(3, 3), linear()))
    session.run([(X, Y)] * 3)
    if not is_during_a_run:
        change(model)
    for call in (
        lambda: session.run(
            [(X, Y)] * 3, progress=lambda _, state, *rest: str(state) == "step completed" and change(model)
        ),
        lambda: session.save(tmp_path / "run"),
    ):
        with pytest.raises(ValueError, match=r"'0\.weight', which is not the model's"):
            call()
    before, session.optimizer = values(model), SGD(model.parameters(), 0.1)
    session.run([(X, Y)] * 3)
    assert session.optimizer.steps == 3 and all(before[name] != now for name, now in values(model).items())


def test_a_replaced_loss_or_activation_is_used():
    def trained(record):
        session = session_of(model := nn.Sequential(linear(3, 3), nn.Tanh(), linear()), record=record)
        for change in (
            dict,
            lambda: model.__setitem__(1, nn.ReLU()),
            lambda: setattr(session, "loss", nn.HuberLoss(0.1)),
        ):
            change()
            session.run([(X, Y)] * 3, progress=lambda *call: losses.append(call[2].item()))
        return values(model)

    losses = []
    assert trained(True) == trained(False) and losses[6] < losses[5] / 3


class Totals(nn.Linear):
    buffers = ("total", "parts")

    def __init__(self):
        super().__init__(3, 1, device="numpy")
        self.total, self.parts = Matrix.zeros(3, device="numpy"), [Matrix.zeros((), device="numpy")]

    def forward(self, x):
        y = super().forward(x)
        self.total, self.parts[0] = self.total + x.sum(0), self.parts[0] + 1 + 0 * y.sum()
        return y


@pytest.mark.parametrize("record", [True, False])
def test_a_buffer_may_be_assigned_to(record):
    session = session_of(model := Totals(), record=record)
    session.run([(np.ones((2, 3)), Y[:2])] * 5)
    assert model.total.tolist() == [10] * 3 and model.parts[0].item() == 5
    model.total = Matrix.zeros(1, device="numpy")
    with pytest.raises(ValueError, match=r"the buffer 'total' of Totals: got float32 of shape \(3,\)"):
        session.run([(X, Y)])
    assert model.total.tolist() == [0] and model.parts[0].item() == 5


def test_a_subclasss_call_is_used():
    class Scaled(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x / 256)

    models = Scaled(linear()), nn.Sequential(linear())
    for model, x in zip(models, (X * 256, X)):
        session_of(model).run([(x, Y)] * 3)
    assert values(models[0]) == values(models[1])


class Optional(nn.Layer):
    def __init__(self):
        self.extra, self.last, self.uses_extra = linear(3, 3), linear(), True

    def forward(self, x):
        return self.last(self.extra(x) if self.uses_extra else x)


class OptionalByHand(Optional):
    def backward(self, gradient):
        gradient = self.last.backward(gradient)
        return self.extra.backward(gradient) if self.uses_extra else gradient


@pytest.mark.parametrize("kind", [Optional, OptionalByHand])
def test_a_skipped_layer_stays_still(kind):
    session, seen = session_of(model := kind()), []
    for model.uses_extra in (True, False, True):
        session.run([(X, Y)] * 4)
        seen.append(values(model.extra))
    assert seen[0] == seen[1] != seen[2]


def test_a_skipped_step_leaves_no_trace():
    def trained(batches):
        model = nn.Sequential(nn.BatchNorm(3, device="numpy"), linear()).initialize(0)
        TrainingSession(model, nn.MSELoss(), SGD(model.parameters(), 0.1, skip_nonfinite=True)).run(batches)
        return values(model)

    bad = X.copy()
    bad[0, 0] = np.inf
    assert trained([(X, Y), (bad, Y), (X, Y), (X * 2, Y * np.inf), (X, Y)]) == trained([(X, Y)] * 3)
    layer = nn.BatchNorm(3, device="numpy")
    layer(bad)
    assert values(layer) == values(nn.BatchNorm(3, device="numpy"))


def test_a_layer_in_evaluation_stays_so_when_a_callback_evaluates_the_model():
    session = session_of(
        model := nn.Sequential(nn.BatchNorm(3, device="numpy"), nn.BatchNorm(3, device="numpy"), linear())
    )
    model[0].eval()
    for _ in range(2):
        session.run([(X, Y)] * 3, progress=lambda *_: model.eval())
    assert [layer.num_batches_tracked.item() for layer in list(model)[:2]] == [0, 6]


def test_freezing_during_a_run_takes_effect():
    session, seen = session_of(model := nn.Sequential(linear(3, 3), linear())), []

    def freeze(session, state, loss, step):
        model[0].weight.requires_grad = not 3 <= step < 6
        seen.append(model[0].weight.numpy())

    session.run([(X, Y)] * 7, progress=freeze)
    assert_same_bits(seen[2], seen[5])
    assert not np.any(seen[5] == seen[6])


class DropsTwiceOrNever(nn.Layer):
    def __init__(self):
        self.drop, self.last, self.drops = nn.Dropout(), linear(), True

    def forward(self, x):
        return self.last(self.drop(x) - self.drop(x) if self.drops else x)


@pytest.mark.parametrize("record", [True, False])
def test_masks_follow_from_the_step_however_often_a_dropout_runs(record):
    def choose(session, state, loss, step):
        session.model.drops = not 3 <= step < 6

    found = []
    for runs in ([9], [1, 1, 5, 2]):
        session = session_of(model := DropsTwiceOrNever().initialize(0), record=record)
        before = model.last.weight.numpy()
        for steps in runs:
            session.run([(X, Y)] * steps, progress=choose)
            # With one mask for both runs, the weight would have no gradient.
            assert not np.any(model.last.weight.numpy() == before)
        found.append(values(model))
    assert found[0] == found[1]


class Carries(nn.Layer):
    buffers = ("state",)

    def __init__(self, state):
        self.last, self.state = linear(), state

    def forward(self, x):
        h, c = (0, 0) if self.state is None else self.state
        y = self.last(x) + (h - c) / 10
        self.state = tercet.stop_gradient((h + y.mean(), c + y.max()))
        return y


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("start", [None, (Matrix.zeros((), device="numpy"),) * 2])
def test_a_carried_state_may_start_as_nothing_or_as_one_array_and_be_reset(start, record):
    ours, plain = Carries(start).initialize(0), Carries(start).initialize(0)
    session_of(ours, record=record).run(
        [(X, Y)] * 12, progress=lambda _, __, ___, step: step == 6 and setattr(ours, "state", start)
    )
    optimizer = session_of(plain).optimizer
    for step in range(12):
        plain.state = start if step == 6 else plain.state
        optimizer.step(tercet.grad(lambda model: nn.MSELoss()(model(X), Matrix(Y, device="numpy")))(plain))
    assert values(ours) == values(plain) and not (start and start[0].item())


def test_ids_pass_whole_through_a_flatten():
    session_of(nn.Sequential(nn.Flatten(), layer := Seen())).run([(np.array([[2**24 + 1]]), Y[:1])])
    assert layer.ids.tolist() == [[2**24 + 1]]
