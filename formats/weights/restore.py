"""Loading in place: every check first, and then every write."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ...devices.interop.foreign import is_instance, mark_written
from ...devices.runtime.checks import check_writeable
from ...devices.runtime.signals import Interrupts
from ...devices.runtime.view import View
from ...kernels.dtypes import FLOAT32, HALVES
from ...matrix.io.names import shown
from ...matrix.io.stored import is_network, is_optional, loading
from ..io.refusal import Refusal
from . import files, layouts, models
from .contents import GOCUNETS, OPTIMIZER, Contents
from .gocunets import networks, positions
from .tensor import Tensor, check_fit, of_view


def _as_held(name: str, tensor: Tensor, own: Tensor | None) -> Tensor:
    """Running statistics were once stored in 16 bits, and PyTorch once stored a single number with one axis."""
    if (
        own is not None
        and name.endswith(("running_mean", "running_var"))
        and tensor.dtype in HALVES
        and own.dtype == FLOAT32
    ):
        return replace(tensor, dtype=FLOAT32, pieces=lambda: (piece.astype(FLOAT32) for piece in tensor.pieces()))
    return (
        replace(tensor, shape=())
        if own is not None and is_optional(name) and (tensor.shape, own.shape) == ((1,), ())
        else tensor
    )


def _match(contents: Contents, model: Any, views: Mapping[str, View]) -> tuple[dict[str, Tensor], bool]:
    """The tensor to copy into each of the model's arrays, and whether they were paired by position."""
    own = {name: of_view(view) for name, view in views.items()}
    saved = {name: layouts.standard(tensor) for name, tensor in contents.weights.items()}
    is_alike = saved.keys() == own.keys() and all(saved[name].shape == own[name].shape for name in own)
    if is_network(model) and GOCUNETS in contents.sections:
        # A Sequential's names are positions, as the file's are, so equal names do not show that the layers match.
        renamed = positions.renamed(contents, own, networks.entries_of(model, own))
    else:
        renamed = None if is_alike else positions.renamed(contents, own)
    saved = {name: _as_held(name, x, own.get(name)) for name, x in (saved if renamed is None else renamed).items()}
    # Hugging Face's files hold tied weights under one of their names only.
    filled = {models.memory_of(view) for name, view in views.items() if name in saved}
    needed = {
        name: own[name]
        for name, view in views.items()
        if name in saved or not (models.memory_of(view) in filled or is_optional(name))
    }
    check_fit(saved, needed, "it does not fit the model")
    return {name: tensor for name, tensor in saved.items() if tensor is not own[name]}, renamed is not None


def _without_ties(weights: Mapping[str, Tensor], views: Mapping[str, View]) -> dict[str, Tensor]:
    first: dict[Hashable, str] = {}
    for name, tensor in weights.items():
        twin = first.setdefault(models.memory_of(views[name]), name)
        if twin != name and any(a.tobytes() != b.tobytes() for a, b in zip(tensor.pieces(), weights[twin].pieces())):
            raise Refusal(f"{shown(twin)} and {shown(name)} differ in the file, but are one array in the model")
    return {name: weights[name] for name in first.values()}


def _write(contents: Contents, optimizer: Any, weights: Mapping[str, Tensor], views: Mapping[str, View]) -> None:
    if optimizer is not None:
        # The optimizer goes first, because its own checks may still refuse the file.
        try:
            optimizer.load_state_dict(contents.sections[OPTIMIZER])
        except (TypeError, ValueError) as error:
            raise Refusal(str(error)) from None
    for name, tensor in weights.items():
        tensor.copy_into(views[name])
    for device in {view.device for view in views.values()}:
        device.synchronize()


def restore(file: Any, model: Any, optimizer: Any) -> dict[str, Any]:
    return _restore(files.opened(file), model, optimizer)


def restore_from(contents: Contents, model: Any, optimizer: Any) -> dict[str, Any]:
    """For a caller that has the file open."""
    return _restore(nullcontext(contents), model, optimizer)


def _restore(opened: AbstractContextManager[Contents], model: Any, optimizer: Any) -> dict[str, Any]:
    arrays = {} if model is None else models.arrays_of(model)
    views = models.views_of(arrays)
    models.check_shared(model, views)
    for name, view in views.items():
        check_writeable(view, f"model[{name!r}]")
    if optimizer is not None:
        models.check_optimizer(optimizer)
    with loading(optimizer), opened as contents:
        weights, is_by_position = ({}, False) if model is None else _match(contents, model, views)
        if optimizer is not None and OPTIMIZER not in contents.sections:
            raise Refusal("it holds no optimizer state; leave out optimizer= to load the weights alone")
        contents.verify()
        weights = _without_ties(weights, views)
        if is_by_position:
            positions.warn_of_statistics(contents, stacklevel=4)
        with Interrupts():
            try:
                _write(contents, optimizer, weights, views)
            except OSError as error:
                raise OSError(f"{error}; the model and the optimizer are partly loaded, so load them again") from error
            mark_written([array for array in arrays.values() if is_instance(array, "torch", "Tensor")])
        return contents.metadata
