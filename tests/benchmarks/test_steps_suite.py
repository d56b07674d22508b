import pytest

import tercet
from benchmarks import networks, trainers
from benchmarks.harness import TERCET, Bench, Disagreement
from benchmarks.suites import first, inference, steps
from tests.backends import need


@pytest.fixture
def bench():
    need("torch")
    return Bench(tercet.get_device("cpu"), rounds=1, burst=0, pause=0)


def timed(rows):
    return [row.subject for row in rows if row.value and row.subject != trainers.JAX]


@pytest.mark.parametrize(
    "name", ["logistic", "mlp", "siren", "factors", pytest.param("transformer", marks=pytest.mark.slow)]
)
def test_each_network_trains_as_pytorchs_does(bench, name):
    expected = [TERCET, *[steps.LAYERS] * (name == "transformer"), trainers.TORCH]
    assert timed(steps.workloads(bench)[name]()) == expected


def test_a_peer_with_another_model_is_refused(bench, monkeypatch):
    other = networks.NETWORKS["logistic"]._replace(for_torch=lambda *_: lambda w, x, y: (x @ w["w"] + w["b"]).mean())
    monkeypatch.setitem(networks.NETWORKS, "logistic", other)
    with pytest.raises(Disagreement, match="first losses"):
        steps.workloads(bench)["logistic"]()


@pytest.mark.slow
def test_resnet_gives_pytorchs_scores(bench):
    assert timed(inference.workloads(bench)["resnet-1"]()) == [TERCET, trainers.TORCH]


@pytest.mark.slow
def test_a_first_step_is_timed_in_new_processes(bench):
    assert timed(first.workloads(bench)["first-mlp"]())[:2] == [first.COLD, first.WARM]
