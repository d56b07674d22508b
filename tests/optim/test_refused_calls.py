"""A refused call names its argument and changes nothing: no weight, moment, count or option."""

import numpy as np
import pytest

from tercet import Matrix
from tercet.optim import Adam
from tests.arrays import assert_same_bits, gradients, normal, train, window
from tests.backends import on, open_backend

SHAPE = (6, 5)


class Run:
    """An optimizer on its steady path, which must go on as if a refused call had never been made."""

    def __init__(self, device, make=None, optimizer=Adam):
        self.device = device
        self.make = make or (lambda array: Matrix(array, device=device))
        self.a, self.b = self.make(normal(0, SHAPE)), self.make(normal(0, SHAPE))
        self.opt = optimizer({"a": self.a, "b": self.b}, lr=0.05)
        self.done = []
        self.g = self.make(normal(1, SHAPE))
        self._step()
        self._step()

    def _step(self):
        self.done.append(gradients(4, SHAPE)[len(self.done)])
        self.opt.step([self.make(self.done[-1]), self.make(self.done[-1])])

    def assert_undisturbed(self):
        self._step()
        expected = train(self.device, normal(0, SHAPE), self.done, lr=0.05)
        for p in (self.a, self.b):
            assert_same_bits(p if isinstance(p, np.ndarray) else p.numpy(), expected)


BAD_LAST_GRADIENTS = {
    "transposed shape": (lambda run: run.make(normal(1, (5, 6))), ValueError, r"'b'.*\(5, 6\).*\(6, 5\)"),
    "flat": (lambda run: run.make(normal(1, 30)), ValueError, r"'b'.*\(30,\)"),
    "broadcastable": (lambda run: run.make(normal(1, (1, 5))), ValueError, r"'b'.*\(1, 5\)"),
    "integers": (lambda run: run.make(np.ones(SHAPE, np.int32)), TypeError, "'b'.*int32"),
    "a list": (lambda run: np.ones(SHAPE).tolist(), TypeError, "'b'.*list"),
    "another parameter": (lambda run: run.a, ValueError, "'b' shares memory with parameter 'a'"),
}


@pytest.mark.parametrize("case", BAD_LAST_GRADIENTS)
def test_a_bad_last_gradient(device, case):
    run, (make, error, message) = Run(device), BAD_LAST_GRADIENTS[case]
    with pytest.raises(error, match=message):
        run.opt.step([run.g, make(run)])
    run.assert_undisturbed()


def test_a_gradient_on_another_device(device):
    run, other = Run(device), open_backend("cpu" if device.info.name == "numpy" else "numpy")
    with pytest.raises(ValueError, match=r"'b' is on device (cpu|numpy) but"):
        run.opt.step([run.g, Matrix(normal(1, SHAPE), device=other)])
    run.assert_undisturbed()


@on("pocl", "cuda")
def test_a_host_gradient_is_not_uploaded(device):
    run = Run(device)
    with pytest.raises(ValueError, match=r"'b'.*never moves implicitly"):
        run.opt.step([run.g, normal(1, SHAPE)])
    run.assert_undisturbed()


def unaligned():
    return np.zeros(121, np.uint8)[1:].view(np.float32).reshape(SHAPE)


BAD_STEPS = {
    "too few": (lambda r: r.opt.step([r.g]), ValueError, "grads: got 1, expected 2"),
    "too many": (lambda r: r.opt.step([r.g] * 3), ValueError, "grads: got 3, expected 2"),
    "one stacked array": (lambda r: r.opt.step(np.stack([r.g, r.g])), TypeError, "grads: got ndarray"),
    "wrong name": (lambda r: r.opt.step({"a": r.g, "c": r.g}), ValueError, "missing: 'b'; unexpected: 'c'"),
    "no .grad": (lambda r: r.opt.step(), TypeError, r"'a' has no \.grad"),
    "zero scale": (lambda r: r.opt.step([r.g] * 2, grad_scale=0), ValueError, "grad_scale"),
    "infinite scale": (lambda r: r.opt.step([r.g] * 2, grad_scale=np.inf), ValueError, "grad_scale"),
    "byte order": (lambda r: r.opt.step([r.g, r.g.astype(">f4")]), TypeError, "'b'.*byte order"),
    "unaligned": (lambda r: r.opt.step([r.g, unaligned()]), ValueError, "'b'.*aligned"),
    "masked": (lambda r: r.opt.step([r.g, np.ma.masked_array(r.g)]), TypeError, "'b'.*mask"),
    "complex": (lambda r: r.opt.step([r.g, r.g.astype(np.complex64)]), TypeError, "'b'.*complex64"),
    "own memory, reversed": (lambda r: r.opt.step([r.g, r.b[::-1]]), ValueError, "'b' shares memory"),
    "group with a known array": (lambda r: r.opt.add_group({"c": r.g, "d": r.a[1:]}), ValueError, "'a' and .*'d'"),
    "group with a known name": (lambda r: r.opt.add_group({"c": r.g, "a": r.g.copy()}), ValueError, "'a' twice"),
    "group with a bad option": (lambda r: r.opt.add_group([r.g], lr=-1), ValueError, "lr"),
    "negative lr": (lambda r: setattr(r.opt, "lr", -1), ValueError, "lr"),
    "misspelt attribute": (lambda r: setattr(r.opt, "learning_rate", 1), AttributeError, "learning_rate"),
    "attribute of a group": (lambda r: setattr(r.opt.groups[0], "lr", 1), AttributeError, "lr"),
    "one of two changes": (lambda r: r.opt.groups[0].update(lr=1, eps=-1), ValueError, "eps"),
    "storage option": (lambda r: setattr(r.opt, "state_dtype", "int8"), ValueError, "state_dtype"),
}


@on("cpu", "numpy")
@pytest.mark.parametrize("case", BAD_STEPS)
def test_a_bad_call_with_numpy_arrays(device, case, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", device.info.name)
    run, (call, error, message) = Run(device, np.array), BAD_STEPS[case]
    with pytest.raises(error, match=message):
        call(run)
    run.assert_undisturbed()


@on("cpu", "numpy")
@pytest.mark.parametrize(
    ("change", "undo", "message"),
    [
        (lambda p: p.setflags(write=False), lambda p: p.setflags(write=True), "'b'.*read-only"),
        (lambda p: p.resize(5, 6), lambda p: p.resize(SHAPE), r"'b' was .*\(6, 5\).*\(5, 6\)"),
    ],
)
def test_a_parameter_that_changed_behind_the_optimizers_back(device, change, undo, message, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", device.info.name)
    run = Run(device, np.array)
    change(run.b)
    with pytest.raises(ValueError, match=message):
        run.opt.step([run.g, run.g])
    undo(run.b)
    run.assert_undisturbed()


@on("cpu")
def test_a_failed_compile_of_the_last_kernel(device, monkeypatch):
    def refuse(*_):
        raise RuntimeError("the compiler broke")

    class Fresh(Adam):
        """A class of its own has kernels of its own."""

    run = Run(device, optimizer=Fresh)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the compiler broke"):
        patch.setattr(type(device), "compile", refuse)
        run.opt.step([run.g, run.make(normal(1, SHAPE, "float16"))])
    run.assert_undisturbed()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda a: a, lambda a: a),
        (lambda a: a, lambda a: a.T),
        (lambda a: a[:4], lambda a: a[3:]),
        (lambda a: a[:, 2], lambda a: a[3]),
    ],
)
def test_overlapping_parameters(device, first, second):
    base, other = Matrix(normal(0, SHAPE), device=device), Matrix(normal(0, SHAPE), device=device)
    with pytest.raises(ValueError, match="'x' and parameter 'z' share memory"):
        Adam({"x": window(base, first), "y": other, "z": window(base, second)})


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ([], ValueError, "params"),
        (np.zeros((2, 3), np.float32), TypeError, "params: got ndarray"),
        ({3: np.zeros(3, np.float32)}, TypeError, "params.*3"),
        ([np.zeros(3, np.float32), [1.0]], TypeError, "parameter 1: got list"),
        ({"w": np.zeros(3, np.int32)}, TypeError, "'w'.*int32"),
        ({"w": np.frombuffer(bytes(12), np.float32)}, ValueError, "'w'.*read-only"),
        ({"w": np.lib.stride_tricks.as_strided(np.zeros(3), (2, 2), (8, 8))}, ValueError, "'w'.*overlap"),
        ({"w": unaligned()}, ValueError, "'w'.*aligned"),
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        Adam(params)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *((name, value, ValueError) for name in ("lr", "eps", "weight_decay") for value in (-1e-9, np.nan, np.inf)),
        ("lr", "0.1", TypeError),
        ("lr", True, TypeError),
        ("lr", 10**400, ValueError),
        ("betas", (1.0, 0.9), ValueError),
        ("betas", (0.9, 1.0), ValueError),
        ("betas", (-0.1, 0.9), ValueError),
        ("betas", (0.9, np.nan), ValueError),
        ("betas", 0.9, TypeError),
        ("betas", (0.9, 0.9, 0.9), TypeError),
        ("amsgrad", "False", TypeError),
        ("maximize", None, TypeError),
        ("rounding", "up", ValueError),
        ("state_dtype", "int32", ValueError),
        ("momentum", 0.9, TypeError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=name):
        Adam([np.zeros(3, np.float32)], **{name: value})
