import pytest

import tercet
import tercet.numpy as tnp
from benchmarks.harness import TERCET, Bench, Disagreement
from benchmarks.suites import functions
from tests.backends import need


def run(name):
    need("torch")
    return functions.workloads(Bench(tercet.get_device("cpu"), rounds=1, burst=0, pause=0))[name]()


@pytest.mark.parametrize("name", ["softmax-64", "gather-64", "add-at-64"])
def test_a_function_is_raced_against_pytorchs(name):
    assert [row.subject for row in run(name) if row.value > 0] == [TERCET, functions.PYTORCH]


def test_a_wrong_result_is_refused(monkeypatch):
    monkeypatch.setattr(tnp, "sin", tnp.cos)
    with pytest.raises(Disagreement):
        run("sin")
