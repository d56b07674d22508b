"""The plan of a step: which kernels run over which tensors. It is made once and reused while nothing changes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ...devices.backends.cpu import NativeCommands
from ...devices.interop.guard import Snapshot
from ...devices.protocol import Command, Device
from ...devices.runtime.listening import unheard
from ...devices.runtime.memory import writer
from ...devices.runtime.overlap import address_space
from ...devices.runtime.signals import Interrupts
from ...devices.runtime.view import View
from ...kernels.dtypes import DType, arithmetic
from ...kernels.ir.trace import Packer
from ...kernels.math.random import name_key
from ...kernels.skeletons.map import Operands
from ...kernels.update.fused import Update, row_packer, state_names, update_map
from ...kernels.update.rules import Rule
from ..options import options_of
from ..result import StepResult
from .aliasing import ParameterMemory
from .binding import NO_BUFFER, GradientLaunch
from .coefficients import Bucket, Conditions
from .count import StepCount
from .norm import GlobalNorm
from .parameters import SCALES, ParameterEntry, as_reals
from .row_sums import RowSums
from .row_update import RowUpdate

_UNMEASURED = StepResult()


class _Rows:
    """The small buffer from which one device's kernels read their coefficients: a row for each bucket and dtype."""

    def __init__(self) -> None:
        self.offsets: dict[tuple[int, DType], int] = {}
        self.packers: list[tuple[int, Packer]] = []
        self.nbytes = 0
        self.buffer = NO_BUFFER

    def offset(self, bucket: int, length: int, dtype: DType) -> int:
        if (bucket, dtype) not in self.offsets:
            self.offsets[bucket, dtype] = self.nbytes
            self.packers.append((bucket, row_packer(dtype, length)))
            self.nbytes += 8 * length
        return self.offsets[bucket, dtype]


def _placements(gradients: Sequence[View | None]) -> list[Any]:
    return [gradient and (gradient.device.info, gradient.layout) for gradient in gradients]


def _row_dtypes(summed: Mapping[int, RowSums]) -> dict[int, DType]:
    return {at: sums.layout.dtype for at, (_, _, sums) in summed.items()}


class Plan:
    def __init__(
        self,
        rule: type[Rule],
        parameters: Sequence[ParameterEntry],
        gradients: Sequence[View | None],
        summed: Mapping[int, RowSums],
        conditions: Conditions,
        join_squares: Callable[[View], None] | None = None,
    ) -> None:
        """The row gradients are in `summed`, by position, and are None in `gradients`."""
        #: The `layouts` of a snapshot of the gradients that this plan fits.
        self.layouts: Any = None
        self._gradients = _placements(gradients)
        self._rule = rule
        self._parameters = parameters
        self._limits, self._needs_norm = conditions.limits, conditions.limits.need_norm
        active = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
        for at, gradient in active.items():
            parameters[at].check_gradient(gradient)
        active = {at: as_reals(gradient) for at, gradient in active.items()}
        self._row_dtypes = _row_dtypes(summed)
        dtypes = {at: gradient.layout.dtype for at, gradient in active.items()} | self._row_dtypes
        self.active = [parameters[at] for at in dtypes]
        self._buckets: list[Bucket] = []
        has_norm = self._needs_norm and dtypes
        self._norm = GlobalNorm(parameters, active, self._row_dtypes, join_squares) if has_norm else None
        self._rows: dict[Device, _Rows] = {}
        self._launches = [] if self._norm is None else list(self._norm.launches)
        self._norm_launches = len(self._launches)
        kernels = self._sort_by_kernel(dtypes, conditions)
        for device, rows in self._rows.items():
            rows.buffer = device.allocate(rows.nbytes)
        self._writes = [(writer(device, rows.buffer, rows.nbytes), rows.packers) for device, rows in self._rows.items()]
        #: The update of each parameter that has a row gradient, by position.
        self.tables: dict[int, RowUpdate] = {}
        for (device, spec), members in kernels.items():
            self._add_launches(device, spec, members, active)

        #: Whether addresses alone locate the gradients, so that commands need not keep them alive.
        self._is_flat = all(device.info.memory != "opaque" for device in self._rows)
        self._memory = ParameterMemory((parameter, parameter.view) for parameter in self.active)
        spaces: dict[Hashable, tuple[list[int], list[tuple[int, int]]]] = {}
        for at, gradient in active.items() if self._is_flat else ():
            positions, extents = spaces.setdefault(address_space(gradient), ([], []))
            positions.append(at)
            extents.append(gradient.layout.extent)
        self._gap_tests = [(at, self._memory.gap_test(space, extents)) for space, (at, extents) in spaces.items()]
        self._addresses: list[int] | None = None
        self._commands: list[Command] = []
        #: The commands for matrices that the guard remembers.
        self.kept: WeakKeyDictionary[Snapshot, list[Command]] = WeakKeyDictionary()

    def _sort_by_kernel(
        self, gradient_dtypes: Mapping[int, DType], conditions: Conditions
    ) -> dict[tuple[Device, Update], list[tuple[int, int]]]:
        """The position of each parameter and the offset of its coefficients, for each kernel."""
        kernels: dict[tuple[Device, Update], list[tuple[int, int]]] = {}
        numbers: dict[tuple[int, int], int] = {}
        for at, gradient_dtype in gradient_dtypes.items():
            parameter = self._parameters[at]
            group, device, dtype = parameter.group, parameter.view.device, parameter.view.layout.dtype
            number = numbers.setdefault((id(group), parameter.steps), len(numbers))
            if number == len(self._buckets):
                self._buckets.append(Bucket(self._rule, parameter, conditions))
            bucket, options = self._buckets[number], options_of(group)
            spec = Update(
                self._rule,
                bucket.signature,
                dtype,
                gradient_dtype,
                parameter.state_dtype(options),
                parameter.master_name(options),
                parameter.is_stochastic(options),
                self._needs_norm,
            )
            rows = self._rows.get(device) or self._rows.setdefault(device, _Rows())
            kernels.setdefault((device, spec), []).append((at, rows.offset(number, bucket.length, arithmetic(dtype))))
        return kernels

    def _add_launches(
        self, device: Device, spec: Update, members: Sequence[tuple[int, int]], active: Mapping[int, View]
    ) -> None:
        names = state_names(spec.rule, spec.signature)
        verdict = [] if self._norm is None else [self._norm.verdicts[device.info].buffer]
        positions, operands, buffers = [], [], []
        for at, offset in members:
            parameter = self._parameters[at]
            state = {
                name: parameter.state[name] for name in parameter.state_layouts(names, options_of(parameter.group))
            }
            shared = [self._rows[device].buffer.at(offset), *verdict]
            if at in self._row_dtypes:
                self.tables[at] = RowUpdate(parameter, spec, state, shared)
                continue
            streams = [parameter.view, active[at], *(view for name, view in state.items() if not name.endswith(SCALES))]
            settings = name_key(parameter.name), parameter.first_block
            operands.append(Operands([view.layout for view in streams], settings))
            buffers.append([parameter.view.buffer, NO_BUFFER, *shared, *(view.buffer for view in state.values())])
            positions.append(at)
        parts = update_map(spec).plan(operands) if operands else []
        self._launches += [GradientLaunch(device, part, positions, buffers, 1) for part in parts]

    def fits(self, gradients: Sequence[View | None]) -> bool:
        """The guard's layouts also differ between two libraries' arrays, which one plan can serve."""
        return _placements(gradients) == self._gradients

    def fits_tables(self, summed: Mapping[int, RowSums]) -> bool:
        """How many rows a gradient has is no part of a plan."""
        return _row_dtypes(summed) == self._row_dtypes

    def rows(self, conditions: Conditions) -> list[list[float]] | None:
        """Each bucket's coefficients for the next step, or None if it calls for other kernels."""
        if conditions.limits is not self._limits and self._needs_norm != conditions.limits.need_norm:
            return None
        rows = []
        for bucket in self._buckets:
            if (row := bucket.row(conditions)) is None:
                return None
            rows.append(row)
        return rows

    def commands(self, seen: Snapshot) -> list[Command] | None:
        """The commands for gradients of the planned layouts, or None if it takes `bind` to make them."""
        if not self._is_flat:
            return self.kept.get(seen)
        addresses = seen.addresses
        if addresses is not self._addresses and addresses != self._addresses:
            for positions, misses_parameters in self._gap_tests:
                # A gradient that lies among the parameters needs the exact test of overlap.
                if not misses_parameters(
                    addresses if len(positions) == len(addresses) else [addresses[at] for at in positions]
                ):
                    return self.kept.get(seen)
            self._commands = self._joined([launch.bind_at(addresses) for launch in self._launches])
        self._addresses = addresses
        return self._commands

    def bind(self, gradients: Sequence[View | None], keep_for: Snapshot | None) -> list[Command]:
        """Commands that hold the gradients' memory. So the plan keeps them only for as long as the snapshot lives."""
        self._memory.check((p, as_reals(view)) for p, view in zip(self._parameters, gradients) if view is not None)
        buffers = [NO_BUFFER if gradient is None else gradient.buffer for gradient in gradients]
        commands = self._joined([launch.bind(buffers) for launch in self._launches])
        if keep_for is not None:
            self.kept[keep_for] = commands
        return commands

    def with_tables(self, commands: list[Command], summed: Mapping[int, RowSums]) -> list[Command]:
        """The commands for the dense gradients, followed by those for these row gradients. It changes no parameter."""
        if self._norm is not None:
            for at, (_, _, sums) in summed.items():
                unheard(self._norm.measure_rows, at, sums)
        updates = [command for at, table in self.tables.items() for command in table.bind(summed[at])]
        return self._joined(commands + updates)

    def _joined(self, commands: list[Command]) -> list[Command]:
        """The CPU's updates become one native call, which no signal handler can interrupt, so none has to wait."""
        updates = commands[self._norm_launches :]
        if len(updates) < 2 or len(self._rows) > 1 or any(type(update) is not NativeCommands for update in updates):
            return commands
        return [*commands[: self._norm_launches], next(iter(self._rows)).batch(updates)]

    def run(
        self, rows: Sequence[Sequence[float]], commands: Sequence[Command], conditions: Conditions, count: StepCount
    ) -> StepResult:
        """Launch the step and count it, with no signal handler in between. Getting `rows` has settled the count."""
        for write, packers in self._writes:
            if len(packers) == 1:
                bucket, pack = packers[0]
                write(pack(rows[bucket]))
            else:
                write(b"".join([pack(rows[bucket]) for bucket, pack in packers]))
        if self._norm is None:
            result, in_doubt = StepResult(0.0) if self._needs_norm else _UNMEASURED, None
        else:
            result = self._norm.decide(commands[: self._norm_launches], conditions.limits, conditions.grad_scale)
            commands, in_doubt = commands[self._norm_launches :], result if conditions.limits.skip_nonfinite else None
        if len(commands) == 1 and type(command := commands[0]) is NativeCommands:
            # Python runs signal handlers only after a call, so nothing can come between these lines.
            count.launched, count.may_be_skipped = count.launched + 1, in_doubt
            command()
            return result
        with Interrupts():
            for command in commands:
                command()
            count.launched, count.may_be_skipped = count.launched + 1, in_doubt
        return result
