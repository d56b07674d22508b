import numpy as np
import pytest

from tercet import nn
from tercet.optim import SGD
from tercet.train.step import TrainingStep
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
