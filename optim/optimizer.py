"""The optimizer: groups, options, step counts, and the step itself."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..devices.checks import check_count, check_number
from ..devices.foreign import is_instance, mark_written, view_of
from ..devices.protocol import Command
from ..devices.survey import Survey, Surveyor
from ..devices.view import View
from ..kernels.random import step_key
from ..kernels.rules import Rule
from ..kernels.update import Signature, coefficient_row, state_names
from .options import COMMON, Group, merged
from .plan import Coefficients, Plan, describe
from .tracked import Tracked, allocate_state, check_distinct, is_array, named

_LISTED_NAMES = 8
#: A plan, with the coefficients and the commands of one step.
_Ready = tuple[Plan, list[list[float]], list[Command]]


def listing(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - _LISTED_NAMES:,} more" if len(shown) > _LISTED_NAMES else ""
    return ", ".join(shown[:_LISTED_NAMES]) + more


class Optimizer(Rule):
    """Updates arrays in place, on the devices that own them.

    `params` is a list of arrays, a dict of them by name, or a list of dicts with "params" and a group's options.
    Each option can be read and set as an attribute, as in `opt.lr = 3e-4`, which covers every group.
    """

    #: The rule's own options, with their defaults.
    defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, params: Any, *, seed: int = 0, **options: Any) -> None:
        self._defaults = merged({**COMMON, **self.defaults}, options, type(self).__name__)
        self.check(self._defaults)
        self._seed = check_count(seed, "seed")
        self._groups: list[Group] = []
        self._parameters: list[Tracked] = []
        self._names: dict[str, None] = {}
        self._steps = np.zeros(0, np.int64)
        items = list(params) if isinstance(params, list | tuple) else None
        if items and all(isinstance(item, Mapping) and "params" in item for item in items):
            for item in items:
                self.add_group(**item)
        else:
            self.add_group(params)
        if not self._parameters:
            raise ValueError("params: got none, expected at least one array")

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        """An optional hook: raise `ValueError` for options that do not go together."""

    @property
    def groups(self) -> tuple[Group, ...]:
        """Each group's options, in the order in which the groups were added."""
        return tuple(self._groups)

    def add_group(self, params: Any, **options: Any) -> Group:
        """Add parameters with options of their own. They start at step 1, with zeroed state."""
        pairs = named(params, len(self._parameters))
        names = dict(self._names)
        for name, _ in pairs:
            if name in names:
                raise ValueError(f"params: got the name {name!r} twice, expected each name once")
            names[name] = None
        owner = type(self).__name__
        group = Group(owner, merged(self._defaults, options, owner), self.check, tuple(name for name, _ in pairs))
        added = [Tracked(name, array, group) for name, array in pairs]
        everyone = self._parameters + added
        check_distinct(everyone, [parameter.view for parameter in everyone])
        kept = state_names(type(self), coefficient_row(type(self), group, 1)[0])
        for parameter, state in zip(added, allocate_state([(p, p.state_layouts(kept, group)) for p in added])):
            parameter.state = state

        self._groups.append(group)
        self._parameters, self._names = everyone, names
        self._steps = np.concatenate([self._steps, np.zeros(len(added), np.int64)])
        # NumPy arrays can turn read-only, and a tensor's memory can be swapped, behind the optimizer's back.
        self._watched = [p for p in everyone if isinstance(p.array, np.ndarray) or _is_tensor(p.array)]
        self._watched_arrays = [parameter.array for parameter in self._watched]
        self._survey_watched, self._survey_gradients = Surveyor(len(self._watched)), Surveyor(len(everyone))
        self._watched_seen: Survey | None = None
        self._forget_plan()
        return group

    def step(self, grads: Any = None, *, grad_scale: float = 1.0) -> None:
        """Update every parameter that has a gradient. A call that raises has changed nothing.

        `grads` is one list or dict over all groups, in which None skips a parameter. Without it each parameter's
        `.grad` is used. The gradients are taken to be multiplied by `grad_scale`, and are never written to.
        """
        coefficients = partial(self._coefficients, check_number(grad_scale, "grad_scale", above=True))
        gradients = self._gradient_list(grads)
        if self._watched:
            self._follow_parameters()
        plan, rows, commands = self._steady(gradients, coefficients) or self._prepare(gradients, coefficients)
        plan.run(rows, commands)
        self._steps += self._stepping
        mark_written(self._tensors)

    def _forget_plan(self) -> None:
        self._plan: Plan | None = None
        self._layouts_seen: Any = None

    def _coefficients(self, grad_scale: float, options: Mapping[str, Any], step: int) -> tuple[Signature, list[float]]:
        is_noisy = options["rounding"] == "stochastic" or options["state_dtype"] is not None
        key = step_key(self._seed, step) if is_noisy else 0
        return coefficient_row(type(self), options, step, grad_scale, key)

    def _steady(self, gradients: list[Any], coefficients: Coefficients) -> _Ready | None:
        """The last plan, if a quick look shows that it fits."""
        plan = self._plan
        if plan is None or not plan.is_flat:
            return None
        layouts, addresses = self._survey_gradients(gradients)
        if layouts != self._layouts_seen:
            return None
        rows, commands = plan.rows(self._steps, coefficients), plan.commands_at(addresses)
        return None if rows is None or commands is None else (plan, rows, commands)

    def _prepare(self, gradients: list[Any], coefficients: Coefficients) -> _Ready:
        views: list[View | None] = [
            None
            if gradient is None
            else view_of(
                np.asarray(gradient) if isinstance(gradient, np.generic | float) else gradient,
                f"the gradient of {parameter.label}",
                parameter.view.device,
            )
            for parameter, gradient in zip(self._parameters, gradients)
        ]
        plan, rows, description = self._plan, None, describe(views)
        if plan is not None and plan.description == description:
            rows = plan.rows(self._steps, coefficients)
        if plan is None or rows is None:
            plan = Plan(type(self), self._parameters, views, self._steps.tolist(), coefficients)
            rows = plan.rows(self._steps, coefficients)
            if rows is None:
                raise ValueError(f"{type(self).__name__}.coefficients gave two answers for the same options and step")
        commands = plan.commands_for(views)

        if plan is not self._plan:
            for parameter, added in plan.new_state:
                parameter.state.update(added)
            self._stepping = np.zeros_like(self._steps)
            self._stepping[plan.active] = 1
            self._tensors = [array for at in plan.active if _is_tensor(array := self._parameters[at].array)]
        # The survey knows dtypes by their addresses, so the description keeps these very ones alive.
        self._plan, plan.description = plan, description
        self._layouts_seen = self._survey_gradients(gradients).layouts if plan.is_flat else None
        return plan, rows, commands

    def _gradient_list(self, grads: Any) -> list[Any]:
        if type(grads) is list:
            gradients = grads
        elif grads is None:
            try:
                gradients = [parameter.array.grad for parameter in self._parameters]
            except AttributeError:
                label = next(p.label for p in self._parameters if not hasattr(p.array, "grad"))
                raise TypeError(f"{label} has no .grad; call step(grads), or make it a tercet.Parameter") from None
        elif isinstance(grads, Mapping):
            if grads.keys() != self._names.keys():
                missing = listing(name for name in self._names if name not in grads) or "none"
                unknown = listing(name for name in grads if name not in self._names) or "none"
                raise ValueError(
                    f"grads: expected one for each parameter's name, or None to skip it; "
                    f"missing: {missing}; unknown: {unknown}"
                )
            gradients = list(map(grads.__getitem__, self._names))
        elif is_array(grads) or isinstance(grads, str | bytes | set | frozenset) or not isinstance(grads, Iterable):
            raise TypeError(f"grads: got {type(grads).__name__}, expected a list of arrays or a dict of them by name")
        else:
            gradients = list(grads)
        if len(gradients) != len(self._parameters):
            raise ValueError(f"grads: got {len(gradients)}, expected {len(self._parameters)}, one for each parameter")
        return gradients

    def _follow_parameters(self) -> None:
        seen = self._survey_watched(self._watched_arrays)
        if seen == self._watched_seen:
            return
        moved = {}
        for parameter in self._watched:
            was, (now, view) = parameter.original, parameter.look(parameter.view.device)
            if (now.device.info, *now.layout[:2]) != (was.device.info, *was.layout[:2]):
                raise ValueError(
                    f"{parameter.label} was {was.layout.dtype} {was.layout.shape} on {was.device} and is now "
                    f"{now.layout.dtype} {now.layout.shape} on {now.device}; make a new optimizer for it"
                )
            if (now.buffer.address, now.layout) != (was.buffer.address, was.layout):
                moved[parameter] = now, view
        if moved:
            check_distinct(self._parameters, [moved[p][1] if p in moved else p.view for p in self._parameters])
            for parameter, views in moved.items():
                parameter.original, parameter.view = views
            self._forget_plan()
        self._watched_seen = seen

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_defaults", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute or option {name!r}")
        return self._groups[0][name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_" or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        elif name in self.__dict__.get("_defaults", ()):
            changed = [group._changed({name: value}) for group in self._groups]
            for group, options in zip(self._groups, changed):
                group._options = options
            self._defaults = self._defaults | {name: changed[0][name]}
        elif type(self).__module__.startswith(f"{__package__}."):
            # A misspelt option would otherwise be accepted and do nothing.
            raise AttributeError(f"{type(self).__name__} has no option {name!r}; it has {', '.join(self._defaults)}")
        else:
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._groups[0].items())
        return f"<{type(self).__name__} of {len(self._parameters)} parameter(s) in {len(self._groups)} group(s): {options}>"


def _is_tensor(array: object) -> bool:
    return is_instance(array, "torch", "Tensor")
