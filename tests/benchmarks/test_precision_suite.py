import pytest

from benchmarks import models
from benchmarks.harness import TERCET, Bench, Disagreement
from benchmarks.suites import precision
from tests.backends import on


def rows(device, name):
    return precision.workloads(Bench(device, rounds=1, burst=0, pause=0), models.MLP)[name]()


@on("cpu")
@pytest.mark.parametrize("name", precision.MODES)
def test_each_mode_runs_and_holds_its_bytes(device, name):
    ours, peer, size = rows(device, name)
    assert ours.subject == TERCET and ours.value > 0
    assert peer.least_ratio == precision.MODES[name].least_ratio
    assert size.met


@on("cpu")
def test_a_mode_that_computes_something_else_is_refused(device, monkeypatch):
    monkeypatch.setattr(precision, "BETA1", 0.5)
    with pytest.raises(Disagreement, match="Tercet is off the reference"):
        rows(device, "bf16-master")
