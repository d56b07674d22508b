import os

import numpy as np
import pytest

import tercet
from benchmarks.suites import tables as benchmark
from tercet.train.recipes import table
from tests.backends import need, slowly
from tests.cli.tables import KINDS, PRICES, QUICK, birds, by_hand, held_out, roles, write
from tests.cli.training import bits


@pytest.fixture(autouse=True)
def _birds(command):
    write("birds.csv", birds())


def kept(rows, mask):
    return [row for row, is_kept in zip(rows, mask) if is_kept]


@pytest.mark.parametrize("name", benchmark.SETS)
def test_it_is_within_three_points_of_a_standardised_linear_model(name, tmp_path):
    need("sklearn")
    ours, theirs = np.mean([benchmark.scores(name, split, tmp_path, "cpu") for split in range(4)], axis=0)
    assert ours > theirs - 0.03


def test_it_does_not_fit_the_noise_of_a_wide_table(command):
    x = np.random.default_rng(0).normal(size=(3000, 21))
    y = x[:, 0] + 1.5 * x[:, 20]
    for name, rows in (("train", slice(800)), ("test", slice(800, None))):
        write(
            f"{name}.csv",
            [
                {**{f"f{k}": a for k, a in enumerate(row[:20])}, "target": b}
                for row, b in zip(x[rows].tolist(), y[rows].tolist())
            ],
        )
    errors = x[800:, :20] @ np.linalg.lstsq(x[:800, :20], y[:800])[0] - y[800:]
    assert command("train --data train.csv")["r2"] > 1 - np.mean(errors**2) / y[800:].var() - 0.03


def test_weights_that_were_trained_on_a_row_number_keep_it(command):
    write("data.csv", [{"RowNumber": k % 30, "a": k / 7, "label": k % 2} for k in range(40)])
    for out, flags in (("with.json", "--number-columns RowNumber"), ("without.json", "")):
        loss = command(f"train {out} --data data.csv --epochs 1 {flags}")["loss"]
        assert command(f"evaluate {out} --data data.csv")["loss"] == loss


def test_it_learns_what_no_linear_model_can(command):
    x = np.random.default_rng(0).normal(size=(600, 2))
    write("xor.csv", [{"a": 1e-3 * a, "b": 1e6 + 50 * b, "label": a * b > 0} for a, b in x.tolist()])
    assert command("train --data xor.csv --model table")["acc"] > 0.9


@pytest.mark.parametrize("out", ["out.safetensors", "out.npz"])
def test_classes_are_scored_as_by_hand_and_evaluate_agrees(command, out):
    result, test = command(f"train {out} {KINDS}"), kept(birds(), held_out())
    assert "Training table" in command.log and list(result) == ["loss", "acc", "epoch_seconds"]
    scores, y = by_hand(out, test), [["auk", "gull", "tern"].index(row["kind"]) for row in test]
    loss = np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[range(len(y)), y])
    assert (result["loss"], result["acc"]) == (pytest.approx(loss, rel=1e-4), np.mean(scores.argmax(axis=1) == y))
    assert result["acc"] > 0.9
    assert command(f"evaluate {out} --data birds.csv") == {"loss": result["loss"], "acc": result["acc"]}
    assert "warning" not in command.log


def test_a_quantity_is_scored_as_by_hand_beside_the_mean(command):
    result, held = command(f"train out.npz {PRICES}"), held_out()
    y = np.array([row["price"] for row in birds()])
    loss = np.mean((by_hand("out.npz", kept(birds(), held)) - y[held]) ** 2)
    assert list(result) == ["loss", "r2", "epoch_seconds"] and result["r2"] > 0.98
    assert (result["loss"], result["r2"]) == pytest.approx((loss, 1 - loss / y[held].var()), rel=1e-4)
    guess = 1 - np.mean((y[held] - y[~held].mean()) ** 2) / y[held].var()
    assert f"guessing the mean, {y[~held].mean():.6g}, has r2 {guess:.4f}" in command.log
    assert command("evaluate out.npz --data birds.csv") == {"loss": result["loss"], "r2": result["r2"]}
    write("one.csv", birds(1))
    assert command("evaluate out.npz --data one.csv --holdout 1")["r2"] is None


def test_each_role_is_said_once_and_so_is_the_baseline(command):
    command(f"train {KINDS} {QUICK}")
    lines = command.log.splitlines()
    expected = {"kind": "label", "mass": "numbers", "island": "categories", "id": "looks like an id"}
    for name, role in (expected | {"remark": "free text", "price": "as asked"}).items():
        [line] = [line for line in lines if f"'{name}'" in line]
        assert role in line
    kinds, held = np.array([row["kind"] for row in birds()]), held_out()
    commonest = max(sorted(set(kinds)), key=list(kinds[~held]).count)
    assert f"class, '{commonest}', is right for {np.mean(kinds[held] == commonest):.2%}" in command.log


def test_nothing_is_fitted_on_the_held_out_rows(command):
    command(f"train a.npz {PRICES} {QUICK}")
    rows, held = birds(), held_out()
    depths = [row["depth"] for row in kept(rows, ~held)]
    assert [roles("a.npz")["depth"][key] for key in ("mean", "scale")] == pytest.approx(
        [np.mean(depths), np.std(depths)]
    )
    for row in kept(rows, held):
        row |= {"mass": 9e6, "depth": "", "island": "Mars", "remark": "same", "price": 1}
    write("birds.csv", rows)
    command(f"train b.npz {PRICES} {QUICK}")
    assert bits("a.npz") == bits("b.npz") and roles("a.npz") == roles("b.npz")


def test_a_file_that_mlp_takes_keeps_mlp_and_gets_a_hint(command):
    write("plain.csv", birds(), ["depth", "price", "kind"])
    plain = command("train a.npz --data plain.csv --epochs 1")
    assert command.log.count("--model table") == 1 and "Training mlp" in command.log and "Baseline" in command.log
    assert command("train --data plain.csv --epochs 1 --model mlp")["loss"] == plain["loss"]
    assert "--model table" not in command.log
    command("train --data plain.csv --epochs 1 --category-columns price")
    assert "Training table" in command.log
    assert "'SI2'" in command.error("train --data birds.csv --label-column kind --model mlp")


def test_dropping_the_columns_that_mlp_refuses_does_not_change_the_model(command):
    line = "--data birds.csv --label-column kind --drop-columns mass,island --drop-columns remark --epochs 1"
    command(f"train {line}")
    assert "Training table" in command.log
    loss = command(f"train out.npz {line} --model mlp")["loss"]
    assert tercet.load("out.npz")["features"] == ["depth", "price"]
    assert command("evaluate out.npz --data birds.csv")["loss"] == loss


def test_columns_may_move_and_flags_override_the_recipe(command):
    loss = command(f"train out.safetensors --data birds.csv --label-column -1 {QUICK} --optimizer sgd --lr 0.05")[
        "loss"
    ]
    assert "with sgd at rate 0.05" in command.log and "epoch 3/3" in command.log
    write("moved.csv", birds(), ["price", "kind", "island", "extra", "depth", "mass"], delimiter="\t")
    assert command("evaluate out.safetensors --data moved.csv")["loss"] == loss


def test_a_test_file_is_encoded_as_the_training_file_and_one_without_labels_is_not_used(command):
    write("train.csv", birds())
    write("test.csv", test := birds(20, seed=1), ["price", "kind", "island", "depth", "mass"])
    result = command(f"train out.npz --data train.csv --label-column price {QUICK}")
    errors = by_hand("out.npz", test) - [row["price"] for row in test]
    assert result["loss"] == pytest.approx(np.mean(errors**2), rel=1e-4) and "150 examples" in command.log
    write("test.csv", test, ["kind", "island", "depth", "mass"])
    command(f"train --data train.csv --label-column price {QUICK}")
    assert "has no labels" in command.log and "120 examples" in command.log


@pytest.mark.parametrize(
    ("device", "data"),
    [("pocl", PRICES), ("cuda", KINDS), slowly("pocl", KINDS)],
    indirect=["device"],
)
def test_a_run_is_stopped_moved_and_extended_to_the_same_bits(command, interrupt, name_of, device, data):
    line = f"{data} --model table --reproducible"
    expected = command(f"train whole.safetensors {line} --epochs 4")
    interrupt(f"train out.safetensors {line} --epochs 2", 3)
    command(f"train out.safetensors --resume --device {name_of(device)}")
    result = command(f"train out.safetensors --resume --epochs 4 --device {name_of(device)}")
    assert {**result, "epoch_seconds": 0} == {**expected, "epoch_seconds": 0}
    answers = [tercet.predict("out.safetensors", "birds.csv", device=each) for each in (device, "cpu")]
    for field in ("prediction", "probability"):
        np.testing.assert_array_equal(*(getattr(each, field) for each in answers))


def test_clients_keep_the_shared_encoding_and_their_average_predicts(command):
    command(f"train shared.npz {PRICES} {QUICK}")
    for seed in (1, 2):
        write("own.csv", birds(60, seed), list(birds(1)[0])[:: 1 if seed == 1 else -1])
        command(f"train shared.npz {seed}.npz --data own.csv --epochs 2")
        assert (
            f"the mean, {np.mean([row['price'] for row in kept(birds(60, seed), ~held_out(60))]):.6g}," in command.log
        )
        assert roles(f"{seed}.npz") == roles("shared.npz")
    tercet.average(["1.npz", "2.npz"], "mean.npz")
    np.testing.assert_allclose(tercet.predict("mean.npz", "birds.csv").prediction, by_hand("mean.npz", birds()), 1e-5)
    assert command("evaluate mean.npz --data birds.csv")["r2"] > 0.5
    command(f"train alone.npz --data own.csv --label-column price {QUICK}")
    assert "table_encoding" in command.error("average 1.npz alone.npz -o mean.npz")


@pytest.mark.parametrize(("rows", "batch", "epochs"), [(80, 32, 500), (8000, 64, 20), (800_000, 1024, 20)])
def test_the_schedule_follows_the_rows(rows, batch, epochs):
    assert (table.batch_size(rows), table.epochs(rows, batch)) == (batch, epochs)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (f"train out.json {PRICES}", "could not hold how the table's columns"),
        ("train --data data.npz --model table", "expected a CSV file"),
        ("train --data data.npz --drop-columns a", "expected a CSV file"),
        (f"train {PRICES} --drop-columns colour", "--drop-columns: got 'colour', expected one of"),
        (f"train {PRICES} --drop-columns price", "which is the label column"),
        (f"train {PRICES} --drop-columns mass --number-columns 2", "two roles for column 2"),
        (f"train {PRICES} --drop-columns mass,depth,island,kind", "nothing beside them to train on"),
        (f"train {KINDS} --number-columns kind", "got no number in column 6"),
        (f"train {PRICES} --header 0", "--header: got '0'"),
        (f"train {PRICES} --header 999", "got line 999"),
        (f"train {PRICES} --decimal dot", "--decimal: got 'dot'"),
        (f"train {PRICES} --decimal comma", "expected a number with a decimal comma"),
        ("train --data birds.csv", "the labels could be in"),
        (f"train table.npz out.npz {PRICES} --drop-columns mass", "another role for column 2"),
        ("evaluate table.npz --data birds.csv --model mlp", "holds a table model"),
        ("evaluate table.npz --data unlabelled.csv", "got no label column 'price'"),
        ("evaluate bare.npz --data birds.csv", "no record of how a table's columns"),
        ("predict bare.safetensors --data birds.csv", "no record of how a table's columns"),
        ("predict damaged.npz --data birds.csv", "damaged.npz: its metadata's 'table_encoding' is damaged"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(command, words, reason):
    command(f"train table.safetensors {PRICES} --epochs 1")
    weights, metadata = tercet.read_weights("table.safetensors"), tercet.load("table.safetensors")
    tercet.save("table.npz", weights, metadata=metadata)
    tercet.save("bare.npz", weights)
    assert command.status("convert table.safetensors bare.safetensors --drop metadata") == 0
    metadata["table_encoding"]["columns"][0]["scale"] = 0.0
    tercet.save("damaged.npz", weights, metadata=metadata)
    write("unlabelled.csv", birds(), ["mass", "depth", "island", "kind"])
    before = sorted(os.listdir())
    assert reason in command.error(words)
    assert sorted(os.listdir()) == before
