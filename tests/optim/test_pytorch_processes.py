"""The drop-in among several processes: shared memory, `ZeroRedundancyOptimizer` and distributed checkpoints."""

import math
import os
import warnings
from contextlib import contextmanager

import pytest

from tests.backends import need
from tests.optim.drop_in import (
    USUAL,
    assert_agree,
    give_gradients,
    normal,
    parameters,
    pytorch,
    run,
    snapshot,
    through_a_file,
    torch,
    weights,
)
from tests.processes import run_python

FORKED_WORKERS = """
import os, torch
from tercet.optim.pytorch import Adam

p = torch.nn.Parameter(torch.zeros(3)).share_memory_()
opt = Adam([p], lr=0.1)
shapes = {"step": (), "exp_avg": 3, "exp_avg_sq": 3}
opt.state[p] = {name: torch.zeros(shape).share_memory_() for name, shape in shapes.items()}
for worker in range(2):
    if not (child := os.fork()):
        for _ in range(5):
            p.grad = torch.ones(3)
            opt.step()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
print(round(p[0].item(), 5), opt.state[p]["step"].item())
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_count_their_steps_together():
    quiet = "import warnings; warnings.filterwarnings('ignore', '.*multi-threaded')"
    assert run_python(quiet, FORKED_WORKERS) == "-1.0 10.0"


def workers(library, step, **options):
    """Two optimizers with the same weights and state in shared memory, as forked processes have."""
    # The strides of the last one differ from the usual ones only where an axis has one element.
    tensors = [*weights(), torch.nn.Parameter(normal(3, (4, 3, 1, 1)).as_strided((4, 3, 1, 1), (3, 1, 3, 3)))]
    pair = [library.AdamW(tensors, lr=0.05, **options) for _ in range(2)]
    for p in tensors:
        entry = {"step": step.clone(), "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        for opt in pair:
            opt.state[p] = {name: value.share_memory_() for name, value in entry.items()}
    return pair


@pytest.mark.parametrize("step", [torch.zeros(()), torch.zeros(1, dtype=torch.int64)], ids=["float32", "int64"])
@pytest.mark.parametrize("skips", [False, True])
def test_state_in_shared_memory_stays_there(skips, step):
    ours, theirs = workers(pytorch, step, skip_nonfinite=skips), workers(torch.optim, torch.zeros(()))
    for turn, worker in enumerate([0, 1, 1, 1, 0, 0, 1, 0]):
        for opt in (ours[worker], theirs[worker]):
            give_gradients(parameters(opt), turn)
            parameters(opt)[turn % 3].grad = None
            opt.step()
        if skips:
            parameters(ours[worker])[3].grad.fill_(math.inf)
            ours[worker].step()
        assert_agree(ours[1 - worker], theirs[1 - worker])


def test_state_may_be_shared_after_some_steps():
    pair = pytorch.AdamW(weights()), torch.optim.AdamW(weights())
    run(pair)
    entry = pair[0].state[parameters(pair[0])[0]]
    seen_by_others = entry["step"].share_memory_().view(1)
    run(pair, [4, 5])
    assert seen_by_others.item() == 6
    assert_agree(*pair)


def test_a_bad_count_from_another_process_is_refused():
    opt, other = workers(pytorch, torch.zeros(()))
    run([opt])
    other.state[parameters(other)[1]]["step"].fill_(-1)
    with pytest.raises(ValueError, match="the step of parameter 1: got"):
        opt.step()


def test_shared_state_that_has_to_be_converted_gives_a_warning():
    opt, _ = workers(pytorch, torch.zeros(()), state_dtype="bfloat16")
    with pytest.warns(UserWarning, match="exp_avg.* of parameter .: got shared memory of torch.float32.*a copy"):
        run([opt], [0])


def distributed(module):
    if not torch.distributed.is_available():
        pytest.skip("this build of PyTorch has no torch.distributed")
    # Recorded rather than ignored, since some versions switch their deprecation warnings back on.
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore", DeprecationWarning)
        return need(module)


@contextmanager
def as_first_of(ranks):
    """`ZeroRedundancyOptimizer`, in a process group whose other ranks are only pretended."""
    store = distributed("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=store)
    try:
        yield distributed("torch.distributed.optim").ZeroRedundancyOptimizer
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_a_norm_over_one_ranks_share_gives_a_warning(option):
    with as_first_of(2) as sharded:
        with pytest.warns(UserWarning, match="only this rank's share"):
            run([sharded(weights(), pytorch.AdamW, **option)], [0])
        opt = sharded(weights(), pytorch.AdamW)
        run([opt, pytorch.AdamW(weights(), **option)])
        opt.param_groups[0].update(option)
        with pytest.warns(UserWarning, match="only this rank's share"):
            run([opt], [4])
    with as_first_of(1) as sharded:
        run([sharded(weights(), pytorch.AdamW, **option)])


def test_sharded_8_bit_state_resumes_with_the_same_bits():
    options = {"rounding": "stochastic", "state_dtype": "int8"}
    with as_first_of(1) as sharded:
        opt = sharded(weights(torch.bfloat16), pytorch.AdamW, **options)
        run([opt])
        opt.consolidate_state_dict()
        new = sharded([torch.nn.Parameter(p.detach().clone()) for p in parameters(opt)], pytorch.AdamW, **options)
        new.load_state_dict(through_a_file(opt.state_dict()))
        run([opt, new], [4, 5])
    assert snapshot(new.optim) == snapshot(opt.optim)


def through_a_checkpoint(opt, kind, folder, is_partial, **options):
    """A new optimizer over other weights, once both have been loaded from a distributed checkpoint."""
    files, dicts = distributed("torch.distributed.checkpoint"), distributed("torch.distributed.checkpoint.state_dict")
    old = torch.nn.ParameterList(parameters(opt))
    model = torch.nn.ParameterList(torch.ones_like(p) for p in old)
    new = kind(model.parameters(), **options)
    with warnings.catch_warnings():
        # PyTorch says that there is only one process, and warns of its own deprecated calls.
        warnings.simplefilter("ignore")
        files.save(dict(zip(("model", "optimizer"), dicts.get_state_dict(old, opt))), checkpoint_id=folder)
        saved = dict(zip(("model", "optimizer"), dicts.get_state_dict(model, new)))
        files.load(saved, checkpoint_id=folder, planner=files.DefaultLoadPlanner(allow_partial_load=is_partial))
        dicts.set_state_dict(model, new, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    return new


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_distributed_checkpoint_moves_to_and_from_pytorch(name, tmp_path):
    theirs = getattr(torch.optim, name)(weights(), lr=0.05, **USUAL[name])
    run([theirs])
    ours = through_a_checkpoint(theirs, getattr(pytorch, name), tmp_path / "theirs", True, **USUAL[name])
    run([ours, theirs], [4, 5])
    assert_agree(ours, theirs)
    back = through_a_checkpoint(ours, getattr(torch.optim, name), tmp_path / "ours", False, **USUAL[name])
    run([back, theirs], [6])
    assert_agree(back, theirs)


def test_a_distributed_checkpoint_of_8_bit_state_resumes_with_the_same_bits(tmp_path):
    options = {"rounding": "stochastic", "state_dtype": "int8"}
    opt = pytorch.AdamW(weights(torch.bfloat16), lr=0.05, **options)
    run([opt])
    new = through_a_checkpoint(opt, pytorch.AdamW, tmp_path, False, **options)
    run([opt, new], [4, 5])
    assert snapshot(new) == snapshot(opt)
