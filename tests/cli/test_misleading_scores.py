"""What `tercet evaluate` says when its score cannot be trusted, and that it says nothing otherwise."""

import numpy as np
import pytest

import tercet
from tests.cli.tables import write
from tests.formats.test_idx import write_set

each_model = pytest.mark.parametrize("model", ["mlp", "table"])


def measurements(count=100, seed=0, mean=(0, 0, 0), scale=(1, 1, 1)):
    random = np.random.default_rng(seed)
    x = random.normal(mean, scale, (count, 3)).round(5)
    return [dict(zip("abc", row), label=int(random.integers(2))) for row in x.tolist()]


@each_model
def test_scoring_rows_that_were_trained_on(command, model):
    write("data.csv", rows := measurements())
    write("sorted.csv", sorted(rows, key=lambda row: row["a"]), ["label", "c", "b", "a"])
    write("fresh.csv", measurements(seed=1))
    command(f"train out.npz --data data.csv --model {model} --epochs 1")
    for words, warning in {
        "sorted.csv": "in another order",
        "data.csv --holdout 0.3": "of which 20 rows were held out",
        "data.csv --holdout 1": "of which 20 rows were held out",
        "data.csv": None,
        "data.csv --holdout 0.1": None,
        "fresh.csv": None,
    }.items():
        command(f"evaluate out.npz --data {words}")
        assert warning in command.log if warning else "warning" not in command.log
    assert "--holdout 1 scores every row" in command.log


def test_the_training_file_of_a_pair_is_recognised_too(command):
    write("train.csv", rows := measurements())
    write("test.csv", measurements(seed=1))
    write("sorted.csv", rows[::-1])
    command("train out.npz --data train.csv --epochs 1")
    for data in ("train.csv", "sorted.csv"):
        command(f"evaluate out.npz --data {data}")
        assert ("warning" in command.log) == (data == "sorted.csv")


RAW = {"mean": (5.8, 3.0, 750), "scale": (0.8, 0.4, 300)}
GRAMS = {"mean": (5.8, 3.0, 750_000), "scale": (0.8, 0.4, 300_000)}


@each_model
@pytest.mark.parametrize(
    ("first", "later"), [({}, RAW), (RAW, {}), (RAW, GRAMS), (GRAMS, RAW), (RAW, RAW | {"mean": (58, 3.0, 750)})]
)
def test_data_on_another_scale(command, model, first, later):
    write("data.csv", measurements(**first))
    write("alike.csv", measurements(seed=1, **first))
    write("other.csv", measurements(seed=1, **later))
    command(f"train out.npz --data data.csv --model {model} --epochs 1 --lr 0")
    for name in ("evaluate", "predict"):
        for data in ("alike", "other"):
            assert command.status(f"{name} out.npz --data {data}.csv") == 0
            assert ("check that both are on one scale" in command.log) == (data == "other")


def test_raw_images_after_standardised_ones(command):
    x, y = np.random.default_rng(0).normal(size=(40, 12, 12)), np.arange(40) % 2
    np.savez("data.npz", x=x, y=y)
    np.savez("raw.npz", x=100 + 30 * x, y=y)
    command("train out.npz --data data.npz --epochs 1")
    command("evaluate out.npz --data raw.npz")
    assert "check that both are on one scale" in command.log


def test_a_folder_with_only_a_test_set_is_scored_and_not_trained_on(command, tmp_path):
    write_set(folder := tmp_path / "set")
    loss = command("train out.npz --data set --epochs 1")["loss"]
    for path in folder.glob("train*"):
        path.unlink()
    assert command("evaluate out.npz --data set")["loss"] == loss
    assert "found no IDX file for train-images" in command.error("train out.npz out.npz --data set")


def test_an_npz_file_leaves_out_the_summary_before_it_refuses_a_model(command):
    names = [f"{k:060}" for k in range(1000)]
    write(
        "data.csv",
        [
            {"a": k / 7, "b": k % 5, **dict.fromkeys(range(900)), "label": f"x{name}"}
            for k, name in enumerate(names * 2)
        ],
    )
    command("train out.npz --data data.csv --epochs 1")
    metadata = tercet.load("out.npz")
    assert len(metadata["labels"]) == 1000 and "csv_layout" not in metadata
