"""Which GPU and which stream Tercet's work goes to. The caller's own choices are put back afterwards."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from ...protocol import DeviceError
from ..forks import ForkGuard

#: Stream handles up to this one are CUDA's default streams. This one names another stream in each thread.
_PER_THREAD = 2
fork = ForkGuard("CUDA")


def _primary_context(index: int) -> int:
    """Only `setDevice` leads CuPy to it, and that choice stays with a thread, so a thread of its own makes it."""
    outcome: list[int | Exception] = []

    def ask() -> None:
        try:
            runtime.setDevice(index)
            outcome.append(driver.ctxGetCurrent())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    if isinstance(found := outcome.pop(), Exception):
        raise found
    return found


class Context:
    """Makes one GPU current for a while, without touching any other.

    A thread that has used no GPU has no context, and `getDevice` then answers 0. Going back with `setDevice(0)` would
    make a context there, which takes some of that GPU's memory or fails if another process has it to itself. So it is
    the driver's context that is switched and put back.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._handle = _primary_context(index)
        atexit.register(self._stay_for_exit)

    def enter(self) -> int | None:
        """Gives what `leave` takes: the caller's context, 0 if it has none, or None if this GPU is current already."""
        if runtime.getDevice() == self._index:
            return None
        caller: int = driver.ctxGetCurrent()
        driver.ctxSetCurrent(self._handle)
        return caller

    def leave(self, caller: int | None) -> None:
        if caller is None:
            return
        driver.ctxSetCurrent(caller)
        if not caller and runtime.getDevice() == self._index:
            # CuPy called `setDevice` meanwhile, as it does to start cuBLAS, and now counts on this context.
            driver.ctxSetCurrent(self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        fork.check()
        caller = self.enter()
        try:
            yield
        finally:
            self.leave(caller)

    def drop(self, objects: list[Any]) -> None:
        """Destroy CuPy's objects. Where a thread has no context, CUDA makes one on GPU 0 even for that."""
        if not fork.is_broken:
            with self.current():
                objects.clear()

    def _stay_for_exit(self) -> None:
        """Python is about to free the pool's memory, which needs a context for the reason given in `drop`."""
        if not fork.is_broken and not driver.ctxGetCurrent():
            driver.ctxSetCurrent(self._handle)


class _ForeignStream:
    """Another library's stream, as `Stream.from_external` takes it."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


class StreamGuard:
    """Entered around all work on one GPU. It makes the GPU current, and gives the stream to use.

    That is CuPy's current stream or, while that is a default one, PyTorch's. When it differs from the last one
    used it first waits for that, so that Tercet's own memory is always used in order.
    """

    def __init__(self, index: int) -> None:
        self.context = Context(index)
        self._lock = threading.RLock()
        self._callers: list[int | None] = []
        self._last: Any = None
        # No thread can name another's per-thread stream, so work on one ends by noting its thread and an event.
        self._last_thread: threading.Thread | None = None
        self._end: Any = None
        #: Gives PyTorch's current stream, once one of its tensors has been seen.
        self.other_stream: Callable[[], int] | None = None

    def __enter__(self) -> Any:
        fork.check()
        self._lock.acquire()
        self._callers.append(None)
        try:
            self._callers[-1] = self.context.enter()
            stream, last = cupy.cuda.get_current_stream(), self._last
            if stream.ptr <= _PER_THREAD and self.other_stream is not None and (pointer := self.other_stream()):
                is_known = last is not None and last.ptr == pointer
                stream = last if is_known else cupy.cuda.Stream.from_external(_ForeignStream(pointer))
            if stream.ptr and stream.is_capturing():
                raise DeviceError("the current CUDA stream is being captured into a graph, which Tercet cannot join")
            if self._last_thread is not None and self._last_thread is not threading.current_thread():
                stream.wait_event(self._end)
            elif last is not None and last.ptr != stream.ptr:
                stream.wait_event(last.record())
            self._last, self._last_thread = stream, None
        except BaseException:
            self._release()
            raise
        return stream

    def __exit__(self, *_: object) -> None:
        try:
            if self._last.ptr == _PER_THREAD:
                self._end = self._last.record(self._end or cupy.cuda.Event(disable_timing=True))
                self._last_thread = threading.current_thread()
        finally:
            self._release()

    def _release(self) -> None:
        try:
            self.context.leave(self._callers.pop())
        finally:
            self._lock.release()

    @contextmanager
    def for_cupy(self) -> Iterator[None]:
        """The guard for those of CuPy's functions that take no stream, and work on its current one."""
        with self as stream:
            # Not `with stream`, which goes back to the enclosing `with` and forgets the caller's `stream.use()`.
            callers_stream = cupy.cuda.get_current_stream()
            try:
                stream.use()
                yield
            finally:
                callers_stream.use()
