"""A run that is saved and loaded goes on with the bits of one that never stopped."""

import io
import math

import numpy as np
import pytest

import tercet
from tercet.optim import SGD, Adam, AdamW, LossScaler
from tests.arrays import BFLOAT16, assert_same_bits, gradients, normal
from tests.backends import on
from tests.formats.runs import MODES, Run
from tests.formats.samples import saved
from tests.processes import run_python
from tests.project.checkout import ROOT


@pytest.mark.parametrize("mode", MODES)
def test_every_precision_mode_resumes_exactly(mode, tmp_path):
    first = Run(mode).train(3).save(tmp_path / "run.safetensors")
    second = Run(mode, blank=True).load(tmp_path / "run.safetensors")
    assert second.digest() == first.digest()
    assert second.train(3).digest() == first.train(3).digest() == Run(mode).train(6).digest()


@on("cpu", "pocl", "cuda")
@pytest.mark.parametrize("mode", ["bfloat16-master", "int8-state"])
def test_a_run_moves_to_another_device_and_back(device, mode, tmp_path):
    Run(mode).train(2).save(path := tmp_path / "run.safetensors")
    Run(mode, device, blank=True).load(path).train(2).save(path)
    assert Run(mode, blank=True).load(path).train(2).digest() == Run(mode).train(6).digest()


@on("cpu")
def test_a_run_resumes_in_a_new_process(device, tmp_path):
    modes = ["bfloat16-master", "int8-state"]
    for mode in modes:
        Run(mode).train(3).save(tmp_path / mode)
    script = f"""
        from tests.formats.runs import Run
        for mode in {modes}:
            print(Run(mode, "{device}", blank=True).load({str(tmp_path)!r} + "/" + mode).train(3).digest())
    """
    assert run_python(script, PYTHONPATH=ROOT).split() == [Run(mode).train(6).digest() for mode in modes]


def test_loading_rewinds_the_optimizer_that_saved():
    run = Run("int8-state").train(3).save(stream := io.BytesIO())
    expected = run.train(3).digest()
    assert run.load(io.BytesIO(stream.getvalue())).train(3).digest() == expected


def test_parameters_are_matched_by_name_and_not_by_order():
    first = {"a": normal(0, 5), "b": normal(1, 5)}
    second = {"b": np.zeros(5, "f4"), "a": np.zeros(5, "f4")}
    old, new, grads = Adam(first), Adam(second), {"a": normal(2, 5), "b": normal(3, 5)}
    old.step(grads | {"b": None})
    tercet.load(io.BytesIO(saved(first, old)), second, new)
    old.step(grads)
    new.step(grads)
    for name in first:
        assert_same_bits(second[name], first[name])


def test_groups_of_listed_parameters_keep_their_options():
    params = [normal(0, 5), normal(1, 3)]
    old = AdamW([{"params": params[:1], "lr": 0.5}, {"params": params[1:], "betas": (0.5, 0.6)}])
    new = AdamW([{"params": params[:1]}, {"params": params[1:]}])
    tercet.load(io.BytesIO(saved(params, old)), params, new)
    assert [dict(group) for group in new.groups] == [dict(group) for group in old.groups]


@pytest.mark.parametrize("count", [2**24, 2**53 + 1])
def test_a_huge_step_count_and_an_infinite_limit_are_kept(count):
    params = {"p": normal(0, 5)}
    old, new = Adam(params, max_grad_norm=math.inf, seed=2**63 - 1), Adam(params)
    state = old.state_dict()
    state["steps"] = state["state"]["p"]["step"] = count
    old.load_state_dict(state)
    tercet.load(io.BytesIO(saved(params, old)), params, new)
    assert new.max_grad_norm == math.inf
    new.max_grad_norm = None
    new.step([normal(1, 5)])
    state = new.state_dict()
    assert (state["steps"], state["state"]["p"]["step"], state["seed"]) == (count + 1, count + 1, 2**63 - 1)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_and_transposed_parameters_resume(dtype, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", "numpy")
    start, *grads = (g.view("complex128").astype(dtype) for g in gradients(5, (3, 10), "float64"))
    first, second = np.asfortranarray(start), np.zeros_like(start)
    old, new = Adam([first]), Adam([second])
    old.step(grads[:1])
    tercet.load(io.BytesIO(saved([first], old)), [second], new)
    for g in grads[1:]:
        old.step([g])
        new.step([g])
    assert second.tobytes() == first.tobytes() != start.tobytes()


def test_a_loss_scaler_travels_in_the_metadata():
    params = [normal(0, 5)]
    optimizer, old, new = SGD(params), LossScaler(growth_interval=3), LossScaler()
    for gradient in (np.full(5, np.inf, "f4"), normal(1, 5)):
        old.step(optimizer, [gradient])
    data = saved(params, optimizer, metadata={"scaler": old.state_dict()})
    new.load_state_dict(tercet.load(io.BytesIO(data), params, optimizer)["scaler"])
    assert new.state_dict() == old.state_dict() != LossScaler().state_dict()


@pytest.mark.parametrize(("mode", "ulps"), [("float16-master", 0), ("bfloat16-master", 1)])
def test_old_masters_do_not_undo_weights_that_were_loaded_alone(mode, ulps):
    run, other = Run(mode).train(3), Run(mode, blank=True)
    tercet.load(io.BytesIO(saved(other.params)), run.params)
    run.optimizer.lr = 0.0
    run.train(1)
    for name, param in run.params.items():
        assert param.dtype in (np.float16, BFLOAT16)
        apart = param.numpy().view("i2").astype(int) - other.params[name].numpy().view("i2")
        assert np.abs(apart).max() <= ulps


def test_the_optimizer_can_be_saved_and_loaded_alone():
    old, new = Run("float32").train(3), Run("float32", blank=True)
    tercet.load(io.BytesIO(saved(None, old.optimizer)), optimizer=new.optimizer)
    assert new.digest() != old.digest()
    tercet.load(io.BytesIO(saved(old.params, old.optimizer)), model=new.params)
    assert new.digest() == old.digest()
