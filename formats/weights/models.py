"""The arrays and the state of the models and optimizers that users pass."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

from ...devices.interop.foreign import is_instance, view_of
from ...devices.registry import open_device
from ...devices.runtime.overlap import address_space
from ...devices.runtime.view import View
from ...matrix.io.names import by_name
from ...matrix.io.stored import ShardedArray
from . import plain
from .contents import OPTIMIZER
from .safetensors import CODES
from .tensor import Tensor, of_runs, of_view


def arrays_of(model: Any) -> dict[str, Any]:
    """By name. Those in a list are named by position, as an optimizer names them."""
    arrays = model.state_dict() if hasattr(model, "state_dict") else model
    return by_name(arrays, "model", or_else=", or an object whose state_dict() gives one")


def _view(array: Any, argument: str) -> View:
    # Copying needs no compiler, so host arrays do not open the cpu device.
    view = view_of(array, argument, open_device("numpy"))
    if (name := view.layout.dtype.name) not in CODES and name != "complex128":
        raise TypeError(f"{argument}: got dtype {name}, expected booleans, integers, floats or complex numbers")
    return view


def views_of(arrays: Mapping[str, Any]) -> dict[str, View]:
    return {name: _view(array, f"model[{name!r}]") for name, array in arrays.items()}


def memory_of(view: View) -> Hashable:
    """Equal for tied weights."""
    return address_space(view), view.buffer.address, view.layout


def check_shared(model: Any, views: Mapping[str, View]) -> None:
    """Loading into copies would succeed, and change nothing."""
    again = views_of(arrays_of(model)) if hasattr(model, "state_dict") else views
    for name, view in views.items():
        if view.layout.size and (name not in again or memory_of(again[name]) != memory_of(view)):
            raise TypeError(f"model: its state_dict() gives a new copy of {name!r} each time, expected its own array")


def check_optimizer(optimizer: Any) -> None:
    methods = [getattr(optimizer, name, None) for name in ("state_dict", "load_state_dict")]
    if all(map(callable, methods)) and "copy" in inspect.signature(optimizer.state_dict).parameters:
        return
    hint = ""
    if is_instance(optimizer, "torch.optim", "Optimizer"):
        hint = "; the state of a torch.optim.Optimizer is saved with torch.save(optimizer.state_dict(), path)"
    raise TypeError(f"optimizer: got {type(optimizer).__name__}, expected a tercet.optim.Optimizer{hint}")


def state_of(optimizer: Any) -> Any:
    check_optimizer(optimizer)
    state = optimizer.state_dict(copy=False)
    return plain.simplified(state, (OPTIMIZER,), _tensor)


def _tensor(array: Any, place: str) -> Tensor:
    is_sharded = isinstance(array, ShardedArray)
    return of_runs(array.dtype, array.shape, array.read) if is_sharded else of_view(_view(array, place))
