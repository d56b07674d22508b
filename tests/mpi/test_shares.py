"""How values, rows and cores are divided among ranks."""

import math
import os
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tercet import nn
from tercet.devices.backends.cpu.processor import allowed_cores, cpu_quota, usable_cores
from tercet.kernels.ir.trace import BLOCK
from tercet.optim import Adam
from tercet.optim.distributed.packing import ALIGNMENT
from tercet.optim.distributed.shards import Partition
from tercet.train import Communicator
from tercet.train.mpi.communicator import cores_of, launched_ranks
from tests.arrays import normal
from tests.ranks import run_ranks

SIZES = st.lists(st.integers(0, 3) | st.integers(BLOCK - 20, BLOCK + 20) | st.integers(0, 3000), min_size=1, max_size=8)


@given(SIZES, st.integers(1, 9))
@example([0], 3)
@example([0, 257, 0], 4)
def test_stretches_cover_each_tensor_in_order_and_split_no_block(sizes, ranks):
    stretches = Partition(sizes, ranks)
    for tensor, size in enumerate(sizes):
        spans = [stretches.span(tensor, rank) for rank in range(ranks)]
        assert [index for span in spans for index in range(*span)] == list(range(size))
        assert all(edge % BLOCK == 0 or edge == size for span in spans for edge in span)
    assert stretches.longest <= (sum(sizes) + ALIGNMENT * len(sizes)) / ranks + BLOCK


@given(SIZES, st.integers(1, 9), st.integers(1, 40))
def test_the_rows_of_messages_hold_each_value_once(sizes, ranks, units):
    stretches, width = Partition(sizes, ranks), units * ALIGNMENT
    for rank in range(ranks):
        sent = []
        for skipped in range(0, stretches.longest, width):
            end = 0
            for tensor, start, count, place in stretches.pieces(rank, skipped, width):
                assert end <= place < place + count <= width
                assert place % ALIGNMENT == 0
                end = place + count
                sent += [(tensor, index) for index in range(start, start + count)]
        assert sent == [(n, index) for n in range(len(sizes)) for index in range(*stretches.span(n, rank))]


def member(rank, size):
    """A Communicator without MPI."""
    world = object.__new__(Communicator)
    world._ranks = SimpleNamespace(rank=rank, size=size)
    return world


@given(st.integers(1, 40), st.integers(1, 12), st.booleans())
@example(1, 3, True)
@example(3, 2, True)
def test_shares_cover_a_batch_evenly(count, size, normalises):
    model = nn.Sequential(nn.BatchNorm(2, device="numpy")) if normalises else None
    shares = [range(count)[member(rank, size).share(count, model)] for rank in range(size)]
    assert [row for share in shares for row in share] == list(range(count))
    assert all(len(a) >= len(b) for a, b in pairwise(shares))
    used = [len(share) for share in shares if share]
    assert used[0] - used[-1] <= 1
    assert len(used) == min(size, max(count // 2, 1) if normalises else count)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="count: got 0"):
        member(0, 2).share(0)
    with pytest.raises(TypeError, match="model: got str"):
        member(0, 2).share(4, "model")
    with pytest.raises(ValueError, match="shard_state: got True without a communicator"):
        Adam([normal(0)], shard_state=True)
    with pytest.raises(ValueError, match="samples: got 0"):
        Adam([normal(0)]).step([normal(1)], samples=0)


@pytest.mark.parametrize(
    ("masks", "quota", "expected"),
    [
        ([range(8)], math.inf, [8]),
        ([range(8)] * 3, math.inf, [2, 2, 2]),
        ([range(98)] * 49, math.inf, [2] * 49),
        ([range(2)] * 4, math.inf, [1] * 4),
        ([range(6), range(6, 8)], math.inf, [6, 2]),
        ([range(8), range(4)], math.inf, [6, 2]),
        ([range(64)] * 2, 6.5, [3, 3]),
        ([range(64)] * 2, 0.5, [1, 1]),
    ],
)
def test_cores_are_divided_among_those_that_may_use_them(masks, quota, expected):
    assert [cores_of(list(map(list, masks)), rank, quota) for rank in range(len(masks))] == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1),
        ({"PMI_SIZE": "3"}, 3),
        ({"OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "1"}, 4),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "5"}, 5),
        ({"SLURM_STEP_NUM_TASKS": "5"}, 1),
        ({"PMI_SIZE": "many"}, 1),
    ],
)
def test_the_launcher_says_how_many_ranks_there_are(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert launched_ranks() == expected


@pytest.mark.parametrize(
    ("before", "comm", "variable", "expected"),
    [
        ("", "", None, None),
        ("tercet.get_device('cpu')", "MPI.COMM_WORLD.Dup()", None, None),
        ("", "", 3, 3),
        ("tercet.set_num_threads(3)", "", None, 3),
    ],
)
def test_ranks_share_the_cores_unless_told_otherwise(before, comm, variable, expected):
    if usable_cores() < 2:
        pytest.skip("one core cannot be divided")
    script = f"""
        import os, tercet
        from mpi4py import MPI
        {before}
        tercet.train.Communicator({comm})
        os.write(1, f"{{tercet.get_num_threads()}},{{os.environ['POCL_MAX_PTHREAD_COUNT']}} ".encode())
    """
    # Open MPI would otherwise bind each rank to a core.
    unbound = dict.fromkeys(["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"], "none")
    result = run_ranks(2, script, TERCET_NUM_THREADS=variable, POCL_MAX_PTHREAD_COUNT=None, **unbound)
    half = int(min(len(allowed_cores()), cpu_quota()) / 2) or 1
    assert result.stdout.split() == [f"{expected or half},{half}"] * 2, result.stderr
