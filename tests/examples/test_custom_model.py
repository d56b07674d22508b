import importlib
import re
import subprocess
import sys

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.formats import Dataset
from tests.arrays import assert_close, normal
from tests.backends import missing, on, open_backend
from tests.examples.test_numpy_mlp import FASHION_MNIST
from tests.project.checkout import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("custom_model")


def run_example(*arguments):
    command = [sys.executable, ROOT / "examples/custom_model.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@on("cpu")
def test_it_reaches_86_percent_on_fashion_mnist(device):
    if not FASHION_MNIST.is_dir():
        missing("fashion-mnist", "install Debian's dataset-fashion-mnist")
    done = run_example(FASHION_MNIST, "--device", str(device))
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"test accuracy ([\d.]+)%", done.stdout)[-1]) >= 86


@on("numpy", "opencl-gpu", "cuda", slow=["rusticl"])
def test_another_device_learns_what_the_cpu_does(device, example, capsys):
    labels = np.arange(70) % 3
    x = normal(0, (70, 20)) + np.eye(20, dtype="float32")[labels]
    data = Dataset(x, labels, x, labels, 1.0, ("0", "1", "2"), 0.0)

    def losses(place):
        example.train(data, tercet.get_device(place, reproducible=True), 3, 32, 0.01, 0)
        return [float(text) for text in re.findall(r"loss (\S+),", capsys.readouterr().out)]

    found = losses(device)
    assert found[-1] < found[0] / 2
    assert_close(found, losses(open_backend("cpu")), atol=0 if device.info.exact else 1e-4)


def test_the_gradients_are_the_losss(example):
    network = example.Network((6, 5, 4, 3), 0, tercet.get_device("numpy"))
    x, targets = Matrix(normal(1, (7, 6)), device="numpy"), Matrix(np.eye(3)[np.arange(7) % 3], "float32", "numpy")
    for seed, parameter in enumerate([*network.weights, *network.biases]):
        network.backward(x, targets)
        step = 0.003 * normal(seed, parameter.shape)
        predicted, losses = (parameter.grad * step).sum().item(), []
        for factor in (1, -2):
            parameter += factor * step
            losses.append(network.backward(x, targets).item() / 7)
        assert_close((losses[0] - losses[1]) / 2, predicted, rtol=1e-2)


def test_bad_input_gives_a_message_and_no_traceback(tmp_path):
    done = run_example(tmp_path, "--device", "numpy")
    assert done.returncode != 0
    assert "found no data" in done.stderr and "Traceback" not in done.stderr
