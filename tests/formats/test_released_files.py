"""Files that Tercet once wrote, which every later release must open. Never write them again, or change a digest.

The bits of a continued run are those that the release gave on an exact device. The numpy device's products go to
whichever BLAS kernel suits the processor, so it is only held close to them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tercet
from tests.backends import on, open_backend
from tests.formats import archives
from tests.formats.runs import METADATA, MODES, RELEASED, Run, values
from tests.formats.samples import assert_same_weights

#: Of the run as it was saved, and three steps later.
VERSION_1 = {
    "float64": ("bf9ac73d41887ffb", "bad58ffd4b109ad2"),
    "float32": ("49f27d3a4f838fbc", "4b06b561892fddcd"),
    "float16-master": ("a9e224d98d437161", "c1849b7f48006ebb"),
    "float16-stochastic": ("9d8e90b86d4406ab", "69a465a74f94fdba"),
    "float16-nearest": ("c8766083aaaff86b", "db4b6fba8c3b871a"),
    "bfloat16-master": ("697ecaf864c8c15b", "cb000a06876ff635"),
    "bfloat16-stochastic": ("5fb6061cc985e4cd", "068ec64715a6508e"),
    "bfloat16-nearest": ("ff8f6e108c7767dd", "ab30a71a8292bd0d"),
    "bfloat16-state": ("8b65ab549b1ccdf8", "1c40b80d4173b55f"),
    "int8-state": ("97d94663e79ad1df", "8d7df184075cd126"),
}
WEIGHTS = {
    "conv.weight": values(0, (2, 3, 4, 5), "float32"),
    "complex64": values(1, (4,), "float32").view("complex64"),
    "complex128": values(2, (2, 4), "float64").view("complex128"),
    "count": np.array(2**40),
    "empty": np.zeros((0, 3), bool),
}


@pytest.mark.parametrize("mode", MODES)
@on("cpu", "numpy")
def test_a_version_1_checkpoint_opens_whole_and_continues_with_known_bits(mode, device):
    """An optimizer has no product, so here the numpy device gives the exact ones' bits."""
    run = Run(mode, device, blank=True).load(RELEASED / "v1" / f"{mode}.safetensors")
    assert (run.digest(), run.train(3).digest()) == VERSION_1[mode]


@pytest.mark.parametrize("name", ["weights.npz", "nhwc.safetensors"])
def test_version_1_weights_open_whole(name):
    assert_same_weights(tercet.read_weights(RELEASED / "v1" / name), WEIGHTS)
    assert tercet.load(RELEASED / "v1" / name) == METADATA


#: Of the weights as they were saved.
SAVED_1 = {
    "average.npz": "5f238661aed10798",
    "average.safetensors": "5f238661aed10798",
    "layers.json": "34f3d5fd03ec7fa9",
    "layers.safetensors": "acfce3a66c9f1494",
    "regression.safetensors": "6ee2d07edf2b791b",
    "train.npz": "ee174905020f5d64",
    "train.safetensors": "4316a558113295e8",
}


@pytest.mark.parametrize("name", SAVED_1)
def test_version_1_archives_and_averages_give_their_weights(name):
    assert archives.digest(tercet.read_weights(RELEASED / "v1" / name)) == SAVED_1[name]


def continued(name, device):
    session = tercet.TrainingSession.open(RELEASED / "v1" / f"{name}.safetensors", device=device)
    session.run([archives.BATCHES[name]] * 3)
    return session


@pytest.mark.parametrize(("name", "later"), [("layers", "bef45b805871b72e"), ("regression", "a91633e1ed1ea7ac")])
def test_a_version_1_archive_opens_as_a_session_and_continues_with_known_bits(name, later):
    session = continued(name, open_backend("cpu"))
    assert archives.digest(session.model.state_dict()) == later
    (scaler := tercet.optim.LossScaler()).load_state_dict(session.metadata["scaler"])
    assert scaler.scale == 512


@pytest.mark.parametrize("name", archives.BATCHES)
def test_a_version_1_archive_continues_on_the_numpy_device(name):
    exact, other = (continued(name, open_backend(device)) for device in ("cpu", "numpy"))
    x, _ = archives.BATCHES[name]
    # Outputs and not weights: a bias before BatchNorm has only rounding noise for a gradient, which Adam magnifies.
    np.testing.assert_allclose(other.model(x).numpy(), exact.model(x).numpy(), rtol=1e-4, atol=1e-6)


def test_a_version_1_gocunets_file_loads_into_its_network():
    with pytest.warns(UserWarning, match="running statistics"):
        tercet.load(RELEASED / "v1" / "layers.json", model := archives.every_layer(1))
    assert archives.digest(model.state_dict()) == archives.digest(archives.every_layer(0).state_dict())


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The files' data, in another order of columns."""
    open_backend("cpu")
    monkeypatch.chdir(tmp_path)
    for name in ("N_SPLITS", "SPLIT"):
        monkeypatch.delenv(name, raising=False)
    for name in SAVED_1:
        (tmp_path / name).write_bytes((RELEASED / "v1" / name).read_bytes())
    archives.write_table((2, 0, 1))


def test_a_version_1_run_of_the_command_resumes_to_known_bits(table):
    archives.command(f"train train.safetensors numpy.safetensors --resume --epochs 2 {archives.DATA} --device numpy")
    archives.command(f"train train.safetensors --resume --epochs 2 {archives.DATA}")
    weights = tercet.read_weights("train.safetensors")
    assert archives.digest(weights) == "2424f0faf9f5f557"
    for name, array in tercet.read_weights("numpy.safetensors").items():
        np.testing.assert_allclose(array, weights[name], rtol=1e-5, atol=1e-7)


def test_version_1_clients_average_to_the_released_bits(table):
    tercet.average(["train.safetensors", "train.npz"], "out.npz")
    assert archives.digest(tercet.read_weights("out.npz")) == SAVED_1["average.npz"]


@pytest.mark.parametrize("name", ["average.safetensors", "average.npz"])
def test_a_version_1_average_knows_its_data_and_its_count(name, table, capsys):
    archives.command(f"evaluate {name} {archives.DATA} --json")
    assert json.loads(capsys.readouterr().out)["loss"] == 0.7586640119552612
    assert tercet.load(name)["examples"] == 21


#: Of the weights, and of their predictions.
TABLES_1 = {
    "table.safetensors": ("644493a73c54ed8d", "b6ebbaa7fbbe25ba"),
    "table.npz": ("a2d71fe501791ded", "7ace9e66971041c0"),
    "columns.npz": ("669c24c9a3b83b58", "56e0d44a154630d6"),
}


@pytest.mark.parametrize("name", TABLES_1)
def test_a_version_1_table_predicts_known_bits_and_knows_its_training_file(name, table, capsys):
    path = RELEASED / "v1" / name
    archives.write_mixed_table()
    assert (archives.digest(tercet.read_weights(path)), archives.answers(path)) == TABLES_1[name]
    shutil.copy(path, name)
    capsys.readouterr()
    archives.command(f"evaluate {name} --data mixed.csv --device cpu --json")
    out, log = capsys.readouterr()
    assert json.loads(out)["loss"] == tercet.load(path)["test_loss"] and "trained on" not in log
    archives.write_mixed_table(order=-1)
    archives.command(f"evaluate {name} --data mixed.csv --device cpu")
    assert "in another order" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="on one scale"):
        tercet.predict(
            path,
            {
                "size": [1e4],
                "town": ["Ulm"],
                "code": [1e4 * (name != "table.safetensors")],
                "price": [1e4],
                "kind": ["b"],
            },
        )


def test_a_version_1_table_resumes_to_known_bits(table):
    shutil.copy(RELEASED / "v1" / "table.safetensors", "table.safetensors")
    archives.write_mixed_table()
    archives.command("train table.safetensors --resume --epochs 8 --data mixed.csv --device cpu")
    assert archives.digest(tercet.read_weights("table.safetensors")) == "13a1c330d81c9428"


@pytest.mark.parametrize("name", ["train.safetensors", "average.npz"])
def test_a_file_from_before_predictions_predicts_what_evaluate_scores(name, table, capsys):
    archives.command(f"evaluate {name} {archives.DATA} --holdout 1 --json")
    kinds = [line.rpartition(",")[2] for line in Path("data.csv").read_text().splitlines()[1:]]
    assert np.mean(tercet.predict(name, "data.csv").prediction == kinds) == json.loads(capsys.readouterr().out)["acc"]
