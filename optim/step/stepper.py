"""Takes steps: keeps a plan for as long as the arrays fit it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_instance, mark_written, pytorch_threads
from ...devices.interop.guard import ArrayGuard, Snapshot
from ...devices.protocol import Command
from ...devices.runtime import listening, recording
from ...devices.runtime.memory import download
from ...devices.runtime.view import View
from ...kernels.update.fused import state_names
from ...kernels.update.rules import Rule
from ...matrix.matrix import wrap
from ..options import options_of
from ..result import StepResult
from .aliasing import ParameterMemory
from .coefficients import Conditions, coefficients
from .count import STOPPED, StepCount
from .parameters import ParameterEntry, allocate_state, as_reals, check_distinct, gradient_view
from .plan import Plan
from .row_sums import RowSums, has_rows, split_rows


def _is_tensor(array: object) -> bool:
    return is_instance(array, "torch", "Tensor")


class Stepper:
    is_sharded = False
    #: Adds other ranks' sums of squares to this one's.
    _join_squares: Any = None
    #: Where a step leaves its plan and its commands, if someone wants them.
    _notes: list[Any] | None = None

    def __init__(self, rule: type[Rule], *, is_for_pytorch: bool = False) -> None:
        self.rule = rule
        self._is_for_pytorch = is_for_pytorch
        self.parameters: list[ParameterEntry] = []
        #: An index of the parameters' memory, built when a second group is added, to test new ones for overlap.
        self._memory: ParameterMemory | None = None
        self._count = StepCount()
        self._plan: Plan | None = None
        self._has_guards = False
        #: A switch that lends the CPU PyTorch's threads, where the plan updates its tensors there.
        self._borrow_threads: Callable[[bool], object] | None = None

    def add(self, added: Sequence[ParameterEntry], conditions: Conditions) -> None:
        self._check_new(added)
        self._append(added, conditions)

    def _check_new(self, added: Sequence[ParameterEntry]) -> None:
        if self._memory is None and self.parameters:
            self._memory = ParameterMemory((parameter, parameter.original) for parameter in self.parameters)
        near = [] if self._memory is None else self._memory.near(parameter.original for parameter in added)
        suspects = [*near, *added]
        check_distinct(suspects, [as_reals(parameter.original) for parameter in suspects])

    def _append(self, added: Sequence[ParameterEntry], conditions: Conditions) -> None:
        self.complete_state(added, conditions)
        self.forget_plan()
        self._has_guards = False
        self.parameters += added
        if self._memory is not None:
            for parameter in added:
                self._memory.add(parameter, parameter.original)

    @property
    def steps(self) -> int:
        """The steps that have been applied. This waits for the last one if it could be skipped."""
        return self._count.applied()

    def set_steps(self, steps: int) -> None:
        """The parameters keep their own counts."""
        self.forget_plan()
        self._count = StepCount()
        self._count.launched = steps

    def forget_plan(self) -> None:
        """To be called when a parameter's memory, state or count changes."""
        self._plan = None

    def settle(self, conditions: Conditions) -> None:
        """Give every parameter the state that its options call for."""
        self.forget_plan()
        self.complete_state(self.parameters, conditions)

    def complete_state(self, parameters: Sequence[ParameterEntry], conditions: Conditions) -> None:
        """Allocate the state that the options call for and that is not there yet."""
        names: dict[tuple[int, int], tuple[str, ...]] = {}
        wanted, restarted = [], []
        for parameter in parameters:
            options = options_of(parameter.group)
            if (key := (id(options), parameter.steps)) not in names:
                names[key] = state_names(
                    self.rule, coefficients(self.rule, options, parameter.steps + 1, conditions)[0]
                )
            layouts = parameter.state_layouts(names[key], options)
            wanted.append((parameter, {name: x for name, x in layouts.items() if name not in parameter.state}))
            if not parameter.steps:
                parameter.state = {name: view for name, view in parameter.state.items() if name in layouts}
            if (
                self.rule.counts_from_state
                and names[key]
                and not parameter.state.keys() - {parameter.master_name(options)}
            ):
                restarted.append(parameter)
        for (parameter, _), state in zip(wanted, allocate_state(wanted)):
            parameter.state.update(state)
        # SGD's first momentum buffer is the gradient itself, so its count restarts when momentum is switched on.
        for parameter in restarted:
            parameter.steps = 0

    def arrays(self, copy: bool) -> list[dict[str, Any]]:
        """Each parameter's state, for a state dict."""
        return [
            {name: download(x) if copy else wrap(x._replace(writeable=False)) for name, x in parameter.state.items()}
            for parameter in self.parameters
        ]

    def saving(self) -> AbstractContextManager[bool]:
        """Around the writing of a file. It gives whether this process is the one to write."""
        return nullcontext(True)

    def loading(self) -> AbstractContextManager[None]:
        """Around the reading of a file."""
        return nullcontext()

    def step(self, gradients: list[Any], conditions: Conditions, samples: int | None = None) -> StepResult:
        if samples == 0:
            raise ValueError("samples: got 0, expected at least 1 where no other rank has any")
        self._check_parameters()
        # Looking at every gradient's type would slow a dense step, so rows are looked for only where they are likely.
        if self._plan is None or self._plan.tables:
            return self._apply(*split_rows(self.parameters, gradients), conditions)
        return self._apply(gradients, {}, conditions)

    def _make_guards(self) -> None:
        # A NumPy array can turn read-only, and a tensor can get other memory, without the optimizer being told.
        self._foreign = [p for p in self.parameters if isinstance(p.array, np.ndarray) or _is_tensor(p.array)]
        self._foreign_arrays = [parameter.array for parameter in self._foreign]
        self._foreign_seen: Snapshot | None = None
        self._parameter_guard = ArrayGuard([parameter.view.device for parameter in self._foreign])
        self._gradient_guard = ArrayGuard([parameter.view.device for parameter in self.parameters])
        self._on_new_memory()
        self._has_guards = True

    def _check_parameters(self) -> None:
        recording.forbid("the step of a PyTorch optimizer")
        if not self._has_guards:
            self._make_guards()
        if self._foreign:
            seen = self._parameter_guard.check(self._foreign_arrays)
            if seen is not self._foreign_seen and not seen.matches(self._foreign_seen):
                self._follow_parameters()
            self._foreign_seen = seen

    def _apply(self, gradients: list[Any], summed: Mapping[int, RowSums], conditions: Conditions) -> StepResult:
        seen, plan = self._gradient_guard.check(gradients), self._plan
        if plan and (summed or plan.tables) and not plan.fits_tables(summed):
            plan = None
        rows = plan.rows(conditions) if plan and (seen.layouts == plan.layouts or seen in plan.kept) else None
        if plan is None or rows is None or (commands := plan.commands(seen)) is None:
            if has_rows(gradients):
                # No plan fits a RowGradient that has not been split off, so one that comes unexpected ends up here.
                return self._apply(*split_rows(self.parameters, gradients), conditions)
            views = list(map(gradient_view, self.parameters, gradients))
            if plan and rows is None and plan.fits(views):
                rows = plan.rows(conditions)
            if plan is None or rows is None:
                plan, rows = self._new_plan(views, summed, conditions)
            plan.layouts = seen.layouts
            commands = plan.bind(views, seen if self._gradient_guard.remember(gradients, seen) else None)
        if summed:
            commands = plan.with_tables(commands, summed)
        # With clipping, the rows' norm has just been measured by launches that are not among the commands.
        if self._notes is not None and not (summed and conditions.limits.need_norm):
            self._notes += plan, commands
        return self._run(plan, rows, commands, conditions)

    def repeating(self, step: Callable[[], StepResult], next_conditions: Callable[[], Conditions]) -> Callable[[], Any]:
        """`step` always has the same gradients, so its commands serve again for as long as their plan does."""
        noted: list[Any] = []

        def again() -> StepResult:
            if noted:
                plan: Plan = noted[0]
                if self._foreign:
                    self._check_parameters()
                rows = plan.rows(conditions := next_conditions()) if self._plan is plan else None
                if rows is not None:
                    return self._run(plan, rows, noted[1], conditions)
            noted.clear()
            try:
                self._notes = noted
                return step()
            finally:
                self._notes = None

        return again

    def _run(self, plan: Plan, rows: list[list[float]], commands: list[Command], conditions: Conditions) -> StepResult:
        if self._tensors:
            mark_written(self._tensors)
        if listening.tapes:
            for parameter in plan.active:
                listening.before_writing(parameter.original)
        if self._borrow_threads is None:
            return plan.run(rows, commands, conditions, self._count)
        try:
            self._borrow_threads(True)
            return plan.run(rows, commands, conditions, self._count)
        finally:
            self._borrow_threads(False)

    def _new_plan(
        self, gradients: list[View | None], summed: Mapping[int, RowSums], conditions: Conditions
    ) -> tuple[Plan, list[list[float]]]:
        """The plan, and the coefficients of its first step."""
        self.settle(conditions)
        plan = Plan(self.rule, self.parameters, gradients, summed, conditions, self._join_squares)
        if (rows := plan.rows(conditions)) is None:
            raise ValueError(f"{self.rule.__name__}.coefficients gave two answers for the same options and step")
        for at, (parameter, gradient) in enumerate(zip(self.parameters, gradients)):
            parameter.follow(STOPPED if gradient is None and at not in summed else self._count)
        self._tensors = [parameter.array for parameter in plan.active if _is_tensor(parameter.array)]
        devices = {parameter.view.device for parameter in plan.active}
        switches = map(pytorch_threads, devices) if self._tensors or self._is_for_pytorch else ()
        self._borrow_threads = next(filter(None, switches), None)
        self._plan = plan
        return plan, rows

    def _follow_parameters(self) -> None:
        moved = {}
        for parameter in self._foreign:
            was, (new, view) = parameter.original, parameter.views(parameter.view.device)
            if (new.device.info, *new.layout[:2]) != (was.device.info, *was.layout[:2]):
                raise ValueError(
                    f"{parameter.label} was {was.layout.dtype} {was.layout.shape} on {was.device} and is now "
                    f"{new.layout.dtype} {new.layout.shape} on {new.device}; make a new optimizer for it"
                )
            if (new.buffer.address, new.layout) != (was.buffer.address, was.layout):
                moved[parameter] = new, view
        if moved:
            originals = [moved[p][0] if p in moved else p.original for p in self.parameters]
            check_distinct(self.parameters, list(map(as_reals, originals)))
            self._memory = None
            for parameter, views in moved.items():
                parameter.original, parameter.view = views
            self.forget_plan()
            self._on_new_memory()

    def _on_new_memory(self) -> None:
        """Parameters have been added, or have been given other memory."""
