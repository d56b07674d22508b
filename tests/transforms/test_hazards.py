"""Places where other libraries have given a wrong gradient without a word."""

import gc
import math
import re
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix, Parameter, grad, hessian, stop_gradient, vjp
from tercet.devices.runtime import listening
from tests.backends import on
from tests.numpy.comparing import far_device

EVERYWHERE = on("cpu", "numpy", slow=["pocl", "pocl-gpu", "cuda"])
CUT = r"being differentiated|has no gradient"


def gradient(function, values, device="numpy", dtype="float32"):
    return grad(function)(Matrix(values, dtype, device)).tolist()


def written(x):
    y = x * 1
    y[1:][0] = 7
    return y.sum()


@EVERYWHERE
@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (np.max, [3, 3, 1], [0.5, 0.5, 0]),
        (lambda x: np.sum(np.maximum(x, 0)), [-1, 0, 2], [0, 0.5, 1]),
        (lambda x: tercet.nn.ReLU()(x).sum(), [-1, 0, 2], [0, 0, 1]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
        (lambda x: np.hypot(x[0], x[1]) + np.arctan2(x[0], x[1]), [0, 0], [0, 0]),
        (np.std, [2, 2], [0, 0]),
        (abs, 0, 0),
        (lambda x: x**0, 0, 0),
        (lambda x: x ** np.zeros_like(x), 0, 0),
        (lambda x: 0.0**x, 2, 0),
        (lambda x: x**2, -3, -6),
        (lambda x: x**3, -2, 12),
        (lambda x: np.sum(np.where(x > 0, np.log(x), 0)), [0, 2], [0, 0.5]),
        (lambda x: np.sum(np.where(x > 0, np.sqrt(x) / x, 0)), [0, -1, 4], [0, 0, -0.0625]),
        (lambda x: np.sum(np.sqrt(np.maximum(x, 0))), [-1, 4], [0, 0.25]),
        (lambda w: np.sum(w[[0, 0, 2]] * np.arange(1, 4, dtype="f")), [1, 1, 1], [3, 0, 3]),
        (lambda x: np.sum(x[1:] * x[:-1]), [1, 2, 3], [2, 4, 2]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (lambda x: np.cumprod(x).sum(), [2, 0, 3], [1, 8, 0]),
        (lambda x: tnp.logsumexp(x), [0, -np.inf], [1, 0]),
        (lambda x: np.logaddexp(x[0], x[1]), [5, 5], [0.5, 0.5]),
        (lambda x: Matrix([x[1], 2 * x[0]]).sum(), [1, 1], [2, 1]),
        (written, [1, 2, 3], [1, 0, 1]),
        (lambda x: x * x if x > 0 else -x, -2, -1),
        (lambda x: x * x if x.item() > 1 else 0.0, 3, 6),
        (lambda x: x * x if x.item() > 1 else 0.0, 0, 0),
        (grad(lambda x: x**3), 2, 12),
        (lambda x: x * grad(lambda y: x + y)(x), 5, 1),
        (lambda x: x * stop_gradient(x), 5, 5),
    ],
)
def test_a_known_gradient(device, function, at, expected):
    assert gradient(function, at, device) == expected


def test_a_broadcast_is_summed_into_its_own_dtype_and_an_unused_argument_gets_zeros():
    x, b, unused = np.ones((3, 2)), np.ones(2, "float16"), np.ones(3, "float32")
    found = grad(lambda b, unused: np.sum(x * b + b), (0, 1))(b, unused)
    assert [(g.dtype, g.tolist()) for g in found] == [("float16", [6, 6]), ("float32", [0, 0, 0])]


@pytest.mark.parametrize("make", [np.array, Matrix, Parameter])
def test_one_array_given_twice_counts_once(make):
    x = make(3.0)
    assert grad(lambda a, b: a * b)(x, x).item() == 3
    assert [g.item() for g in grad(lambda a, b: a * b * b, (0, 1))(x, x)] == [9, 18]


def test_an_argument_that_is_also_closed_over_is_a_constant_there_unless_it_is_a_parameter():
    x, weight = Matrix(3.0), Parameter(3.0)
    assert grad(lambda a: a * x)(x).item() == grad(lambda a: a * stop_gradient(weight))(weight).item() == 3
    with pytest.raises(TypeError, match="pass the layer itself"):
        grad(lambda _: weight * 2)(weight)


def shared_earlier():
    c = Matrix([2.0], device="cpu")
    return c, np.asarray(c)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (c := np.array([2.0]), c),
        lambda: (c := Matrix([2.0], device="cpu"), c),
        lambda: (tercet.asmatrix(c := np.array([2.0])), c),
        shared_earlier,
    ],
)
def test_a_constant_that_changes_later_counts_as_it_was(make):
    c, handle = make()

    def function(x):
        y = x * c
        handle[0] = 5
        return (y + x * c).sum()

    assert gradient(function, [1], "cpu", "float64") == [7]
    handle[0] = 2
    _, pull = vjp(lambda x: x * c, np.ones(1))
    handle[0] = 5
    assert pull(np.ones(1))[0].tolist() == [2]


def test_a_pullback_outlives_a_step_and_a_change_to_its_result():
    weight = Parameter([2.0], device="numpy")
    y, pull = vjp(lambda w: np.exp(w * w), weight)
    y *= 0
    tercet.optim.SGD([weight], 1.0).step([Matrix([1.0], device="numpy")])
    np.testing.assert_allclose(pull([1])[0].numpy(), [4 * math.exp(4)])


def into_numpy(x):
    out = np.zeros(2)
    out[0] = x[0]
    return out.sum() + x[1]


def added_to_numpy(x):
    total = np.zeros(2)
    total += x
    return np.sum(total * 2)


def in_a_thread(x):
    found = []

    def work():
        try:
            found.append(x * 2)
        except TypeError as error:
            found.append(error)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    if isinstance(found[0], Exception):
        raise found[0]
    return found[0].sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.asarray(x).sum(),
        lambda x: np.array([x[0], x[1]]).sum(),
        lambda x: x.numpy().sum(),
        lambda x: sum(x.tolist()),
        lambda x: x.native().sum(),
        lambda x: np.from_dlpack(x).sum(),
        lambda x: math.sin(x[0]),
        lambda x: float(x[0]) * x[1],
        lambda x: x.sum().item(),
        lambda x: (2 * x[0].item() + 1) * x[1],
        lambda x: np.exp(x[0].item()) * x[1],
        lambda x: np.multiply(x[0].item(), x).sum(),
        lambda x: (np.ones(2) * x[0].item() * x).sum(),
        lambda x: (x * [x[0].item(), 1]).sum(),
        lambda x: np.stack([x[0].item(), x[1]]).sum(),
        lambda x: x.stats().mean * x[0],
        lambda x: Matrix.normal(3, std=x[0], seed=0).sum(),
        lambda x: tercet.nn.functional.scaled_dot_product_attention(*[x[None]] * 3, scale=x[0]).sum(),
        lambda x: np.median(x),
        lambda x: np.cbrt(x).sum(),
        lambda x: np.linalg.det(x * x[:, None]),
        lambda x: np.ones(2).dot(x),
        lambda x: tnp.arange(x[0], 5).sum(),
        lambda x: x.copy_to(np.zeros(2)) or x.sum(),
        lambda x: tercet.optim.SGD([y := x * 1]).step([y * 1]) and y.sum(),
        into_numpy,
        added_to_numpy,
        in_a_thread,
    ],
)
def test_a_way_out_of_the_tape_raises(function):
    with pytest.raises((TypeError, ValueError)) as caught:
        gradient(function, [1, 2], dtype="float64")
    # NumPy's assignment puts an error of its own in front.
    assert re.search(CUT, f"{caught.value} {caught.value.__cause__}") and listening.current.device is None


def test_looking_is_allowed(capsys):
    def function(x):
        print(x, f"{x.sum():.1f}", x.stats().max, int(x[0]), x.argmax().numpy(), stop_gradient(x).numpy())
        assert np.isfinite(x[0].item()) and np.sqrt(x[1].item()) > 1
        return x.sum() + np.median(stop_gradient(x))

    assert gradient(function, [1, 2]) == [1, 1] and "3.0 2.0 1 1 [1. 2.]" in capsys.readouterr().out


def test_a_write_to_an_argument_under_another_name_raises():
    def function(a, b):
        b *= 2
        return (a * a).sum()

    for x in (np.ones(2), Matrix([1.0, 1.0])):
        with pytest.raises(TypeError, match="changed under another name"):
            grad(function)(x, x)


def test_a_second_derivative_survives_a_zero_gradient():
    """At a minimum the residual is zero, and so is the gradient that reaches `exp`."""
    assert hessian(lambda x: (np.exp(x) - 1) ** 2)(0.0).item() == 2


def test_numpy_arrays_are_operands_on_any_device_and_only_inside():
    x, c = Matrix([1.0, 2.0], device=far_device()), np.array([3.0, 4.0])
    found = grad(lambda x, d: np.sum(c * x + np.dot(np.eye(2), x) * d + np.stack([x, c])[0] + tnp.ones(2)))(x, c)
    assert found.device is far_device() and found.tolist() == [7, 9]
    with pytest.raises(ValueError, match="never moves implicitly"):
        x * c


def test_gradients_have_memory_of_their_own():
    g = Matrix([1.0, 1.0], device="cpu")
    a, b = vjp(lambda a, b: a + b, np.zeros(2), np.zeros(2))[1](g)
    a += 1
    assert (a.tolist(), b.tolist(), g.tolist()) == ([2, 2], [1, 1], [1, 1])
    grad(np.sum)(np.zeros(2))[0] = 5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_add_up_in_float32(dtype):
    """In their own dtype, the total would stop growing at 256 or at 2,048."""
    assert gradient(lambda x: sum(x.astype("float32").sum() for _ in range(2560)), [1], "cpu", dtype) == [2560]
    assert gradient(lambda x: (x * tnp.ones(4096, dtype)).sum(dtype="float32"), [1], dtype=dtype) == [4096]


@on("cpu")
def test_a_long_chain_needs_no_recursion_and_is_freed_without_a_collection(device):
    seen = []

    def function(x):
        for _ in range(100_000):
            x = -x
        seen.append(weakref.ref((y := np.exp(x))._view.storage))
        return y.sum()

    gc.collect()
    before = set(listening.tapes)
    gc.disable()
    try:
        assert gradient(function, [0], device) == [1] and seen[0]() is None and listening.tapes <= before
    finally:
        gc.enable()


@on("cpu")
def test_what_no_rule_needs_is_freed_during_the_forward_pass(device):
    def function(x):
        for _ in range(50):
            x = x + 1
        return x.sum()

    x = Matrix.zeros(2**18, device=device)
    device.release_memory()
    tracemalloc.start()
    try:
        grad(function)(x)
        assert tracemalloc.get_traced_memory()[1] < 6 * x.nbytes
    finally:
        tracemalloc.stop()
