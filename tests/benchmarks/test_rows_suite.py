import pytest

import tercet
from benchmarks.harness import TERCET, Bench, Disagreement
from benchmarks.suites import rows
from tests.backends import need


@pytest.fixture
def bench():
    return Bench(tercet.get_device("cpu"), rounds=1, burst=0, pause=0)


def test_a_step_is_raced_against_sparse_adam(bench):
    need("torch")
    assert [row.subject for row in rows.workloads(bench)["factors"]() if row.value > 0] == [TERCET, rows.PYTORCH]


def test_two_lengths_are_raced(bench):
    assert [row.subject for row in rows._lengths(bench, 100) if row.value > 0] == [TERCET, rows.LONG]


def test_another_algorithm_is_refused(bench, monkeypatch):
    need("torch")
    monkeypatch.setattr(tercet.optim, "Adam", tercet.optim.RMSprop)
    with pytest.raises(Disagreement):
        rows.workloads(bench)["factors"]()
