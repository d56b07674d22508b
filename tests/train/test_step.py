import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.optim import SGD
from tercet.train.pixels import Pixels
from tercet.train.step import TrainingStep
from tests.arrays import assert_same_bits, normal
from tests.backends import on


def _losses(device, dtype, record, change=lambda model: None):
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(device, dtype).initialize(0)
    step = TrainingStep(model, nn.CrossEntropyLoss(), SGD(model.parameters(), lr=0.1), record=record)
    random, losses = np.random.default_rng(0), []
    for number in range(7):
        if number == 4:
            change(model)
        losses.append(step(random.normal(size=(5, 1, 4, 4)), random.integers(0, 3, 5))[0])
    return [loss.item() for loss in losses]


@on("numpy")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_replayed_convolution_equals_an_eager_one(device, dtype):
    assert _losses(device, dtype, True) == _losses(device, dtype, False)


@on("numpy")
@pytest.mark.parametrize("pair", [(2, 2), [2, 2], (np.int64(2), np.int64(2))], ids=["tuple", "list", "numpy"])
def test_a_change_of_geometry_is_not_replayed_over(device, pair):
    def change(model):
        model[0].padding = model[0].dilation = pair

    changed = _losses(device, "float32", True, change)
    assert changed == _losses(device, "float32", False, change)
    assert changed != _losses(device, "float32", True)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "float32"), ("cpu", "bfloat16"), ("pocl", "float32")], indirect=["device"]
)
@pytest.mark.parametrize("batch_size", [None, 3])
def test_bytes_that_the_device_divides_train_as_numpys_quotients_do(device, dtype, batch_size):
    stored, labels = np.arange(256, dtype=np.uint8).reshape(8, 32), np.arange(8) % 3

    def trained(x):
        model = nn.Linear(32, 3, dtype=dtype, device=device).initialize(0)
        optimizer = SGD(model.parameters(), lr=0.5)
        tercet.TrainingSession(model, nn.CrossEntropyLoss(), optimizer, batch_size=batch_size).run([(x, labels)] * 4)
        return model.weight.numpy()

    assert_same_bits(trained(Pixels(stored, 255.0)), trained(stored.astype(np.float32) / np.float32(255)))


@on("cpu")
def test_a_step_gives_the_gradients_of_the_layers_called_one_by_one(device):
    def made():
        layers = nn.Conv2d(2, 4, 3, device=device), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(36, 3, device=device)).initialize(1), nn.CrossEntropyLoss()

    x, y = normal(0, (5, 2, 7, 7)), np.arange(5) % 3
    (model, loss), (by_hand, its_loss) = made(), made()
    tercet.TrainingSession(model, loss, SGD(model.parameters(), lr=0.0)).run([(x, y)])
    its_loss(by_hand(x), y)
    gradient = its_loss.backward()
    for layer in reversed(list(by_hand)):
        gradient = layer.backward(gradient)
    for name, parameter in model.parameters().items():
        assert_same_bits(parameter.grad.numpy(), by_hand.parameters()[name].grad.numpy())


class Scale(nn.Layer):
    def __init__(self):
        self.factors = {"all": [1.0, 1.0]}

    def forward(self, x):
        return x * (self.factors["all"][0] * self.factors["all"][1])

    backward = forward


@pytest.mark.parametrize("is_in_place", [True, False])
def test_an_option_inside_a_dict_or_a_list_is_not_replayed_over(is_in_place):
    model = nn.Sequential(nn.Linear(2, 1, device="numpy"), scale := Scale()).initialize(0)
    step = TrainingStep(model, nn.MSELoss(), SGD(model.parameters(), lr=0.0))
    x, y = np.ones((3, 2), "f4"), np.zeros((3, 1), "f4")
    before = [step(x, y)[0].item() for _ in range(3)][-1]
    if is_in_place:
        scale.factors["all"][0] = 2.0
        step.begin(0, 3)
    else:
        scale.factors = {"all": [2.0, 1.0]}
    assert step(x, y)[0].item() == 4 * before > 0
