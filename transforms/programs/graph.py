"""A recorded computation as plain data. It holds no memory and no numbers, so equal graphs share one schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from ...devices.protocol import Buffer, Command, Device
from ...devices.runtime.recording import Task
from ...kernels.layout import Layout
from ...kernels.skeletons.base import WRITES, Definition

#: The index, among a recording's values, of the word with no bit set.
ZERO = 0

extent = lru_cache(maxsize=4096)(attrgetter("extent"))
walk = lru_cache(maxsize=4096)(Layout.walk)


class Role(Enum):
    #: Nothing outside the program sees it.
    TEMPORARY = auto()
    #: It is at the same place in every run, as a weight is.
    FIXED = auto()
    #: One argument without gaps.
    ARGUMENT = auto()
    #: The memory that an argument with gaps spans, or that several arguments share.
    SPAN = auto()
    #: It is allocated for each run, and handed to the caller.
    RESULT = auto()


class Block(NamedTuple):
    """A range of bytes. Where two overlap, neither is written."""

    device: int
    nbytes: int
    role: Role


class Operand(NamedTuple):
    block: int
    #: In bytes, to the element whose indices are all zero.
    offset: int
    layout: Layout


@dataclass(frozen=True)
class OnHost(Task):
    """Its one value is a `HostCall`. Such a call is never dropped, and nothing is moved past it."""

    access: tuple[int, ...]
    runs_python = True

    def commands(self, device: Device, arrays: Sequence[tuple[Buffer, Layout]], values: Sequence[Any]) -> list[Command]:
        raise NotImplementedError("the arrays of a call may be on several devices, so a Program binds it")


class Node(NamedTuple):
    work: Definition | Task
    device: int
    operands: tuple[Operand, ...]
    #: Indices among the recording's values. For a kernel, each is one packed scalar.
    values: tuple[int, ...] = ()
    settings: tuple[int, ...] = ()

    @property
    def uses(self) -> Iterator[tuple[Operand, int]]:
        """Each operand, and whether the node `READS` or `WRITES` it."""
        return zip(self.operands, self.work.access)

    @property
    def written(self) -> list[Operand]:
        return [operand for operand, access in self.uses if access & WRITES]

    @property
    def is_barrier(self) -> bool:
        return isinstance(self.work, Task) and self.work.runs_python


class Graph(NamedTuple):
    blocks: tuple[Block, ...]
    nodes: tuple[Node, ...]

    def covers(self, operand: Operand) -> bool:
        """Whether an operand that is written has every byte of its block."""
        return operand.layout.nbytes == self.blocks[operand.block].nbytes

    def is_like(self, other: Graph) -> bool:
        """Two threads that first need a definition at the same moment each make their own, with the same source."""

        def spelt(node: Node) -> Any:
            return node.work.kernel().source("c", "cpu") if isinstance(node.work, Definition) else node.work, *node[1:]

        return (self.blocks, len(self.nodes)) == (other.blocks, len(other.nodes)) and all(
            mine == theirs or spelt(mine) == spelt(theirs) for mine, theirs in zip(self.nodes, other.nodes)
        )

    def is_temporary(self, block: int) -> bool:
        return self.blocks[block].role is Role.TEMPORARY
