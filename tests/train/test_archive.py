import io
import tracemalloc

import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.formats.weights import files
from tercet.optim import SGD, AdamW
from tests.train.sessions import batches, bits, hooked, mlp, session


def saved(session, **options):
    session.save(file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def opened(file, *arguments):
    return tercet.TrainingSession.open(file, *arguments, device="numpy")


def test_an_archive_holds_the_network_its_sizes_labels_and_metadata():
    convolution, norm = nn.Conv2d(1, 2, 3, padding=1, device="numpy"), nn.BatchNorm(2, device="numpy")
    features = nn.Sequential(convolution, norm, nn.MaxPool2d(2))
    model = nn.Sequential(features=features, flat=nn.Flatten(), out=nn.Linear(8, 2, device="numpy"))
    trained = tercet.TrainingSession(
        model, nn.CrossEntropyLoss(), SGD(model.parameters()), batch_size=3, labels=np.array(["cat", "dog"])
    )
    trained.run([(np.random.default_rng(0).random((6, 1, 4, 4)), np.arange(6) % 2)])
    trained.metadata = {"epoch": 1, "note": "old"}
    again = opened(saved(trained, metadata={"note": "new"}))
    assert repr(again.model) == repr(model) and bits(again) == bits(trained)
    assert (again.input_shape, again.input_size, again.output_size) == ((1, 4, 4), 16, 2)
    assert (again.labels, again.step, again.metadata) == (["cat", "dog"], 2, {"epoch": 1, "note": "new"})
    assert (again.batch_size, opened(saved(trained), 7).batch_size) == (3, 7)
    assert tercet.load(saved(trained), again.model, again.optimizer) == trained.metadata


def test_groups_unnamed_and_frozen_parameters_are_rebuilt():
    model = mlp()
    optimizer = AdamW([model[3].weight, model[0].weight], lr=0.1, max_grad_norm=0.5, state_dtype="bfloat16")
    optimizer.add_group([model[3].bias], weight_decay=0.0, lr=0.3)
    trained = tercet.TrainingSession(model, nn.CrossEntropyLoss(), optimizer, seed=3)
    trained.run(batches(4, 4))
    again = opened(saved(trained))
    trained.run(batches(4, 4)), again.run(batches(4, 4))
    assert bits(again) == bits(trained) and len(again.optimizer.groups) == 2


def with_schedule_function():
    trained = session()
    trained.optimizer.schedule = lambda step: 1 / (1 + step)
    return trained


def with_own_optimizer():
    model = mlp()
    return tercet.TrainingSession(model, nn.CrossEntropyLoss(), type("Mine", (SGD,), {})(model.parameters()))


@pytest.mark.parametrize("make", [lambda: hooked(id), with_schedule_function, with_own_optimizer])
def test_a_users_code_cannot_be_opened_but_resumes_with_load(make):
    trained, again = make(), make()
    trained.run(batches(4, 4))
    with pytest.raises(ValueError, match=r"^the stream: .*call its load\(file\)"):
        opened(saved(trained))
    again.load(saved(trained))
    trained.run(batches(4)), again.run(batches(4))
    assert bits(again) == bits(trained) and again.step == 3


def test_a_plain_checkpoint_loads_with_its_optimizers_step_count(tmp_path):
    trained, again, path = session(), session(), tmp_path / "plain.safetensors"
    trained.run(batches(4, 4))
    tercet.save(path, trained.model, trained.optimizer, metadata={"a": 1})
    assert again.load(path) == {"a": 1} and again.step == 2
    with pytest.raises(ValueError, match="describes no network"):
        opened(path)


def test_a_load_that_is_refused_changes_nothing():
    other, trained = hooked(id), session()
    other.run(batches(4))
    with pytest.raises(ValueError, match="does not fit"):
        trained.load(saved(other))
    assert bits(trained) == bits(session()) and trained.step == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_never_replace_a_file(value, tmp_path):
    trained, path = session(), tmp_path / "run.safetensors"
    trained.save(path)
    before = path.read_bytes()
    trained.model[3].bias[1] = value
    with pytest.raises(FloatingPointError, match=r"'3\.bias' holds NaN or infinity"):
        trained.save(path)
    assert path.read_bytes() == before


def test_nan_in_the_optimizers_state_is_not_saved():
    trained = session()
    state = trained.optimizer.state_dict()
    state["state"]["0.bias"]["exp_avg"][0] = np.nan
    trained.optimizer.load_state_dict(state)
    with pytest.raises(FloatingPointError, match="exp_avg of"):
        saved(trained)


def altered(place, value):
    with files.opened(saved(session())) as contents:
        target = contents.sections
        for key in place[:-1]:
            target = target[key]
        target[place[-1]] = value
        files.write(file := io.BytesIO(), contents)
    return io.BytesIO(file.getvalue())


FIRST, SECOND = (("session", "network", "layers", number, 1) for number in range(2))
HUGE = {"type": "Conv2d", "in_channels": 1, "out_channels": 1, "kernel_size": 10**4}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((*FIRST, "in_features"), 10**7, r"needs '0.weight' as 'float32' \[8, 10000000\]"),
        (SECOND, HUGE, "needs '1.weight' .* but it has none"),
        (SECOND, {"type": "BatchNorm", "num_features": 10**8}, "needs '1.weight'"),
        (SECOND, {"type": "os.system"}, "layer '1': got 'os.system'"),
        ((*FIRST, "colour"), 1, "colour"),
        (("session", "network"), 7, "the network: got 7"),
        (("session", "loss"), None, "the loss"),
        (("session", "step"), -1, "step: got -1"),
        (("session", "input_shape"), ["a"], "input_shape"),
        (("session", "labels"), [[1]], "labels"),
        (("session", "parameters"), {}, "groups are damaged"),
        (("session",), [1], "expected an object"),
        (("optimizer", "groups"), [3], "groups are damaged"),
        (("optimizer", "groups", 0, "lr"), "fast", "lr"),
        (("optimizer",), None, "no optimizer state"),
    ],
)
def test_a_wrong_description_is_refused_without_much_memory(place, value, message):
    file = altered(place, value)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^the stream: .*{message}"):
            opened(file)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
