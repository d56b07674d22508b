import pytest

from benchmarks.harness import TERCET, Bench
from benchmarks.suites import mpi
from tests.backends import need, on
from tests.ranks import mpiexec


@pytest.mark.slow
@on("cpu")
def test_two_ranks_are_timed_beside_one_and_beside_pytorch(device):
    mpiexec(), need("torch")
    ours, *others = mpi.workloads(Bench(device, rounds=1, pause=0))["cnn-ranks"]()
    assert [row.subject for row in (ours, *others)] == [TERCET, mpi.ONE, mpi.SHARDED, mpi.APART, mpi.DDP]
    assert all(row.ratio == pytest.approx(row.value / ours.value) for row in others)
