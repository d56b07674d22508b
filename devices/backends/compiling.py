"""Compiles many kernels at once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ...kernels.kernel import Kernel
from ..protocol import Device, DeviceError
from . import progress


class BuildsAhead:
    """A back end whose compiler can do its work before `compile` is called."""

    def builds(self, kernels: Sequence[Kernel]) -> list[Callable[[], object]]:
        """Functions that may run at the same time, after which `compile` is quick for these kernels."""
        raise NotImplementedError


def compile_all(kernels: Iterable[tuple[Device, Kernel]], cores: int) -> None:
    missing: dict[BuildsAhead, list[Kernel]] = {}
    for device, kernel in dict.fromkeys(kernels):
        if isinstance(device, BuildsAhead):
            missing.setdefault(device, []).append(kernel)
    jobs = deque(job for device, own in missing.items() for job in device.builds(own))

    def work() -> None:
        # A kernel that fails is compiled again when it is bound, which raises in the caller's thread.
        with suppress(IndexError):
            while True:
                with suppress(DeviceError):
                    jobs.popleft()()

    # An executor would refuse its work once the main thread has ended, though a session may train on.
    helpers = [threading.Thread(target=work, name="tercet-compiler") for _ in range(1, min(cores, len(jobs)))]
    with progress.expecting(jobs):
        try:
            for helper in helpers:
                with suppress(RuntimeError):
                    helper.start()
            work()
        finally:
            jobs.clear()
            for helper in filter(threading.Thread.is_alive, helpers):
                helper.join()
