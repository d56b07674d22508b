"""What an optimizer needs of the processes that it trains with. `tercet.train.Communicator` supplies it over MPI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from ...devices.protocol import Device
from ...devices.runtime.view import View
from ...kernels.dtypes import Array

#: The most values in one message: far below MPI's 2**31, and small enough that staging one takes little memory.
MESSAGE = 1 << 23


class Ranks(Protocol):
    """Every rank makes the same calls in the same order. Views are flat and dense unless a method says otherwise."""

    rank: int
    size: int

    def rendezvous(self, purpose: str, *numbers: float) -> Sequence[Sequence[float]]:
        """Up to five numbers from each rank. It raises, instead of hanging, if a rank has come for anything else."""

    def check_agreement(self, purpose: str, facts: Mapping[str, str]) -> None:
        """Raise `ValueError` on all ranks, naming the first fact that differs between two of them."""

    def together(self, purpose: str) -> AbstractContextManager[None]:
        """A block that all ranks enter and leave together. If it raises on one, it raises on all."""

    def report(self, error: BaseException) -> None:
        """Tell the others of an error on this rank, so that their next call raises."""

    def check_device(self, device: Device) -> None:
        """Raise unless this device's memory can be sent."""

    def all_reduce(self, values: View) -> None:
        """Replace the values by their sums over the ranks."""

    def reduce_scatter(self, rows: View) -> None:
        """Of `size` equal rows, replace the first by the sum over the ranks of row number `rank`."""

    def all_gather(self, rows: View) -> None:
        """Of `size` equal rows, fill each from the rank with its number."""

    def broadcast(self, views: Sequence[View]) -> None:
        """Copy rank 0's values to the others. The views may have any layouts."""

    def gather(self, piece: Array, counts: Sequence[int], *, for_all: bool) -> Array:
        """The ranks' pieces, which have these sizes, one after another: on all ranks, or else only on rank 0."""


class HasRanks:
    """The base of `tercet.train.Communicator`, by which code below it knows one."""

    _ranks: Ranks


def ranks_of(communicator: HasRanks) -> Ranks:
    return communicator._ranks
