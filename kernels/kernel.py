"""What a back end sees of a kernel: source text or an evaluator, and a table of 64-bit words for each launch."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from .layout import Layout

Schedule: TypeAlias = Literal["cpu", "gpu"]

#: The name of the entry point in every kernel's source.
ENTRY = "tercet_kernel"
#: Work-items in a group, for each schedule.
GROUP_SIZE: dict[Schedule, int] = {"cpu": 1, "gpu": 256}
#: The most arrays that a kernel takes, which is also the number of buffer arguments in OpenCL.
MAX_ARRAYS = 16
#: In OpenCL an address is the number of a buffer argument, shifted left by this, plus a byte offset.
BUFFER_SHIFT = 48


class Job(NamedTuple):
    """One set of operands in a launch."""

    groups: int
    #: The integers that the skeleton reads.
    words: tuple[int, ...]
    #: The layouts of the arrays that the kernel walks through; the evaluator reads them here.
    layouts: tuple[Layout, ...]


class Launch:
    """The shapes and strides of one call of a kernel, over any number of jobs. It holds no address.

    Run the entry point once for each group in `range(groups)`, in any order or all at once. Job `j` owns the groups
    from `first_groups[j]` on, and `arrays` consecutive addresses.
    """

    __slots__ = ("_head", "_pack", "arrays", "depth", "first_groups", "groups", "jobs", "work")

    def __init__(self, jobs: Sequence[Job], arrays: int, work: int, depth: int = 0) -> None:
        self.jobs = jobs
        self.arrays = arrays
        #: A rough cost, in elements moved; a CPU back end decides by it whether threads are worth waking.
        self.work = work
        #: The length of a work-item's longest loop, where that grows with the shapes.
        self.depth = depth
        width = 1 + max((len(job.words) for job in jobs), default=0)
        words = [len(jobs), width]
        self.first_groups: list[int] = []
        self.groups = 0
        for job in jobs:
            self.first_groups.append(self.groups)
            words += (self.groups, *job.words, *(0,) * (width - 1 - len(job.words)))
            self.groups += job.groups
        self._head = struct.pack(f"{len(words)}q", *words)
        self._pack = struct.Struct(f"{len(jobs) * arrays}Q").pack

    def table(self, addresses: Sequence[int], scalars: bytes) -> bytes:
        """The kernel's first argument, to be placed in device memory."""
        return self._head + (addresses.tobytes() if type(addresses) is array else self._pack(*addresses)) + scalars


class Kernel(ABC):
    """A traced computation in one of the skeletons. Equal kernels are the same object."""

    def __init__(self, needs_float64: bool) -> None:
        #: Whether the device must compute in float64.
        self.needs_float64 = needs_float64
        # Kept here, so that a program goes when either its kernel or its device does.
        self.programs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    @abstractmethod
    def source(self, dialect: Literal["c", "cuda", "opencl"], schedule: Schedule) -> str:
        """Self-contained source text.

        Its entry point is:

        - c: `void tercet_kernel(const int64_t *table, int64_t group)`
        - cuda: `tercet_kernel(const int64_t *table)`, with one block a group
        - opencl: `tercet_kernel(table, long first_group, buffer0, ..., buffer15)`, with one work-group a group
        """

    @abstractmethod
    def evaluate(self, launch: Launch, addresses: Sequence[int], scalars: bytes) -> None:
        """Run a launch on host memory with NumPy."""


def walk_words(layouts: Sequence[Layout], start: int) -> list[int]:
    """Strided layouts as `locate` in job.h reads them, to be placed at word `start` of a job's row.

    First comes the place of each walk in the row, then the walks: a number of axes, and a length and a stride each.
    """
    places: list[int] = []
    walks: list[int] = []
    for layout in layouts:
        places.append(start + len(layouts) + len(walks))
        axes = layout.walk()
        walks += (len(axes), *(word for axis in axes for word in axis))
    return places + walks
