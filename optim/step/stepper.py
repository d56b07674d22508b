"""Takes steps: keeps a plan for as long as the arrays fit it, and keeps the step counts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_instance, mark_written, pytorch_threads
from ...devices.interop.guard import ArrayGuard, Snapshot
from ...devices.protocol import Command
from ...devices.runtime import recording
from ...devices.runtime.memory import download
from ...devices.runtime.signals import Interrupts
from ...kernels.update.fused import state_names
from ...kernels.update.rules import Rule
from ...matrix.matrix import wrap
from ..result import StepResult
from .aliasing import ParameterMemory
from .coefficients import Conditions, coefficients
from .parameters import ParameterEntry, allocate_state, as_reals, check_distinct, gradient_view
from .plan import Plan, describe

#: A plan, with the coefficients and the commands of one step.
_Ready = tuple[Plan, list[list[float]], list[Command]]


def _is_tensor(array: object) -> bool:
    return is_instance(array, "torch", "Tensor")


class Stepper:
    #: Adds other ranks' sums of squares to this one's.
    _join_squares: Any = None

    def __init__(self, rule: type[Rule], *, is_for_pytorch: bool = False) -> None:
        self.rule = rule
        self._is_for_pytorch = is_for_pytorch
        self.parameters: list[ParameterEntry] = []
        #: Where they lie, from the time that more are added.
        self._memory: ParameterMemory | None = None
        self._steps = 0
        self._plan: Plan | None = None
        self._layouts_seen: Any = None
        self._is_watching = False
        self._borrow_threads: Callable[[bool], object] | None = None

    def add(self, added: Sequence[ParameterEntry], conditions: Conditions) -> None:
        self._check_new(added)
        self._keep(added, conditions)

    def _check_new(self, added: Sequence[ParameterEntry]) -> None:
        if self._memory is None and self.parameters:
            self._memory = ParameterMemory((parameter, parameter.original) for parameter in self.parameters)
        near = [] if self._memory is None else self._memory.near(parameter.original for parameter in added)
        suspects = [*near, *added]
        check_distinct(suspects, [as_reals(parameter.original) for parameter in suspects])

    def _keep(self, added: Sequence[ParameterEntry], conditions: Conditions) -> None:
        self.complete_state(added, conditions)
        self.forget_plan()
        self._is_watching = False
        self.parameters += added
        if self._memory is not None:
            for parameter in added:
                self._memory.add(parameter, parameter.original)

    @property
    def steps(self) -> int:
        """The steps that have been applied. This waits for the last one if it could be skipped."""
        plan = self._plan
        if plan is None:
            return self._steps
        if plan.in_doubt is not None:
            plan.taken, plan.in_doubt = plan.taken - plan.in_doubt.skipped, None
        return self._steps + plan.taken

    def set_steps(self, count: int) -> None:
        self.forget_plan()
        self._steps = count

    def forget_plan(self) -> None:
        """Afterwards each parameter's own step count is up to date."""
        if (plan := self._plan) is not None:
            with Interrupts():
                self._steps, self._plan = self.steps, None
                for parameter in plan.active:
                    parameter.steps += plan.taken

    def settle(self, conditions: Conditions) -> None:
        """Bring every parameter's count and state up to date."""
        self.forget_plan()
        self.complete_state(self.parameters, conditions)

    def complete_state(self, parameters: Sequence[ParameterEntry], conditions: Conditions) -> None:
        """Allocate the state that the options call for and that is not there yet. Counts must be up to date."""
        names: dict[tuple[int, int], tuple[str, ...]] = {}
        wanted, beginners = [], []
        for parameter in parameters:
            group = parameter.group
            if (key := (id(group), parameter.steps)) not in names:
                names[key] = state_names(self.rule, coefficients(self.rule, group, parameter.steps + 1, conditions)[0])
            layouts = parameter.state_layouts(names[key], group._options)
            wanted.append((parameter, {name: x for name, x in layouts.items() if name not in parameter.state}))
            if not parameter.steps:
                parameter.state = {name: view for name, view in parameter.state.items() if name in layouts}
            if (
                self.rule.counts_from_state
                and names[key]
                and not parameter.state.keys() - {parameter.master_name(group._options)}
            ):
                beginners.append(parameter)
        for (parameter, _), state in zip(wanted, allocate_state(wanted)):
            parameter.state.update(state)
        # A count starts with the state: when SGD's momentum is switched on, its first buffer is the gradient.
        for parameter in beginners:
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
        return self._apply(gradients, conditions)

    def _check_parameters(self) -> None:
        recording.forbid("an optimizer's step")
        if self._plan is not None and self._plan.in_doubt is not None:
            _ = self.steps
        if not self._is_watching:
            self._watch()
        if self._watched and (seen := self._survey_watched(self._watched_arrays)) != self._watched_seen:
            self._follow_parameters(seen)

    def _apply(self, gradients: list[Any], conditions: Conditions) -> StepResult:
        plan, rows, commands = self._steady(gradients, conditions) or self._prepare(gradients, conditions)
        if self._tensors:
            mark_written(self._tensors)
        if self._borrow_threads is None:
            return plan.run(rows, commands, conditions)
        try:
            self._borrow_threads(True)
            return plan.run(rows, commands, conditions)
        finally:
            self._borrow_threads(False)

    def _watch(self) -> None:
        # NumPy arrays can turn read-only, and a tensor's memory can be swapped, behind the optimizer's back.
        self._watched = [p for p in self.parameters if isinstance(p.array, np.ndarray) or _is_tensor(p.array)]
        self._watched_arrays = [parameter.array for parameter in self._watched]
        self._survey_watched, self._survey_gradients = (
            ArrayGuard(len(x)).survey for x in (self._watched, self.parameters)
        )
        self._watched_seen: Snapshot | None = None
        self._is_watching = True

    def _steady(self, gradients: list[Any], conditions: Conditions) -> _Ready | None:
        """The last plan, if a quick look shows that it fits."""
        plan = self._plan
        if plan is None:
            return None
        commands = plan.remembered(gradients) if plan.known_commands else None
        if commands is None and plan.is_flat:
            layouts, addresses = self._survey_gradients(gradients)
            commands = plan.commands_at(addresses) if layouts == self._layouts_seen else None
        rows = None if commands is None else plan.rows(conditions)
        return None if rows is None or commands is None else (plan, rows, commands)

    def _prepare(self, gradients: list[Any], conditions: Conditions) -> _Ready:
        views = [gradient_view(parameter, gradient) for parameter, gradient in zip(self.parameters, gradients)]
        plan, description = self._plan, describe(views)
        rows = plan.rows(conditions) if plan is not None and plan.description == description else None
        if plan is None or rows is None:
            self.settle(conditions)
            plan = Plan(self.rule, self.parameters, views, conditions, self._join_squares)
            rows = plan.rows(conditions)
            if rows is None:
                raise ValueError(f"{self.rule.__name__}.coefficients gave two answers for the same options and step")
            self._tensors = [parameter.array for parameter in plan.active if _is_tensor(parameter.array)]
            devices = {parameter.view.device for parameter in plan.active}
            switches = map(pytorch_threads, devices) if self._tensors or self._is_for_pytorch else ()
            self._borrow_threads = next(filter(None, switches), None)
        commands = plan.commands_for(views)
        # The survey knows dtypes by their addresses, so the description keeps these very ones alive.
        layouts: Any = self._survey_gradients(gradients).layouts if plan.is_flat else None
        self._plan, plan.description, self._layouts_seen = plan, description, layouts
        if all(
            gradient is None or getattr(gradient, "_view", None) is view for gradient, view in zip(gradients, views)
        ):
            plan.remember(gradients, commands)
        return plan, rows, commands

    def _follow_parameters(self, seen: Snapshot) -> None:
        moved = {}
        for parameter in self._watched:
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
            self._moved()
        self._watched_seen = seen

    def _moved(self) -> None:
        """Some parameter's memory has been swapped."""
