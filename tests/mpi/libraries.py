"""Cases for one library or back end."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import tercet
from tercet.optim import SGD, Adam
from tercet.train import Communicator
from tests.emulation import driver
from tests.mpi.tensors import Twins, assert_same_tree, coarse, fine, mean, narrowed, on_device, samples_of


def case_torch_tensors(job, shard):
    import torch

    params = {name: torch.nn.Parameter(torch.from_numpy(x)) for name, x in fine((job.rank,)).items()}
    opt, twin = Adam(params, communicator=job.world, shard_state=shard), Adam(expected := fine((0,)))
    # The memory is swapped for the same, for transposed memory, and back.
    swaps = {3: torch.clone, 4: lambda x: x.t().contiguous().t(), 6: torch.Tensor.contiguous}
    for step in range(8):
        if step in swaps and job.is_last:
            params["wide"].data = swaps[step](params["wide"].data)
        ranks, samples = [coarse((step, rank)) for rank in range(job.size)], samples_of(job.size, step)
        for name, p in params.items():
            p.grad = torch.from_numpy(ranks[job.rank][name])
        stale = (params["row"] ** 2).sum()
        opt.step(samples=samples[job.rank])
        twin.step(narrowed(mean(ranks, samples)))
        assert_same_tree({name: p.detach().numpy() for name, p in params.items()}, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def case_torch_tensors_tied_later(job, shard):
    import torch

    a, b = torch.zeros(512), torch.zeros(512)
    opt = SGD({"a": a, "b": b}, communicator=job.world, shard_state=shard)
    opt.step([torch.ones(512)] * 2)
    b.data = a.data
    for _ in range(2):
        with pytest.raises(ValueError, match="parameter 'a' and parameter 'b' share memory"):
            opt.step([torch.ones(512)] * 2)


def case_ranks_on_different_devices(job, shard):
    Twins(job, shard, Adam, on_device(job.device if job.rank else "cpu")).run()


def case_opencl_refuses_gpu_aware(job):
    with pytest.raises(ValueError, match="gpu_aware: got True"):
        Adam(on_device(job.device)((0,)), communicator=Communicator(gpu_aware=True))


def case_each_rank_has_its_own_gpu(job):
    own = tercet.get_device(f"cuda:{job.rank % 2}")
    assert tercet.get_device("cuda") is tercet.get_device() is tercet.Matrix(np.zeros(3)).device is own
    assert tercet.get_device("cuda:0") is not tercet.get_device("cuda:1")


def case_gpu_aware(job, shard):
    """MPI is made aware of the emulation, whose streams do nothing until they are waited for."""
    world, seen = Communicator(gpu_aware=True), []
    mpi = world._ranks._mpi

    def fromaddress(pointer, nbytes):
        seen.append(pointer)
        return mpi.buffer.fromaddress(driver.on_host(pointer, nbytes), nbytes)

    aware = SimpleNamespace(**vars(mpi) | {"buffer": SimpleNamespace(fromaddress=fromaddress)})
    with patch.object(world._ranks, "_mpi", aware):
        Twins(job, shard, Adam, on_device(job.device), world).run()
    assert seen
    assert not world._ranks._staging.size
