import numpy as np
import pytest

import tercet
from benchmarks.harness import TERCET, Bench, Disagreement
from benchmarks.suites import matrix
from tests.backends import on


@on("cpu", "cuda")
@pytest.mark.parametrize("name", ["dense-da", "dense-db"])
def test_a_product_is_raced_against_the_vendors(device, name):
    rows = matrix.workloads(Bench(device, rounds=1, burst=0, pause=0))[name]()
    rivals = [matrix.NUMPY] if str(device) == "cpu" else [matrix.GENERATED, matrix.CUBLAS]
    assert [row.subject for row in rows if row.value > 0] == [TERCET, *rivals]


def test_a_product_in_less_precision_is_refused(monkeypatch):
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b: matmul(a.astype("float16").astype("float32"), b))
    with pytest.raises(Disagreement, match="NumPy is off the reference"):
        matrix.workloads(Bench(tercet.get_device("numpy")))["dense-nn"]()
