"""What the skeletons share: a finished trace, its kernels, and the plan of a launch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..ir.trace import Packer, Stream, Trace
from ..kernel import Kernel, Launch, Schedule
from ..layout import Layout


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
