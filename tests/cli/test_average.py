import os
from pathlib import Path

import numpy as np
import pytest

import tercet
from tercet import nn
from tests.arrays import assert_same_bits
from tests.cli.training import CLASSES, DATA, SIDE, TRAIN


def write(path, value, **metadata):
    tercet.save(path, {"w": np.float32([value])}, metadata=metadata)


def averaged(command, line):
    assert command.status(f"average {line} -o out.npz") == 0, command.log
    assert not command.out
    return tercet.read_weights("out.npz")["w"]


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_clients_are_weighted_by_what_they_trained_on_and_the_next_round_starts_from_them(command, suffix):
    clients, out = [f"{k}.{suffix}" for k in range(2)], f"out.{suffix}"
    for k, path in enumerate(clients):
        command(f"train {path} {DATA} --epochs 1 --lr 0.1 --splits 2 --split {k}")
    assert command.status(f"average {' '.join(clients)} -o {out}") == 0
    assert "weighted by their 200 examples" in command.log
    assert ("optimizer state is not averaged" in command.log) == (suffix == "safetensors")
    first, second = map(tercet.read_weights, clients)
    for name, array in tercet.read_weights(out).items():
        assert_same_bits(array, ((104 * first[name].astype("f8") + 96 * second[name].astype("f8")) / 200).astype("f4"))
    of_data = {"labels": list("0123"), "label_column": None, "holdout": 0.2, "divisor": 255.0}
    assert tercet.load(out) == {"examples": TRAIN, **of_data}
    score = command(f"evaluate {out} --data data.npz")
    assert command(f"train {out} next.{suffix} {DATA} --epochs 1 --lr 0")["loss"] == score["loss"]
    assert "is no checkpoint of `tercet train`" in command.error(f"train {out} new.safetensors {DATA} --resume")


def test_a_network_of_ones_own_goes_through_a_round(command):
    layers = nn.Flatten(), nn.Linear(SIDE * SIDE, 9), nn.BatchNorm(9), nn.Tanh(), nn.Linear(9, CLASSES)
    model = nn.Sequential(*layers).initialize(0)
    with tercet.TrainingSession(model, nn.CrossEntropyLoss(), tercet.optim.SGD(model.parameters())) as session:
        session.save("own")
    for k in range(2):
        command(f"train own {k} {DATA} --epochs 3 --lr 0.1 --splits 2 --split {k}")
    assert command.status("average 0 1 -o out") == 0
    os.unlink("own")
    score = command("evaluate out --data data.npz")
    assert score["acc"] > 0.9
    assert command(f"train out next {DATA} --epochs 3 --lr 0.1")["loss"] < score["loss"]


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_evaluate_reads_a_table_as_the_clients_did(command, suffix):
    rows = (f"{n % 7},{('cat', 'dog')[n % 2]},{n % 2 + n / 100},{n % 3}" for n in range(60))
    Path("table.csv").write_text("\n".join(["a,kind,b,label", *rows]))
    options = "--data table.csv --label-column kind --holdout 0.5"
    for k in range(2):
        command(f"train {k}.{suffix} {options} --epochs 1 --batch-size 8 --splits 2 --split {k}")
    assert command.status(f"average 0.{suffix} 1.{suffix} -o out.{suffix}") == 0
    assert tercet.load(f"out.{suffix}")["labels"] == ["cat", "dog"]
    assert command(f"evaluate out.{suffix} --data table.csv") == command(f"evaluate out.{suffix} {options}")


def test_json_output_can_be_evaluated(command):
    score = command(f"train a.npz {DATA} --epochs 1")
    assert command.status("average a.npz -o out.json") == 0
    assert command("evaluate out.json --data data.npz")["loss"] == score["loss"]


def test_it_says_how_the_files_were_weighted(command):
    write("a", 0, examples=1), write("b", 8, examples=3), write("c", 2)
    assert averaged(command, "a b") == 6 and "by their 4 examples" in command.log
    assert averaged(command, "a b --plain") == 4 and command.log.endswith("weighted equally\n")
    assert averaged(command, "a c --weights 0.75,0.25") == 0.5 and "as given" in command.log
    assert averaged(command, "c") == 2 and "none has a count" in command.log
    assert "--weights or --plain" in command.error("average a c -o out.npz")


def test_it_notes_a_repeated_file_and_an_out_that_was_read(command):
    write("a", 3), write("out.npz", 0)
    assert averaged(command, "a ./a out.npz") == 2
    assert "was given 2 times" in command.log and "'out.npz' was one of the files" in command.log


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a nan -o out", "nan: 'w' has nan at [0]"),
        ("a data.npz -o out", "data.npz: it does not match a; missing: 'w'"),
        ("a absent -o out", "No such file or directory: 'absent'"),
        ("a . -o out", "Is a directory: '.'"),
        ("a -o absent/out", "No such file or directory: 'absent/out'"),
        ("a -o .", "Is a directory: '.'"),
        ("a --output=", "OUT: got ''"),
        ("a a -o out --weights 1", "--weights: got 1 for 2 file(s)"),
        ("a a -o out --weights 1;2", "--weights: got '1;2'"),
        ("a a -o out --weights 1,-2", "--weights: got -2.0"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(command, line, cause):
    write("a", 1), write("nan", np.nan)
    assert cause in command.error(f"average {line}")
    assert sorted(os.listdir()) == ["a", "data.npz", "nan"]
