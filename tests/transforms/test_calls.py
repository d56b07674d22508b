"""The arguments and results of `grad` and its kin."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
import tercet.numpy as tnp
from tercet import Matrix, Parameter, custom_gradient, grad, hessian, jacobian, nn, value_and_grad, vjp
from tests.arrays import assert_close, assert_same_bits
from tests.backends import need, on
from tests.matrix.strategies import steps

Point = namedtuple("Point", "x y")
A = np.arange(6.0).reshape(2, 3) / 4


def test_gradients_have_the_structure_of_the_arguments():
    def function(tree, scale, *, shift):
        return scale * (tree["a"][0].sum() + tree["a"][1].x * tree["a"][1].y) + shift, {
            "note": "kept",
            "a": tree["a"][0],
        }

    tree = OrderedDict(a=[A, Point(2.0, np.float32(3))], b=None, c=())
    (value, aux), (found, to_scale) = value_and_grad(function, (0, -1), True)(tree, 2.0, shift=np.ones(()))
    assert (
        type(found) is OrderedDict and type(point := found["a"][1]) is Point and (found["b"], found["c"]) == (None, ())
    )
    assert (value.item(), point.x.item(), point.y.item(), point.y.dtype, to_scale.item()) == (
        20.5,
        6,
        4,
        "float32",
        9.75,
    )
    assert aux["note"] == "kept" and aux["a"].tolist() == A.tolist() and found["a"][0].tolist() == [[2] * 3] * 2


def test_other_arguments_arrive_as_matrices_or_as_they_are():
    seen, log = [], []
    grad(lambda x, *others: seen.extend(others) or x)(1.0, np.arange(2), log, 3, "text", words := np.array(["a"]))
    assert type(seen[0]) is Matrix and seen[1] is log and seen[2:4] == [3, "text"] and seen[4] is words


def test_any_librarys_array_is_an_argument():
    torch = need("torch")
    assert grad(lambda x, y: (x * y).sum())(torch.ones(2), torch.tensor([2.0, 3.0])).tolist() == [2, 3]


@pytest.mark.parametrize("view", [np.s_[:, ::2], np.s_[::-1], np.s_[:0], np.s_[1, 1, ...]])
def test_an_argument_may_be_any_view(view):
    for x in (A[view], A.T[view], np.broadcast_to(A[0], (2, 3))[view]):
        assert_close(grad(lambda x: np.sum(x.T.reshape(-1) ** 2))(x).numpy(), 2 * x)


def test_vjp_pulls_back_any_number_of_times():
    (y, z), pull, aux = vjp(lambda a, b: ((a * b, np.sin(a)), "aux"), A, 2.0, has_aux=True)
    assert aux == "aux" and y.shape == z.shape == A.shape
    for g in (A, A + 1):
        to_a, to_b = pull((g, g * 3))
        assert_close(to_a.numpy(), 2 * g + 3 * g * np.cos(A), rtol=1e-14)
        assert to_b.item() == (g * A).sum() and pull((g, None))[0].tolist() == (2 * g).tolist()
    with pytest.raises(ValueError, match=r"the gradient\[1\]: got shape \(3,\), expected \(2, 3\)"):
        pull((A, A[0]))
    with pytest.raises(ValueError, match="the gradient: got ndarray, expected a list or tuple of 2"):
        pull(A)


def test_jacobian_and_hessian_agree_with_pytorch():
    torch, b = need("torch"), np.array([0.3, -0.2, 0.9])

    def function(xp, a, b):
        return xp.tanh(a @ b) * a[:, 0]

    tensors = torch.tensor(A), torch.tensor(b)
    found = jacobian(lambda p: {"y": function(np, *p)})([A, b])["y"]
    for ours, theirs in zip(
        found, torch.autograd.functional.jacobian(lambda *p: function(torch, *p), tensors), strict=True
    ):
        assert_close(ours.numpy(), theirs.numpy(), rtol=1e-13)
    found = hessian(lambda a, b: function(np, a, b).sum(), (0, 1))(A, b)
    for ours, theirs in zip(found, torch.autograd.functional.hessian(lambda *p: function(torch, *p).sum(), tensors)):
        for one, other in zip(ours, theirs, strict=True):
            assert_close(one.numpy(), other.numpy(), rtol=1e-13, atol=1e-16)
    assert jacobian(lambda x: x[:0])(b).shape == (0, 3)


def test_derivatives_of_the_fourth_order():
    assert grad(grad(grad(grad(lambda x: np.sin(2 * x)))))(0.5).item() == pytest.approx(16 * np.sin(1), 1e-14)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: grad(np.sum)(np.arange(3)), TypeError, r"args\[0\]: got dtype int64, expected floats"),
        (lambda: grad(np.sum)({"w": [1.0, 2]}), TypeError, r"args\[0\]\['w'\]\[1\]: got int, expected floats"),
        (lambda: grad(np.sin)(A), TypeError, r"got float64 of shape \(2, 3\), expected one float"),
        (lambda: grad(np.argmax)(A), TypeError, "got int64 of shape"),
        (lambda: grad(lambda x: None)(A), TypeError, "the result of the function: got NoneType"),
        (lambda: grad(lambda x: (x, x))(1.0), TypeError, "got tuple, .* has_aux=True"),
        (lambda: grad(np.sum, has_aux=True)(A), TypeError, "has_aux: got a function that returns Matrix"),
        (lambda: grad(np.sum, 1)(A), ValueError, "argnums: got 1, expected distinct positions among the call's 1"),
        (lambda: grad(np.sum, "w"), TypeError, "argnums: got 'w'"),
        (lambda: grad(A), TypeError, "function: got ndarray"),
        (lambda: grad(np.sum)((loop := []).append(loop) or loop), ValueError, "nested more than 100 deep"),
    ],
)
def test_a_bad_call_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@custom_gradient(lambda g, y, x, by: g * by / (3 * y * y) * by * by)
def scaled_root(x, by=1.0):
    return by * np.cbrt(np.asarray(x))


def test_a_rule_of_ones_own_may_wrap_any_library_and_gives_second_derivatives():
    assert scaled_root(np.array([8.0])) == 2
    assert grad(lambda x: scaled_root(x, by=6.0))(8.0).item() == pytest.approx(0.5)
    assert hessian(scaled_root)(8.0).item() == pytest.approx(-2 / 9 / 32)


def test_a_rule_gets_and_gives_nested_arguments_and_results():
    def rule(g, _, pair, count):
        return {"a": g[0] * pair["b"], "b": g[0] * pair["a"] + count * g[1]}, None

    function = custom_gradient(rule)(lambda pair, count: (pair["a"] * pair["b"], count * pair["b"]))
    found = grad(lambda pair: function(pair, 5)[1] + function(pair, 1)[0])({"a": 2.0, "b": 3.0})
    assert (found["a"].item(), found["b"].item()) == (3, 7)


def test_a_result_that_is_the_argument_itself_leaves_its_other_uses_alone():
    reverse = custom_gradient(lambda g, y, x: -g)(lambda x: x)
    assert grad(lambda x: reverse(x) + 3 * x)(1.0).item() == 2


@pytest.mark.parametrize(
    ("rule", "function", "error", "message"),
    [
        (lambda g, y, x, z: (g[:1], g), lambda x, z, _: x * z, ValueError, r"got shape \(1, 3\), expected \(2, 3\)"),
        (lambda g, y, x, z: g, lambda x, z, _: x * z, ValueError, "got 1, expected a tuple of 2"),
        (lambda g, y, x, z: (g, g), lambda x, z, outer: x * outer, TypeError, "pass it as an argument"),
    ],
)
def test_a_rule_that_would_miss_something_is_refused(rule, function, error, message):
    with pytest.raises(error, match=message):
        grad(lambda a: custom_gradient(rule)(lambda x, z: function(x, z, a))(a, a).sum())(A)


def test_a_kernels_gradient_has_the_globals_that_its_values_have():
    factor = [2.0]
    scale = tercet.kernel(lambda x: x * factor[0])
    scale(Matrix(1.0, device="cpu"))
    factor[0] = 5.0
    assert [x.item() for x in value_and_grad(scale)(1.0)] == [2, 2]


def test_a_layers_gradients_are_a_dict_that_an_optimizer_takes():
    model = nn.Sequential(nn.Linear(3, 2, device="numpy"), nn.Linear(2, 1, device="numpy")).initialize(0)
    model[0].requires_grad_(False)
    x, before = A.astype("float32"), model[0].weight.numpy()
    found = grad(lambda model, x: model(x).sum())(model, x)
    assert list(found) == list(model.parameters()) and found["0.weight"] is None and found["1.bias"].tolist() == [2]
    tercet.optim.SGD(model.parameters(), 1.0).step(found)
    assert_same_bits(model[0].weight.numpy(), before)
    assert grad(lambda p: (p[0] * p[1]).sum())([model[0].bias, Parameter.ones(2, device="numpy")])[0] is None


@on("pocl", "cuda", slow=["pocl-gpu"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_plain_numpy_function_has_the_cpus_bits(device, dtype):
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(dtype) for shape in ((37, 5), (5, 3)))

    def loss(w):
        return np.mean(np.sin(x @ w))

    for ours, theirs in zip(*(value_and_grad(loss)(Matrix(w, device=place)) for place in (device, "cpu"))):
        assert ours.device is device and ours.dtype == dtype
        assert_same_bits(ours.numpy(), theirs.numpy())


@settings(max_examples=150)
@given(data=st.data(), length=st.integers(1, 7))
def test_views_and_writes_in_any_order_agree_with_finite_differences(data, length):
    """NumPy runs the same program for the differences, so a wrong value would show too."""
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    start, program, arrays = random.normal(size=(2, 3, 4)), [], [np.zeros((2, 3, 4))]
    for _ in range(length):
        at, other = (data.draw(st.integers(0, len(arrays) - 1)) for _ in range(2))
        kind = data.draw(st.sampled_from(["view", "view", "new", "scale", "assign", "reverse"]))
        view = data.draw(steps(arrays[at].shape, broadcasts=False))
        program.append((kind, at, other, view))
        arrays.append(view(arrays[at]) if kind == "view" else arrays[at].copy())

    def function(x, xp):
        arrays = [x * 1]
        for kind, at, other, view in program:
            a, number = arrays[at], xp.sin(arrays[other]).sum() / 8
            if kind == "scale":
                a *= 1 + number
            elif kind == "assign":
                a[..., None][..., ::2] = number
            elif kind == "reverse":
                a += xp.flip(xp.cos(a) if at % 2 else a)
            # A reshape copies or not by the layout, which differs in fresh results, so all are copied to C order.
            arrays.append(view(a) if kind == "view" else xp.array(xp.tanh(a) * number, order="C"))
        return sum((xp.sin(a) * np.random.default_rng(n).normal(size=a.shape)).sum() for n, a in enumerate(arrays))

    direction = random.normal(size=start.shape)
    expected = (function(start + 1e-6 * direction, np) - function(start - 1e-6 * direction, np)) / 2e-6
    found = grad(function)(Matrix(start, device="numpy"), tnp).numpy()
    assert (found * direction).sum() == pytest.approx(expected, rel=1e-6, abs=1e-7)
