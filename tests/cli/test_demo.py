import os
import re
import subprocess
import sys

import pytest

import tercet
from tercet import cli
from tercet.cli import demo
from tests.backends import open_backend

ROW = re.compile(r"^(\S+) .* ([\d.]+)%  ([0-9a-f]{16}) +(yes|no)$", re.MULTILINE)


def test_every_usable_device_learns_and_exact_ones_agree():
    open_backend("cpu")
    open_backend("pocl")
    # A second OpenCL driver would build every kernel once more.
    environment = os.environ | {"RUSTICL_ENABLE": ""}
    done = subprocess.run([sys.executable, "-m", "tercet", "demo"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = ROW.findall(done.stdout)
    assert {"cpu", "numpy", "opencl:0"} <= {name for name, *_ in rows}
    assert all(float(accuracy) > 95 for _, accuracy, _, _ in rows)
    checksums = [checksum for _, _, checksum, exact in rows if exact == "yes"]
    assert len(checksums) >= 2 and len(set(checksums)) == 1


def test_the_checksum_follows_the_weights(monkeypatch):
    checksums = []
    for epochs in (1, 1, 2):
        monkeypatch.setattr(demo, "_EPOCHS", epochs)
        checksums.append(demo.train(open_backend("cpu")).checksum)
    assert checksums[0] == checksums[1] != checksums[2]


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
