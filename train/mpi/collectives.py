"""Device memory in MPI's collective operations: in place where MPI can reach it, and else through the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ...devices.protocol import Device
from ...devices.runtime.memory import copy, dense_copy
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import FLOAT32, UINT8, Array
from ...kernels.layout import Layout
from ...optim.distributed.packing import run_of
from ...optim.distributed.ranks import MESSAGE
from . import shutdown
from .rendezvous import Rendezvous


def _bytes_of(view: View) -> View:
    return run_of(view, 0, view.layout.nbytes, UINT8)


def _made_current(device: Any) -> AbstractContextManager[None]:
    """A GPU-aware MPI works on the current GPU. This takes no lock, so other threads can use that while MPI waits."""
    return device.guard.context.current() if device.info.name.startswith("cuda:") else nullcontext()


class MpiRanks(Rendezvous):
    """The `Ranks` that optimizers work with."""

    def __init__(self, mpi: Any, comm: Any, is_gpu_aware: bool) -> None:
        super().__init__(mpi, comm)
        shutdown.watch(self)
        self._data = comm.Dup()
        self._is_gpu_aware = is_gpu_aware
        self._staging = np.empty(0, UINT8)

    def check_device(self, device: Device) -> None:
        if self._is_gpu_aware and device.info.memory == "opaque":
            raise ValueError(f"gpu_aware: got True, but MPI cannot address the memory of device {device}; leave it out")

    def _send(self, view: View, call: Callable[[Any], object], given: slice, received: slice) -> None:
        """`given` and `received` are the bytes that the call reads and writes."""
        device, buffer, nbytes = view.device, view.buffer, view.layout.nbytes
        if not nbytes or self.size == 1:
            return
        if device.info.memory == "host" or self._is_gpu_aware:
            # MPI knows nothing of the device's queue.
            device.synchronize()
            with _made_current(device):
                call(self._mpi.buffer.fromaddress(buffer.address, nbytes))
            return
        if self._staging.size < nbytes:
            self._staging = np.empty(nbytes, UINT8)
        host = self._staging[:nbytes]
        if host[given].size:
            device.read(buffer.at(given.start), host[given])
        call(host)
        if host[received].size:
            device.write(buffer.at(received.start), host[received])

    def _real(self, view: View) -> Any:
        return self._mpi.FLOAT if view.layout.dtype == FLOAT32 else self._mpi.DOUBLE

    def all_reduce(self, values: View) -> None:
        everything, size, real = slice(0, None), values.layout.size, self._real(values)
        for start in range(0, size, MESSAGE):
            part = values if size <= MESSAGE else run_of(values, start, min(size - start, MESSAGE))
            self._send(part, lambda x: self._data.Allreduce(self._mpi.IN_PLACE, [x, real]), everything, everything)

    def reduce_scatter(self, rows: View) -> None:
        real, first = self._real(rows), slice(0, rows.layout.nbytes // self.size)
        self._send(
            rows, lambda x: self._data.Reduce_scatter_block(self._mpi.IN_PLACE, [x, real]), slice(0, None), first
        )

    def all_gather(self, rows: View) -> None:
        width = rows.layout.nbytes // self.size
        own = slice(self.rank * width, (self.rank + 1) * width)
        self._send(rows, lambda x: self._data.Allgather(self._mpi.IN_PLACE, [x, self._mpi.BYTE]), own, slice(0, None))

    def broadcast(self, views: Sequence[View]) -> None:
        given, received = (slice(0, None), slice(0, 0)) if self.rank == 0 else (slice(0, 0), slice(0, None))
        for view in views if self.size > 1 else ():
            dense = view
            if not view.layout.is_dense:
                layout = Layout.dense(view.layout.dtype, view.layout.shape)
                dense = dense_copy(view) if self.rank == 0 else allocate(view.device, layout)
            raw = _bytes_of(dense)
            for start in range(0, raw.layout.size, 4 * MESSAGE):
                part = run_of(raw, start, min(raw.layout.size - start, 4 * MESSAGE))
                self._send(part, lambda x: self._data.Bcast([x, self._mpi.BYTE]), given, received)
            if dense is not view and self.rank != 0:
                copy(view, dense)

    def gather(self, piece: Array, counts: Sequence[int], *, for_all: bool) -> Array:
        joined = np.empty(sum(counts) if for_all or self.rank == 0 else 0, piece.dtype)
        target = [joined.view(UINT8), [count * piece.itemsize for count in counts]]
        if for_all:
            self._data.Allgatherv(piece.view(UINT8), target)
        else:
            self._data.Gatherv(piece.view(UINT8), target if self.rank == 0 else None)
        return joined
