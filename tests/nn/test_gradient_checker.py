"""Finite differences for the built-in layers, and layers of a user's own, right and wrong."""

import numpy as np
import pytest

import tercet
from tercet import Matrix, Parameter, nn
from tests.arrays import assert_same_bits, normal
from tests.backends import on

HERE = {"device": "numpy"}


def images(seed=0):
    return Matrix(normal(seed, (2, 3, 5, 6)), **HERE)


class Gate(nn.Layer):
    """x times the tanh of a weight for each column."""

    def __init__(self, device="numpy"):
        self.weight = Parameter(normal(3, 6), device=device)

    def forward(self, x):
        self.x, self.gate = x, tercet.tanh(self.weight)
        return x * self.gate

    def backward(self, gradient):
        self.weight.grad = (gradient * self.x).reshape(-1, 6).sum(0) * (1 - self.gate * self.gate)
        return gradient * self.gate


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(6, 4, **HERE),
        lambda: nn.Conv2d(3, 2, (2, 3), (2, 1), 1, (1, 2), **HERE),
        lambda: nn.Conv2d(6, 2, 2, layout="NHWC", dtype="bfloat16", **HERE),
        lambda: nn.MaxPool2d(3, 2, 1),
        lambda: nn.AvgPool2d(3, 2, 1),
        lambda: nn.BatchNorm(3, **HERE),
        lambda: nn.BatchNorm(3, **HERE).eval(),
        lambda: nn.Sequential(nn.Conv2d(3, 2, 2, **HERE), nn.BatchNorm(2, **HERE), nn.Dropout(), nn.Tanh()),
        lambda: nn.Sequential(Gate(), nn.Linear(6, 2, **HERE)),
        *(nn.Dropout, nn.Flatten, nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax, Gate),
    ],
)
def test_a_right_layer_passes_and_is_left_as_it_was(make):
    layer, x = make().initialize(0), images()
    before = {name: array.numpy() for name, array in layer.state_dict().items()}
    errors = nn.check_gradients(layer, x, samples=6)
    assert list(errors) == ["input", *layer.parameters()]
    assert all(error < 1e-6 for error in errors.values())
    assert_same_bits(x.numpy(), images().numpy())
    for name, array in layer.state_dict().items():
        assert_same_bits(array.numpy(), before[name])


@pytest.mark.parametrize("kind", [nn.NLLLoss, nn.CrossEntropyLoss, nn.MSELoss, nn.BCELoss, nn.HuberLoss])
def test_a_right_loss_passes(kind):
    rng = np.random.default_rng(0)
    target = rng.integers(0, 4, 5) if issubclass(kind, nn.NLLLoss) else rng.uniform(-2, 2, (5, 4)).astype("float32")
    assert nn.check_gradients(kind(), Matrix(rng.uniform(0.1, 0.9, (5, 4)), **HERE), target)["input"] < 1e-6


def spoiled(change):
    """A Gate whose two gradients pass through `change(of_input, of_weight, old_of_weight)`."""

    class Spoiled(Gate):
        def backward(self, gradient):
            old = self.weight.grad
            result, self.weight.grad = change(super().backward(gradient), self.weight.grad, old)
            return result

    return Spoiled()


def with_one(array, value):
    array.reshape(-1)[3] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, old: (x * 1.001, w), r"differences: input by [^,]*$"),
        (lambda x, w, old: (x, -w), r"differences: weight by 2$"),
        (lambda x, w, old: (x[::-1], w), "input by"),
        (lambda x, w, old: (with_one(x, 0), w), "input by"),
        (lambda x, w, old: (with_one(x, np.nan), w), "input by nan"),
        (lambda x, w, old: (x, old), "weight by nan"),
        (lambda x, w, old: (x, old + w), "weight by nan"),
        (lambda x, w, old: (x, None), "the gradient of weight: got NoneType"),
        (lambda x, w, old: (None, w), "the gradient of input: got NoneType"),
        (lambda x, w, old: (x[0], w), r"the gradient of input: got shape \(3, 5, 6\)"),
    ],
)
def test_a_wrong_layer_fails(change, message):
    with pytest.raises(AssertionError, match=message):
        nn.check_gradients(spoiled(change), images(), samples=2)


def test_a_layer_that_ignores_the_incoming_gradient_fails():
    class Deaf(nn.Tanh):
        def backward(self, gradient):
            return super().backward(gradient * 0 + 1)

    with pytest.raises(AssertionError, match=r"Deaf\.backward is off"):
        nn.check_gradients(Deaf(), images())


def test_a_loss_that_forgets_the_mean_fails():
    class Summed(nn.MSELoss):
        def backward(self):
            return super().backward() * 180

    with pytest.raises(AssertionError, match="input by"):
        nn.check_gradients(Summed(), images(), images(1))


@on("cpu")
def test_a_layer_may_keep_a_kernel_and_a_device(device):
    class Cube(nn.Layer):
        def __init__(self):
            self.device, self.times_square = device, tercet.kernel(lambda a, x, factor: factor * a * x * x)

        def forward(self, x):
            self.x = x
            return self.times_square(x, x, 1.0)

        def backward(self, gradient):
            return self.times_square(gradient, self.x, 3.0)

    layer, x = Cube(), normal(0, 9, "float64")
    layer(Matrix(x, device=device))
    assert nn.check_gradients(layer, x)["input"] < 1e-6


@pytest.mark.parametrize(("layer", "target"), [(nn.MSELoss(), None), (nn.ReLU(), np.zeros(3)), (nn.ReLU, None)])
def test_only_a_loss_takes_a_target(layer, target):
    with pytest.raises(TypeError, match="expected a Layer with no target, or a Loss with one"):
        nn.check_gradients(layer, np.zeros(3), target)
