"""Timing contenders against each other, and the rows that come of it."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import tercet

#: The contender that every other is compared with.
TERCET = "Tercet"
_MOST_CALLS = 5_000


class Missing(Exception):
    """A peer cannot take part; the message says why."""


class Disagreement(Exception):
    """A contender computes something else, so its time would mean nothing."""


class Contender(NamedTuple):
    run: Callable[[], object]
    #: Waits for the work that `run` has queued. It is timed, once at the end of each burst of calls.
    wait: Callable[[], object] = lambda: None
    #: Comes before each call and is not timed. With it, each call is waited for.
    prepare: Callable[[], object] | None = None


@dataclass
class Row:
    """One line of the report."""

    subject: str
    #: None where the subject is missing.
    value: float | None = None
    unit: Literal["s", "x", "B", "points"] = "s"
    #: The subject's time over Tercet's, so more is better for Tercet.
    ratio: float | None = None
    #: The targets: the least ratio, or the greatest value.
    least_ratio: float | None = None
    most: float | None = None
    #: The lower and upper quartile of the times.
    quartiles: tuple[float, float] | None = None
    note: str = ""

    @property
    def met(self) -> bool | None:
        """None if there is no target, or nothing to judge it by."""
        if self.least_ratio is not None and self.ratio is not None:
            return self.ratio >= self.least_ratio
        if self.most is not None and self.value is not None:
            return self.value <= self.most
        return None


Workload: TypeAlias = Callable[[], list[Row]]


@dataclass(frozen=True)
class Bench:
    """Where and how thoroughly to measure."""

    device: tercet.Device
    rounds: int = 9
    #: About how long a contender runs in each round, in seconds.
    burst: float = 0.1
    #: The rest before each burst, in which the last contender's threads stop spinning.
    pause: float = 0.15

    @property
    def backend(self) -> str:
        return self.device.info.name.partition(":")[0]

    @property
    def index(self) -> int:
        return int(self.device.info.name.partition(":")[2] or 0)

    @property
    def queue(self) -> Any:
        """The PyOpenCL queue of an OpenCL device."""
        return self.device.queue  # type: ignore[attr-defined]

    @property
    def is_quick(self) -> bool:
        """Whether it is only to be seen that the workloads run."""
        return self.pause == 0

    @property
    def is_gpu(self) -> bool:
        if self.backend != "opencl":
            return self.backend == "cuda"
        import pyopencl

        return bool(self.queue.device.type & pyopencl.device_type.GPU)

    def race(self, contenders: Mapping[str, Contender]) -> dict[str, list[float]]:
        """Each contender's seconds a call, in each round.

        A machine's speed drifts, so contenders take turns, in an order that rotates.
        """
        calls = {name: self._calls_in_burst(contender) for name, contender in contenders.items()}
        times: dict[str, list[float]] = {name: [] for name in contenders}
        order = list(contenders)
        for _ in range(self.rounds):
            for name in order:
                time.sleep(self.pause)
                # Wakes its threads and brings its data back into the caches.
                if calls[name] > 1:
                    time_calls(contenders[name], 1 + calls[name] // 10)
                times[name].append(time_calls(contenders[name], calls[name]))
            order.append(order.pop(0))
        return times

    def compare(
        self, contenders: Mapping[str, Contender | Missing], targets: Mapping[str, float] | None = None
    ) -> list[Row]:
        """Race the contenders, one of which is `TERCET`. `targets` holds the least ratio for some of the others."""
        times = self.race({name: entry for name, entry in contenders.items() if isinstance(entry, Contender)})
        rows = []
        for name, entry in contenders.items():
            rows.append(row := Row(name, least_ratio=(targets or {}).get(name)))
            if isinstance(entry, Missing):
                row.note = f"missing: {entry}"
                continue
            row.value, row.quartiles = statistics.median(times[name]), quartiles(times[name])
            if name != TERCET:
                row.ratio = row.value / statistics.median(times[TERCET])
        return rows

    def _calls_in_burst(self, contender: Contender) -> int:
        time.sleep(self.pause)
        time_calls(contender, 1)
        calls = 1
        while True:
            start = time.perf_counter()
            time_calls(contender, calls)
            elapsed = time.perf_counter() - start
            if elapsed >= self.burst / 4 or calls >= _MOST_CALLS:
                return max(1, min(round(calls * self.burst / elapsed), _MOST_CALLS))
            calls *= 4


def time_calls(contender: Contender, calls: int) -> float:
    """The mean seconds a call. Not the median: a stall in every tenth call is a cost too."""
    run, wait, prepare = contender
    total, was_collecting = 0.0, gc.isenabled()
    # A collection would charge one contender for the objects of all.
    gc.disable()
    try:
        for together in [calls] if prepare is None else [1] * calls:
            if prepare is not None:
                prepare()
            wait()
            start = time.perf_counter()
            for _ in range(together):
                run()
            wait()
            total += time.perf_counter() - start
    finally:
        if was_collecting:
            gc.enable()
    return total / calls


def quartiles(times: Sequence[float]) -> tuple[float, float]:
    ordered = sorted(times)
    return ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]
