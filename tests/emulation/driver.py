"""The emulated GPUs: their memory, and the queues behind their streams."""

import bisect
import itertools
import os
import threading
from collections import deque
from contextlib import contextmanager

from . import compiler

#: They differ, so that code built for one GPU does not load on the other.
CAPABILITIES = (90, 75)
MEMORY_BYTES = 1 << 30
#: Less than CUDA's, so that the guard page follows an array closely.
ALIGNMENT = 32
#: A launch waits when this many are queued before it.
QUEUE_DEPTH = 1024
#: The handle that stands for each thread's own default stream.
PER_THREAD = 2
_BASE_SHIFT = 48

lock = threading.RLock()
are_threads_reversed = False
#: The releases of CUDA that the driver supports and that CuPy was built for.
driver_version = runtime_version = 13000
#: What the machine lacks: "cublas", the toolkit's "headers", or cuBLAS's products of a dtype, by its name.
absent = frozenset()
_clock = itertools.count(1)
_process = None


class CUDARuntimeError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


class _Current(threading.local):
    def __init__(self):
        #: The GPU whose context is current, if there is one.
        self.context = None
        #: What `setDevice` was last given. It counts only while no context is current.
        self.choice = 0
        #: The queue of this thread's default stream on each GPU.
        self.queues = {}

    @property
    def index(self):
        return self.choice if self.context is None else self.context.index

    def bind(self):
        """What each call does first that needs a context, even one that only destroys something."""
        self.context = GPUS[self.index]
        self.context.has_context = True
        return self.context


current = _Current()


def start():
    global _process
    _process = _process or os.getpid()
    if _process != os.getpid():
        raise CUDARuntimeError("cudaErrorInitializationError: CUDA was in use before the fork")
    if driver_version // 1000 < runtime_version // 1000:
        raise CUDARuntimeError("cudaErrorInsufficientDriver: the driver is too old for this runtime, or missing")


def gpu(index=None):
    """A GPU. By default it is the current one, which gets a context if it has none."""
    start()
    if index is None:
        return current.bind()
    if not 0 <= index < len(GPUS):
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    return GPUS[index]


def owner(pointer):
    if not 0 < pointer >> _BASE_SHIFT <= len(GPUS):
        raise CUDARuntimeError(f"cudaErrorInvalidValue: {pointer:#x} is not a device pointer")
    return gpu((pointer >> _BASE_SHIFT) - 1)


def check_host_pointer(pointer):
    if not pointer or pointer >> _BASE_SHIFT:
        raise CUDARuntimeError(f"cudaErrorInvalidValue: {pointer:#x} is not a host pointer")


def on_host(pointer, nbytes):
    """Where a range of device memory really lies. It must be inside one allocation."""
    with lock:
        device = owner(pointer)
        at = bisect.bisect(device.starts, pointer) - 1
        if at < 0 or pointer + nbytes > device.starts[at] + device.sizes[device.starts[at]]:
            raise CUDARuntimeError(f"cudaErrorInvalidValue: {nbytes} bytes at {pointer:#x} are not allocated")
        return pointer - device.base


class Queue:
    """A stream's work. None of it runs until the host needs it, so a missing wait always reads stale data."""

    def __init__(self, device, is_blocking):
        self.gpu = device
        self.is_blocking = is_blocking
        #: While capturing, the list that takes the work instead.
        self.captured = None
        self._items = deque()

    @property
    def end(self):
        """The time at which the last unfinished work was queued, or 0."""
        return self._items[-1][0] if self._items else 0

    def put(self, work):
        with lock:
            if self.captured is not None:
                return self.captured.append(work)
            if len(self._items) >= QUEUE_DEPTH:
                self.run(self._items[0][0])
            self._items.append((next(_clock), [(other, other.end) for other in self._implicit()], work))
            self.gpu.busy.add(self)

    def _implicit(self):
        """The default stream and the blocking streams wait for each other."""
        if self is self.gpu.default:
            return [other for other in self.gpu.busy if other.is_blocking and other is not self]
        return [self.gpu.default] if self.is_blocking else []

    def has_reached(self, time):
        return not self._items or self._items[0][0] > time

    def run(self, time):
        with lock:
            while not self.has_reached(time):
                _, earlier, work = self._items.popleft()
                if not self._items:
                    self.gpu.busy.discard(self)
                for other, end in earlier:
                    other.run(end)
                work()

    def refuse_capture(self, what):
        if self.captured is not None:
            raise CUDARuntimeError(f"cudaErrorStreamCaptureUnsupported: {what} while the stream is being captured")

    def synchronize(self):
        self.refuse_capture("a wait")
        with lock:
            for queue in [self, *(self._implicit() if self is self.gpu.default else ())]:
                queue.run(queue.end)


class Gpu:
    def __init__(self, index):
        self.index = index
        self.capability = CAPABILITIES[index]
        self.base = (index + 1) << _BASE_SHIFT
        self.has_context = False
        self.default = Queue(self, True)
        self.busy = set()
        self.free_bytes = MEMORY_BYTES
        self.starts, self.sizes = [], {}

    def allocate(self, nbytes):
        """A device pointer, or None."""
        with lock:
            if nbytes > self.free_bytes or not (address := compiler.runtime().emulated_map(nbytes)):
                return None
            self.free_bytes -= nbytes
            bisect.insort(self.starts, pointer := self.base + address)
            self.sizes[pointer] = nbytes
            return pointer

    def free(self, pointer):
        with lock:
            self.synchronize()
            del self.starts[bisect.bisect_left(self.starts, pointer)]
            self.free_bytes += (nbytes := self.sizes.pop(pointer))
            compiler.runtime().emulated_unmap(pointer - self.base, nbytes)

    def synchronize(self):
        """The stream that was used last goes first."""
        with lock:
            for queue in sorted(self.busy, key=lambda queue: -queue.end):
                queue.run(queue.end)


GPUS = [Gpu(index) for index in range(len(CAPABILITIES))]
#: The queue of each live stream, by its handle.
queues = {}


def queue_of(handle):
    """Handles 0, 1 and 2 stand for the current GPU's default streams."""
    device = gpu()
    if handle in (0, 1):
        return device.default
    if handle == PER_THREAD:
        return current.queues.setdefault(device, Queue(device, True))
    if handle not in queues:
        raise CUDARuntimeError(f"cudaErrorInvalidResourceHandle: {handle:#x} is not a stream")
    return queues[handle]


def local_queue_of(handle):
    queue = queue_of(handle)
    if queue.gpu is not gpu():
        raise CUDADriverError("CUDA_ERROR_INVALID_HANDLE: the stream belongs to a GPU that is not the current one")
    return queue


def finish_all():
    """Run all queued work, which raises any fault in it."""
    for device in GPUS:
        device.synchronize()


@contextmanager
def reversed_threads():
    """Kernels launched in here run each block's threads in the opposite order."""
    global are_threads_reversed
    are_threads_reversed = True
    try:
        yield
    finally:
        are_threads_reversed = False
