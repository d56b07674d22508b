"""The optimizer as users see it: groups, options, and the call that takes a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, TypeVar

from ..devices.runtime import recording
from ..devices.runtime.checks import check_count, check_flag, check_number
from ..devices.runtime.signals import Interrupts
from ..kernels.update.rules import Rule
from ..matrix.io.names import by_name, check_collection, mismatched_names
from ..matrix.io.stored import Checkpointed, Watched
from . import state
from .distributed.ranks import HasRanks, ranks_of
from .options import COMMON, Group, merged, update_all
from .result import StepResult
from .schedules import Schedule, check_schedule
from .step.coefficients import Conditions
from .step.deferred import defer_step, read_while_traced
from .step.norm import Limits
from .step.parameters import ParameterEntry
from .step.row_sums import split_rows
from .step.stepper import Stepper

_DEFAULT: Any = object()
_ARGUMENTS = ("params", "seed", "shard_state")
# Outside this range a scale or its reciprocal does not fit in float32.
GRAD_SCALES = 2.0**-126, 2.0**126
#: Tercet's own optimizers by name, which are the ones that an archive can make again.
BUILT_IN: dict[str, type[Optimizer]] = {}

Kind = TypeVar("Kind", bound="type[Optimizer]")


def built_in(kind: Kind) -> Kind:
    """Marks one of Tercet's own optimizers: archives can hold it, and it refuses a misspelt option."""
    BUILT_IN[kind.__name__] = kind
    return kind


def check_parallel(communicator: Any, shard_state: Any) -> None:
    if check_flag(shard_state, "shard_state") and communicator is None:
        raise ValueError("shard_state: got True without a communicator, expected communicator=Communicator() too")
    if communicator is not None and not isinstance(communicator, HasRanks):
        raise TypeError(
            f"communicator: got {type(communicator).__name__}, expected a tercet.train.Communicator, "
            f"which can wrap one of mpi4py's"
        )


def _stepper_for(rule: type[Rule], communicator: Any, shard_state: bool) -> Stepper:
    check_parallel(communicator, shard_state)
    if communicator is None:
        return Stepper(rule)
    from .distributed.parallel import ParallelStepper
    from .distributed.shards import ShardedStepper

    return (ShardedStepper if shard_state else ParallelStepper)(rule, ranks_of(communicator))


class Optimizer(Rule, Checkpointed, Watched):
    """Updates arrays in place, on the devices that own them. Subclass it to define an optimizer.

    `params` is a list of arrays, a dict of them by name, or a list of dicts with "params" and a group's options.
    Each option can be read and set as an attribute, as in `opt.lr = 3e-4`, which covers every group.
    With a `tercet.train.Communicator` the ranks step together, and with `shard_state` each keeps a share of the state.
    """

    #: The rule's own options, with their defaults.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # A replay's step reads these for itself. The groups are watched, since a new one changes which arrays it writes.
    _UNWATCHED = ("_defaults", "_conditions", "_schedule", "_stepper", "_names", "_communicator")

    def __init__(
        self,
        params: Any,
        lr: float = _DEFAULT,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        schedule: Schedule | None = None,
        seed: int = 0,
        communicator: Any = None,
        shard_state: bool = False,
        **options: Any,
    ) -> None:
        if taken := [name for name in self.defaults if name in _ARGUMENTS or hasattr(Optimizer, name)]:
            raise TypeError(f"{type(self).__name__}.defaults: got {taken[0]!r}, a name that Optimizer itself uses")
        given = options if lr is _DEFAULT else {"lr": lr, **options}
        recording.forbid("making an optimizer (do that once, outside)")
        self._defaults = merged({**COMMON, **self.defaults}, given, type(self).__name__)
        self.check(self._defaults)
        self._conditions = Conditions(check_count(seed, "seed"), Limits())
        self.max_grad_norm, self.skip_nonfinite, self.schedule = max_grad_norm, skip_nonfinite, schedule
        self._groups: list[Group] = []
        self._names: dict[str, None] = {}
        self._communicator = communicator
        self._stepper = _stepper_for(type(self), communicator, shard_state)
        is_grouped = isinstance(params, list | tuple) and all(isinstance(x, Mapping) and "params" in x for x in params)
        self._add_groups(params if is_grouped else [{"params": params}])
        if not self._names:
            raise ValueError("params: got none, expected at least one array")

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        """An optional hook: raise `ValueError` for options that do not go together."""

    @property
    def groups(self) -> tuple[Group, ...]:
        """Each group's options, in the order in which the groups were added."""
        return tuple(self._groups)

    @property
    def communicator(self) -> Any:
        """The ranks that this optimizer steps with, or None."""
        return self._communicator

    @property
    def max_grad_norm(self) -> float | None:
        """Gradients are scaled down to this global L2 norm. With `math.inf` the norm is only reported."""
        return self._conditions.limits.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        limit = None if value is None else check_number(value, "max_grad_norm", above=True, below=False)
        self._conditions = self._conditions._replace(limits=self._conditions.limits._replace(max_grad_norm=limit))

    @property
    def skip_nonfinite(self) -> bool:
        """Whether a step with an infinite or NaN gradient changes nothing."""
        return self._conditions.limits.skip_nonfinite

    @skip_nonfinite.setter
    def skip_nonfinite(self, value: bool) -> None:
        limits = self._conditions.limits._replace(skip_nonfinite=check_flag(value, "skip_nonfinite"))
        self._conditions = self._conditions._replace(limits=limits)

    @property
    def schedule(self) -> Schedule | None:
        """A function of the steps applied so far, from 0, whose result multiplies every group's rate."""
        return self._schedule

    @schedule.setter
    def schedule(self, value: Schedule | None) -> None:
        self._schedule = check_schedule(value, "schedule")

    @property
    def steps(self) -> int:
        """The steps applied so far; skipped ones do not count."""
        read_while_traced(self, "steps")
        return self._stepper.steps

    @property
    def nbytes(self) -> int:
        """The bytes of state that the optimizer holds, master values included."""
        return sum(view.layout.nbytes for p in self._stepper.parameters for view in p.state.values())

    @property
    def bytes_per_parameter(self) -> float:
        """The bytes that training takes for each value: its weight, a gradient of the same dtype, and its state."""
        layouts = [parameter.original.layout for parameter in self._stepper.parameters]
        size = sum(layout.size for layout in layouts)
        return (self.nbytes + 2 * sum(layout.nbytes for layout in layouts)) / size if size else math.nan

    def add_group(self, params: Any, **options: Any) -> Group:
        """Add parameters with options of their own. They start at step 1, with zeroed state."""
        self._add_groups([{"params": params, **options}])
        return self._groups[-1]

    def _add_groups(self, given: Iterable[Mapping[str, Any]]) -> None:
        recording.forbid("giving parameters to an optimizer")
        owner, groups, added = type(self).__name__, [], []
        names: dict[str, None] = {}
        for options in map(dict, given):
            arrays = by_name(options.pop("params"), "params", len(self._names) + len(names))
            for name in arrays:
                if name in names or name in self._names:
                    raise ValueError(f"params: got the name {name!r} twice, expected each name once")
                names[name] = None
            group = Group(owner, merged(self._defaults, options, owner), self.check, tuple(arrays))
            groups.append(group)
            added += [ParameterEntry(name, array, group) for name, array in arrays.items()]
        self._stepper.add(added, self._conditions)
        self._groups += groups
        self._names |= names

    def step(self, grads: Any = None, *, grad_scale: float = 1.0, samples: int | None = None) -> StepResult:
        """Update every parameter that has a gradient. A call that raises has changed nothing.

        `grads` is one list or dict over all groups, in which None skips a parameter. Without it each parameter's
        `.grad` is used. A `tercet.RowGradient` updates only its rows.
        The gradients arrive multiplied by `grad_scale`, and are never written to.
        With a communicator they are means over this rank's `samples`; without that count the ranks weigh the same.
        """
        if recording.active and recording.current.recorder is not None:
            return self._step_later(Optimizer._repeating, (), grads, grad_scale=grad_scale, samples=samples)
        conditions, stepper = self._next_conditions(grad_scale), self._stepper
        gradients = grads if type(grads) is list else self._gradient_list(grads)
        if len(gradients) != len(stepper.parameters):
            raise ValueError(f"grads: got {len(gradients)}, expected {len(stepper.parameters)}, one for each parameter")
        return stepper.step(
            gradients, conditions, None if samples is None else check_count(samples, "samples", 0, 2**40)
        )

    def _next_conditions(self, grad_scale: float) -> Conditions:
        conditions = self._conditions
        if type(grad_scale) is not float or grad_scale != 1.0:
            conditions = Conditions(
                conditions.seed, conditions.limits, check_number(grad_scale, "grad_scale", *GRAD_SCALES, below=False)
            )
        if self._schedule is not None:
            steps = self._stepper.steps
            factor = check_number(self._schedule(steps), f"the schedule's factor for step {steps}")
            conditions = Conditions(conditions.seed, conditions.limits, conditions.grad_scale, factor)
        return conditions

    def _repeating(self, gradients: list[Any], grad_scale: float, samples: int | None) -> Callable[[], StepResult]:
        """A function that takes a step with whatever these arrays hold by then."""
        step = partial(Optimizer.step, self, gradients, grad_scale=grad_scale, samples=samples)
        if self._communicator is not None:
            return step
        return self._stepper.repeating(step, partial(self._next_conditions, grad_scale))

    def _step_later(
        self, prepare: Callable[..., Any], before: tuple[Any, ...], grads: Any, **options: Any
    ) -> StepResult:
        """In a traced function. Each replay then calls what `prepare(*before, self, gradients, **options)` gave."""
        gradients, parameters = self._gradient_list(grads), self._stepper.parameters
        if len(gradients) != len(parameters):
            raise ValueError(f"grads: got {len(gradients)}, expected {len(parameters)}, one for each parameter")
        if self._communicator is None:
            # Summing repeated rows needs nothing from the host, so it is traced like any other work.
            gradients, summed = split_rows(parameters, gradients)
            gradients = [summed.get(at, gradient) for at, gradient in enumerate(gradients)]
        return defer_step(prepare, (*before, self), parameters, gradients, options)

    def _watched_parts(self) -> Iterable[tuple[str, Any]]:
        return [(parameter.label, parameter.array) for parameter in self._stepper.parameters]

    def zero_grad(self) -> None:
        """Set the `.grad` of every parameter that has one to None."""
        for parameter in self._stepper.parameters:
            if hasattr(parameter.array, "grad"):
                parameter.array.grad = None

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """All that is needed to go on exactly, by parameter name and in its own dtypes.

        Arrays are NumPy copies or, with `copy=False`, read-only Matrix views that change with the next step.
        Sharded state is gathered into copies, so all ranks must call this.
        """
        recording.forbid("reading an optimizer's state")
        return state.export(self._stepper, self._groups, self._conditions, self.schedule, check_flag(copy, "copy"))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a `state_dict`, options included, matching parameters by name; or raise and change nothing."""
        recording.forbid("loading an optimizer's state")
        conditions, schedule, write = state.prepare_load(
            self._stepper, self._groups, self._defaults, self.check, self.schedule, state_dict
        )
        with Interrupts():
            self._conditions, self.schedule = conditions, schedule
            write()

    def _saving(self) -> AbstractContextManager[bool]:
        recording.forbid("saving an optimizer")
        self._stepper.settle(self._conditions)
        return self._stepper.saving()

    def _loading(self) -> AbstractContextManager[None]:
        return self._stepper.loading()

    def _gradient_list(self, grads: Any) -> list[Any]:
        if grads is None:
            try:
                return [parameter.array.grad for parameter in self._stepper.parameters]
            except AttributeError:
                label = next(p.label for p in self._stepper.parameters if not hasattr(p.array, "grad"))
                raise TypeError(f"{label} has no .grad; call step(grads), or make it a tercet.Parameter") from None
        if isinstance(grads, Mapping):
            if grads.keys() != self._names.keys():
                # A layer's gradients have None for a frozen parameter, which the optimizer need not have been given.
                grads = {name: x for name, x in grads.items() if x is not None or name in self._names}
                if grads.keys() != self._names.keys():
                    raise ValueError(
                        f"grads: expected one for each parameter's name, or None to skip it; "
                        f"{mismatched_names(self._names, grads)}"
                    )
            return list(map(grads.__getitem__, self._names))
        check_collection(grads, "grads")
        return list(grads)

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `deepcopy`. The stepper holds addresses and compiled code, so it is made anew from data."""
        if self._communicator is not None:
            raise TypeError("an optimizer with a communicator cannot be pickled or copied; use its state_dict()")
        entries = [(parameter.name, parameter.array, parameter.group) for parameter in self._stepper.parameters]
        return vars(self) | {"_stepper": (entries, Optimizer.state_dict(self))}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        entries, saved = attributes["_stepper"]
        vars(self).update(attributes, _stepper=Stepper(type(self)))
        self._stepper.add([ParameterEntry(*entry) for entry in entries], self._conditions)
        Optimizer.load_state_dict(self, saved)

    def __copy__(self) -> Optimizer:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_defaults", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute or option {name!r}")
        return self._groups[0][name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("max_grad_norm", "skip_nonfinite", "schedule"):
            recording.forbid(f"setting an optimizer's {name} (do that between calls)")
        if name[0] == "_" or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        elif name in self.__dict__.get("_defaults", ()):
            update_all(self._groups, {name: value})
            self._defaults = self._defaults | {name: self._groups[0][name]}
        elif type(self) is Optimizer or type(self) in BUILT_IN.values():
            # A misspelt option would otherwise be accepted and do nothing.
            raise AttributeError(f"{type(self).__name__} has no option {name!r}; it has {', '.join(self._defaults)}")
        else:
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._groups[0].items())
        return f"<{type(self).__name__}, {len(self._names)} parameter(s) in {len(self._groups)} group(s): {options}>"


def parameters_of(optimizer: Optimizer) -> dict[str, Any]:
    """The arrays that it updates, by its own names for them."""
    return {parameter.name: parameter.array for parameter in optimizer._stepper.parameters}


def step_later(
    optimizer: Optimizer, method: Callable[..., StepResult], owner: object, grads: Any, **options: Any
) -> StepResult:
    return optimizer._step_later(partial, (method, owner), grads, **options)


def is_sharded(optimizer: Optimizer) -> bool:
    return optimizer._stepper.is_sharded
