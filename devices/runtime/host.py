"""Host memory, which the cpu and numpy devices share."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from ...kernels.dtypes import Array
from ...kernels.ir.evaluate import host_array
from ...kernels.layout import Layout
from ..protocol import Buffer, Device, out_of_memory
from . import recording

# Large blocks start on a page. NumPy's start 16 bytes into one, and a stream a little ahead of another modulo 4,096
# makes x86 processors mistake loads for dependent on stores.
_PAGE, _LINE = 4096, 64
# malloc recycles small blocks well. It maps large ones afresh, and touching new pages costs more than most kernels.
_SMALL_BYTES = 1 << 12
_POOL_BYTES = 1 << 29
_SMALL_TYPES = [ctypes.c_char * (1 << bits) for bits in range(_SMALL_BYTES.bit_length())]
# A named tuple's own constructor takes a tenth of the time of a tiny operation.
_new = tuple.__new__


class _Block:
    """Pooled memory, which returns to the pool when its last user lets go."""

    __slots__ = ("memory", "pool")

    def __init__(self, pool: _Pool, memory: tuple[Array, int]) -> None:
        self.pool = pool
        self.memory = memory

    def __del__(self) -> None:
        self.pool.give_back(self.memory)


class _Pool:
    """Free blocks by size. It takes no lock, because a block may come back in the middle of any other call."""

    def __init__(self) -> None:
        self._free: dict[int, list[tuple[Array, int]]] = {}
        self._held = 0

    def take(self, nbytes: int) -> Buffer:
        # Rounded up by an eighth at most, so that similar sizes share blocks.
        grain = 1 << nbytes.bit_length() - 4 if nbytes <= _POOL_BYTES else 1
        alignment = _PAGE if nbytes > 16 * _PAGE else _LINE
        size = -(-nbytes // grain) * grain + alignment
        try:
            memory = self._free[size].pop()
            self._held -= size
        except (KeyError, IndexError):
            array = np.empty(size, np.uint8)
            memory = array, -(-array.ctypes.data // alignment) * alignment
        return Buffer(_Block(self, memory), memory[1])

    def give_back(self, memory: tuple[Array, int], limit: int = _POOL_BYTES) -> None:
        size = memory[0].size
        if size <= limit:
            if self._held + size > limit:
                self.clear()
            self._held += size
            self._free.setdefault(size, []).append(memory)

    def clear(self) -> None:
        self._free, self._held = {}, 0


_pool = _Pool()


class HostDevice(Device):
    def allocate(self, nbytes: int) -> Buffer:
        if nbytes <= _SMALL_BYTES:
            memory = _SMALL_TYPES[(nbytes - 1 | 15).bit_length()]()
            return _new(Buffer, (memory, ctypes.addressof(memory)))
        if recording.active and recording.current.recorder is not None and nbytes > 16 * _PAGE:
            # A trace seldom touches its memory, so it takes only addresses, and leaves none in the pool.
            with suppress(OSError, OverflowError):
                pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
                return Buffer(pages, ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        for _ in range(2):
            try:
                return _pool.take(nbytes)
            except (MemoryError, ValueError, OverflowError):
                _pool.clear()
        raise out_of_memory(self, nbytes)

    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        ctypes.memmove(buffer.address, data if isinstance(data, bytes) else data.ctypes.data, len(data))

    def read(self, buffer: Buffer, out: Array) -> None:
        ctypes.memmove(out.ctypes.data, buffer.address, len(out))

    def synchronize(self) -> None:
        """Commands have finished when they return."""

    def release_memory(self) -> None:
        _pool.clear()

    def export(self, buffer: Buffer, layout: Layout) -> Array:
        return host_array(buffer.address, layout, buffer.handle)
