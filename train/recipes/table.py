"""The `table` recipe: a small network, and a way to train it that follows the number of rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from ...devices.protocol import Device
from ...kernels.layout import Shape
from ...nn import Layer, Linear, Sequential, Tanh
from ...optim.schedules import Cosine

if TYPE_CHECKING:
    from ...formats.datasets.encoding import Encoding

OPTIMIZER, RATE = "adamw", 0.01
_WIDTH = 64
_FEWEST_STEPS, _FEWEST_EPOCHS = 1500, 20
#: The share of the rate that is left at the end, and with which any further epochs run.
_FINAL_RATE = 0.02


class _Decay(NamedTuple):
    strength: float
    #: AdamW keeps each weight below 1 / decay, so more than this would stop a network from fitting a tiny table.
    most: float


_OF_CLASSES, _OF_QUANTITY = _Decay(50.0, 3.0), _Decay(60.0, 5.0)
#: Beyond this many columns the decay grows with them, since each is one more way to fit noise.
_FEW_COLUMNS = 8


def table(sample: Shape, outputs: int, device: Device) -> tuple[Layer, Shape]:
    """It gives a score for each class, or the standardised quantity. Its names tell that it needs an encoding."""
    model = Sequential(
        table_fc1=Linear(math.prod(sample), _WIDTH, device=device),
        tanh1=Tanh(),
        table_fc2=Linear(_WIDTH, _WIDTH, device=device),
        tanh2=Tanh(),
        table_fc3=Linear(_WIDTH, outputs, device=device),
    )
    return model, sample


def batch_size(rows: int) -> int:
    """A power of two from 32 to 1,024, which gives an epoch 100 to 200 steps where it can."""
    return 1 << min(max((rows // 100).bit_length() - 1, 5), 10)


def epochs(rows: int, batch: int) -> int:
    return max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / math.ceil(rows / batch)))


def optimizer_options(model: Layer, name: str, rows: int, batch: int, encoding: Encoding) -> dict[str, Any]:
    """The rate falls over the recipe's own length, so a longer run begins with the steps of a shorter one."""
    schedule = Cosine(epochs(rows, batch) * math.ceil(rows / batch), _FINAL_RATE)
    if name != OPTIMIZER:
        return {"params": model.parameters(), "schedule": schedule}
    # Adam divides a gradient by its noise, which falls with the root of the batch size. So this decay acts as a
    # Gaussian prior does. Small weights keep tanh near its straight part, so the model bends only for good evidence.
    strength, most = _OF_CLASSES if encoding.quantity is None else _OF_QUANTITY
    strength *= max(1.0, len(encoding.columns) / _FEW_COLUMNS)
    decay = min(strength * math.sqrt(min(batch, rows)) / rows, most)
    weights = {key: value for key, value in model.parameters().items() if value.ndim > 1}
    biases = {key: value for key, value in model.parameters().items() if key not in weights}
    groups = [{"params": part, "weight_decay": own} for part, own in ((weights, decay), (biases, 0.0)) if part]
    return {"params": groups, "lr": RATE, "schedule": schedule}
