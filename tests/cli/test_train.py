import os
import shutil
import sys

import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.train import recipes
from tests.backends import missing, need
from tests.cli.training import CLASSES, DATA, SIDE, STEPS, TRAIN, bits, images, write_data

FASHION = "/usr/share/datasets/fashion-mnist"


def test_the_defaults_are_the_federated_recipe(command):
    result = command("train out.safetensors --data data.npz")
    assert list(result) == ["loss", "acc", "epoch_seconds"] and len(result["epoch_seconds"]) == 10
    assert command.log.count("accuracy") == 10
    session = tercet.TrainingSession.open("out.safetensors")
    assert (type(session.optimizer), session.optimizer.lr, session.step) == (tercet.optim.SGD, 0.01, 40)
    assert (session.input_shape, session.labels) == ((1, SIDE, SIDE), ["0", "1", "2", "3"])
    assert (session.metadata["examples"], session.metadata["test_loss"]) == (TRAIN, result["loss"])


@pytest.mark.parametrize(("name", "size"), [("mlp", 52_650), ("cnn", 206_922)])
def test_a_recipe_has_its_size_and_is_known_by_its_names(name, size):
    model, _ = recipes.MODELS[name]((784,), 10, tercet.get_device("numpy"))
    assert sum(weight.size for weight in model.parameters().values()) == size
    assert recipes.model_with(model.state_dict()) == name


@pytest.mark.parametrize("model", ["mlp", "cnn"])
@pytest.mark.parametrize("out", ["out.safetensors", "out.npz"])
def test_it_learns_and_evaluate_agrees(command, model, out):
    trained = command(f"train {out} {DATA} --model {model} --optimizer adam --lr 0.01 --epochs 3")
    assert trained["acc"] > 0.95
    assert command(f"evaluate {out} --data data.npz") == {"loss": trained["loss"], "acc": trained["acc"]}
    assert sorted(os.listdir()) == ["data.npz", out]


def test_evaluate_gives_what_pytorch_does_from_the_npz(command, monkeypatch):
    torch = need("torch")
    command(f"train out.npz {DATA} --epochs 2")
    # Batches of 16, 16, 16 and 2, whose means must be weighted.
    monkeypatch.setattr("tercet.train.recipes.epochs._SCORED_VALUES", 16 * SIDE * SIDE)
    result = command("evaluate out.npz --data data.npz")
    with np.load("out.npz") as weights, np.load("data.npz") as data:
        assert list(weights) == [f"fc{layer}.{kind}" for layer in "123" for kind in ("weight", "bias")]
        x, y = torch.tensor(data["x_test"]).flatten(1) / 255, torch.tensor(data["y_test"])
        for layer in "123":
            x = x.relu() @ torch.tensor(weights[f"fc{layer}.weight"]).T + torch.tensor(weights[f"fc{layer}.bias"])
    assert result["loss"] == pytest.approx(torch.nn.functional.cross_entropy(x, y).item(), rel=1e-5)
    assert result["acc"] == pytest.approx((x.argmax(1) == y).double().mean().item())


def test_one_epoch_of_fashion_mnist(command):
    if not os.path.isdir(FASHION):
        missing("fashion-mnist", f"{FASHION} does not exist")
    assert command(f"train out.npz --data {FASHION} --optimizer adam --epochs 1")["acc"] > 0.78
    assert tercet.load("out.npz")["examples"] == 60_000


def test_the_seed_decides_the_weights(command):
    for name, seed in zip("abc", (1, 1, 2)):
        command(f"train {name}.npz {DATA} --epochs 1 --seed {seed}")
    assert bits("a.npz") == bits("b.npz") != bits("c.npz")


def test_a_terminal_gets_a_progress_bar(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    command(f"train {DATA} --epochs 1")
    assert f"] {STEPS}/{STEPS}" in command.log


def test_each_optimizer_has_its_own_rate():
    rates = {name: make([np.zeros(1, np.float32)]) for name, make in recipes.OPTIMIZERS.items()}
    assert all(type(optimizer).__name__.lower() == name for name, optimizer in rates.items())
    assert [optimizer.lr for optimizer in rates.values()] == [0.01, 1e-3, 1e-3, 0.01, 0.01, 1e-4]


@pytest.mark.parametrize("start", ["in.safetensors", "in.npz", "in.json", "out.npz"])
def test_in_gives_the_starting_weights(command, start):
    command(f"train {start} {DATA} --epochs 1")
    before = list(bits(start).values())
    command(f"train {start} out.npz {DATA} --epochs 1 --seed 1 --lr 0")
    assert list(bits("out.npz").values()) == before


def test_a_client_takes_float64_weights_with_classes_that_it_lacks(command):
    command(f"train shared.npz {DATA} --epochs 1")
    np.savez("in.npz", **{name: w.astype(np.float64) for name, w in tercet.read_weights("shared.npz").items()})
    write_data("data.npz", classes=CLASSES - 1)
    command(f"train in.npz out.npz {DATA} --epochs 1 --lr 0")
    assert bits("out.npz") == bits("shared.npz")


def test_the_environment_sets_the_split_and_flags_win(command, monkeypatch):
    for name, value in {"DATA_DIR": os.getcwd() + "/data.npz", "N_SPLITS": "3", "SPLIT": "1"}.items():
        monkeypatch.setenv(name, value)
    counts = []
    for split, flag in enumerate(["--split 0", "", "--split 2"]):
        command(f"train out.npz --batch-size 16 --epochs 2 {flag}")
        assert f"split {split}, epoch 2/2" in command.log
        counts.append(tercet.load("out.npz")["examples"])
    assert counts == [72, 64, 64]
    monkeypatch.setenv("DATA_DIR", "nowhere")
    monkeypatch.setenv("SPLIT", "two")
    assert "SPLIT: got 'two'" in command.error(f"train {DATA}")
    assert command(f"train {DATA} --splits 1 --split 0 --epochs 1")["loss"] > 0


def write_table(path, labels):
    x, y = images(TRAIN, 0)
    lines = [f"{labels[label]},{','.join(map(str, row))}" for row, label in zip(x.reshape(TRAIN, -1), y)]
    with open(path, "w") as file:
        print("kind," + ",".join(f"pixel{k}" for k in range(SIDE * SIDE)), *lines, sep="\n", file=file)


@pytest.mark.parametrize("out", ["out.safetensors", "out.npz"])
def test_a_file_remembers_its_labels_and_what_was_held_out(command, out):
    write_table("data.csv", ["ant", "bee", "cat", "dog"])
    trained = command(f"train {out} --data data.csv --label-column kind --holdout 0.04 --batch-size 16 --epochs 1")
    assert "4%" in command.log
    assert command(f"evaluate {out} --data data.csv")["loss"] == trained["loss"]
    write_table("data.csv", ["ant", "bee", "cat", "elk"])
    assert "'elk'" in command.error(f"evaluate {out} --data data.csv")


@pytest.mark.parametrize("start", ["in.safetensors", "in.npz"])
def test_training_from_a_file_reads_the_data_as_that_did(command, start):
    write_table("data.csv", ["ant", "bee", "cat", "dog"])
    command(f"train {start} --data data.csv --label-column kind --holdout 0.04 --epochs 1")
    for options, holdout, examples in (("", 0.04, 192), ("--holdout 0.5", 0.5, 100)):
        command(f"train {start} out.safetensors --data data.csv --epochs 1 {options}")
        metadata = tercet.load("out.safetensors")
        assert [metadata[name] for name in ("label_column", "holdout", "examples")] == ["kind", holdout, examples]


def write_measurements(path, header, order=(0, 1, 2)):
    x = np.random.default_rng(0).normal(size=(40, 3))
    rows = [f"{','.join(map(str, row[list(order)]))},{int(row[0] > 0)}" for row in x]
    with open(path, "w") as file:
        print(*([f"{header},label"] if header else []), *rows, sep="\n", file=file)


@pytest.mark.parametrize("out", ["out.safetensors", "out.npz"])
def test_feature_columns_are_matched_by_name_with_those_of_training(command, out):
    write_measurements("data.csv", "acid,sugar,salt")
    write_measurements("moved.csv", "Sugar,salt,acid", (1, 2, 0))
    write_measurements("renamed.csv", "acid,sugar,fat")
    write_measurements("bare.csv", "")
    loss = command(f"train {out} --data data.csv --epochs 1")["loss"]
    assert command(f"evaluate {out} --data moved.csv")["loss"] == loss
    assert command(f"evaluate {out} --data bare.csv")["loss"] == loss and "does not name its features" in command.log
    for name in ("data", "moved"):
        command(f"train {out} {name}.npz --data {name}.csv --epochs 1")
    assert bits("moved.npz") == bits("data.npz")
    tercet.average(["data.npz", "moved.npz"], "mean.npz")
    assert "missing: 'salt'; unexpected: 'fat'" in command.error("evaluate mean.npz --data renamed.csv")
    command("train other.npz --data moved.csv --epochs 1")
    assert "its features[0]: got 'Sugar', expected 'acid'" in command.error("average data.npz other.npz -o mean.npz")


def test_names_too_long_for_an_npz_file_must_keep_their_order(command):
    names = [letter * 30_000 for letter in "abc"]
    write_measurements("data.csv", ",".join(names))
    write_measurements("moved.csv", ",".join(names[::-1]), (2, 1, 0))
    assert (
        command("train out.npz --data data.csv --epochs 1")["loss"]
        == command("evaluate out.npz --data data.csv")["loss"]
    )
    assert "other feature columns" in command.error("evaluate out.npz --data moved.csv")


def test_every_row_of_a_file_can_be_scored(command):
    loss = command(f"train out.npz {DATA} --epochs 1")["loss"]
    with np.load("data.npz") as data:
        np.savez("new.npz", x=data["x_test"], y=data["y_test"])
    assert command("evaluate out.npz --data new.npz --holdout 1")["loss"] == loss and not command.log
    assert command("evaluate out.npz --data new.npz")["loss"] != loss


def test_data_on_another_scale_than_in_training_is_pointed_out(command):
    command(f"train out.npz {DATA} --epochs 1")
    x, y = images(20, 1)
    np.savez("new.npz", x=x + 0.5, y=y)
    command("evaluate out.npz --data new.npz")
    assert "trained on values divided by 255, and those of" in command.log


def save_archive(path, loss):
    model = nn.Sequential(nn.Linear(SIDE * SIDE, CLASSES)).initialize(0)
    tercet.TrainingSession(model, loss, tercet.optim.SGD(model.parameters())).save(path)


def test_an_archive_gives_the_network_and_its_weights(command):
    save_archive("own.safetensors", nn.CrossEntropyLoss())
    command(f"train same.npz {DATA} --model own.safetensors --epochs 1 --lr 0")
    assert bits("same.npz") == bits("own.safetensors")
    trained = command(f"train out.npz {DATA} --model own.safetensors --epochs 3 --lr 0.5")
    assert trained["acc"] > 0.95
    assert command("evaluate out.npz --data data.npz --model own.safetensors")["loss"] == trained["loss"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("train", "--data: got none"),
        ("train --data nowhere", "nowhere"),
        (f"train {DATA} --epochs 0", "--epochs: got 0"),
        (f"train {DATA} --batch-size -1", "--batch-size: got -1"),
        (f"train {DATA} --seed {2**64}", "--seed: got"),
        (f"train {DATA} --lr nan", "--lr: got nan"),
        (f"train {DATA} --holdout 20", "--holdout: got 20"),
        (f"train {DATA} --splits 2 --split 2", "--split: got 2, expected 0 to 1"),
        (f"train {DATA} --split 1", "--split: got 1, expected 0 to 0"),
        (f"train {DATA} --splits 2", "--split: got none"),
        (f"train {DATA} --splits 20 --split {STEPS}", "split 13 of 20 is empty"),
        (f"train {DATA} --model resnet", "--model: got 'resnet'"),
        (f"train {DATA} --model weights.npz", "describes no network"),
        (f"train {DATA} --model regression.safetensors", "expected a classifier"),
        (f"train {DATA} --device nothing", "nothing"),
        (f"train absent/out.npz {DATA}", "OUT: cannot write 'absent/out.npz'"),
        (f"train . {DATA}", "OUT: got '.'"),
        (f"train data.npz {DATA}", "which is the data"),
        (f"train absent.npz out.npz {DATA}", "absent.npz"),
        (f"train weights.npz out.npz {DATA} --model cnn", "does not fit"),
        (f"train out.npz {DATA} --lr 1e30", "the loss is"),
        ("train --data small.npz --model cnn", "at least 4 by 4"),
        ("evaluate data.npz --data data.npz", "does not fit"),
        ("evaluate own.safetensors --data small.npz", "got samples of shape (1, 3, 3)"),
        ("evaluate own.safetensors --data more.npz", "got 6 classes"),
        ("evaluate nan.npz --data data.npz --model own.safetensors", "got the loss nan"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(command, words, reason):
    save_archive("own.safetensors", nn.CrossEntropyLoss())
    save_archive("regression.safetensors", nn.MSELoss())
    np.savez("weights.npz", **(weights := tercet.read_weights("own.safetensors")))
    np.savez("nan.npz", **{name: weight * np.nan for name, weight in weights.items()})
    write_data("small.npz", classes=3, side=3)
    write_data("more.npz", classes=6)
    before = sorted(os.listdir())
    assert reason in command.error(words)
    assert sorted(os.listdir()) == before


def test_divergence_leaves_the_old_out(command):
    command(f"train out.safetensors {DATA} --epochs 1")
    shutil.copy("out.safetensors", "copy.safetensors")
    command.error(f"train out.safetensors {DATA} --lr 1e30")
    assert bits("out.safetensors") == bits("copy.safetensors")
