import os
import re
import subprocess
import sys

import pytest

import tercet
from tercet import cli
from tercet.cli import demo
from tercet.conformance import runs
from tests.backends import open_backend

ROW = re.compile(r"^(\S+) +(custom|mlp|cnn) .* ([\d.]+)%  ([0-9a-f]{16})  ([0-9a-f]{16})  (.+)$", re.MULTILINE)


def test_every_usable_device_learns_and_exact_ones_have_the_expected_checksums():
    open_backend("cpu")
    pocl = str(open_backend("pocl"))
    # A second OpenCL driver would build every kernel once more.
    environment = os.environ | {"RUSTICL_ENABLE": ""}
    done = subprocess.run([sys.executable, "-m", "tercet", "demo"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = {(name, model): rest for name, model, *rest in ROW.findall(done.stdout)}
    for run in (*runs.RUNS, runs.NUMPY_RUN):
        for name in ("cpu", pocl):
            assert rows[name, run.model][1:] == [run.checksum, run.checksum, "same"]
        _, checksum, expected, verdict = rows["numpy", run.model]
        # Whether NumPy's products happen to give the same bits depends on the processor.
        assert (expected, verdict) == (run.checksum, "same" if checksum == expected else "other (not exact)")
    assert all(
        float(accuracy) > {"custom": 95, "mlp": 95, "cnn": 75}[model] for (_, model), (accuracy, *_) in rows.items()
    )


def test_only_an_exact_device_with_other_weights_is_a_failure(monkeypatch, capsys):
    open_backend("cpu")
    mlp, cnn = runs.RUNS
    monkeypatch.setattr(runs, "RUNS", (mlp._replace(epochs=1), cnn))
    assert cli.main(["demo", "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    assert [row[-1] for row in ROW.findall(out)] == ["same", "WRONG", "same"]
    assert "other weights" in err and "bit for bit" not in out
    assert cli.main(["demo", "--device", "numpy"]) == 0
    assert ROW.findall(capsys.readouterr().out)[1][-1] == "other (not exact)"


@pytest.mark.parametrize("kind", [tercet.DeviceError, FloatingPointError])
def test_a_failing_device_does_not_stop_the_others(monkeypatch, capsys, kind):
    cpu, failing, train = open_backend("cpu"), open_backend("numpy"), runs.Run.train

    def fail_or_train(run, device):
        if device is failing:
            raise kind("the driver gave up")
        return train(run, device)

    monkeypatch.setattr(demo, "scan_devices", lambda: [("first", failing), ("second", cpu)])
    monkeypatch.setattr(runs.Run, "train", fail_or_train)
    assert cli.main(["demo"]) == 1
    out, err = capsys.readouterr()
    assert [row[0] for row in ROW.findall(out)].count("cpu") == 3 and "the driver gave up" in err
