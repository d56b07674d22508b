"""What the skeletons share: a finished trace, its kernels, and the plan of a launch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..ir.graph import Value, ordered
from ..ir.trace import Packer, Slot, Stream, Trace
from ..kernel import GROUP_SIZE, Kernel, Launch, Schedule
from ..layout import Layout

#: What a launch does with an array. Where it may leave some elements as they are, it does both.
READS, WRITES = 1, 2


def common_macros(kernel: Kernel, schedule: Schedule) -> dict[str, object]:
    return {"FLOAT64": kernel.needs_float64, "GROUP": GROUP_SIZE[schedule]}


class PlannedLaunch(NamedTuple):
    """The jobs that one kernel serves, as positions in the list that was planned."""

    kernel: Kernel
    launch: Launch
    members: list[int]


class Definition(ABC):
    """A kernel's definition: a finished trace, which takes one array for each of its slots."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.streams = [slot for slot in trace.slots if isinstance(slot, Stream)]
        self.outputs = [(slot, slot.stored) for slot in trace.slots if slot.stored is not None]
        self.pack = Packer(trace.scalars)
        #: The cache of `launch`, by device. It is kept here so that it goes when the definition or the device does.
        self.plans: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
        self._kernels: dict[tuple[tuple[bool, ...], bool], Kernel] = {}

    @cached_property
    def nodes(self) -> list[Value]:
        return ordered(self._roots())

    def _roots(self) -> list[Value]:
        """Everything that the kernel computes with."""
        return [*(value for _, value in self.outputs), *([] if self.trace.skip is None else [self.trace.skip])]

    def _special_access(self) -> dict[Slot, int]:
        """That which the nodes and the outputs do not show."""
        return {}

    @cached_property
    def access(self) -> tuple[int, ...]:
        """For each slot."""
        read, special = {node.detail for node in self.nodes if node.op in ("load", "gather")}, self._special_access()
        return tuple(
            READS * (slot in read) | WRITES * (slot.stored is not None) | special.get(slot, 0)
            for slot in self.trace.slots
        )

    def kernel(self, strided: tuple[bool, ...] | None = None, variant: bool = False) -> Kernel:
        """There is one for each pattern of dense and strided streams, and for each of the skeleton's variants."""
        key = strided or (False,) * len(self.streams), variant
        return self._kernels.get(key) or self._kernels.setdefault(key, self._new_kernel(*key))

    @abstractmethod
    def _new_kernel(self, strided: tuple[bool, ...], variant: bool) -> Kernel: ...

    @abstractmethod
    def plan_one(
        self, layouts: Sequence[Layout], settings: tuple[int, ...], schedule: Schedule
    ) -> PlannedLaunch | None:
        """The launch for arrays with these layouts, one for each slot, or None if there is nothing to compute."""
