import operator
from collections import deque
from functools import partial

from ... import compiler, driver
from .device import Device
from .stream import get_current_stream

__all__ = ["MemoryPointer", "MemoryPool", "OutOfMemoryError", "UnownedMemory"]

#: This pool splits no blocks, so it keeps few; else they would crowd out other pools as real ones do not.
_KEPT_BYTES = driver.MEMORY_BYTES // 8
_KEPT_BLOCKS = 4096


class OutOfMemoryError(MemoryError):
    pass


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        if size < 0:
            raise OverflowError("can't convert negative value to size_t")
        if device_id < 0 and not ptr:
            raise RuntimeError("UnownedMemory requires explicit device ID for a null pointer")
        if ptr and device_id not in (-1, driver.owner(ptr).index):
            raise driver.CUDARuntimeError(f"the memory at {ptr:#x} is not on GPU {device_id}")
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = driver.owner(ptr).index if ptr else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    @property
    def device(self):
        return Device(self.device_id)


class _PooledMemory:
    def __init__(self, pointer, key, returned):
        self.ptr, (self.device_id, _, self.size) = pointer, key
        self._key, self._returned = key, returned

    def __del__(self):
        # The collector may run this in the middle of the pool's own code, so the pool sorts it in later.
        self._returned.append((self._key, self.ptr))


class MemoryPool:
    """A freed block is reused at once on the stream it was allocated on, and dirtied in that stream's order."""

    def __init__(self):
        self._returned = deque()
        #: Pointers by GPU, stream and size.
        self._free = {}
        self._used_bytes, self._free_bytes, self._free_blocks = ([0] * len(driver.GPUS) for _ in range(3))

    def _count(self, key, blocks):
        index, _, size = key
        self._free_blocks[index] += blocks
        self._free_bytes[index] += blocks * size

    def _collect(self):
        with driver.lock:
            while self._returned:
                key, pointer = self._returned.popleft()
                self._free.setdefault(key, []).append(pointer)
                self._used_bytes[key[0]] -= key[2]
                self._count(key, 1)
        return driver.gpu().index

    def malloc(self, size):
        if not 0 <= operator.index(size) < 2**64:
            raise OverflowError("the size does not fit in size_t")
        device, stream = driver.gpu(), get_current_stream()
        if not size:
            return MemoryPointer(UnownedMemory(0, 0, None, device.index), 0)
        size = -(-size // driver.ALIGNMENT) * driver.ALIGNMENT
        key = device.index, driver.queue_of(stream.ptr) if stream.ptr == driver.PER_THREAD else stream.ptr, size
        with driver.lock:
            index = self._collect()
            if is_reused := bool(self._free.get(key)):
                pointer = self._free[key].pop()
                self._count(key, -1)
            else:
                is_crowded = self._free_bytes[index] > _KEPT_BYTES or self._free_blocks[index] > _KEPT_BLOCKS
                if is_crowded or size > device.free_bytes:
                    self.free_all_blocks()
                if (pointer := device.allocate(size)) is None:
                    raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            self._used_bytes[index] += size
            # Dirtying all of a block that only serves to fill the GPU would fill the host too.
            dirty = partial(compiler.runtime().emulated_poison, pointer - device.base, min(size, _KEPT_BYTES // 4))
            if is_reused:
                driver.queue_of(stream.ptr).put(dirty)
            else:
                dirty()
        return MemoryPointer(_PooledMemory(pointer, key, self._returned), 0)

    def free_all_blocks(self):
        """Like the methods below, it concerns the current GPU only."""
        with driver.lock:
            index = self._collect()
            for key in [key for key in self._free if key[0] == index]:
                for pointer in self._free.pop(key):
                    self._count(key, -1)
                    driver.gpu().free(pointer)

    def used_bytes(self):
        return self._used_bytes[self._collect()]

    def free_bytes(self):
        return self._free_bytes[self._collect()]

    def total_bytes(self):
        return self.used_bytes() + self.free_bytes()


_default_pool = MemoryPool()
