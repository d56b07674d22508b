"""Optimizers over real ranks. The cases are in the modules beside this one."""

import pytest

from tests import emulation
from tests.backends import need, open_backend
from tests.mpi.cases import run_cases

#: Between them they use every kind of message.
CORE = [
    "steps.float32_follows_the_formula",
    "steps.clipping_and_skipping_together",
    "steps.small_messages",
    "rows.rows_are_unscaled_and_clipped",
    "saving.a_checkpoint_is_one_process_file",
]
#: Where the cuts between ranks matter most.
CUTS = ["steps.missing_gradients", "steps.fewer_blocks_than_ranks", "steps.noise_and_blocks_give_one_process_bits"]


def test_one_rank(tmp_path):
    run_cases(1, tmp_path, *CORE, *CUTS, "saving.a_save_that_fails_on_rank_0")


def test_two_ranks(tmp_path):
    run_cases(2, tmp_path, "steps", "rows")


@pytest.mark.slow
def test_three_ranks(tmp_path):
    run_cases(3, tmp_path, "steps", "rows", "saving", "refusals")


@pytest.mark.slow
def test_four_ranks(tmp_path):
    more = ["steps.each_rank_keeps_its_share_of_the_state", "saving.any_number_of_ranks_goes_on"]
    run_cases(4, tmp_path, *CORE, *CUTS, *more)


@pytest.mark.slow
def test_torch_tensors(tmp_path):
    need("torch")
    run_cases(2, tmp_path, "libraries.torch_tensors", "libraries.torch_tensors_tied_later")


@pytest.mark.slow
def test_pocl(tmp_path):
    open_backend("pocl")
    layouts = ["steps.strided_parameters", "steps.mixed_devices_and_dtypes"]
    own = ["libraries.ranks_on_different_devices", "libraries.opencl_refuses_gpu_aware"]
    run_cases(2, tmp_path, *CORE, *CUTS, *layouts, *own, backend="pocl")


@pytest.mark.slow
def test_cuda(tmp_path):
    open_backend("cuda")
    # These need a second GPU and an MPI that takes device memory, which only the emulation is sure to have.
    own = ["libraries.each_rank_has_its_own_gpu", "libraries.gpu_aware"] if emulation.is_installed() else []
    run_cases(3, tmp_path, *CORE, *own, backend="cuda")
