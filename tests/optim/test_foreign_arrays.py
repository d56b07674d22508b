"""NumPy, PyTorch and PyOpenCL arrays are updated where they lie."""

import numpy as np
import pytest

import tercet
from tercet.optim import Adam
from tests.arrays import FLOATS, SIZE, assert_same_bits, gradients, normal, train
from tests.backends import need, on, open_backend


def expected(start, grads, **options):
    return train(open_backend("cpu"), start, grads, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wrap", [lambda array: array, tercet.asmatrix], ids=["plain", "asmatrix"])
def test_numpy_arrays(dtype, wrap):
    p, grads = normal(0, dtype=dtype), gradients(3, dtype=dtype)
    opt = Adam([wrap(p)], lr=0.05)
    for g in grads:
        opt.step([g])
    assert_same_bits(p, expected(normal(0, dtype=dtype), grads, lr=0.05))


def test_a_memory_mapped_file(tmp_path):
    normal(0).tofile(tmp_path / "weights")
    p, grads = np.memmap(tmp_path / "weights", np.float32, "r+"), gradients(3)
    opt = Adam([p])
    for g in grads:
        opt.step([g])
    p.flush()
    assert_same_bits(np.fromfile(tmp_path / "weights", np.float32), expected(normal(0), grads))


def test_a_field_of_a_structured_array():
    records = np.ones(SIZE, [("weight", np.float32), ("label", np.int32)])
    Adam([records["weight"]]).step([normal(1)])
    assert_same_bits(records["weight"], expected(np.ones(SIZE, np.float32), [normal(1)]))
    assert (records["label"] == 1).all()


@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_a_gradient_from_broadcast_arrays_raises_no_warning(name, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", name)
    if name == "numpy":
        monkeypatch.setattr("tercet.devices.interop.guard._native_guard", lambda _: None)
    p = normal(0, (4, 3))
    g, _ = np.broadcast_arrays(normal(1, 3), p)
    opt = Adam([p])
    for _ in range(3):
        opt.step([g])
    assert_same_bits(p, expected(normal(0, (4, 3)), [np.tile(normal(1, 3), (4, 1))] * 3))


@pytest.fixture
def torch():
    return need("torch")


@pytest.mark.parametrize("dtype", FLOATS)
def test_torch_tensors(torch, dtype):
    def tensor(array):
        return torch.tensor(array.astype(np.float64)).to(getattr(torch, dtype))

    p, grads = tensor(normal(0, dtype=dtype)).requires_grad_(), gradients(3, dtype=dtype)
    opt = Adam([p], lr=0.05)
    for g in grads:
        p.grad = tensor(g)
        opt.step()
    assert_same_bits(p.detach().double().numpy().astype(dtype), expected(normal(0, dtype=dtype), grads, lr=0.05))


def test_a_torch_model_trains_as_with_torchs_adam(torch):
    def fit(optimizer):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Conv2d(4, 2, 3)).double()
        model = model.to(memory_format=torch.channels_last)
        opt = optimizer(model.named_parameters(), lr=0.01)
        for _ in range(5):
            model.zero_grad()
            model(torch.randn(2, 3, 8, 8, dtype=torch.float64)).square().sum().backward()
            opt.step()
        return torch.cat([p.detach().flatten() for p in model.parameters()])

    assert (fit(Adam) - fit(torch.optim.Adam)).abs().max() < 1e-13


def test_a_view_of_a_tensor_with_an_offset(torch):
    base, g = torch.from_numpy(normal(0, (9, 10))), normal(1, (6, 4))
    Adam([base[3:, 2::2]]).step([torch.from_numpy(g)])
    wanted = normal(0, (9, 10))
    wanted[3:, 2::2] = expected(wanted[3:, 2::2], [g])
    assert_same_bits(base.numpy(), wanted)


@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_a_backward_pass_from_before_the_step_fails(torch, earlier_steps):
    p = torch.ones(3, requires_grad=True)
    opt = Adam([p])
    for _ in range(earlier_steps):
        opt.step([torch.ones(3)])
    loss = (p * p).sum()
    opt.step([torch.ones(3)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda torch: torch.ones(3).to_sparse(), TypeError, "sparse"),
        (lambda torch: torch.ones(3, device="meta"), ValueError, "meta"),
        (lambda torch: torch.ones(3)._neg_view(), ValueError, "resolve_neg"),
        (lambda torch: torch.ones(3, dtype=torch.int32), TypeError, "int32"),
    ],
)
def test_tensors_whose_memory_does_not_hold_their_values(torch, make, error, message):
    p = torch.zeros(3)
    opt = Adam({"w": p})
    for _ in range(2):
        opt.step([torch.ones(3)])
    before = p.clone()
    with pytest.raises(error, match=f"'w'.*{message}"):
        opt.step([make(torch)])
    assert torch.equal(p, before)


@pytest.fixture(scope="module")
def cl():
    need("pyopencl.array")
    return need("pyopencl")


@pytest.fixture(scope="module")
def queue(cl):
    """A context and a queue that Tercet did not make."""
    return cl.CommandQueue(cl.Context([open_backend("pocl").queue.device]))


def test_pyopencl_arrays_in_the_users_own_context(cl, queue):
    p, grads = cl.array.to_device(queue, normal(0)), gradients(3)
    opt = Adam([p], lr=0.05)
    for g in grads:
        opt.step([cl.array.to_device(queue, g)])
    assert tercet.asmatrix(p).device.queue == queue
    assert_same_bits(p.get(), expected(normal(0), grads, lr=0.05))


def test_pyopencl_offsets_and_strides(cl, queue):
    base, g = cl.array.to_device(queue, normal(0, (9, 10))), cl.array.to_device(queue, normal(1))
    Adam([base[0][1:], base[3:, 2::2]]).step([g[5:14], g[21:45].reshape(6, 4)])
    wanted = normal(0, (9, 10))
    wanted[0, 1:] = expected(wanted[0, 1:], [normal(1)[5:14]])
    wanted[3:, 2::2] = expected(wanted[3:, 2::2], [normal(1)[21:45].reshape(6, 4)])
    assert_same_bits(base.get(), wanted)


def test_pyopencl_sub_buffers(cl, queue):
    whole = cl.array.to_device(queue, normal(0))
    start = queue.device.mem_base_addr_align // 32
    region = whole.base_data.get_sub_region(4 * start, 400)
    part = cl.array.Array(queue, (97,), np.float32, data=region, offset=12)
    with pytest.raises(ValueError, match="share memory"):
        Adam([part, whole[start + 99 :]])
    Adam([part, whole[: start + 3]]).step(
        [cl.array.to_device(queue, g) for g in np.split(normal(1), [97, start + 100])[:2]]
    )
    wanted, g = normal(0), np.roll(normal(1)[: start + 100], -97)
    wanted[: start + 100] = expected(wanted[: start + 100], [g])
    assert_same_bits(whole.get(), wanted)


@on("pocl", "pocl-gpu", "rusticl")
def test_more_pyopencl_arrays_than_buffer_arguments(device, cl):
    sizes = [SIZE if n % 7 == 0 else n for n in range(40)]
    params = [cl.array.to_device(device.queue, normal(n, size)) for n, size in enumerate(sizes)]
    opt = Adam(params, lr=0.05)
    for step in range(2):
        opt.step([cl.array.to_device(device.queue, gradients(2, size, seed=size)[step]) for size in sizes])
    for n, (p, size) in enumerate(zip(params, sizes)):
        assert_same_bits(p.get(), train(device, normal(n, size), gradients(2, size, seed=size), lr=0.05))


def test_a_gradient_still_being_written_on_another_queue(cl, queue):
    p, g = (cl.array.to_device(queue, array) for array in (normal(0), np.zeros(SIZE, np.float32)))
    opt, side, gate = Adam([p]), cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    opt.step([g])
    source = cl.array.to_device(side, normal(1))
    g.add_event(cl.enqueue_copy(side, g.data, source.data, wait_for=[gate]))
    try:
        opt.step([g])
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same_bits(p.get(), expected(normal(0), [np.zeros(SIZE, np.float32), normal(1)]))


def test_pyopencl_arrays_that_cannot_be_used(cl, queue):
    p = cl.array.to_device(queue, normal(0))
    with pytest.raises(ValueError, match=r"'w'.*no queue"):
        Adam({"w": p.with_queue(None)})
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    with pytest.raises(ValueError, match=r"'w'.*out-of-order"):
        Adam({"w": p.with_queue(unordered)})
    with pytest.raises(ValueError, match=r"'w' is on device opencl:. but"):
        Adam({"w": p}).step([cl.array.to_device(open_backend("pocl").queue, normal(1))])
    assert_same_bits(p.get(), normal(0))


def test_a_read_only_opencl_buffer_is_a_gradient_but_no_parameter(cl, queue):
    memory = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=normal(1))
    fixed, p = cl.array.Array(queue, (SIZE,), np.float32, data=memory), cl.array.to_device(queue, normal(0))
    Adam([p]).step([fixed])
    assert_same_bits(p.get(), expected(normal(0), [normal(1)]))
    with pytest.raises(ValueError, match=r"'w'.*read-only"):
        Adam({"w": fixed})
