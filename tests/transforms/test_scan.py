"""`scan` has the values of the Python loop, and its gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
import tercet.numpy as tnp
from tercet import Matrix, jit, nn, scan
from tercet.transforms import trees
from tests.arrays import assert_same_bits, assert_same_bits_or_both_nan, normal
from tests.backends import need, on, open_backend
from tests.transforms import programs
from tests.transforms.random_programs import loop_case, python_loop

HERE = {"device": "numpy"}


def check_random_body(seed, device):
    (function, arrays), (loop, _) = (loop_case(seed, device, each) for each in (scan, python_loop))
    for ours, expected in zip(function(*arrays), loop(*arrays)):
        assert_same_bits_or_both_nan(ours.numpy(), expected.numpy())


@given(st.integers(0, 2**32))
def test_random_bodies_have_the_values_and_the_gradients_of_the_loop(seed):
    check_random_body(seed, device := open_backend("numpy"))
    found = []
    for loop, wrap in ((scan, jit), (scan, lambda function: function), (python_loop, lambda function: function)):
        function, arrays = loop_case(seed, device, loop, ["float64"])
        total = tercet.grad(lambda *x, f=function: sum(y.astype("float64").sum() for y in f(*x)), (0, 1, 2))
        found.append(wrap(total)(*arrays))
    for jitted, alone, expected in zip(*found):
        assert_same_bits_or_both_nan(jitted.numpy(), alone.numpy())
        np.testing.assert_allclose(alone.numpy(), expected.numpy(), 1e-5, 1e-6)


@on("cpu", slow=("pocl", "pocl-gpu", "rusticl", "cuda"))
def test_random_bodies_have_the_values_of_the_loop_when_compiled(device):
    examples = settings(max_examples=12 if device.info.name == "cpu" else 3)
    examples(given(st.integers(0, 2**32))(lambda seed: check_random_body(seed, device)))()


def test_values_and_gradients_are_equal_on_every_device(device):
    for ours, expected in zip(programs.loops(device, 7), programs.loops(open_backend("cpu"), 7), strict=True):
        assert_same_bits(ours, expected)


@on("cpu")
def test_a_small_body_is_one_kernel_and_a_large_one_is_repeated_whatever_the_length(device):
    def sources(width, length):
        function = jit(lambda xs: scan(lambda c, x: (tnp.tanh(c + x), c.sum()), xs[0], xs))
        function(Matrix.zeros((length, width), device=device))
        return function.report().sources, any("times" in step for step in function.report().steps)

    assert sources(2, 5) == sources(2, 30_000) and not sources(2, 5)[1]
    assert sources(900, 5) == sources(900, 3000) and sources(900, 5)[1]


@on("cpu", "rusticl", "pocl-gpu")
def test_a_hundred_thousand_steps(device):
    xs = Matrix(np.arange(100_000) % 7, "int32", device)
    last, ys = scan(lambda total, x: (total + x, total), Matrix(0, "int32", device), xs, reverse=True)
    totals = np.cumsum(xs.numpy()[::-1])
    assert last.item() == totals[-1] and np.array_equal(ys.numpy()[:-1], totals[-2::-1])


@on("cpu")
def test_a_replayed_body_over_more_steps_than_are_joined_at_once(device):
    last, ys = scan(lambda c, _: (c + 1, c[np.array([0])]), Matrix.zeros(500, "int32", device), length=9001)
    assert last[7].item() == 9001 and np.array_equal(ys.numpy()[:, 0], np.arange(9001))


@on("cpu", "numpy")
@pytest.mark.parametrize("length", [0, 1])
def test_the_shortest_loops(device, length):
    start, xs = Matrix([1.0, 2.0], device=device), Matrix.ones((length, 2), "float64", device)
    (last, ys), pull = tercet.vjp(lambda start, xs: scan(lambda c, x: (c * 3 + x, c[:1]), start, xs), start, xs)
    assert (last.tolist(), ys.shape) == ([[1, 2], [4, 7]][length], (length, 1))
    to_start, to_xs = pull((start, tnp.ones_like(ys)))
    assert (to_start.tolist(), to_xs.tolist()) == ([[1, 2], [4, 6]][length], [[1, 2]] * length)
    last[0] = 9
    assert start[0].item() == 1


@on("cpu", "numpy")
def test_nested_structures_numbers_and_swaps(device):
    def body(carry, x):
        (a, b), count = carry["pair"], carry["count"]
        return {"count": count + 1, "none": None, "pair": (b, a + x[0] * x[1])}, [a, None, {"count": count}]

    xs = np.arange(4, dtype=np.float32), Matrix.ones(4, device=device)
    last, (firsts, nothing, rest) = scan(body, {"pair": (0.5, 1), "count": 0, "none": None}, xs)
    assert [x.item() for x in last["pair"]] == [2.5, 5] and {x.dtype for x in last["pair"]} == {np.dtype("float32")}
    assert (firsts.tolist(), nothing, rest["count"].tolist()) == ([0.5, 1, 0.5, 2], None, [0, 1, 2, 3])


@on("cpu", "numpy")
def test_a_body_may_write_to_its_carry_and_to_arrays_from_outside(device):
    start, visits = Matrix.zeros(3, device=device), Matrix.zeros(2, "int64", device)

    def body(carry, x):
        carry[1:] += x
        visits[1] += 1
        return carry, carry

    last, ys = scan(body, start, Matrix([1, 2], "float32", device))
    assert (last.tolist(), ys.tolist()) == ([0, 3, 3], [[0, 1, 1], [0, 3, 3]])
    assert (start.tolist(), visits.tolist()) == ([0, 0, 0], [0, 2])


def nested(loop, rate, xs):
    def outer(carry, row):
        carry, ys = loop(lambda c, x: (c := tnp.sin(c * rate[0] + x), c * rate[1]), carry, row, reverse=True)
        return carry, ys.sum()

    last, sums = loop(outer, rate[0] * 1, xs)
    return last + (sums**2).sum()


@on("cpu", "numpy")
def test_a_scan_in_a_scan_has_first_and_second_derivatives(device):
    arrays = Matrix([0.7, 1.3], device=device), Matrix(normal(0, (3, 4), "float64"), device=device)
    assert nested(scan, *arrays).item() == nested(python_loop, *arrays).item()
    for transform in (tercet.grad, tercet.hessian):
        ours, expected = (transform(nested, (1, 2))(loop, *arrays) for loop in (scan, python_loop))
        for got, wanted in zip(*map(trees.leaves, (ours, expected)), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-10, 1e-12)


def test_the_gradient_is_pytorchs():
    torch, (w, xs) = need("torch"), (normal(0, (4, 4), "float64"), normal(1, (6, 3, 4), "float64"))
    ours = tercet.grad(lambda w, xs: scan(lambda h, x: (h := np.tanh(h @ w + x), h), xs[0] * 0, xs)[1].sum(), (0, 1))
    theirs = [torch.tensor(array, requires_grad=True) for array in (w, xs)]
    h = torch.zeros(3, 4, dtype=torch.float64)
    sum((h := torch.tanh(h @ theirs[0] + x)).sum() for x in theirs[1]).backward()
    for got, tensor in zip(ours(w, xs), theirs):
        np.testing.assert_allclose(got.numpy(), tensor.grad.numpy(), 1e-11, 1e-13)


def test_the_gradient_uses_what_the_body_saw_even_if_that_changes_afterwards():
    def total(loop, weights):
        x, scale = weights[0] * 1, Matrix(2.0, **HERE)
        for w in (weights[1] * 1, weights[2] * 1):
            x, _ = loop(lambda c, _: (c * w * scale + 1, c), x, weights)  # noqa: B023
            w *= 5
            scale += 1
        return x

    weights = Matrix([1.0, 0.5, 0.25], **HERE)
    assert tercet.grad(total, 1)(scan, weights).tolist() == tercet.grad(total, 1)(python_loop, weights).tolist()


def test_a_gradient_inside_the_body_and_around_it():
    def energy(loop, stiffness):
        force = tercet.grad(lambda q: -(stiffness * q**4).sum())
        return loop(lambda q, h: (q + h * force(q), q), Matrix([1.0, -0.5], **HERE), Matrix([0.1] * 3, **HERE))[0].sum()

    ours, expected = (tercet.grad(energy, 1)(loop, Matrix(0.3, **HERE)).item() for loop in (scan, python_loop))
    assert ours == pytest.approx(expected, 1e-13)


class Noisy(nn.Layer):
    def __init__(self, loop, device):
        self.loop, self.cell, self.dropout = loop, nn.Linear(4, 4, device=device), nn.Dropout(0.4)
        self.table = nn.Embedding(5, 4, device=device)

    def forward(self, ids):
        step = lambda h, x: (h := tnp.tanh(self.dropout(self.cell(h)) + self.table(x)), h)  # noqa: E731
        return self.loop(step, self.table(ids[:, 0]), ids.T)[1].sum((0, 2))[:, None]


@on("cpu", "numpy")
def test_dropout_and_lookups_in_a_body_are_those_of_the_loop(device):
    ids, found = np.arange(18).reshape(3, 6) % 5, []
    for loop in (scan, python_loop):
        model = Noisy(loop, device).initialize(0)
        results = [tercet.value_and_grad(lambda model: model(ids).sum())(model) for _ in range(2)]
        session = tercet.TrainingSession(model, nn.MSELoss(), tercet.optim.SGD(model.parameters(), 0.01))
        session.run([(ids, np.ones((3, 1)))] * 5)
        found.append([x.numpy() for x in trees.leaves([results, model.parameters()])])
        with pytest.raises(IndexError, match="got 5"):
            model(ids + (np.arange(6) == 4))
    for ours, expected in zip(*found, strict=True):
        np.testing.assert_allclose(ours, expected, 1e-4, 1e-5)


def test_a_body_may_take_an_optimizers_step():
    def run(loop):
        optimizer = tercet.optim.Adam([w := Matrix([1.0, 2.0], **HERE)], 0.1)

        def body(carry, x):
            value, gradient = tercet.value_and_grad(lambda w: ((w - x) ** 2).sum())(w)
            optimizer.step([gradient])
            return carry, value

        return loop(body, w[0], Matrix(normal(0, (5, 2), "float64"), **HERE))[1].tolist(), w.tolist(), optimizer.steps

    assert run(scan) == run(python_loop)


X = Matrix([[1.0, 2.0], [3.0, 4.0]], "float32", "numpy")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scan(3, X[0], X), TypeError, "body: got int"),
        (lambda: scan(lambda c, x: c, X[0], X), TypeError, r"got Matrix, expected the pair \(carry, y\)"),
        (lambda: scan(lambda c, x: (c[:1], x), X[0], X), ValueError, r"shape \(1,\), expected float32 of shape \(2,\)"),
        (lambda: scan(lambda c, x: (c > x, x), X[0], X), TypeError, "the next carry: got bool .* expected float32"),
        (lambda: scan(lambda c, x: (c[0], x), (X[0], X[1]), X), ValueError, "expected a list or tuple of 2"),
        (lambda: scan(lambda c, x: (x, x), None, X), TypeError, "got Matrix, expected None as before"),
        (lambda: scan(lambda c, x: (c, "y"), X[0], X), TypeError, "y: got str"),
        (lambda: scan(lambda c, x: (c, x), X[0]), ValueError, "length: got None"),
        (lambda: scan(lambda c, x: (c, x), X[0], X, 3), ValueError, "xs: got 2 rows, expected 3"),
        (lambda: scan(lambda c, x: (c, x), X[0], (X, X[:1])), ValueError, r"xs\[1\]: got 1 rows"),
        (lambda: scan(lambda c, x: (c, x), X[0], X[0, 0]), ValueError, r"xs: got shape \(\)"),
        (lambda: scan(lambda c, x: (c, x), X[0], None, -1), ValueError, "length: got -1"),
        (lambda: scan(lambda c, x: (c, x.__iadd__(1)), X[0], X), ValueError, "read-only"),
        (lambda: scan(lambda c, x: (c if x[0] else -c, x), X[0], X), RuntimeError, r"scan cannot .*line \d+"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_body_with_effects_in_python_is_refused_and_they_are_undone():
    log, count, random = [], 0, np.random.default_rng(0)

    def counting(c, x):
        nonlocal count
        count += 1
        return c + count, x

    bodies = {
        "log": lambda c, x: (c, log.append(x + 1)),
        "count": counting,
        "random": lambda c, x: (c + random.random(), x),
    }
    for name, body in bodies.items():
        with pytest.raises(RuntimeError, match=f"the body changes {name}"):
            scan(body, X[0], X)
    assert (log, count) == ([], 0)


def test_a_gradient_that_would_be_lost_through_an_outer_array_is_refused():
    def total(w):
        out = tnp.zeros_like(w)
        scan(lambda c, x: (c, out.__iadd__(x * w)), w, X)
        return out.sum()

    with pytest.raises(TypeError, match="make that array part of the carry"):
        tercet.grad(total)(X[0])
