import pytest

from benchmarks.harness import Bench
from benchmarks.suites import reproducible, training
from tests.backends import on


@on("cpu")
def test_the_cost_is_the_ratio_of_the_two_modes(device, monkeypatch, tmp_path):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "absent"))
    monkeypatch.setattr(training, "EXAMPLES", 128)
    monkeypatch.setattr(training, "data", training.data.__wrapped__)
    default, mode, ratio = reproducible.workloads(Bench(device, rounds=1, burst=0, pause=0))["mlp"]()
    assert (default.subject, mode.subject) == ("default", "--reproducible")
    assert ratio.value == pytest.approx(mode.value / default.value) and ratio.most == 1.1
