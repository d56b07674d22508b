"""The methods of the `Device` protocol, and the probe behind `info.exact`."""

import gc

import numpy as np
import pytest

import tercet
from tercet import Device, DeviceError, Matrix
from tercet.devices import DeviceInfo
from tercet.devices.backends import probe
from tercet.devices.backends.evaluator import NumpyDevice
from tercet.devices.runtime.launch import bind_each
from tercet.devices.runtime.memory import allocate_arena, download, from_host
from tercet.kernels.dtypes import FLOAT32, INT32
from tercet.kernels.ir import evaluate
from tercet.kernels.layout import Layout
from tercet.kernels.skeletons import basic
from tercet.optim import Adam
from tests.arrays import SIZE, assert_same_bits, gradients, normal, train
from tests.backends import on

COPY = basic.copy(INT32, INT32)


def test_it_is_a_device_that_says_what_it_is(device):
    assert isinstance(device, Device)
    assert tercet.get_device(device) is device
    assert str(device) == device.info.name
    assert device.info.description in repr(device)


@pytest.mark.parametrize("nbytes", [5, 32, 33, 4096, 4097, 100_001])
def test_bytes_come_back_as_written(device, nbytes):
    buffers = [device.allocate(nbytes) for _ in range(3)]
    contents = np.random.default_rng(nbytes).integers(0, 256, (3, nbytes), np.uint8)
    for buffer, content in zip(buffers, contents):
        assert buffer.address % 8 == 0
        device.write(buffer, scratch := content.copy())
        scratch[...] = 0
    device.write(buffers[1].at(1), b"abc")
    contents[1, 1:4] = list(b"abc")
    for buffer, content in zip(buffers, contents):
        device.read(buffer, whole := np.empty(nbytes, np.uint8))
        device.read(buffer.at(3), tail := np.empty(nbytes - 3, np.uint8))
        assert_same_bits(whole, content)
        assert_same_bits(tail, content[3:])


def test_a_command_runs_when_called_and_as_often(device):
    target, source = (from_host(device, np.full(SIZE, value, np.int32)) for value in (0, 1))
    command = bind_each(COPY, [[target, source]])[0]
    device.synchronize()
    assert not download(target).any()
    for value in (2, 3):
        device.write(source.buffer, np.full(SIZE, value, np.int32).tobytes())
        command()
        assert (download(target) == value).all()


@pytest.mark.parametrize("batched", [False, True])
def test_a_command_keeps_its_buffers_alive(device, batched):
    target = from_host(device, np.zeros(SIZE, np.int32))
    command = bind_each(COPY, [[target, from_host(device, np.full(SIZE, 7, np.int32))]])[0]
    if batched:
        command = device.batch([command, command])
    gc.collect(0)
    squatters = [from_host(device, np.full(SIZE, -1, np.int32)) for _ in range(8)]
    command()
    assert (download(target) == 7).all()
    assert all((download(view) == -1).all() for view in squatters)


def test_a_batch_runs_its_commands_in_order(device):
    a, b, c, d = views = [from_host(device, np.full(SIZE, value, np.int32)) for value in range(4)]
    commands = [bind_each(COPY, [pair])[0] for pair in ([d, a], [a, b], [b, c], [c, d])]
    calls = []
    rotate = device.batch([commands[0], device.batch(commands[1:3]), device.batch([]), commands[3]])
    mixed = device.batch([*commands[:2], lambda: calls.append(None), *commands[2:]])
    commands.clear()
    for command, expected in ((rotate, [1, 2, 0, 0]), (rotate, [2, 0, 1, 1]), (mixed, [0, 1, 2, 2])):
        command()
        assert [np.unique(download(view)).item() for view in views] == expected
    assert len(calls) == 1


def test_out_of_memory_gives_size_and_device(device):
    with pytest.raises(MemoryError) as caught:
        device.allocate(2**60)
    assert f"{2**60:,} bytes" in str(caught.value)
    assert f"device {device}" in str(caught.value)
    with pytest.raises(MemoryError, match=f"{2**82:,} bytes"):
        Matrix.zeros((2**40, 2**40), device=device)
    assert_same_bits(Matrix(normal(0), device=device).numpy(), normal(0))


def test_releasing_memory_spares_what_is_in_use(device):
    kept = Matrix(normal(0), device=device)
    Matrix(normal(1), device=device)
    device.release_memory()
    other = Matrix(normal(2), device=device)
    assert_same_bits(kept.numpy(), normal(0))
    assert_same_bits(other.numpy(), normal(2))


def test_an_exported_array_shares_and_holds_the_memory(device):
    view = from_host(device, normal(0))
    array = device.export(view.buffer, view.layout)
    device.write(view.buffer, normal(1).tobytes())
    del view
    Matrix(normal(2), device=device)
    assert_same_bits(tercet.asmatrix(array).numpy(), normal(1))
    assert device.adopt([1.0]) is None


@on("cpu", "pocl")
def test_a_failed_compile_shows_the_log_and_numbered_source(device):
    class Broken:
        def source(self, *_):
            return "typedef int fine;\nno_such_type broken;\n"

    with pytest.raises(DeviceError, match=r"(?s)did not compile.*no_such_type.* 2 no_such_type broken;"):
        device.compile(Broken())


class Minimal(Device):
    """A back end with the required methods only, and small buffers."""

    def __init__(self):
        self.info = DeviceInfo("minimal", "for tests", memory="device", schedule="cpu", exact=False, max_buffer=20_000)
        self.host, self.sizes = NumpyDevice(), []

    def allocate(self, nbytes):
        self.sizes.append(nbytes)
        return self.host.allocate(nbytes)

    def write(self, buffer, data):
        self.host.write(buffer, data)

    def read(self, buffer, out):
        self.host.read(buffer, out)

    def compile(self, kernel):
        return kernel

    def bind(self, program, launch, buffers, scalars):
        return self.host.bind(program, launch, buffers, scalars)

    def synchronize(self):
        pass


def test_six_methods_make_a_back_end_that_trains():
    minimal, grads = Minimal(), gradients(3, 2000)
    params = [Matrix(normal(n, 2000), device=minimal) for n in range(5)]
    opt = Adam(params)
    for g in grads:
        opt.step([Matrix(g, device=minimal)] * 5)
    for n, p in enumerate(params):
        assert_same_bits(p.numpy(), train("numpy", normal(n, 2000), grads))
    assert max(minimal.sizes) <= minimal.info.max_buffer


def test_arenas_split_at_the_buffer_limit():
    minimal = Minimal()
    views = allocate_arena(minimal, [Layout.dense(FLOAT32, (n,)) for n in (2000, 2000, 5000, 0, 1, 3000)])
    assert len(minimal.sizes) == 3
    assert max(minimal.sizes) == minimal.info.max_buffer
    assert not any(download(view).any() for view in views)


def rounded_toward_zero(exact):
    single = exact.astype(np.float32)
    return np.where(np.abs(single) > np.abs(exact), np.nextafter(single, np.float32(0)), single)


def flushed(array):
    return np.where(np.abs(array) < np.finfo(np.float32).smallest_normal, 0, array)


FLAWS = {
    "divide by reciprocal": ("div", lambda a, b: a * (1 / b)),
    "truncated root": ("sqrt", lambda a: rounded_toward_zero(np.sqrt(a.astype(np.float64)))),
    "unfused fma": ("fma", lambda a, b, c: a * b + c),
    "truncated fma": ("fma", lambda a, b, c: rounded_toward_zero(a.astype(np.float64) * b + c)),
    "flushed results": ("mul", lambda a, b: flushed(a * b)),
    "flushed operands": ("mul", lambda a, b: flushed(a) * flushed(b)),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_the_probe_finds_flawed_arithmetic(flaw, monkeypatch):
    assert probe.is_exact(NumpyDevice())
    (op, flawed), sound = FLAWS[flaw], evaluate._apply
    monkeypatch.setattr(evaluate, "_apply", lambda n, args, leaf: flawed(*args) if n.op == op else sound(n, args, leaf))
    assert not probe.is_exact(NumpyDevice())


def test_the_probe_finds_contraction(monkeypatch):
    seen, sound = {}, evaluate._apply

    def contracting(node, args, leaf):
        seen[node] = args
        if node.op == "add" and node.args[0].op == "mul":
            a, b = seen[node.args[0]]
            return a.astype(np.float64) * b + args[1]
        return sound(node, args, leaf)

    monkeypatch.setattr(evaluate, "_apply", contracting)
    assert not probe.is_exact(NumpyDevice())


@on("rusticl")
def test_a_driver_without_float64_refuses_it_clearly(device):
    if device.info.float64:
        pytest.skip("this rusticl has float64")
    message = r"needs float64, which device opencl:\d .*rusticl.* does not have; use float32"
    view = from_host(device, np.ones(3))
    doubles, p = device.export(view.buffer, view.layout), Matrix(np.ones(3, np.float32), device=device)
    for call in (
        lambda: Matrix(np.ones(3), device=device),
        lambda: p.astype("float64"),
        lambda: device.adam_kernel("float64"),
        lambda: Adam([doubles]),
        lambda: Adam([p]).step([doubles]),
    ):
        with pytest.raises(TypeError, match=message):
            call()
    assert p.numpy().tolist() == [1, 1, 1]
    assert Matrix(np.ones(3), "float16", device).numpy().tolist() == [1, 1, 1]
