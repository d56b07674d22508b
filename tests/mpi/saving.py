"""Cases about checkpoints and state dicts."""

import io
from unittest.mock import patch

import numpy as np
import pytest

import tercet
from tercet.formats.weights import tensor
from tercet.optim import SGD, Adam
from tercet.train import Communicator, RankError
from tests.mpi.tensors import Twins, fine, on_device

NOISY = {"rounding": "stochastic", "state_dtype": "int8", "seed": 3}


def _bytes_of(params, opt):
    tercet.save(stream := io.BytesIO(), params, opt)
    return stream.getvalue()


def _save_and_resume(job, shard, make, dtype="float32", **options):
    first, path = Twins(job, shard, Adam, make, **options).run(dtype=dtype), job.folder / "run.safetensors"
    # Pieces that start and end within the ranks' stretches.
    with patch.object(tensor, "PIECE", 1500):
        tercet.save(path, first.params, first.opt)
        for is_sharded in (False, True):
            second = Twins(job, is_sharded, Adam, make, lr=0.5, **options)
            tercet.load(path, second.params, second.opt)
            assert path.read_bytes() == _bytes_of(first.twin_params, first.twin)
            tercet.load(path, second.twin_params, second.twin)
            assert second.opt.steps == 2
            second.run(1, dtype)


def case_a_checkpoint_is_one_process_file(job, shard):
    _save_and_resume(job, shard, on_device(job.device))


def case_so_is_one_with_noise_and_blocks(job, shard):
    _save_and_resume(job, shard, on_device(job.device, "bfloat16"), "bfloat16", **NOISY)


def case_so_is_one_with_masters_and_strides(job, shard):
    def make(seed):
        return {name: x.T for name, x in fine(seed, dtype="float16").items()}

    _save_and_resume(job, shard, make, "float16")


def case_only_rank_0_writes_a_stream(job, shard):
    twins = Twins(job, shard, Adam, fine).run(1)
    assert _bytes_of(twins.params, twins.opt) == (b"" if job.rank else _bytes_of(twins.twin_params, twins.twin))


def case_a_state_dict_loads(job, shard):
    make = on_device(job.device, "bfloat16")
    source = Twins(job, shard, Adam, make, **NOISY).run(dtype="bfloat16")
    for saved in (source.opt.state_dict(), source.twin.state_dict(copy=False)):
        twins = Twins(job, not shard, Adam, make, **NOISY)
        twins.opt.load_state_dict(saved)
        twins.twin.load_state_dict(source.twin.state_dict())
        twins.run(1, "bfloat16")


def case_any_number_of_ranks_goes_on(job, shard):
    """Each leg has other ranks than the one before it, and the last must match a process that never stopped."""
    path, whole = job.folder / "legs.safetensors", None
    for leg, count in enumerate([job.size, *range(1, job.size + 1)]):
        job.everyones(None)
        comm = job.comm.Split(job.rank < count)
        if job.rank >= count:
            continue
        twins = Twins(job, shard ^ (leg % 3 == 2), Adam, fine, Communicator(comm))
        if leg:
            tercet.load(path, twins.params, twins.opt)
            tercet.load(path, twins.twin_params, twins.twin)
        if job.rank == 0 and leg:
            twins.twin, twins.twin_params = whole
        twins.run(1)
        assert twins.opt.steps == leg + 1
        whole = twins.twin, twins.twin_params
        # The others may still be reading for their twins.
        twins.world._ranks.rendezvous("a leg's end")
        tercet.save(path, twins.params, twins.opt)


class _FullDisk(io.RawIOBase):
    """It fails when some of the state has been fetched."""

    room = 30_000

    def writable(self):
        return True

    def write(self, data):
        self.room -= len(data)
        if self.room < 0:
            raise OSError("no room")
        return len(data)


def case_a_save_that_fails_on_rank_0(job, shard):
    twins = Twins(job, shard, Adam, fine).run(1)
    for target, text in [(job.folder / "nowhere" / "run.safetensors", "nowhere"), (_FullDisk(), "no room")]:
        if job.rank == 0 or shard:
            with pytest.raises(RankError if job.rank else OSError, match=text):
                tercet.save(target, twins.params, twins.opt)
        else:
            tercet.save(target, twins.params, twins.opt)
        twins.run(1)


def case_a_load_that_fails_on_one_rank(job, shard):
    twins, path = Twins(job, shard, Adam, fine).run(1), job.folder / "one.safetensors"
    tercet.save(path, twins.params, twins.opt)
    with pytest.raises(OSError if job.is_last else RankError, match="absent"):
        tercet.load(job.folder / "absent.safetensors" if job.is_last else path, twins.params, twins.opt)
    twins.run(1)


def case_rank_0_alone_may_fingerprint_replicated_state(job):
    twins = Twins(job, False, SGD, fine)
    twins.opt.momentum = twins.twin.momentum = 0.5
    if job.rank == 0:
        # This allocates the momentum, which the others do only in their step.
        assert np.size(twins.opt.state_dict()["state"]["row"]["momentum_buffer"]) == 777
    twins.run()
