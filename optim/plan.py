"""The plan of a step: which kernels run over which tensors. It is made once and reused while nothing changes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from ..devices.overlap import address_space
from ..devices.protocol import Buffer, Command, Device
from ..devices.view import View
from ..kernels.dtypes import DType, arithmetic
from ..kernels.map import Operands
from ..kernels.random import name_key
from ..kernels.rules import Rule
from ..kernels.trace import Packer
from ..kernels.update import Signature, Update, row_packer, state_names, update_map
from .aliasing import ParameterMemory
from .binding import GradientLaunch
from .options import Group
from .tracked import SCALES, Tracked, allocate_state, as_reals

#: A group's switches and numbers for a step count.
Coefficients = Callable[[Mapping[str, Any], int], tuple[Signature, list[float]]]

_NO_BUFFER = Buffer(None, 0)
_new_buffer = partial(tuple.__new__, Buffer)


class Cohort(NamedTuple):
    """Parameters of one group with one step count, which share their coefficients."""

    group: Group
    #: The position of one member.
    sample: int
    signature: Signature
    has_l1: bool
    length: int


class _Rows:
    """The small buffer from which one device's kernels read their coefficients."""

    def __init__(self) -> None:
        self.offsets: dict[tuple[int, DType], int] = {}
        self.packers: list[tuple[int, Packer]] = []
        self.nbytes = 0
        self.buffer = _NO_BUFFER

    def offset(self, cohort: int, length: int, dtype: DType) -> int:
        if (cohort, dtype) not in self.offsets:
            self.offsets[cohort, dtype] = self.nbytes
            self.packers.append((cohort, row_packer(dtype, length)))
            self.nbytes += 8 * length
        return self.offsets[cohort, dtype]


def describe(gradients: Sequence[View | None]) -> list[Any]:
    """All that a plan depends on in its gradients."""
    return [gradient and (gradient.device.info, gradient.layout) for gradient in gradients]


class Plan:
    def __init__(
        self,
        rule: type[Rule],
        parameters: Sequence[Tracked],
        gradients: Sequence[View | None],
        steps: Sequence[int],
        coefficients: Coefficients,
    ) -> None:
        self.description = describe(gradients)
        self._parameters = parameters
        active = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
        for at, gradient in active.items():
            parameters[at].check_gradient(gradient)
        active = {at: as_reals(gradient) for at, gradient in active.items()}
        self.active = list(active)
        self.cohorts: list[Cohort] = []
        cohort_of = self._form_cohorts(steps, coefficients)
        states = self._complete_state(rule, cohort_of)

        self._rows: dict[Device, _Rows] = {}
        kernels: dict[tuple[Device, Update], list[tuple[int, int]]] = {}
        for at, gradient in active.items():
            parameter, cohort = parameters[at], self.cohorts[cohort_of[at]]
            device, dtype, options = parameter.view.device, parameter.view.layout.dtype, cohort.group._options
            spec = Update(
                rule,
                cohort.signature,
                dtype,
                gradient.layout.dtype,
                parameter.state_dtype(options),
                parameter.keeper(options),
                parameter.is_stochastic(options),
                cohort.has_l1,
            )
            rows = self._rows.get(device) or self._rows.setdefault(device, _Rows())
            kernels.setdefault((device, spec), []).append(
                (at, rows.offset(cohort_of[at], cohort.length, arithmetic(dtype)))
            )
        for device, rows in self._rows.items():
            rows.buffer = device.allocate(rows.nbytes)

        self._launches: list[GradientLaunch] = []
        for (device, spec), members in kernels.items():
            operands, buffers = [], []
            for at, offset in members:
                weight, state = parameters[at].view, states[at]
                streams = [weight, active[at], *(view for name, view in state.items() if not name.endswith(SCALES))]
                operands.append(Operands([view.layout for view in streams], (name_key(parameters[at].name),)))
                tables = [self._rows[device].buffer.at(offset)]
                buffers.append([weight.buffer, _NO_BUFFER, *tables, *(view.buffer for view in state.values())])
            positions = [at for at, _ in members]
            self._launches += [
                GradientLaunch(device, part, positions, buffers, 1) for part in update_map(spec).plan(operands)
            ]

        #: Whether addresses alone locate the gradients, so that commands need not keep them alive.
        self.is_flat = all(device.info.memory != "opaque" for device in self._rows)
        self._memory = ParameterMemory([parameters[at] for at in active])
        self._extents: dict[Hashable, tuple[list[int], list[tuple[int, int]]]] = {}
        for at, gradient in active.items() if self.is_flat else ():
            positions, extents = self._extents.setdefault(address_space(gradient), ([], []))
            positions.append(at)
            extents.append(gradient.layout.extent)
        self._addresses: list[int] | None = None
        self._commands: list[Command] = []

    def _form_cohorts(self, steps: Sequence[int], coefficients: Coefficients) -> dict[int, int]:
        numbers: dict[tuple[int, int], int] = {}
        cohort_of = {}
        for at in self.active:
            group = self._parameters[at].group
            if (key := (id(group), steps[at])) not in numbers:
                numbers[key] = len(self.cohorts)
                signature, row = coefficients(group._options, steps[at] + 1)
                self.cohorts.append(Cohort(group, at, signature, group["l1_penalty"] != 0, len(row)))
            cohort_of[at] = numbers[key]
        return cohort_of

    def _complete_state(self, rule: type[Rule], cohort_of: Mapping[int, int]) -> dict[int, dict[str, View]]:
        """Each parameter's state in its kernel's order. State that an option has newly switched on starts at zero."""
        wanted = {}
        for at, number in cohort_of.items():
            cohort = self.cohorts[number]
            wanted[at] = self._parameters[at].state_layouts(state_names(rule, cohort.signature), cohort.group._options)
        missing = [
            (self._parameters[at], {name: layouts[name] for name in layouts.keys() - self._parameters[at].state.keys()})
            for at, layouts in wanted.items()
        ]
        #: Becomes the parameters' own only when the step goes ahead.
        self.new_state = [(p, added) for (p, _), added in zip(missing, allocate_state(missing)) if added]
        states = {id(parameter): parameter.state | added for parameter, added in self.new_state}
        return {
            at: {name: states.get(id(self._parameters[at]), self._parameters[at].state)[name] for name in layouts}
            for at, layouts in wanted.items()
        }

    def rows(self, steps: Any, coefficients: Coefficients) -> list[list[float]] | None:
        """Each cohort's coefficients for the next step, or None if they call for other kernels."""
        rows = []
        for group, sample, planned, has_l1, _ in self.cohorts:
            options = group._options
            signature, row = coefficients(options, steps.item(sample) + 1)
            if signature != planned or has_l1 != (options["l1_penalty"] != 0):
                return None
            rows.append(row)
        return rows

    def commands_at(self, addresses: list[int]) -> list[Command] | None:
        """The commands for gradients of the planned layouts, or None if one may lie in a parameter's memory."""
        if addresses != self._addresses:
            for space, (positions, extents) in self._extents.items():
                if not self._memory.is_clear(space, [addresses[at] for at in positions], extents):
                    return None
            buffers = list(map(_new_buffer, zip(repeat(None), addresses)))
            self._commands = [launch.bind(buffers) for launch in self._launches]
            self._addresses = addresses
        return self._commands

    def commands_for(self, gradients: Sequence[View | None]) -> list[Command]:
        """Commands that keep the gradients alive; the plan does not, so that the caller can free them."""
        buffers = [_NO_BUFFER] * len(gradients)
        for at, gradient in enumerate(gradients):
            if gradient is not None:
                self._memory.check(self._parameters[at], as_reals(gradient))
                buffers[at] = gradient.buffer
        return [launch.bind(buffers) for launch in self._launches]

    def run(self, rows: Sequence[Sequence[float]], commands: Sequence[Command]) -> None:
        for device, place in self._rows.items():
            device.write(place.buffer, b"".join([pack(rows[cohort]) for cohort, pack in place.packers]))
        for command in commands:
            command()
