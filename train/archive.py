"""An archive: a checkpoint with a section that describes the session and, where it is all built in, the network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..devices.protocol import Device
from ..devices.runtime.checks import check_count
from ..formats.io.refusal import Refusal
from ..formats.weights import files, models, plain
from ..formats.weights.contents import CHECKPOINT, OPTIMIZER, SESSION, Contents
from ..formats.weights.tensor import Tensor, of_view
from ..kernels.dtypes import FLOATS
from ..kernels.layout import Shape
from ..matrix.io.names import shown
from ..matrix.io.stored import saving
from ..nn.building import build_layer, build_loss, describe
from ..nn.layer import Layer
from ..nn.losses import Loss
from ..optim.optimizer import BUILT_IN, Optimizer, parameters_of
from . import sizes

_ADVICE = "make a session from the model, loss and optimizer, and call its load(file)"


class Facts(NamedTuple):
    """What a session knows beyond its model, loss and optimizer."""

    step: int
    seed: int
    batch_size: int | None
    input_shape: Shape | None
    input_size: int | None
    output_size: int | None
    labels: list[Any] | None


def _network(model: Layer, loss: Loss, optimizer: Optimizer) -> dict[str, Any]:
    names = {id(parameter): name for name, parameter in model.parameters().items()}
    try:
        description = {"network": describe(model), "loss": describe(loss)}
    except TypeError:
        return {}
    # An optimizer that was made from a list has names of its own.
    return description | {"parameters": {name: names[id(x)] for name, x in parameters_of(optimizer).items()}}


def _check_finite(name: str, tensor: Tensor, may_be_infinite: bool) -> None:
    if tensor.dtype in FLOATS:
        for piece in tensor.pieces():
            with np.errstate(invalid="ignore"):
                if np.isnan(piece).any() if may_be_infinite else not np.isfinite(piece).all():
                    raise FloatingPointError(f"{name} holds NaN or infinity, so nothing was saved; try a lower rate")


def write(file: Any, model: Layer, loss: Loss, optimizer: Optimizer, facts: Facts, metadata: Mapping[str, Any]) -> None:
    with saving(optimizer) as is_writer:
        if is_writer:
            files.write(file, _contents(model, loss, optimizer, facts, metadata))


def _contents(model: Layer, loss: Loss, optimizer: Optimizer, facts: Facts, metadata: Mapping[str, Any]) -> Contents:
    weights = {name: of_view(view) for name, view in models.views_of(model.state_dict()).items()}
    state, parameters = models.state_of(optimizer), model.parameters()
    for name, tensor in weights.items():
        # A user's buffer may be a mask of infinities.
        _check_finite(repr(name), tensor, name not in parameters)
    for name, arrays in state["state"].items():
        for role, tensor in arrays.items():
            if isinstance(tensor, Tensor):
                _check_finite(f"the optimizer's {role} of {name!r}", tensor, True)
    frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
    section = facts._asdict() | _network(model, loss, optimizer) | ({"frozen": frozen} if frozen else {})
    section = plain.simplified(section, (SESSION,))
    sections = {OPTIMIZER: state, SESSION: section}
    return Contents(weights, plain.simplified(metadata, ("metadata",)), sections)


@contextmanager
def refusing() -> Iterator[None]:
    """What a constructor says of its arguments is here a fault of the file."""
    try:
        yield
    except Refusal:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise Refusal(f"its section {SESSION!r}: {error}") from None


def facts_of(contents: Contents) -> Facts | None:
    if not (section := contents.session):
        return None
    with refusing():
        step, seed = (check_count(section.get(name), name) for name in ("step", "seed"))
        batch_size, inputs, outputs = (
            None if section.get(name) is None else check_count(section[name], name, 1)
            for name in ("batch_size", "input_size", "output_size")
        )
        shape = sizes.check_input_shape(section.get("input_shape"))
        return Facts(step, seed, batch_size, shape, inputs, outputs, sizes.check_labels(section.get("labels"), None))


def _check_weight(unused: dict[str, Tensor], name: str, dtype: Any, shape: list[Any]) -> None:
    """Each layer must have its weights in the file, so that a small file cannot ask for much memory."""
    weight = unused.pop(name, None)
    if weight is None or (weight.dtype.name, list(weight.shape)) != (dtype, shape):
        held = "none" if weight is None else f"{weight.dtype} {list(weight.shape)}"
        raise Refusal(f"its network needs {shown(name)} as {shown(dtype)} {shown(shape)}, but it has {held}")


def _optimizer(state: Any, names: Any, model: Layer, options: Mapping[str, Any]) -> Optimizer:
    if not isinstance(state, dict):
        raise Refusal("it holds no optimizer state; load its weights into a model with tercet.load")
    if not isinstance(kind := state.get("optimizer"), str) or kind not in BUILT_IN:
        raise Refusal(f"its optimizer is {shown(kind)}, expected one of {', '.join(BUILT_IN)}; {_ADVICE}")
    schedule = state.get("schedule")
    while isinstance(schedule, dict) and "then" in schedule:
        schedule = schedule["then"]
    if schedule == {"kind": "custom"}:
        raise Refusal(f"its schedule is a function, and an archive holds data, not code; {_ADVICE}")
    parameters = model.parameters()
    try:
        groups = [
            group | {"params": {name: parameters.pop(names[name]) for name in group["params"]}}
            for group in state["groups"]
        ]
    except (KeyError, IndexError, TypeError):
        raise Refusal("its optimizer's groups are damaged: expected each to name parameters of its network") from None
    return BUILT_IN[kind](groups, **options)


def _is_archive(contents: Contents) -> bool:
    # An .npz file may be compressed, so its size would be no limit on the network's.
    return bool(contents.session) and contents.origin.startswith(CHECKPOINT)


def has_network(contents: Contents) -> bool:
    return _is_archive(contents) and "network" in contents.session


def build_network(contents: Contents, device: Device) -> tuple[Layer, Loss]:
    """What an archive describes, still with fresh weights."""
    if not _is_archive(contents):
        raise Refusal(f"it describes no network, expected an archive from TrainingSession.save; {_ADVICE}")
    if not has_network(contents):
        raise Refusal(f"its model or loss is not all built in, and an archive holds data, not code; {_ADVICE}")
    section = contents.session
    with refusing():
        model = build_layer(section["network"], device, partial(_check_weight, dict(contents.weights)))
        frozen, parameters = section.get("frozen", []), model.parameters()
        if not isinstance(frozen, list) or not all(isinstance(name, str) and name in parameters for name in frozen):
            raise ValueError(f"frozen: got {shown(frozen)}, expected a list of the names of parameters")
        for name in frozen:
            parameters[name].requires_grad = False
        return model, build_loss(section.get("loss"))


def build(contents: Contents, device: Device, options: Mapping[str, Any]) -> tuple[Layer, Loss, Optimizer]:
    """The network and its optimizer, which has fresh state and gets the `options`."""
    model, loss = build_network(contents, device)
    with refusing():
        state, names = contents.sections.get(OPTIMIZER), contents.session.get("parameters")
        return model, loss, _optimizer(state, names, model, options)
