"""Every rule, to the second order, against finite differences and against PyTorch."""

import re

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix
from tercet.devices.runtime.launch import launch
from tercet.devices.runtime.listening import PRIMITIVES
from tercet.devices.runtime.view import unwrap
from tercet.kernels.skeletons import basic
from tercet.transforms.gradients.rules import RULES
from tests.backends import need
from tests.transforms import operations

each_line = pytest.mark.parametrize("line", operations.LINES, ids=lambda line: line[:40])

#: What gives no floats, or floats that depend on no array's values.
NOT_DIFFERENTIABLE = """
    all allclose any arange argmax argmin argsort array_equal array_equiv bitwise_and bitwise_or bitwise_xor invert
    left_shift right_shift broadcast_shapes can_cast count_nonzero empty equal errstate eye finfo greater greater_equal
    identity iinfo isclose isdtype isfinite isinf isnan issubdtype less less_equal logical_and logical_not logical_or
    logical_xor ndim nonzero not_equal ones ones_like result_type searchsorted shape signbit size tri zeros
"""


def random_like(arrays, seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=tuple(array.shape)) for array in arrays]


def objective(line, library, place):
    """One number, in which a curved function of each result has a random weight."""

    def function(arrays):
        results = operations.run(line, library, arrays | {name: place(x) for name, x in operations.CONSTANTS.items()})
        return sum((place(w) * library.sin(y)).sum() for w, y in zip(random_like(results, 1), results))

    return function


def ours(line):
    """The point, a direction, the objective's gradient, and the objective."""
    point = operations.inputs()
    function = objective(line.partition(" => ")[0], tnp, lambda array: Matrix(array, device="numpy"))
    return point, dict(zip(point, random_like(point.values(), 2))), tercet.grad(function), function


def placed(point):
    return {name: Matrix(array, device="numpy") for name, array in point.items()}


def along(gradient, direction):
    return lambda arrays: sum((g * direction[name]).sum() for name, g in gradient(arrays).items())


@each_line
def test_against_finite_differences(line):
    point, direction, gradient, function = ours(line)
    for curve in (function, along(gradient, direction)):
        found = tercet.grad(curve)(placed(point))
        for name in (name for name in point if re.search(rf"\b{name}\b", line)):
            above, below = (curve(placed(point | {name: point[name] + h * direction[name]})) for h in (1e-7, -1e-7))
            expected = (above - below).item() / 2e-7
            assert (found[name] * direction[name]).sum().item() == pytest.approx(expected, rel=2e-5, abs=2e-6), name


@each_line
def test_against_pytorch(line):
    torch, (point, direction, gradient, _) = need("torch"), ours(line)
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in point.items()}
    value = objective(line.rpartition(" => ")[2], torch, torch.tensor)(tensors)
    options = {"create_graph": True, "materialize_grads": True}
    first = torch.autograd.grad(value, list(tensors.values()), **options)
    slope = sum((g * torch.tensor(direction[name])).sum() for name, g in zip(point, first))
    second = torch.autograd.grad(slope, list(tensors.values()), **options)
    # PyTorch's trigamma has only nine digits.
    tolerance = 1e-7 if "lgamma" in line else 1e-11
    for found, expected in (
        (gradient(placed(point)), first),
        (tercet.grad(along(gradient, direction))(placed(point)), second),
    ):
        for name, tensor in zip(point, expected):
            np.testing.assert_allclose(found[name].numpy(), tensor.detach().numpy(), tolerance, tolerance, err_msg=name)


def test_every_primitive_has_a_rule():
    assert set(PRIMITIVES) == set(RULES)


def test_a_launch_takes_keywords_while_a_tape_is_alive(device):
    x = Matrix([1.0, 2.0], "float32", device)
    _, pull = tercet.vjp(lambda x: x * x, x)
    launch(basic.multiples(), [unwrap(counts := Matrix.empty(3, "int64", device))], scalars=[5], settings=())
    assert counts.tolist() == [0, 5, 10]
    assert pull(x)[0].tolist() == [2.0, 8.0]


def test_every_function_is_in_the_table_or_has_no_gradient():
    used = re.findall(r"np\.(?:linalg\.)?(\w+)", " ".join(line.partition(" => ")[0] for line in operations.LINES))
    covered = [getattr(tnp, name, None) or getattr(tnp.linalg, name) for name in [*used, *NOT_DIFFERENTIABLE.split()]]
    functions = {
        name: x for module in (tnp, tnp.linalg) for name in module.__all__ if callable(x := getattr(module, name))
    }
    assert [name for name, x in functions.items() if not isinstance(x, type) and x not in covered] == []
