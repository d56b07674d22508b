"""An optimizer's step inside a traced function.

Its coefficients, counts and messages to other ranks are worked out on the host for each step. So a replay makes the
ordinary call, between the launches that come before it and those that come after.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.runtime import listening, recording
from ...devices.runtime.view import View
from ...matrix.matrix import wrap
from ...matrix.ops.operands import from_values
from ...matrix.rows import RowGradient
from ..result import StepResult
from .parameters import ParameterEntry, gradient_view
from .row_sums import RowSums


class _Awaited(StepResult):
    """What the step gives while the function is being traced."""

    __slots__ = ("_result",)

    def settle(self, result: StepResult) -> None:
        self._result = result

    def _fetch(self) -> None:
        recording.forbid("reading the result of an optimizer's step (return it instead)")
        self._grad_norm, self._skipped = self._result.grad_norm, self._result.skipped


def _views_of(parameter: ParameterEntry, gradient: Any) -> list[View]:
    if isinstance(gradient, RowSums):
        return list(gradient)
    if not isinstance(gradient, RowGradient):
        return [view] if (view := gradient_view(parameter, gradient)) else []
    label, device = f"the rows of the gradient of {parameter.label}", parameter.view.device
    rows = gradient.rows
    rows = view_of(rows, label, device) if is_device_array(rows) else from_values(device, np.asarray(rows), None, label)
    return [rows, *_views_of(parameter, gradient.values)]


def defer_step(
    prepare: Callable[..., Callable[[], StepResult]],
    owners: tuple[Any, ...],
    parameters: Sequence[ParameterEntry],
    gradients: Sequence[Any],
    options: Mapping[str, Any],
) -> StepResult:
    """`prepare(*owners, gradients, **options)` gives the function that each replay calls."""
    recorder, parts = recording.current.recorder, list(map(_views_of, parameters, gradients))
    assert recorder is not None
    # Under MPI, a parameter with no gradient on this rank may get one from another.
    written = [parameter.original for parameter in parameters]
    for view in written:
        listening.before_writing(view)
    call = recording.HostCall(_prepared, (prepare, tuple(map(len, parts)), tuple(options.items()), *owners))
    recorder.defer(call, [view for views in parts for view in views], written, result := _Awaited())
    return result


def _prepared(
    views: Sequence[View], prepare: Callable[..., Any], counts: Sequence[int], options: Any, *owners: Any
) -> Any:
    remaining = iter(views)
    return prepare(*owners, [_gradient_of([*islice(remaining, count)]) for count in counts], **dict(options))


def _gradient_of(views: Sequence[View]) -> Any:
    if len(views) < 2:
        return wrap(views[0]) if views else None
    return RowGradient(*map(wrap, views)) if len(views) == 2 else RowSums(*views)


def read_while_traced(owner: object, name: str) -> None:
    """For an attribute that a step changes."""
    if (recorder := recording.current.recorder) is not None:
        if recorder.has_deferred(owner):
            recording.forbid(f"reading {name} after the step that changes it (read it between calls)")
        else:
            recorder.depend(f"{type(owner).__name__}.{name}", partial(getattr, owner, name))
