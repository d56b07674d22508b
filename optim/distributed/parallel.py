"""Steps that several ranks take together, on the mean of their gradients weighted by their samples."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_instance, mark_written
from ...devices.protocol import Device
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
from ..step.stepper import Stepper
from .packing import GradientChecker, Gradients, Packer, Run, aligned
from .ranks import MESSAGE, Ranks

#: Steps between comparisons of the ranks' weights, which takes about as long as a few steps.
_CHECK_EVERY = 1024
_MAKING, _STEP = "making an optimizer", "an optimizer's step"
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
        #: The steps since the ranks last compared their weights.
        self._unchecked = 0
        self._groups: list[Any] = []
        #: The groups' options and their checksum, and the last gradients' dtypes, presence flags and checksum.
        self._options: tuple[list[dict[str, Any]], int] = [], 0
        self._presence: tuple[object, bytes, int] = None, b"", 0

    def add(self, added: Sequence[ParameterEntry], conditions: Conditions) -> None:
        self._check_new(added)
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
        buckets = []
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
        self._append(added, conditions)
        self._sums += [sums[at] for at in range(len(added))]
        self._buckets += buckets

    def step(self, gradients: list[Any], conditions: Conditions, samples: int | None = None) -> StepResult:
        self._check_parameters()
        checked = self._check_gradients([None] * len(gradients) if samples == 0 else gradients)
        # The others cannot finish the step without this rank.
        with Interrupts():
            weight, is_present = self._exchange_counts(checked, conditions, samples)
            self._reduce(checked, (1 / conditions.grad_scale, weight))
            sums: list[Any] = self._sums
            if not all(is_present):
                sums = [total if flag else None for total, flag in zip(sums, is_present)]
            return self._apply(sums, Conditions(conditions.seed, conditions.limits, 1.0, conditions.rate_factor))

    def _reduce(self, gradients: Gradients, factors: tuple[float, float]) -> None:
        for pack, arena in self._buckets:
            pack(gradients, factors)
            self.ranks.all_reduce(arena)

    def _exchange_counts(
        self, gradients: Gradients, conditions: Conditions, samples: int | None
    ) -> tuple[float, bytes]:
        """This rank's weight, and for each parameter whether any rank has its gradient."""
        if self._presence[0] is not gradients.dtypes:
            flags = bytes(dtype is not None for dtype in gradients.dtypes)
            self._presence = gradients.dtypes, flags, -1 if all(flags) else zlib.crc32(flags)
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
            _STEP, -1 if samples is None else samples, settings, self._presence[2], self._unchecked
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
        is_present = self._presence[1]
        if -1 in presences:
            is_present = b"\1" * len(is_present)
        elif len(set(presences)) > 1:
            own = np.frombuffer(is_present, np.uint8)
            table = self.ranks.gather(own, [own.size] * self.ranks.size, for_all=True)
            is_present = table.reshape(self.ranks.size, -1).any(axis=0).tobytes()
        return counts[self.ranks.rank] / sum(counts), is_present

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
