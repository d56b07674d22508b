import re
import subprocess
import sys

import pytest

import tercet
from tests.backends import missing, on
from tests.cli.training import TRAIN, write_data
from tests.examples.test_numpy_mlp import FASHION_MNIST
from tests.project.checkout import ROOT


def run_example(*arguments):
    command = [sys.executable, ROOT / "examples/federated.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@on("cpu")
def test_accuracy_rises_over_three_rounds_of_two_clients_on_fashion_mnist(device):
    if not FASHION_MNIST.is_dir():
        missing("fashion-mnist", "install Debian's dataset-fashion-mnist")
    done = run_example(FASHION_MNIST, "--device", str(device))
    assert done.returncode == 0, done.stderr
    first, second, third = map(float, re.findall(r"test accuracy ([\d.]+)%", done.stdout))
    assert first < second < third and third > 65
    assert re.findall(r"--splits 2 --split (\d)", done.stderr) == ["0", "1"] * 3


def test_the_kept_average_counts_every_example_once(tmp_path):
    write_data(data := tmp_path / "data.npz")
    done = run_example(data, "--device", "numpy", "--rounds", "1", "--clients", "3", "--keep", tmp_path / "new folder")
    assert done.returncode == 0, done.stderr
    assert tercet.load(tmp_path / "new folder/round1.npz")["examples"] == TRAIN


def test_bad_input_gives_a_message_and_no_traceback(tmp_path):
    done = run_example(tmp_path, "--device", "numpy")
    assert done.returncode == 1 and not done.stdout
    assert "found no data" in done.stderr and "Traceback" not in done.stderr
