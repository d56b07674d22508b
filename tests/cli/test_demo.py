import re
import subprocess
import sys

import numpy as np
import pytest

import tercet
from tercet import cli
from tercet.cli import demo
from tests.backends import open_backend

ROW = re.compile(r"^(\S+) .* ([\d.]+)%  ([0-9a-f]{16}) +(yes|no)$", re.MULTILINE)


def test_every_usable_device_learns_and_exact_ones_agree():
    open_backend("cpu")
    open_backend("pocl")
    done = subprocess.run([sys.executable, "-m", "tercet", "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = ROW.findall(done.stdout)
    assert {"cpu", "numpy", "opencl:0"} <= {name for name, *_ in rows}
    assert all(float(accuracy) > 95 for _, accuracy, _, _ in rows)
    checksums = [checksum for _, _, checksum, exact in rows if exact == "yes"]
    assert len(checksums) >= 2 and len(set(checksums)) == 1


def test_the_checksum_follows_the_weights(monkeypatch):
    checksums = []
    for steps in (2, 2, 3):
        monkeypatch.setattr(demo, "_STEPS", steps)
        checksums.append(demo.train(tercet.get_device("numpy")).checksum)
    assert checksums[0] == checksums[1] != checksums[2]


def test_the_gradients_match_finite_differences():
    generator = np.random.default_rng(0)
    weights = [generator.normal(size=shape) for shape in [(2, 5), 5, (5, 4), 4, (4, 3), 3]]
    direction = [generator.normal(size=weight.shape) for weight in weights]
    points, labels = demo._spirals(generator, 20)

    def loss(distance):
        logits = demo._forward([w + distance * d for w, d in zip(weights, direction)], points)[-1]
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(20), labels])

    slope = sum(np.vdot(g, d) for g, d in zip(demo._gradients(weights, points, labels), direction))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


@pytest.fixture
def two_exact_devices(monkeypatch):
    cpu = open_backend("cpu")
    monkeypatch.setattr(demo, "survey_backends", lambda: [("first", cpu), ("second", cpu)])


@pytest.mark.usefixtures("two_exact_devices")
def test_exact_devices_that_differ_are_a_failure(monkeypatch, capsys):
    checksums = iter("01")
    monkeypatch.setattr(demo, "train", lambda _: demo.Outcome(0, 0, 1, next(checksums) * 16))
    assert cli.main(["demo"]) == 1
    assert "different weights" in capsys.readouterr().err


@pytest.mark.usefixtures("two_exact_devices")
def test_a_failing_device_does_not_stop_the_others(monkeypatch, capsys):
    outcomes = [demo.Outcome(0, 0, 1, "0" * 16), None]

    def train(_):
        if (outcome := outcomes.pop()) is None:
            raise tercet.DeviceError("the driver gave up")
        return outcome

    monkeypatch.setattr(demo, "train", train)
    assert cli.main(["demo"]) == 1
    out, err = capsys.readouterr()
    assert len(ROW.findall(out)) == 1 and "the driver gave up" in err
