"""Steps that several ranks take together, on the mean of their gradients weighted by their samples."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_instance, mark_written
from ...devices.protocol import Device
from ...devices.runtime import listening
from ...devices.runtime.memory import allocate_arena, as_host_array, download
from ...devices.runtime.signals import Interrupts
from ...devices.runtime.view import View
from ...kernels.dtypes import DType, arithmetic
from ...kernels.layout import Layout
from ...kernels.update.rules import Rule
from ...matrix.matrix import Matrix, wrap
from ..options import options_of
from ..result import StepResult
from ..step.coefficients import Conditions
from ..step.parameters import ParameterEntry, as_reals
from ..step.row_sums import RowSums, split_rows
from ..step.stepper import Stepper
from .packing import GradientChecker, Gradients, Packer, Run, aligned, run_of
from .ranks import MESSAGE, Ranks
from .rows import as_dense, gather_rows

#: Steps between comparisons of the ranks' weights, which takes about as long as a few steps.
_CHECK_EVERY = 1024
_MAKING, _STEP = "making an optimizer", "an optimizer's step"
#: The kinds of gradient that a parameter can have. Where the ranks differ, the greatest holds for all.
ABSENT, ROWS, DENSE = range(3)
_numbers = itertools.count(1)


def _text(value: object) -> str:
    """The same in every process, which `repr` is not for most objects."""
    import json

    return json.dumps(value, default=lambda other: type(other).__name__)


def _checksum(view: View) -> int:
    values = as_host_array(view) if view.device.info.memory == "host" else download(view)
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


class ParallelStepper(Stepper):
    """Every rank keeps all state, and takes the whole step on gradients that are summed in an arena."""

    def __init__(self, rule: type[Rule], ranks: Ranks) -> None:
        super().__init__(rule)
        self.ranks = ranks
        #: Rank 0's count of the optimizers that it has made, which tells apart two that are alike. 0 until agreed.
        self._number = 0
        #: What the step reads for each parameter, once the ranks have summed it.
        self._sums: list[Matrix] = []
        self._buckets: list[tuple[Packer, View]] = []
        #: Each parameter's place in its bucket.
        self._runs: list[list[Run]] = []
        #: The kinds of gradient in the last step with rows, and the parts of the buckets that its dense ones fill.
        self._dense_parts: tuple[bytes, list[tuple[Packer, View]]] = b"", []
        #: The steps since the ranks last compared their weights.
        self._unchecked = 0
        self._groups: list[Any] = []
        #: The groups' options and their checksum, and the last gradients' dtypes and tables, kinds and checksum.
        self._options: tuple[list[dict[str, Any]], int] = [], 0
        self._presence: tuple[object, list[int], bytes, int] = None, [], b"", 0

    def add(self, added: Sequence[ParameterEntry], conditions: Conditions) -> None:
        self._check_new(added)
        for parameter in added:
            listening.before_writing(parameter.original)
        kinds: dict[tuple[Device, DType], list[int]] = {}
        for position, parameter in enumerate(added):
            self.ranks.check_device(parameter.view.device)
            kinds.setdefault((parameter.view.device, parameter.view.layout.dtype), []).append(position)
        self.ranks.check_agreement(
            _MAKING, self._facts_of(added, list(kinds.values())) | self._settings(added, conditions)
        )
        self._number = self._number or int(self.ranks.rendezvous(_MAKING, next(_numbers))[0][0])
        # A rank that runs out of memory would leave the others waiting in the broadcast.
        with self.ranks.together("allocating state"):
            self._allocate(added, list(kinds.values()), conditions)
        self._check_gradients, self._unchecked = GradientChecker(self.parameters), 0
        self._groups = list({id(parameter.group): parameter.group for parameter in self.parameters}.values())
        self.ranks.broadcast([as_reals(parameter.original) for parameter in added])
        mark_written([p.array for p in added if is_instance(p.array, "torch", "Tensor")])

    def _facts_of(self, added: Sequence[ParameterEntry], kinds: Sequence[Sequence[int]]) -> dict[str, str]:
        facts = {
            f"parameter {number}": f"{p.name!r} as {p.original.layout.dtype} {p.original.layout.shape}"
            for number, p in enumerate(added, len(self.parameters))
        }
        infos = [added[kind[0]].view.device.info for kind in kinds]
        return facts | {
            "the optimizer": self.rule.__name__,
            "shard_state": str(self.is_sharded),
            "which parameters share a device": _text(kinds),
            # Devices that are not exact give the same bits only if they are of one kind.
            "the device": ", ".join("an exact one" if info.exact else info.description for info in infos),
        }

    def _identity(self) -> dict[str, str]:
        return {"which optimizer is in use": f"number {self._number}"}

    def _settings(self, parameters: Sequence[ParameterEntry], conditions: Conditions) -> dict[str, str]:
        facts = {"the steps taken": self.steps, "seed": conditions.seed, **conditions.limits._asdict()}
        facts["the schedule's factor"] = conditions.rate_factor
        for group in {id(parameter.group): parameter.group for parameter in parameters}.values():
            facts |= {f"{name} in the group of {group.names[0]!r}": value for name, value in group.items()}
            facts[f"the size of the group of {group.names[0]!r}"] = len(group.names)
        return self._identity() | {name: _text(value) for name, value in facts.items()}

    def _allocate(
        self, added: Sequence[ParameterEntry], kinds: Sequence[Sequence[int]], conditions: Conditions
    ) -> None:
        """`kinds` are the positions in `added` of the parameters with one device and dtype."""
        sums: dict[int, Matrix] = {}
        buckets, all_runs = [], []
        for members in (members for kind in kinds for members in _in_buckets(added, kind)):
            first = added[members[0]].view
            real, total = arithmetic(first.layout.dtype), sum(aligned(added[at].view.layout.size) for at in members)
            (arena,), offset, runs = allocate_arena(first.device, [Layout.dense(real, (total,))]), 0, []
            for at in members:
                (dtype, shape, _), size = added[at].original.layout, added[at].view.layout.size
                sums[at] = wrap(arena.reshaped(Layout.dense(dtype if dtype.kind == "c" else real, shape), offset))
                runs.append(Run(len(self.parameters) + at, 0, arena.reshaped(Layout.dense(real, (size,)), offset)))
                offset += aligned(size) * real.itemsize
            buckets.append((Packer(runs), arena))
            all_runs.append(runs)
        self._append(added, conditions)
        self._sums += [sums[at] for at in range(len(added))]
        self._buckets += buckets
        self._runs += all_runs

    def step(self, gradients: list[Any], conditions: Conditions, samples: int | None = None) -> StepResult:
        self._check_parameters()
        gradients, own = split_rows(self.parameters, [None] * len(gradients) if samples == 0 else gradients)
        checked = self._check_gradients(gradients)
        # The others cannot finish the step without this rank.
        with Interrupts():
            weight, kinds = self._exchange_counts(checked, list(own), conditions, samples)
            if outvoted := [at for at in own if kinds[at] == DENSE]:
                for at in outvoted:
                    gradients[at] = listening.unheard(as_dense, self.parameters[at], own[at])
                checked = self._check_gradients(gradients)
            factors, summed = (1 / conditions.grad_scale, weight), {}
            if ROWS in kinds:
                summed = self._reduce_with_rows(checked, own, kinds, factors)
            else:
                self._reduce(checked, factors)
            sums: list[Any] = self._sums
            if summed or ABSENT in kinds:
                sums = [total if kind == DENSE else None for total, kind in zip(sums, kinds)]
            unscaled = Conditions(conditions.seed, conditions.limits, 1.0, conditions.rate_factor)
            return self._apply(sums, summed, unscaled)

    def _reduce(self, gradients: Gradients, factors: tuple[float, float]) -> None:
        for pack, arena in self._buckets:
            pack(gradients, factors)
            self.ranks.all_reduce(arena)

    def _reduce_with_rows(
        self, gradients: Gradients, own: Mapping[int, RowSums], kinds: bytes, factors: tuple[float, float]
    ) -> dict[int, RowSums]:
        """Only the dense gradients go through the buckets, where a table would be filled and sent whole."""
        if self._dense_parts[0] != kinds:
            self._dense_parts = kinds, [part for runs in self._runs for part in _dense_parts(runs, kinds)]
        for pack, part in self._dense_parts[1]:
            pack(gradients, factors)
            self.ranks.all_reduce(part)
        tables = {at: self.parameters[at] for at, kind in enumerate(kinds) if kind == ROWS}
        return listening.unheard(gather_rows, self.ranks, tables, own, factors)

    def _exchange_counts(
        self, gradients: Gradients, tables: list[int], conditions: Conditions, samples: int | None
    ) -> tuple[float, bytes]:
        """This rank's weight, and each parameter's kind of gradient among all ranks. `tables` have rows here."""
        if self._presence[0] is not gradients.dtypes or self._presence[1] != tables:
            own = bytearray(ABSENT if dtype is None else DENSE for dtype in gradients.dtypes)
            for at in tables:
                own[at] = ROWS
            self._presence = gradients.dtypes, tables, bytes(own), -1 if min(own) == DENSE else zlib.crc32(own)
        if self._options[0] != (options := [options_of(group) for group in self._groups]):
            self._options = options, zlib.crc32(_text(options).encode())
        # Numbers hash equally in every process.
        limit, may_skip = conditions.limits
        numbers = (
            self._number,
            self._options[1],
            self.steps,
            conditions.seed,
            limit or 0,
            may_skip,
            conditions.rate_factor,
        )
        settings = hash(numbers) % 2**48
        rows = self.ranks.rendezvous(
            _STEP, -1 if samples is None else samples, settings, self._presence[3], self._unchecked
        )
        counts, all_settings, presences, unchecked = list(zip(*rows))[:4]
        if len(set(all_settings)) > 1:
            self.ranks.check_agreement(_STEP, self._settings(self.parameters, conditions))
        if min(counts) < 0 <= max(counts):
            self.ranks.check_agreement(_STEP, {"samples": "None" if samples is None else "a number"})
        if not any(counts):
            raise ValueError("samples: got 0 on every rank, expected at least one sample among them")
        if not min(unchecked):
            self._compare_values(conditions)
        self._unchecked = (int(min(unchecked)) + 1) % _CHECK_EVERY
        kinds = self._presence[2]
        if -1 in presences:
            kinds = bytes([DENSE]) * len(kinds)
        elif len(set(presences)) > 1:
            table = self.ranks.gather(np.frombuffer(kinds, np.uint8), [len(kinds)] * self.ranks.size, for_all=True)
            kinds = table.reshape(self.ranks.size, -1).max(axis=0).tobytes()
        return counts[self.ranks.rank] / sum(counts), kinds

    def _replicas(self, parameter: ParameterEntry) -> dict[str, View]:
        """What must hold the same bits on all ranks."""
        return {"values": as_reals(parameter.original), **parameter.state}

    def _compare_values(self, conditions: Conditions) -> None:
        """A write or a load on only some ranks would otherwise go unnoticed."""
        # A rank that has saved alone has done this already, and may have state that the others have yet to allocate.
        self.settle(conditions)
        facts = {f"the step count of {parameter.label}": str(parameter.steps) for parameter in self.parameters}
        facts |= {
            f"the {name} of {parameter.label}": f"the checksum {_checksum(view):08x}"
            for parameter in self.parameters
            for name, view in self._replicas(parameter).items()
        }
        self.ranks.check_agreement(_STEP, facts)

    def set_steps(self, count: int) -> None:
        super().set_steps(count)
        self._unchecked = 0

    @contextmanager
    def saving(self) -> Iterator[bool]:
        yield self.ranks.rank == 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        # Rank 0 comes only once it has written what the others are about to read.
        with self.ranks.together("loading"):
            yield
        self._unchecked = 0


def _dense_parts(runs: Sequence[Run], kinds: bytes) -> Iterator[tuple[Packer, View]]:
    """The stretches of one bucket in which every parameter has a dense gradient."""
    for is_dense, group in itertools.groupby(runs, lambda run: kinds[run.position] == DENSE):
        if is_dense:
            members = list(group)
            yield Packer(members), run_of(members[0].place, 0, sum(aligned(run.place.layout.size) for run in members))


def _in_buckets(parameters: Sequence[ParameterEntry], positions: Sequence[int]) -> Iterator[list[int]]:
    """Runs that fit one message, and so one buffer on any device. A larger tensor stands alone."""
    members: list[int] = []
    total = 0
    for at in positions:
        size = aligned(parameters[at].view.layout.size)
        if members and total + size > MESSAGE:
            yield members
            members, total = [], 0
        members.append(at)
        total += size
    yield members
