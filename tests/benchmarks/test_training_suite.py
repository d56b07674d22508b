import pytest

from benchmarks.harness import TERCET, Bench, Disagreement
from benchmarks.suites import training
from tests.backends import need, on


@pytest.fixture
def workloads(device, monkeypatch, tmp_path):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "absent"))
    monkeypatch.setattr(training, "EXAMPLES", 128)
    monkeypatch.setattr(training, "data", training.data.__wrapped__)
    return training.workloads(Bench(device, rounds=1, burst=0, pause=0))


@on("cpu")
def test_pytorch_must_train_the_same_model(workloads, monkeypatch):
    torch = need("torch")
    ours, peer, *_ = workloads["mlp-sgd"]()
    assert ours.subject == TERCET and "generated" in ours.note and peer.ratio == pytest.approx(peer.value / ours.value)
    monkeypatch.setattr(torch.nn, "ReLU", lambda inplace: torch.nn.Sigmoid())
    with pytest.raises(Disagreement, match="from the same weights"):
        workloads["mlp-sgd"]()


@on("cpu")
def test_scaling_is_judged_by_the_ratio_of_two_sizes(workloads):
    small, large, ratio = workloads["ten-times"]()
    assert (small.subject, large.subject) == ("200 examples", "2,000 examples")
    assert ratio.value == large.value / small.value
