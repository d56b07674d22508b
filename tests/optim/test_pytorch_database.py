"""The drop-in beside PyTorch's classes, over the inputs with which PyTorch tests those: its `optim_db`."""

import copy
import warnings

import pytest

from tests.backends import need
from tests.optim.drop_in import USUAL, assert_agree, parameters, pytorch, run, through_a_file, torch, weights

#: The inputs on which the two differ, by PyTorch's description, and what happens here. docs/pytorch.md lists each.
KNOWN_ERROR_INPUTS = {
    "Tensor lr must be 1-element": TypeError,
    "lr as Tensor doesn't work with foreach & not capturable": None,
    "betas must be either both floats or both Tensors": None,
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True": None,
}
KNOWN_REFUSED_FLAGS = ("capturable", "differentiable")

each_class = pytest.mark.parametrize("name", USUAL)


@pytest.fixture(scope="module")
def database():
    need("expecttest")
    # The import forbids everyone in the process to set `torch.backends` flags, unless it runs in this block.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_optimizers import optim_db
    return {info.name: info for info in optim_db}


def pair_of(name, dtype=torch.float32, **options):
    """Each gets its own copy of the options, since a scheduler changes a tensor in place."""
    return [getattr(library, name)(weights(dtype), **copy.deepcopy(options)) for library in (pytorch, torch.optim)]


def assert_agree_through_a_resume(pair):
    ours, theirs = pair
    run(pair, range(3))
    assert_agree(ours, theirs)
    saved = through_a_file(ours.state_dict())
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    theirs.load_state_dict(saved)
    run(pair, range(3, 5))
    assert_agree(ours, theirs)


@each_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_every_input_gives_pytorchs_result(dtype, name, database):
    info = database[name]
    flags = [flag for flag in info.supported_impls if flag != "fused" or not dtype.is_complex]
    inputs = [each.kwargs for each in info.optim_inputs_func("cpu", dtype)]
    assert len(inputs) >= 5 and "foreach" in flags
    for options in [options | switch for options in inputs for switch in ({}, *({flag: True} for flag in flags))]:
        if refused := [flag for flag in KNOWN_REFUSED_FLAGS if options.get(flag)]:
            with pytest.raises(ValueError, match=f"{refused[0]}: got True"):
                getattr(pytorch, name)(weights(dtype), **options)
        else:
            assert_agree_through_a_resume(pair_of(name, dtype, **options))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_the_inputs_for_cuda_graphs_give_pytorchs_result_without_the_graph(name, database):
    inputs = [each.kwargs for each in database[name].optim_inputs_func("cuda") if each.kwargs.get("capturable")]
    assert inputs
    for options in inputs:
        with pytest.raises(ValueError, match="capturable: got True"):
            getattr(pytorch, name)(weights(), **options)
        assert_agree_through_a_resume(pair_of(name, **options | {"capturable": False}))


def outcome(library, name, given):
    """The class of the error or warning that a construction and a step give, or None."""
    params = weights() if given.params is None else copy.deepcopy(given.params)
    try:
        run([getattr(library, name)(params, **given.kwargs)], [0])
    except Exception as error:
        return type(error)
    return None


@each_class
def test_every_error_input_gives_pytorchs_error(name, database):
    errors = database[name].optim_error_inputs_func("cpu", torch.float32)
    assert len(errors) >= 4
    for error in errors:
        given = error.optimizer_error_input
        assert outcome(torch.optim, name, given) is error.error_type, given.desc
        assert outcome(pytorch, name, given) is KNOWN_ERROR_INPUTS.get(given.desc, error.error_type), given.desc


@each_class
@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)], ids=["float", "tensor"])
def test_every_scheduler_gives_pytorchs_result(lr, name, database):
    assert database[name].scheduler_inputs
    for makers in database[name].scheduler_inputs:
        pair = pair_of(name, lr=lr, **USUAL[name])
        for opt in pair:
            schedulers = [make(opt) for make in makers]
            # A plateau lowers the rate at step 11.
            for step in range(14):
                run([opt], [step])
                for scheduler in schedulers:
                    scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
        assert pair[0].param_groups[0]["lr"] == pair[1].param_groups[0]["lr"]
        assert_agree(*pair)


@each_class
def test_sparse_gradients_are_refused_even_where_pytorch_takes_them(name, database):
    assert database[name].supports_sparse == (name == "SGD")
    ours, _ = pair_of(name)
    parameters(ours)[0].grad = torch.ones_like(parameters(ours)[0]).to_sparse()
    with pytest.raises(TypeError, match="got a sparse"):
        ours.step()
