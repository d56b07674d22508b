"""A traced loop, and its gradient: another loop, which goes through the steps backward and computes each again.

That one is traced along with the first, because the variables that the body closes over may be rebound before the
backward pass. It is a `Loop` too, so that gradients of gradients need nothing more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime import listening, recording
from ...devices.runtime.listening import GradientError, unheard
from ...devices.runtime.memory import copy, dense_copy
from ...devices.runtime.overlap import overlaps
from ...devices.runtime.recording import RecordingError
from ...devices.runtime.view import Storage, View, allocate, unwrap
from ...kernels.dtypes import FLOATS, arithmetic
from ...kernels.layout import Layout
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops.indexing import sliced
from ..gradients import steps
from ..gradients.passes import Pass, Source
from ..gradients.tape import PARAMETER, thread
from ..gradients.totals import Totals
from .body import Body, Function
from .replayed import run_replayed
from .residuals import Traced, with_residuals
from .unrolled import run_unrolled, unrolled_for

#: Traces a function for carries and rows of these layouts.
Tracing = Callable[[Function, Sequence[Layout], Sequence[Layout]], Body]
_BACKWARD = slice(None, None, -1)


def _floats(layouts: Sequence[Layout]) -> list[int]:
    return [at for at, layout in enumerate(layouts) if layout.dtype in FLOATS]


def followed_in(body: Body) -> list[View]:
    """Each array outside the body that it reads and that a tape follows, whole."""
    found: dict[Storage, View] = {}
    for view in body.names:
        if tapes := steps.followers([view]):
            storage = view.storage
            while storage is not None and not any(tape.follows(storage) for tape, _ in tapes):
                storage = storage.parent
            assert storage is not None
            found[storage] = view.reshaped(storage.layout, storage.address - view.buffer.address)._replace(
                storage=storage
            )
    return list(found.values())


class Loop:
    def __init__(self, body: Body, device: Device) -> None:
        self._step, self._values, self._checks, self._device = body.step, body.values, body.checks, device
        #: The memory that it uses, followed by that of the loops for its gradients.
        self.closure = list(body.closure)
        self._reverse: Loop | None = None

    # The gradient

    def differentiate(
        self, function: Function, trace: Tracing, sources: Sequence[View], needs: Sequence[bool], order: int
    ) -> None:
        """Prepare for so many backward passes, one of another. `needs` says which inputs' rows get a gradient."""
        step, written = self._step, self._step.written
        if any(node.is_barrier for node in step.graph.nodes):
            raise GradientError("scan: a body that takes an optimizer's step, or changes devices, has no gradient")
        # What the body changes outside itself, such as a Dropout's count, is put back for each step.
        changed = [at for at, operand in enumerate(step.closure) if operand.block in written]
        carries, rows = ([operand.layout for operand in part] for part in (step.carries, step.rows))
        outputs = [operand.layout for operand in step.outputs[: len(step.outputs) - 2 * len(self._checks)]]
        saved = (*step.carries, *(step.closure[at] for at in changed))
        # Only a further backward pass gives a gradient to the saved carries.
        seeded = [*_floats(outputs), *(len(outputs) + at for at in _floats(carries) if order > 1)]
        wanted = [at for at in _floats(rows) if needs[at]]
        totals = [Layout.dense(arithmetic(view.layout.dtype), (view.layout.size,)) for view in sources]
        backward = partial(_step_back, function, [self.closure[at] for at in changed], sources, wanted, seeded)
        their_carries = [*(carries[at] for at in _floats(carries)), *totals]
        their_rows = [*(operand.layout for operand in saved), *rows, *([*outputs, *carries][at] for at in seeded)]
        backward = partial(backward, len(carries), len(rows))
        body = trace(backward, their_carries, their_rows)
        reverse = Loop(body, self._device)
        step = step._replace(saved=saved)
        if order > 1:
            reverse.differentiate(backward, trace, sources, [True] * len(their_rows), order - 1)
        else:
            step, reverse._step = with_residuals(
                Traced(step, self._values, self.closure), Traced(body.step, body.values, body.closure)
            )
        self._step, self._reverse, self._seeded, self._wanted = step, reverse, seeded, wanted
        self.closure += reverse.closure

    def _backward(
        self, sources: Sequence[Layout], length: int, is_reversed: bool, needs: Sequence[bool], *arrays: Matrix | None
    ) -> list[Any]:
        step, reverse = self._step, self._reverse
        if reverse is None:
            raise GradientError("scan: its backward pass can be differentiated only inside the calls that it ran in")
        remaining = iter(arrays)

        def take(count: int) -> list[Any]:
            return [next(remaining) for _ in range(count)]

        count, outputs = len(step.carries), len(step.outputs) - 2 * len(self._checks)
        to_carries, to_stacks = take(count), take(outputs + len(step.saved) + len(step.residuals))
        inputs, constants, closure = take(len(step.rows)), take(len(sources)), take(len(reverse.closure))
        _, saved, residuals = take(count + outputs), take(len(step.saved)), take(len(step.residuals))

        def or_zeros(g: Matrix | None, layout: Layout, *lead: int) -> View:
            if g is None:
                g = Matrix.zeros(layout.shape, layout.dtype, self._device).broadcast_to((*lead, *layout.shape))
            return unwrap(g)

        layouts = [operand.layout for operand in (*step.outputs[:outputs], *step.saved)]
        floats = _floats([operand.layout for operand in step.carries])
        carries = [or_zeros(to_carries[at], step.carries[at].layout) for at in floats]
        carries += [or_zeros(None, operand.layout) for operand in reverse._step.carries[len(floats) :]]
        rows = [*map(unwrap, (*saved, *inputs)), *(or_zeros(to_stacks[at], layouts[at], length) for at in self._seeded)]
        rows += map(unwrap, residuals)
        views, written = list(map(unwrap, closure)), reverse._step.written
        for at, operand in enumerate(reverse._step.closure):
            views[at] = unheard(dense_copy, views[at]) if operand.block in written else views[at]
        last, stacks = reverse(carries, rows, list(map(unwrap, constants)), length, not is_reversed, views)
        found: list[Any] = [None] * (count + len(inputs))
        for at, view in zip([*floats, *(count + at for at in self._wanted)], [*last[: len(floats)], *stacks]):
            found[at] = wrap(view)
        for total, layout in zip(last[len(floats) :], sources):
            found.append(wrap(total.reshaped(layout._replace(dtype=total.layout.dtype))))
        return found

    # Running

    def __call__(
        self,
        carries: Sequence[View],
        inputs: Sequence[View],
        sources: Sequence[View],
        length: int,
        is_reversed: bool,
        closure: Sequence[View],
    ) -> tuple[list[View], list[View]]:
        """The last carries, and the stacked outputs. It is one step on every tape."""
        own, written = closure[: len(self._step.closure)], self._step.written
        for operand, view in zip(self._step.closure, own):
            if operand.block in written:
                listening.before_writing(view)
        results = steps.step(
            partial(self._run, carries, inputs, own, length, is_reversed),
            [*carries, *inputs, *sources],
            partial(self._backward, [view.layout for view in sources], length, is_reversed),
            [*inputs, *sources, *closure[len(own) :]],
            keeps_results=True,
        )
        return results[: len(carries)], results[len(carries) :][: len(self._step.outputs) - 2 * len(self._checks)]

    def _run(
        self, carries: Sequence[View], inputs: Sequence[View], closure: Sequence[View], length: int, is_reversed: bool
    ) -> list[View]:
        step, device = self._step, self._device
        outputs = [
            allocate(device, Layout.dense(layout.dtype, (length, *layout.shape))) for _, _, layout in step.stacked
        ]
        if not length:
            last = list(map(dense_copy, carries))
        else:
            stacks = [x if sliced(x, (0, ...)).layout.is_dense else dense_copy(x) for x in inputs] + outputs
            stacks = [sliced(stack, _BACKWARD) for stack in stacks] if is_reversed else stacks
            unrolled = unrolled_for(step, len(self._values), device)
            run = run_replayed if unrolled is None else partial(run_unrolled, unrolled)
            last = run(step, self._values, device, carries, closure, stacks, length)
        first = len(step.outputs) - 2 * len(self._checks)
        for at, call in enumerate(self._checks) if length else ():
            least, most = unwrap(wrap(outputs[first + 2 * at]).min()), unwrap(wrap(outputs[first + 2 * at + 1]).max())
            if recording.current.recorder is None:
                call.prepare([least, most], *call.arguments)()
            else:
                recording.current.recorder.check(call, least, most)
        return [*last, *outputs[:first], *outputs[len(step.outputs) :]]


def _step_back(
    function: Function,
    changed: Sequence[View],
    sources: Sequence[View],
    wanted: Sequence[int],
    seeded: Sequence[int],
    count: int,
    inputs: int,
    carries: list[View],
    rows: list[View],
) -> tuple[list[View], list[View]]:
    """Carries: the gradient of each float carry, and the total so far for each source.

    Rows: the saved carries, the saved parts of the closure, the inputs, and the gradients of the `seeded` outputs.
    """
    saved, earlier, rows = rows[:count], rows[count : count + len(changed)], rows[count + len(changed) :]
    rows, seeds = rows[:inputs], dict(zip(seeded, map(wrap, rows[inputs:])))
    for view, values in zip(changed, earlier):
        copy(view, values)
    floats, run, totals = (
        _floats([view.layout for view in saved]),
        Pass(carries[0].device if carries else rows[0].device),
        Totals(),
    )
    try:
        arguments, followed = [*saved, *rows], []
        for at in (*floats, *(count + at for at in wanted)):
            matrix, source = run.argument(wrap(arguments[at]))
            arguments[at] = unwrap(matrix)
            followed.append(source)
        constants = [Source(run.tape, view, PARAMETER) for view in sources]
        for constant, total in zip(constants, carries[len(floats) :]):
            totals.continue_in(constant.place, total)

        def forward() -> list[Matrix]:
            after, outputs = function(list(map(dense_copy, arguments[:count])), arguments[count:])
            return list(map(wrap, (*after, *outputs, *arguments[:count])))

        results = run.run(forward)
        if any(run.tape.variable_of(view.storage) for view in changed):
            raise GradientError(
                "scan: the body writes a value that is being differentiated into an array from outside, or changes "
                "such an array; make that array part of the carry, or write tercet.stop_gradient(value)"
            )
        incoming = dict(zip(floats, map(wrap, carries))) | {count + at: seed for at, seed in seeds.items()}
        found = run.pull([incoming.get(at) for at in range(len(results))], "scan", is_last=True, totals=totals)
        for constant in constants:
            totals.region(constant.place)
        gradients = [found.of(source, is_dense=True) for source in followed]
        views = [unwrap(g if isinstance(g, Matrix) else source.zeros()) for g, source in zip(gradients, followed)]
    finally:
        run.tape.close()
    return [*views[: len(floats)], *carries[len(floats) :]], views[len(floats) :]


def run_loop(
    function: Function,
    trace: Tracing,
    body: Body,
    device: Device,
    carries: Sequence[View],
    inputs: Sequence[View],
    length: int,
    is_reversed: bool,
) -> tuple[list[View], list[View]]:
    changed = [view for x, view in zip(body.step.closure, body.closure) if x.block in body.step.written]
    if any(overlaps(view, rows) for view in changed for rows in inputs):
        raise RecordingError("scan: the body writes into the memory of xs, expected only to read it; pass a copy")
    loop, sources = Loop(body, device), followed_in(body)
    if tapes := steps.followers([*carries, *inputs, *sources]):
        # A layer's own tape has one backward pass at most, however many such are open.
        strict = sum(not tape.is_lenient for tape in thread.running)
        order = strict + (strict < len(thread.running))
        needs = [order > 1 or any(places[len(carries) + at] for _, places in tapes) for at in range(len(inputs))]
        try:
            loop.differentiate(function, trace, sources, needs, order)
        except GradientError as error:
            for tape, places in tapes:
                tape.fail(steps.sources_of(places), str(error))
    return loop(carries, inputs, sources, length, is_reversed, loop.closure)
