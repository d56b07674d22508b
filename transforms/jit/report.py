"""What `jit` has built, for people."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...devices.runtime.view import unwrap
from ...kernels.skeletons.base import Definition
from ...kernels.skeletons.contract import Contract
from ...kernels.skeletons.map import Map
from ...kernels.skeletons.reduce import Reduce
from ...matrix.matrix import Matrix
from ..programs.graph import Node, OnHost
from ..programs.grouping import domain_of
from ..programs.program import all_nodes, plan_of
from ..programs.slots import is_plain
from .replay import Replay

_KINDS: dict[type, str] = {Map: "map", Reduce: "reduction", Contract: "product"}


@dataclass(frozen=True, repr=False, eq=False)
class JitReport:
    """Print it, or read its parts. All but `traces` are those of the last call."""

    #: Why the function was traced, for each of the latest traces.
    traces: tuple[str, ...]
    #: The launches that the plain call makes.
    operations: int = 0
    #: A line for each step of a replay, in order.
    steps: tuple[str, ...] = ()
    #: The source of each distinct kernel. A step names its kernel by the position here.
    sources: tuple[str, ...] = ()
    #: The memory that is kept for temporaries.
    nbytes: int = 0

    def __repr__(self) -> str:
        head = f"{self.operations} operations in {len(self.steps)} steps, with {len(self.sources)} kernels"
        lines = [f"{head} and {self.nbytes:,} bytes of temporaries", *self.steps] if self.operations else []
        return "\n  ".join(lines) + "\n" * bool(lines) + "\n  ".join(["traced because:", *self.traces])


def descriptions(leaves: Iterable[tuple[str, Any]]) -> dict[str, tuple[bool, str]]:
    """For each argument by name: whether it is an array, and all about it that a trace depends on."""
    return {name: (hasattr(item, "dtype") and hasattr(item, "shape"), _description(item)) for name, item in leaves}


def _description(item: Any) -> str:
    if isinstance(item, Matrix):
        device, _, layout, writeable, _ = unwrap(item)
        remarks = f" with strides {layout.strides}" * (not layout.is_dense) + ", read-only" * (not writeable)
        return f"{layout.dtype} {layout.shape} on {device}{remarks}"
    if hasattr(item, "dtype") and hasattr(item, "shape"):
        is_dense = not isinstance(item, np.ndarray) or item.flags.c_contiguous
        return f"{item.dtype} {tuple(item.shape)}" + ("" if is_dense else f" with strides of {item.strides} bytes")
    return reprlib.repr(item) if is_plain(item) else f"the {type(item).__name__} at {id(item):#x}"


def difference(before: Mapping[str, tuple[bool, str]], now: Mapping[str, tuple[bool, str]]) -> tuple[bool, str | None]:
    """Whether only arrays differ, and the first difference."""
    absent = False, "absent"
    names = [name for name in {**now, **before} if now.get(name) != before.get(name)]
    names.sort(key=lambda name: now.get(name, absent)[0])
    for name in names:
        return now.get(name, absent)[0], f"{name} is {now.get(name, absent)[1]}, and was {before.get(name, absent)[1]}"
    return True, None


def _described(node: Node) -> str:
    if isinstance(node.work, OnHost):
        return "a call in Python"
    if not isinstance(node.work, Definition):
        return str(node.work)
    if type(node.work) not in _KINDS:
        return f"loop of {node.settings[0]} x {node.settings[1]} steps"
    return f"{_KINDS[type(node.work)]} over {domain_of(node).shape} with {len(node.operands)} arrays"


def report_of(traces: tuple[str, ...], replay: Replay | None, nbytes: int) -> JitReport:
    if replay is None:
        return JitReport(traces)
    steps, kernels = [], dict[tuple[Any, Any], int]()
    for node, device, depth in all_nodes(replay.schedule, replay.devices):
        plan = plan_of(node, device) if isinstance(node.work, Definition) else None
        number = f", kernel {kernels.setdefault((plan.kernel, device.info), len(kernels))}" if plan else ""
        steps.append("  " * depth + _described(node) + number)
    sources = tuple(kernel.source(info.dialect, info.schedule) for kernel, info in kernels)
    return JitReport(traces, replay.operations, tuple(steps), sources, nbytes)
