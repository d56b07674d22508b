"""A steady step reuses its plan: it must notice every change, and hold no more memory than its state."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.devices.runtime.memory import from_host
from tercet.optim import Adam
from tercet.optim.step.plan import Plan
from tests.arrays import assert_same_bits, gradients, normal, train
from tests.backends import need, on

SHAPE = (24, 24)


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each plan that is made."""
    made, original = [], Plan.__init__

    def counting(*arguments, **options):
        made.append(None)
        original(*arguments, **options)

    monkeypatch.setattr(Plan, "__init__", counting)
    return made


def test_fresh_gradients_at_every_step(device, plans):
    params, grads = [Matrix(normal(n, SHAPE), device=device) for n in range(3)], gradients(8, SHAPE)
    opt, old = Adam(params, lr=0.05), []
    for g in grads:
        # The old ones stay alive with other values, so a stale pointer reads something wrong rather than the same.
        old.append([Matrix(g * (n + 1), device=device) for n in range(3)])
        opt.step(old[-1])
    assert len(plans) == 1
    for n, p in enumerate(params):
        assert_same_bits(p.numpy(), train(device, normal(n, SHAPE), [g * (n + 1) for g in grads], lr=0.05))


def in_one_buffer(dtype, order):
    """Every gradient lies at one address, so that only its layout tells it from the last."""

    def place(g, memory):
        view = memory.view(dtype)[: g.size].reshape(g.shape, order=order)
        view[...] = g
        return view

    return place


FORMS = {
    "C": in_one_buffer(np.float32, "C"),
    "Fortran": in_one_buffer(np.float32, "F"),
    "float64": in_one_buffer(np.float64, "C"),
    "float16": in_one_buffer(np.float16, "C"),
    "bfloat16": in_one_buffer("bfloat16", "C"),
    "fresh": lambda g, _: g.copy(),
    "read-only": lambda g, _: np.frombuffer(g.tobytes(), g.dtype).reshape(g.shape),
    "subclass": lambda g, _: g.view(np.recarray),
    "Matrix": lambda g, _: Matrix(g, device=tercet.asmatrix(g).device),
}


@on("cpu", "numpy")
@pytest.mark.parametrize("native", [True, False], ids=["guard in C", "guard in Python"])
def test_a_gradient_changes_its_form_between_steps(device, native, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", device.info.name)
    if not native:
        monkeypatch.setattr("tercet.devices.interop.guard._native_guard", lambda _: None)
    forms = [form for first in FORMS for second in FORMS for form in (first, first, second)]
    # Small multiples of a power of two are exact in every dtype.
    grads = [np.round(g * 32) / 32 for g in gradients(len(forms), SHAPE)]
    params, memory = [normal(0, SHAPE), normal(0, SHAPE)], np.zeros(8 * 24 * 24, np.uint8)
    opt = Adam(params, lr=0.05)
    for form, g in zip(forms, grads):
        opt.step([g, FORMS[form](g, memory)])
    assert_same_bits(params[1], params[0])
    assert_same_bits(params[1], train(device, normal(0, SHAPE), grads, lr=0.05))


def test_one_list_refilled_and_reordered():
    params, a, b = [np.zeros(5, np.float32), np.zeros(5, np.float32)], normal(1, 5), normal(2, 5)
    opt, grads, seen = Adam(params, lr=0.05), [a, b], []
    for step in range(8):
        seen.append([g.copy() for g in grads])
        opt.step(grads)
        a += 1
        if step % 3 == 2:
            grads.reverse()
    for p, own in zip(params, zip(*seen)):
        assert_same_bits(p, train("cpu", np.zeros(5, np.float32), own, lr=0.05))


def test_arrays_with_too_many_axes_for_the_quick_guard():
    shape = (2, 2, *[1] * 29)
    params, g = [np.zeros(shape, np.float32) for _ in range(20)], normal(1, shape)
    opt, grads = Adam(params, lr=0.05), [g, g, g, g.swapaxes(0, 1)]
    for each in grads:
        opt.step([g] * 19 + [each])
    assert_same_bits(params[-1], train("cpu", np.zeros(shape, np.float32), grads, lr=0.05))


def test_a_gradient_that_slides_into_a_parameter():
    memory = normal(0, 30)
    opt = Adam({"w": memory[10:20]})
    for start in (0, 0, 20, 20):
        opt.step([memory[start : start + 10]])
    before = memory.copy()
    for start in (1, 9, 11, 19):
        with pytest.raises(ValueError, match="shares memory with parameter 'w'"):
            opt.step([memory[start : start + 10]])
    assert_same_bits(memory, before)


def test_a_tensor_transposed_in_place():
    torch = need("torch")
    p, g = torch.from_numpy(normal(0, SHAPE)), torch.from_numpy(normal(1, SHAPE))
    opt, seen = Adam([p], lr=0.05), []
    for step in range(5):
        if step == 3:
            g.t_()
        seen.append(g.numpy().copy())
        opt.step([g])
    assert_same_bits(p.numpy(), train("cpu", normal(0, SHAPE), seen, lr=0.05))


@pytest.mark.parametrize("move", [lambda t: t.clone(), lambda t: t.T.contiguous().T], ids=["address", "strides"])
def test_a_tensor_whose_memory_is_swapped(move):
    torch = need("torch")
    p, grads = torch.nn.Parameter(torch.from_numpy(normal(0, SHAPE))), gradients(6, SHAPE)
    opt = Adam([p], lr=0.05)
    for step, g in enumerate(grads):
        if step == 3:
            old, p.data = p.data, move(p.data)
        opt.step([torch.from_numpy(g)])
    assert_same_bits(old.numpy(), train("cpu", normal(0, SHAPE), grads[:3], lr=0.05))
    assert_same_bits(p.detach().numpy(), train("cpu", normal(0, SHAPE), grads, lr=0.05))


@pytest.mark.parametrize("freed", ["parameter", "gradient"])
def test_a_tensor_whose_storage_was_freed(freed, monkeypatch):
    """Sharded training frees storage and keeps the shape."""
    torch = need("torch")
    tensors = {"parameter": torch.zeros(40), "gradient": torch.ones(40)}
    opt = Adam([tensors["parameter"]])
    for _ in range(3):
        opt.step([tensors["gradient"]])
    tensors[freed].untyped_storage().resize_(0)
    monkeypatch.setattr(Plan, "run", lambda *_: pytest.fail("a kernel was about to run on a null pointer"))
    with pytest.raises(ValueError, match=r"parameter 0.*memory is missing"):
        opt.step([tensors["gradient"]])


@pytest.mark.parametrize("steps", [1, 3])
def test_gradients_are_not_kept_alive(device, steps):
    class Witness:
        """Stands between an array and its memory, so it lives just as long as anything points there."""

    p = Matrix(normal(0, SHAPE), device=device)
    opt = Adam([p])
    for _ in range(steps):
        if device.info.memory == "opaque":
            g = need("pyopencl.array").to_device(device.queue, normal(1, SHAPE))
            witness = g.base_data.witness = Witness()
        else:
            view, witness = from_host(device, normal(1, SHAPE)), Witness()
            witness.memory = view.buffer.handle
            g = device.export(view.buffer._replace(handle=witness), view.layout)
        watch = weakref.ref(witness)
        del witness
        opt.step([g])
        assert watch() is not None
        del g
        assert watch() is None


def test_an_optimizer_keeps_its_parameters_alive_and_then_lets_go():
    p = normal(0)
    opt, watch = Adam([p]), weakref.ref(p)
    del p
    opt.step([normal(1)])
    assert_same_bits(watch(), train("cpu", normal(0), [normal(1)]))
    del opt
    gc.collect()
    assert watch() is None


@pytest.fixture
def allocations(device, monkeypatch):
    sizes, original = [], type(device).allocate
    monkeypatch.setattr(type(device), "allocate", lambda self, nbytes: sizes.append(nbytes) or original(self, nbytes))
    return sizes


@pytest.mark.parametrize(("dtype", "nbytes"), [("float32", 8), ("bfloat16", 10), ("float16", 12)])
def test_bytes_of_state_for_each_parameter(device, allocations, dtype, nbytes):
    params, grads = ([Matrix(np.ones(n, dtype), device=device) for n in (30_000, 10_001, 7)] for _ in range(2))
    allocations.clear()
    opt = Adam(params)
    for _ in range(3):
        opt.step(grads)
    assert 0 <= sum(allocations) - nbytes * 40_008 < 1024


@on("cpu", "numpy")
@pytest.mark.parametrize("order", ["C", "F"])
def test_no_step_makes_a_model_sized_temporary(device, order, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", device.info.name)
    Adam([np.ones((2, 2), np.float32)]).step([np.ones((2, 2), np.float32, order)])
    p, g = np.ones((1024, 2048), np.float32), np.ones((1024, 2048), np.float32, order)
    opt = Adam([p])
    # Pooled blocks would serve a temporary unseen.
    device.release_memory()
    tracemalloc.start()
    try:
        for _ in range(2):
            opt.step([g])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (p.nbytes // 4 if device.info.name == "numpy" else 1 << 16)
