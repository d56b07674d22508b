import itertools
import os
import threading
import weakref

from ... import driver
from ...driver import CUDARuntimeError
from . import runtime

_handles = itertools.count(0x1000, 0x10)
_IS_PER_THREAD_DEFAULT = os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") == "1"


class _Chosen(threading.local):
    """`use` changes a GPU's current stream but not its stack, and leaving a `with` goes back to the stack's top."""

    def __init__(self):
        default = Stream.ptds if _IS_PER_THREAD_DEFAULT else Stream.null
        self.current = [default for _ in driver.GPUS]
        self.stacks = [[default] for _ in driver.GPUS]
        self.entered_gpus = []


def get_current_stream(device_id=-1):
    return _chosen.current[runtime.getDevice() if device_id == -1 else device_id]


def _needs_context_to_go(owner):
    weakref.finalize(owner, driver.current.bind).atexit = False


def _handle(stream):
    return (get_current_stream() if stream is None else stream).ptr


def _poll(queue, time):
    """Work is never done when it is first asked about, but a loop that keeps asking does end."""
    was_done = queue.has_reached(time)
    queue.run(time)
    return was_done


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._queue, self._time = driver.gpu().default, 0
        _needs_context_to_go(self)

    def record(self, stream=None):
        queue = driver.queue_of(_handle(stream))
        queue.refuse_capture("an event, which is not emulated")
        if queue.gpu is not self._queue.gpu:
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle: the event and the stream are on different GPUs")
        with driver.lock:
            queue.put(lambda: None)
            self._queue, self._time = queue, queue.end

    def synchronize(self):
        self._queue.run(self._time)

    @property
    def done(self):
        return _poll(self._queue, self._time)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr, self.device_id = driver.PER_THREAD if ptds and not null else 0, -1
        if not null and not ptds:
            self.ptr, self.device_id = next(_handles), driver.gpu().index
            driver.queues[self.ptr] = driver.Queue(driver.gpu(), not non_blocking)
            weakref.finalize(self, driver.queues.pop, self.ptr)
            _needs_context_to_go(self)

    @classmethod
    def from_external(cls, obj):
        version, pointer = obj.__cuda_stream__()
        if version != 0:
            raise ValueError(f"__cuda_stream__() returned the unsupported version {version}")
        stream = cls(null=True)
        stream.ptr, stream.device_id, stream._owner = pointer, runtime.getDevice(), obj
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        self.use()
        _chosen.entered_gpus.append(index := runtime.getDevice())
        _chosen.stacks[index].append(self)
        return self

    def __exit__(self, *_):
        stack = _chosen.stacks[_chosen.entered_gpus.pop()]
        stack.pop()
        _chosen.current[runtime.getDevice() if stack[-1].device_id == -1 else stack[-1].device_id] = stack[-1]

    def use(self):
        if self.device_id not in (-1, index := runtime.getDevice()):
            raise RuntimeError(f"the stream belongs to GPU {self.device_id}, and GPU {index} is current")
        _chosen.current[index] = self
        return self

    @property
    def done(self):
        queue = driver.queue_of(self.ptr)
        queue.refuse_capture("a query")
        return _poll(queue, queue.end)

    def synchronize(self):
        driver.queue_of(self.ptr).synchronize()

    def record(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        queue, source, time = driver.queue_of(self.ptr), event._queue, event._time
        queue.refuse_capture("a wait for work outside the capture")
        queue.put(lambda: source.run(time))

    def is_capturing(self):
        return driver.queue_of(self.ptr).captured is not None

    def begin_capture(self, mode=None):
        if self.ptr in (0, 1):
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self.is_capturing():
            raise CUDARuntimeError("cudaErrorIllegalState: the stream is being captured already")
        driver.queue_of(self.ptr).captured = []

    def end_capture(self):
        if not self.is_capturing():
            raise CUDARuntimeError("cudaErrorIllegalState: the stream is not being captured")
        queue = driver.queue_of(self.ptr)
        graph = Graph()
        graph._gpu, graph._work, queue.captured = queue.gpu, queue.captured, None
        _needs_context_to_go(graph)
        return graph


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)
_chosen = _Chosen()


class Graph:
    """Like the real one, it keeps no memory alive."""

    def launch(self, stream=None):
        queue = driver.local_queue_of(_handle(stream))
        queue.refuse_capture("a graph launch")
        if queue.gpu is not self._gpu:
            raise CUDARuntimeError("cudaErrorInvalidValue: the graph was captured on another GPU")
        queue.put(lambda: [work() for work in self._work])
