"""Short ways to step an optimizer and look at it, and the optimizers that tests run through."""

import numpy as np

from tercet import Matrix
from tercet.optim import SGD, Adagrad, Adam, AdamW, Lion, RMSprop

#: Every built-in kernel, with options far enough from the defaults to show within a few steps.
RULES = {
    "Adam": (Adam, {"betas": (0.8, 0.9)}),
    "AdamW-amsgrad": (AdamW, {"betas": (0.7, 0.6), "amsgrad": True, "weight_decay": 0.0}),
    "SGD": (SGD, {}),
    "SGD-momentum": (SGD, {"momentum": 0.8, "dampening": 0.3}),
    "SGD-nesterov": (SGD, {"momentum": 0.7, "nesterov": True}),
    "RMSprop": (RMSprop, {"alpha": 0.8}),
    "RMSprop-centered": (RMSprop, {"alpha": 0.8, "centered": True, "momentum": 0.5}),
    "Adagrad": (Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    "Lion": (Lion, {"betas": (0.6, 0.8)}),
}


def put(device, *arrays):
    return [None if array is None else Matrix(array, device=device) for array in arrays]


def state_of(opt, name="0"):
    return opt.state_dict()["state"][name]


def frozen(value):
    """Arrays, and lists and dicts that hold them, in a form in which == compares dtypes, shapes and bits."""
    if isinstance(value, Matrix):
        value = value.numpy()
    if isinstance(value, np.ndarray):
        assert not (value != value).any()
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return [frozen(item) for item in value] if isinstance(value, list | tuple) else value


def snapshot(params, opt):
    return frozen([params, opt.state_dict()])


def norm_of(*arrays):
    return float(np.sqrt(sum(np.sum(np.abs(np.asarray(array).astype(np.complex128)) ** 2) for array in arrays)))
