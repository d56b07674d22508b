"""Small sessions and data for the tests."""

import numpy as np

import tercet
from tercet import nn
from tercet.optim import Adam, schedules


def mlp(device="numpy", seed=1):
    layers = nn.Linear(6, 8, device=device), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3, device=device)
    return nn.Sequential(*layers).initialize(seed)


def session(device="numpy", **options):
    model = mlp(device)
    optimizer = Adam(model.parameters(), lr=0.02, schedule=schedules.Exponential(0.9))
    return tercet.TrainingSession(model, nn.CrossEntropyLoss(), optimizer, **options)


def batches(*sizes):
    random = np.random.default_rng(0)
    return [(random.standard_normal((size, 6), np.float32), random.integers(0, 3, size)) for size in sizes]


def poisoned(batch):
    return np.full_like(batch[0], np.nan), batch[1]


def bits(session):
    """Of the weights and the optimizer's state."""
    arrays = {name: array.numpy() for name, array in session.model.state_dict().items()}
    for name, state in session.optimizer.state_dict()["state"].items():
        arrays |= {f"{name}/{role}": np.asarray(value) for role, value in state.items()}
    return {name: array.tobytes() for name, array in arrays.items()}


class Log(list):
    """A callback that keeps (state, step), and the losses unread."""

    def __init__(self):
        self.losses = []

    def __call__(self, session, state, loss, step):
        assert (session.state, session.step) == (state, step)
        self.append((state, step))
        self.losses.append(loss)

    def values(self):
        return [loss.item() for loss in self.losses]


def at(step, action):
    """A callback that acts on the session after one step."""
    return lambda session, state, _, now: (now, state) == (step, tercet.train.State.STEP_COMPLETED) and action(session)


def fail(*_):
    raise OSError("the disk is gone")


class Hook(nn.Layer):
    """A user's layer that shows its input to a function."""

    def __init__(self, function):
        self.function = function

    def forward(self, x):
        self.function(x)
        return x

    def backward(self, gradient):
        return gradient


def hooked(function, **options):
    model = nn.Sequential(nn.Linear(6, 3, device="numpy"), Hook(function)).initialize(1)
    return tercet.TrainingSession(model, nn.CrossEntropyLoss(), Adam(model.parameters()), **options)
