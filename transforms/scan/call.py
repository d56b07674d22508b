"""`scan` as users call it: nested carries, inputs and outputs, and the checks on them and on the body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.protocol import Device
from ...devices.registry import host_device
from ...devices.runtime import listening
from ...devices.runtime.checks import check_count, check_flag, check_same_device
from ...devices.runtime.recording import RecordingError
from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64
from ...kernels.layout import Layout
from ...matrix.matrix import Matrix, wrap
from .. import trees
from ..gradients.passes import as_matrix
from ..programs.watch import Watch
from .body import Body, Function, StoredArray
from .loop import run_loop

_NUMBERS = (bool, int, float)


def _described(layout: Layout) -> str:
    return f"{layout.dtype} of shape {layout.shape}"


def _view(item: Any, name: str, device: Device, like: Layout | None = None) -> View:
    """A Python number takes the dtype and the shape that it is `like`."""
    if isinstance(item, _NUMBERS) and not isinstance(item, np.generic):
        listening.before_using(item)
        real = FLOAT64 if device.info.float64 else FLOAT32
        own = BOOL if isinstance(item, bool) else INT64 if isinstance(item, int) else real
        fits = like is not None and (like.dtype in FLOATS or own == BOOL or (own == INT64 and like.dtype != BOOL))
        return unwrap(Matrix.full(like.shape if like else (), item, like.dtype if like and fits else own, device))
    matrix = as_matrix(np.array(item) if isinstance(item, np.generic) else item, device)
    if not isinstance(matrix, Matrix):
        came = f"dtype {item.dtype}" if hasattr(item, "dtype") else type(item).__name__
        raise TypeError(f"{name}: got {came}, expected arrays, or lists, tuples and dicts of them")
    check_same_device(view := unwrap(matrix), name, view._replace(device=device), "the loop")
    return view


def _present(tree: Any, name: str) -> list[tuple[str, Any]]:
    return [(label, item) for label, item in trees.named_leaves(tree, name) if item is not None]


def _filled(form: Any, items: Sequence[Any]) -> Any:
    remaining = iter(items)
    return trees.mapped(lambda item: item if item is None else next(remaining), form)


def _form(tree: Any) -> Any:
    return trees.mapped(lambda item: item if item is None else ..., tree)


class _Flat:
    """The user's body as a function of flat lists."""

    def __init__(self, body: Callable[..., Any], carry: Any, xs: Any, device: Device) -> None:
        self._body, self._carry, self._xs, self._device = body, _form(carry), _form(xs), device
        #: The structure of what it gives for each step.
        self.output: Any = None

    def call(self, carries: Sequence[Any], rows: Sequence[View]) -> tuple[list[tuple[str, Any]], Any]:
        result = self._body(_filled(self._carry, carries), _filled(self._xs, list(map(wrap, rows))))
        if not isinstance(result, tuple | list) or len(result) != 2:
            came = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
            raise TypeError(f"the result of scan's body: got {came}, expected the pair (carry, y); y may be None")
        pairs = zip(trees.matching(result[0], self._carry, "the next carry"), trees.leaves(self._carry))
        after = []
        for (name, item), before in pairs:
            if before is None and item is not None:
                raise TypeError(f"{name}: got {type(item).__name__}, expected None as before; start from an array")
            after += [] if before is None else [(name, item)]
        return after, result[1]

    def __call__(self, carries: list[View], rows: list[View]) -> tuple[list[View], list[View]]:
        pairs, output = self.call(list(map(wrap, carries)), rows)
        after = [_view(item, name, self._device, old.layout) for (name, item), old in zip(pairs, carries)]
        for (name, _), old, new in zip(pairs, carries, after):
            if old.layout[:2] != new.layout[:2]:
                raise (TypeError if old.layout.shape == new.layout.shape else ValueError)(
                    f"{name}: got {_described(new.layout)}, expected {_described(old.layout)} as before the step; "
                    f"a carry keeps its shape and dtype, so start from one that has those, or convert with astype"
                )
        self.output = _form(output)
        return after, [_view(item, name, self._device) for name, item in _present(output, "y")]


class _Tracer:
    """Traces a body, which must leave Python as it found it: that code runs for no step in particular."""

    def __init__(self, body: Callable[..., Any] | None) -> None:
        self._body = body
        self.watch = None if body is None else Watch([("the body", body)])

    def __call__(self, device: Device, function: Function, carries: Sequence[Layout], rows: Sequence[Layout]) -> Body:
        if (watch := self.watch) is None:
            return Body(function, device, carries, rows, None)
        first, interiors, bodies, names = watch, watch.interiors(), list[Body](), []
        # What it sets up when it is first called, it does not change again.
        for is_last in (False, True):
            try:
                bodies.append(Body(function, device, carries, rows, watch))
                error = None
            except RecordingError as refusal:
                error = refusal
            except BaseException:
                first.undo()
                interiors.undo()
                raise
            changed = [*(slot.name for slot, _ in watch.changes()), *watch.reshaped()]
            hidden = [*interiors.drawn(), *interiors.changed()]
            names += [*hidden, *changed]
            if not (changed or hidden or error) and bodies[0].step.graph == bodies[-1].step.graph:
                return bodies[-1]
            if is_last or hidden or (error and (changed or not isinstance(error, StoredArray))):
                break
            self.watch = watch = Watch([("the body", self._body)])
        watch.undo()
        first.undo()
        interiors.undo()
        if error and not names:
            raise error
        raise _effect(f"changes {names[0]}")

    def check(self, device: Device, function: Function, body: Body) -> None:
        """A counter or a generator that is out of the watch's sight shows in another trace."""
        layouts = ([operand.layout for operand in part] for part in (body.step.carries, body.step.rows))
        if self.watch is not None and not body.agrees_with(self(device, function, *layouts)):
            raise _effect("is not the same each time, as if it read a clock, a counter or random numbers")


def _effect(action: str) -> RecordingError:
    return RecordingError(
        f"scan: the body {action}, but its Python does not run for each step; "
        f"keep state in the carry, give results as y, and pass random numbers in with xs"
    )


def _device_of(items: Sequence[Any]) -> Device | None:
    for item in items:
        if is_device_array(item):
            device = view_of(item, "an argument of scan").device
            if isinstance(item, Matrix) or device.info.memory != "host":
                return device
    return None


def _length_of(inputs: Sequence[tuple[str, View]], length: Any) -> int:
    count, source = (None, "") if length is None else (check_count(length, "length", 0, 2**40), "length")
    for name, view in inputs:
        if not view.layout.shape:
            raise ValueError(f"{name}: got shape (), expected an array with a row for each step")
        if count is not None and view.layout.shape[0] != count:
            raise ValueError(f"{name}: got {view.layout.shape[0]} rows, expected {count}, as in {source}")
        count, source = view.layout.shape[0], source or name
    if count is None:
        raise ValueError("length: got None, expected the number of steps, since xs has no array")
    return count


def _row_layouts(inputs: Sequence[View]) -> list[Layout]:
    return [Layout.dense(view.layout.dtype, view.layout.shape[1:]) for view in inputs]


def _as_carries(
    flat: _Flat, named: list[tuple[str, Any]], inputs: list[View], trace: Any, device: Device
) -> list[View]:
    """A Python number has no dtype of its own, so it takes that which a step gives to it."""
    items = [x if type(x) in _NUMBERS else _view(x, name, device) for name, x in named]
    rows = _row_layouts(inputs)
    found: dict[int, Layout] = {}

    def probe(carries: list[View], rows: list[View]) -> tuple[list[View], list[View]]:
        arrays = map(wrap, carries)
        after, _ = flat.call([next(arrays) if type(item) is View else item for item in items], rows)
        for at, (name, new) in enumerate(after):
            if type(items[at]) is not View and type(new) not in _NUMBERS:
                found[at] = _view(new, name, device).layout
        return carries, []

    while any(type(item) is not View for item in items):
        trace(probe, [Layout.dense(*item.layout[:2]) for item in items if type(item) is View], rows)
        for at, item in enumerate(items):
            if type(item) is not View and (at in found or not found):
                items[at] = _view(item, named[at][0], device, found.get(at))
        found.clear()
    return items


def scan_with(
    body: Callable[..., Any], carry: Any, xs: Any, length: Any, reverse: bool, is_ours: bool
) -> tuple[Any, Any]:
    """One of Tercet's own bodies need not be watched."""
    tracer, carries, named = _Tracer(None if is_ours else body), _present(carry, "carry"), _present(xs, "xs")
    device = _device_of([item for _, item in (*carries, *named)]) or listening.current.device
    device = device or (tracer.watch and tracer.watch.device) or host_device()
    inputs = [(name, _view(item, name, device)) for name, item in named]
    count, views = _length_of(inputs, length), [view for _, view in inputs]
    flat, trace = _Flat(body, carry, xs, device), partial(tracer, device)
    first = _as_carries(flat, carries, views, trace, device)
    traced = trace(flat, [Layout.dense(*x.layout[:2]) for x in first], _row_layouts(views))
    tracer.check(device, flat, traced)
    last, outputs = run_loop(flat, trace, traced, device, first, views, count, reverse)
    return _filled(carry, list(map(wrap, last))), _filled(flat.output, list(map(wrap, outputs)))


def scan(
    body: Callable[[Any, Any], Any], carry: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """The loop `for x in xs: carry, y = body(carry, x)`, with its bits. Gives the last carry, and every `y` stacked.

    All three may be lists, tuples and dicts of arrays. Without `xs`, `x` is None and `length` is the number of steps.
    With `reverse` the rows are taken from the last to the first, and each `y` stands at the place of its `x`.
    """
    if not callable(body):
        raise TypeError(f"body: got {type(body).__name__}, expected a function of (carry, x)")
    return scan_with(body, carry, xs, length, check_flag(reverse, "reverse"), False)
