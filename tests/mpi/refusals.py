"""Cases in which the last rank differs from the others, and so need at least two."""

from unittest.mock import patch

import numpy as np
import pytest

from tercet.optim import SGD, Adam, AdamW
from tercet.optim.distributed import parallel
from tercet.optim.step import stepper
from tercet.train import Communicator, RankError
from tests.mpi.tensors import Twins, coarse, fine


def _disagreement(job, subject):
    return pytest.raises(ValueError, match=f"the ranks disagree on {subject}.*: rank 0 has .* rank {job.size - 1} has")


def case_other_parameters(job, shard):
    a, b = np.zeros((2, 3), "float32"), np.zeros(4, "float32")
    for params, subject in [
        ({"a": a.reshape(3, 2), "b": b}, "parameter 0"),
        ({"a": a, "c": b}, "parameter 1"),
        ({"b": b, "a": a}, "parameter 0"),
        ({"a": a, "b": b.astype("float16")}, "parameter 1"),
        ({"a": a}, "parameter 1"),
        ([{"params": {"a": a}}, {"params": {"b": b}}], "the size of the group of 'a'"),
    ]:
        a[...] = job.rank
        with _disagreement(job, subject):
            Adam(params if job.is_last else {"a": a, "b": b}, communicator=job.world, shard_state=shard)
        assert (a == job.rank).all()


def case_other_options(job, shard):
    changes = {"lr": 0.5, "betas": (0.5, 0.5), "seed": 1, "max_grad_norm": 1.0, "skip_nonfinite": True}
    for name, value in (changes | {"state_dtype": "int8", "shard_state": not shard}).items():
        with _disagreement(job, name):
            Adam(fine((0,)), communicator=job.world, **{"shard_state": shard} | ({name: value} if job.is_last else {}))
    with _disagreement(job, "the optimizer"):
        (AdamW if job.is_last else Adam)(fine((0,)), communicator=job.world, shard_state=shard)


def case_another_added_group(job, shard):
    twins = Twins(job, shard, Adam, fine).run(1)
    with _disagreement(job, "parameter 6"):
        twins.opt.add_group([np.zeros(3 + job.is_last)])
    twins.run(1)


def case_a_setting_changed_on_one_rank(job, shard):
    twins = Twins(job, shard, Adam, fine).run(1)
    for name, value, subject in [
        ("lr", 0.5, "lr in the group of 'wide'"),
        ("max_grad_norm", 1.0, "max_grad_norm"),
        ("skip_nonfinite", True, "skip_nonfinite"),
        ("schedule", lambda _: 0.5, "the schedule's factor"),
    ]:
        usual = getattr(twins.opt, name)
        setattr(twins.opt, name, value if job.is_last else usual)
        with _disagreement(job, subject):
            twins.opt.step(coarse((1,)))
        setattr(twins.opt, name, usual)
    twins.run(1)


def case_samples(job, shard):
    twins = Twins(job, shard, Adam, fine)
    with _disagreement(job, "samples"):
        twins.opt.step(coarse((1,)), samples=None if job.is_last else 3)
    with pytest.raises(ValueError, match="samples: got 0 on every rank"):
        twins.opt.step(coarse((1,)), samples=0)
    twins.run(1)


def case_a_weight_written_on_one_rank(job, shard):
    twins = Twins(job, shard, Adam, fine)
    usual = twins.params["row"][5]
    twins.params["row"][5] += job.is_last
    for _ in range(2):
        with _disagreement(job, "the values of parameter 'row'"):
            twins.opt.step(coarse((1,)))
    twins.params["row"][5] = usual
    twins.run(1)


def case_a_later_write_is_found_in_time(job):
    with patch.object(parallel, "_CHECK_EVERY", 3):
        twins = Twins(job, False, Adam, fine).run(2)
        twins.params["row"][5] += job.is_last
        twins.step()
        with _disagreement(job, "the values of parameter 'row'"):
            twins.step()


def case_another_step_count_loaded_on_one_rank(job, shard):
    twins = Twins(job, shard, Adam, fine).run(1)
    saved = twins.opt.state_dict()
    saved["state"]["row"]["step"] += job.is_last
    twins.opt.load_state_dict(saved)
    with _disagreement(job, "the step count of parameter 'row'"):
        twins.step()


def case_other_moments_loaded_on_one_rank(job):
    twins = Twins(job, False, Adam, fine).run(1)
    if job.is_last:
        saved = twins.opt.state_dict()
        saved["state"]["row"]["exp_avg"][3] += 1
        twins.opt.load_state_dict(saved)
    with _disagreement(job, "the exp_avg of parameter 'row'"):
        twins.step()


def case_another_optimizer(job, shard):
    both = [Twins(job, shard, Adam, fine).run(1) for _ in range(2)]
    with _disagreement(job, "which optimizer"):
        both[job.is_last].opt.step(coarse((1,)))
    if shard:
        with _disagreement(job, "which optimizer"):
            both[job.is_last].opt.state_dict()
        with _disagreement(job, "which optimizer"), both[job.is_last].opt._saving():
            pass
    for twins in both:
        twins.run(1)


def case_sharded_state_gathered_on_one_rank(job):
    twins = Twins(job, True, Adam, fine)
    with pytest.raises(RankError, match="gathering the state"):
        twins.opt.state_dict() if job.is_last else twins.opt.step(coarse((1,)))
    twins.run(1)


def case_a_wrong_gradient_sends_nothing(job, shard):
    twins = Twins(job, shard, Adam, fine).run()
    if job.is_last:
        with pytest.raises(ValueError, match=r"the gradient of parameter 'row'.*\(776,\)"):
            twins.opt.step(coarse((1,)) | {"row": np.zeros(776, "float32")})
        with pytest.raises(TypeError, match="the gradient of parameter 'row'"):
            twins.opt.step(coarse((1,)) | {"row": np.zeros(777, "int32")})
    twins.run(1)


def case_no_memory_for_the_state_on_one_rank(job, shard):
    effect = MemoryError("no room") if job.is_last else stepper.allocate_state
    with (
        patch.object(stepper, "allocate_state", side_effect=effect),
        pytest.raises(MemoryError if job.is_last else RankError, match="no room"),
    ):
        Adam(fine((0,)), communicator=job.world, shard_state=shard)
    Twins(job, shard, Adam, fine).run(1)


def case_wrong_arguments(job):
    from mpi4py import MPI

    for comm in ("world", MPI.COMM_NULL):
        with pytest.raises(TypeError, match=r"comm: got .*, expected an mpi4py Intracomm"):
            Communicator(comm)
    with pytest.raises(TypeError, match="communicator: got Intracomm"):
        SGD(fine((0,)), communicator=job.comm)


def case_sub_communicators_train_apart(job, shard):
    side = job.rank % 2
    world = Communicator(job.comm.Split(side, -job.rank))
    members = list(range(side, job.size, 2))[::-1]
    assert (world.rank, world.size) == (members.index(job.rank), len(members))
    shapes = {"p": (600 + side,)}
    Twins(job, shard, Adam, lambda seed: fine((*seed, side), shapes), world).run(1 + side)
