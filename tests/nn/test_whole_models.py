"""Models of the composed layers: second derivatives, sessions, devices, pickles and archives."""

import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import tercet
from tercet import Matrix, nn
from tercet.formats.weights import files
from tercet.nn.building import MAX_LAYERS, build_layer, describe
from tests.arrays import assert_same_bits, normal
from tests.backends import on
from tests.train.sessions import bits

HERE = {"device": "numpy"}
RANDOM = np.random.default_rng(0)


class Reader(nn.Layer):
    """Scores for each token, with token 0 as the padding."""

    def __init__(self):
        self.embed, self.norm = nn.Embedding(7, 4, 0, **HERE), nn.LayerNorm(4, **HERE)
        self.attention = nn.MultiheadAttention(4, 2, 0.25, batch_first=True, **HERE)
        self.gru = nn.GRU(4, 2, batch_first=True, bidirectional=True, **HERE)
        self.lstm = nn.LSTM(4, 4, 3, batch_first=True, dropout=0.25, **HERE)
        self.head = nn.Sequential(nn.RMSNorm(4, **HERE), nn.GELU())

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        x = x + self.attention(x, x, x, tokens == 0, need_weights=False, is_causal=True)[0]
        return (self.head(x + self.lstm(self.gru(x)[0])[0]) @ self.embed.weight.T).mT


def painter():
    return nn.Sequential(
        nn.Conv2d(2, 4, 2, padding="same", groups=2, **HERE),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, 2, **HERE),
        nn.LayerNorm((6, 4), elementwise_affine=False),
        nn.Upsample(scale_factor=1.5),
        nn.GELU("tanh"),
        nn.Upsample((5, 5), mode="bilinear"),
    )


def tokens():
    return RANDOM.integers(0, 7, (3, 4))


TASKS = {
    "reader": (
        Reader,
        lambda: nn.CrossEntropyLoss(np.arange(1, 8) / 3, ignore_index=0, label_smoothing=0.1),
        [(tokens(), tokens()) for _ in range(4)],
    ),
    "painter": (
        painter,
        lambda: nn.BCEWithLogitsLoss(0.5, pos_weight=np.arange(1, 5).reshape(4, 1, 1) / 3),
        [(normal(seed, (3, 2, 5, 5)), RANDOM.random((3, 4, 5, 5), np.float32)) for seed in range(4)],
    ),
}
each_task = pytest.mark.parametrize("task", TASKS)


def session_of(model, loss, **options):
    return tercet.TrainingSession(model, loss, tercet.optim.Adam(model.parameters(), lr=0.01), **options)


def trained(task, device="numpy", dtype="float32", steps=4, **options):
    model, loss, data = TASKS[task]
    session = session_of(model().to(device, dtype).initialize(0), loss(), **options)
    session.run(data[:steps])
    return session


def saved(session):
    session.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def opened(file):
    return tercet.TrainingSession.open(file, **HERE)


def without_padding_row(model):
    """That row has no gradient on purpose, which differences cannot know."""
    if isinstance(model, Reader):
        model.embed.padding_idx = None
    return model.initialize(0)


@each_task
def test_the_gradient_checker_passes(task):
    model, _, data = TASKS[task]
    nn.check_gradients(without_padding_row(model()), Matrix(data[0][0], **HERE), samples=0)


@each_task
def test_second_derivatives_agree_with_differences_of_gradients(task):
    make, loss, ((x, y), *_) = TASKS[task]
    model = without_padding_row(make()).to(dtype="float64").eval()
    x = x.astype("float64") if x.dtype.kind == "f" else x
    parameters = model.parameters()
    direction = {name: normal(seed, p.shape, "float64") for seed, (name, p) in enumerate(parameters.items())}
    gradient = tercet.grad(lambda model: loss()(model(x), y))
    found = tercet.grad(lambda model: sum((g * direction[name]).sum() for name, g in gradient(model).items()))(model)
    sides = []
    for step in (1e-7, -2e-7):
        for name, parameter in parameters.items():
            parameter += step * direction[name]
        sides.append(gradient(model))
    for name in parameters:
        expected = (sides[0][name] - sides[1][name]).numpy() / 2e-7
        np.testing.assert_allclose(found[name].numpy(), expected, rtol=1e-4, atol=1e-6, err_msg=name)


@each_task
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_replay_gives_the_bits_of_eager_steps(task, dtype):
    assert bits(trained(task, dtype=dtype)) == bits(trained(task, dtype=dtype, record=False))


@each_task
@on(slow=["pocl", "pocl-gpu", "cuda"])
def test_exact_devices_train_to_the_same_bits(task, device):
    assert bits(trained(task, device)) == bits(trained(task, "cpu"))


@each_task
def test_a_loaded_run_and_a_pickled_one_go_on_with_the_same_bits(task):
    whole, half, loaded = trained(task), trained(task, steps=2), trained(task, steps=1)
    loaded.load(saved(half))
    unpickled = tercet.TrainingSession(*pickle.loads(pickle.dumps((half.model, half.loss, half.optimizer))))
    unpickled.step = 2
    for session in (loaded, unpickled):
        session.run(TASKS[task][2][2:])
        assert bits(session) == bits(whole)


def test_a_session_notices_new_class_weights():
    def run(record):
        session = session_of(nn.Embedding(7, 7, **HERE).initialize(0), nn.CrossEntropyLoss([1] * 7), record=record)
        data = [(x[0], y[0]) for x, y in TASKS["reader"][2]]
        session.run(data)
        session.loss.weight = tuple(range(1, 8))
        session.run(data)
        return bits(session)

    assert run(True) == run(False)


def test_a_bad_token_in_a_replay_is_reported():
    session = session_of(nn.Embedding(7, 7, **HERE), nn.CrossEntropyLoss())
    with pytest.raises(IndexError, match="got -1, expected values from 0 to 6"):
        session.run([(np.array([token]), np.array([0])) for token in (0, 1, 2, -1)])


def test_an_image_with_a_label_for_each_pixel_is_one_sample():
    session = session_of(nn.Conv2d(4, 3, 1, **HERE), nn.CrossEntropyLoss(), batch_size=2)
    session.run([(normal(seed, (4, 4, 5)), np.ones((4, 5), int)) for seed in range(4)])
    assert (session.input_shape, session.step) == ((4, 4, 5), 2)


def test_an_opened_archive_goes_on_with_the_same_bits():
    again = opened(saved(trained("painter", steps=2)))
    again.run(TASKS["painter"][2][2:])
    assert bits(again) == bits(trained("painter"))


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss([0.1, 2], ignore_index=1, reduction="sum", label_smoothing=0.1),
        nn.NLLLoss(np.array([0.1, 2], "float32")),
        nn.BCELoss([[1], [2]]),
        nn.BCEWithLogitsLoss(pos_weight=3),
        nn.L1Loss(reduction="sum"),
        nn.HuberLoss(2, reduction="none"),
    ],
    ids=repr,
)
def test_an_archive_holds_every_layer_and_loss(loss):
    model = nn.Sequential(
        nn.Embedding(5, 4, -1, sparse=True, **HERE),
        nn.LayerNorm((2, 4), 0.1, bias=False, dtype="float16", **HERE),
        nn.RMSNorm(4, dtype="float64", **HERE),
        nn.RMSNorm(10**9, 0.1, False),
        nn.MultiheadAttention(4, 2, 0.1, dtype="bfloat16", **HERE),
        nn.MultiheadAttention(4, 1, bias=False, kdim=3, batch_first=True, **HERE),
        nn.GRU(4, 3, 2, False, True, 0.5, True, **HERE),
        nn.LSTM(4, 3, **HERE),
        nn.Linear(4, 4, **HERE),
        nn.Upsample(None, (2, 1.5), "bilinear", True, layout="NHWC"),
        nn.AdaptiveAvgPool2d((None, 2)),
        painter(),
    )
    model[5].out_proj.weight = model[8].weight
    session = session_of(model, loss)
    again = opened(saved(session))
    assert (repr(again.model), repr(again.loss)) == (repr(model), repr(loss)) and bits(again) == bits(session)
    assert again.model[5].out_proj.weight is again.model[8].weight


def test_released_classes_are_described_as_ever_until_a_new_option_is_used():
    for kind in (nn.NLLLoss, nn.CrossEntropyLoss, nn.MSELoss, nn.BCELoss):
        assert describe(kind()) == {"type": kind.__name__}
    assert describe(nn.HuberLoss()) == {"type": "HuberLoss", "delta": 1.0}
    plain, grouped = (describe(nn.Conv2d(2, 2, 1, groups=groups, **HERE)) for groups in (1, 2))
    assert "groups" not in plain and grouped == plain | {"groups": 2}
    (loss := nn.NLLLoss()).weight = np.array([1.0, 2.0])
    assert json.dumps(describe(loss)) == '{"type": "NLLLoss", "weight": [1.0, 2.0]}'


def test_a_users_layer_inside_a_built_in_one_has_no_description():
    layer = nn.MultiheadAttention(4, 2, **HERE)
    layer.out_proj = type("Mine", (nn.Linear,), {})(4, 4, **HERE)
    with pytest.raises(TypeError, match="got a Mine"):
        describe(layer)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (lambda: nn.GRU(2, 2, **HERE), {"num_layers": 10**15}, "needs 'weight_ih_l1' .* but it has none"),
        (lambda: nn.LSTM(2, 2, **HERE), {"bidirectional": True}, "needs 'weight_ih_l0_reverse'"),
        (lambda: nn.LSTM(2, 2, **HERE), {"hidden_size": [1]}, r"the network \(LSTM\): hidden_size: got \[1\]"),
        (lambda: nn.MultiheadAttention(2, 1, kdim=3, **HERE), {"vdim": 10**8}, "needs 'v_proj_weight'"),
        (lambda: nn.Embedding(2, 2, **HERE), {"num_embeddings": 10**8}, "needs 'weight'"),
        (lambda: nn.LayerNorm(2, **HERE), {"normalized_shape": [2, 10**8]}, "needs 'weight'"),
        (lambda: nn.ConvTranspose2d(2, 2, 1, **HERE), {"out_channels": 2 * 10**8, "groups": 10**8}, "a divisor"),
    ],
)
def test_a_small_archive_cannot_ask_for_much_memory(make, change, message):
    with files.opened(saved(session_of(make(), nn.MSELoss()))) as contents:
        contents.sections["session"]["network"].update(change)
        files.write(file := io.BytesIO(), contents)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^the stream: .*{message}"):
            opened(io.BytesIO(file.getvalue()))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_the_repeats_of_a_deep_recurrence_count_as_its_layers():
    repeats = [[str(number), {"type": "same", "as": "deep"}] for number in range(MAX_LAYERS // 10)]
    data = {"type": "Sequential", "layers": [["deep", describe(nn.GRU(1, 1, 10, **HERE))], *repeats]}
    with pytest.raises(ValueError, match="more than 10,000 layers"):
        build_layer(data, tercet.get_device("numpy"), lambda *_: None)


def test_attention_has_the_same_bits_for_one_array_and_for_copies_in_either_order_of_axes():
    first, second = (nn.MultiheadAttention(4, 2, 0.5, batch_first=x, **HERE).initialize(0) for x in (True, False))
    x = Matrix(normal(0, (3, 5, 4)), **HERE)
    turned = second(*(x.transpose(1, 0, 2).copy() for _ in range(3)))[0]
    assert_same_bits(first(x, x, x)[0].numpy(), turned.transpose(1, 0, 2).numpy())
