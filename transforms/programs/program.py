"""A schedule that is bound to memory. Its launches are joined into as few commands as the device allows."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from ...devices.backends.compiling import compile_all
from ...devices.backends.cpu import CpuDevice
from ...devices.backends.cpu.processor import usable_cores
from ...devices.protocol import Buffer, Command, Device
from ...devices.runtime import recording
from ...devices.runtime.host import HostDevice
from ...devices.runtime.launch import LaunchPlan, prepare
from ...devices.runtime.listening import unheard
from ...devices.runtime.recording import Task
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import RAW, UINT8
from ...kernels.layout import Layout
from ...kernels.skeletons import basic
from ...kernels.skeletons.base import Definition
from .graph import Graph, Node, OnHost, Role
from .memories import Memory
from .recorder import Recorded, Recorder
from .schedule import Schedule, as_recorded, schedule_of


class InPython(partial[Any]):
    """A step that is no command of a device, and so cannot join a batch."""


class Nested(Task):
    """A task that runs a schedule of its own."""

    def schedule(self, device: Device) -> Schedule:
        raise NotImplementedError


def plan_of(node: Node, device: Device) -> LaunchPlan | None:
    assert isinstance(node.work, Definition)
    return prepare(node.work, device, tuple(operand.layout for operand in node.operands), node.settings)


def all_nodes(schedule: Schedule, devices: Sequence[Device]) -> Iterator[tuple[Node, Device, int]]:
    """With those of nested schedules, each with its device and its depth."""
    for node in schedule.graph.nodes:
        yield node, (device := devices[node.device]), 0
        if isinstance(node.work, Nested):
            yield from ((x, own, depth + 1) for x, own, depth in all_nodes(node.work.schedule(device), [device]))


def compile_kernels(schedule: Schedule, devices: Sequence[Device]) -> None:
    nodes = [(node, device) for node, device, _ in all_nodes(schedule, devices) if isinstance(node.work, Definition)]
    kernels = [(device, plan.kernel) for node, device in nodes if (plan := plan_of(node, device))]
    kernels += [(device, plan.kernel) for _, device, plan in _staged(schedule, devices) if plan]
    if missing := [(device, kernel) for device, kernel in kernels if device.info not in kernel.programs]:
        compile_all(missing, usable_cores())


class Arenas:
    """Memory for temporaries. Programs that never run at the same time can share it."""

    def __init__(self) -> None:
        self._views: dict[tuple[Any, int], View] = {}

    @property
    def nbytes(self) -> int:
        return sum(view.layout.nbytes for view in self._views.values())

    @staticmethod
    def _wanted(schedule: Schedule, devices: Sequence[Device]) -> dict[tuple[Any, int], tuple[Device, int]]:
        return {(devices[at].info, n): (devices[at], nbytes) for n, (at, nbytes) in enumerate(schedule.arenas)}

    def suffice(self, schedule: Schedule, devices: Sequence[Device]) -> bool:
        wanted = self._wanted(schedule, devices).items()
        return all(key in self._views and self._views[key].layout.nbytes >= nbytes for key, (_, nbytes) in wanted)

    def buffers(self, schedule: Schedule, devices: Sequence[Device]) -> list[Buffer]:
        """One that is too small is replaced, though programs that are bound to it keep it."""
        wanted = self._wanted(schedule, devices)
        for key, (device, nbytes) in wanted.items():
            if key not in self._views or self._views[key].layout.nbytes < nbytes:
                self._views.pop(key, None)
                self._views[key] = allocate(device, Layout.dense(UINT8, (nbytes,)))
        return [self._views[key].buffer for key in wanted]


def _staged(schedule: Schedule, devices: Sequence[Device]) -> Iterator[tuple[int, Device, LaunchPlan | None]]:
    """Each block that is copied to or from its place, with the launch for that unless the host can do it."""
    sizes = {x.block: x.layout.dtype.itemsize for node in schedule.graph.nodes for x in node.operands}
    for block in schedule.places:
        at, nbytes, role = schedule.graph.blocks[block]
        if role is not Role.TEMPORARY and nbytes:
            device, raw = devices[at], RAW[math.gcd(nbytes, sizes[block])]
            layouts, is_host = (
                (Layout.dense(raw, (nbytes // raw.itemsize,)),) * 2,
                device.info.memory == "host" and type(device).write is HostDevice.write,
            )
            yield block, device, None if is_host else prepare(basic.copy(raw, raw), device, layouts)


def _copy(device: Device, plan: LaunchPlan | None, nbytes: int, target: Buffer, source: Buffer) -> None:
    ctypes.memmove(target[1], source[1], nbytes) if plan is None else plan.run(device, (target, source))


class Program:
    def __init__(
        self,
        schedule: Schedule,
        devices: Sequence[Device],
        values: Sequence[Any],
        fixed: Mapping[int, Buffer],
        arenas: Sequence[Buffer],
    ) -> None:
        self._graph, self._devices, self._values = schedule.graph, devices, values
        self._buffers = {**fixed, **{block: arenas[n].at(offset) for block, (n, offset) in schedule.places.items()}}
        #: What the calls on the host have given in the last run, by the index of each among the values.
        self.outcomes: dict[int, Any] = {}
        #: While it runs, the arguments and results that are used where they lie.
        self._moving: dict[int, Buffer] = {}
        #: Their addresses, by block, where the cpu device's commands look them up.
        self._addresses = array("Q", bytes(8 * len(self._graph.blocks)))
        self._loads, self._stores = [], []
        for block, device, plan in _staged(schedule, devices):
            _, nbytes, role = self._graph.blocks[block]
            copy = block, self._buffers[block], partial(_copy, device, plan, nbytes)
            self._loads += [copy] * (role is not Role.RESULT)
            self._stores += [copy] * (block in schedule.written)
        self.commands = [(devices[node.device], command) for node in self._graph.nodes for command in self._bound(node)]
        self._steps: list[Command] | None = None
        binders = (x for _, x in self.commands if type(x) is InPython and x.func in (_launch, _bind_and_run))
        self._is_direct = not (self._loads or self._stores or any(binders))

    def _bound(self, node: Node) -> list[Command]:
        if all(operand.block in self._buffers for operand in node.operands):
            return _commands(node, self._context, self._buffers, {})
        if isinstance(node.work, Definition):
            plan, scalars = plan_of(node, self._devices[node.device]), b"".join(self._values[x] for x in node.values)
            places = [(self._buffers.get(x.block), x.block, x.offset) for x in node.operands]
            if plan is None or type(device := self._devices[node.device]) is not CpuDevice:
                return [InPython(_launch, plan, self._devices[node.device], places, self._moving, scalars)] * bool(plan)
            command = plan.bind(device, [x.at(offset) if x else Buffer(None, 0) for x, _, offset in places], scalars)
            words, first = len(places) + len(scalars) // 8, self._addresses.buffer_info()[0]
            moves = [(words - at, first + 8 * block, offset) for at, (x, block, offset) in enumerate(places) if not x]
            return [device.relocating(command, moves)]
        return [InPython(_bind_and_run, node, self._context, self._buffers, self._moving)]

    @property
    def _context(self) -> _Context:
        return self._graph, self._devices, self._values, self.outcomes

    def run(self, moving: Mapping[int, Buffer]) -> None:
        """With the start of each block that is an argument or a result."""
        if self._steps is None:
            self._steps = batched(self.commands)
        addresses = self._addresses
        for block, buffer in moving.items():
            addresses[block] = buffer[1]
        if self._is_direct:
            for step in self._steps:
                step()
            return
        for block, place, copy in self._loads:
            copy(place, moving[block])
        self._moving.update(moving)
        try:
            for step in self._steps:
                step()
        finally:
            self._moving.clear()
            for block, place, copy in self._stores:
                copy(moving[block], place)


def run_once(recorded: Recorded, views: Mapping[Memory, View], optimizes: bool) -> Mapping[int, Any]:
    """On the very memory that was recorded, given a view of each argument and result. Gives the calls' outcomes."""
    schedule = (schedule_of if optimizes else as_recorded)(recorded.graph, recorded.limits)
    compile_kernels(schedule, recorded.devices)
    fixed = {block: view.buffer for block, view in recorded.fixed_views().items()}
    moving = {
        block: Buffer(views[members[0]].buffer.handle, start)
        for block, (members, start) in enumerate(recorded.contents)
        if members[0] in views and block not in fixed
    }
    program = Program(schedule, recorded.devices, recorded.values, fixed, Arenas().buffers(schedule, recorded.devices))
    program.run(moving)
    return program.outcomes


def salvage(recorder: Recorder) -> None:
    """After a trace that will not run."""
    with recording.paused():
        if tables := recorder.keep_only_tables():
            unheard(run_once, recorder.finish(tables), tables, False)


def batched(commands: Iterable[tuple[Device, Command]]) -> list[Command]:
    steps: list[Command] = []
    for device, group in groupby(commands, lambda pair: None if type(pair[1]) is InPython else pair[0]):
        run = [command for _, command in group]
        steps += run if device is None or len(run) == 1 else [device.batch(run)]
    return steps


# The steps are not methods, since a program that referred to itself would hold its memory until a collection.
_Context = tuple[Graph, Sequence[Device], Sequence[Any], dict[int, Any]]


def _commands(
    node: Node, context: _Context, fixed: Mapping[int, Buffer], moving: Mapping[int, Buffer]
) -> list[Command]:
    graph, devices, values, outcomes = context
    device, own = devices[node.device], [values[at] for at in node.values]
    arrays = [((fixed.get(x.block) or moving[x.block]).at(x.offset), x.layout) for x in node.operands]
    if isinstance(node.work, Definition):
        plan = plan_of(node, device)
        return [plan.bind(device, [buffer for buffer, _ in arrays], b"".join(own))] if plan else []
    if not isinstance(node.work, OnHost):
        return node.work.commands(device, arrays, own)
    views = [View(devices[graph.blocks[x.block].device], *array) for x, array in zip(node.operands, arrays)]
    return [InPython(_keep, outcomes, node.values[0], own[0].prepare(views, *own[0].arguments))]


def _keep(outcomes: dict[int, Any], key: int, call: Callable[[], Any]) -> None:
    outcomes[key] = call()


def _bind_and_run(node: Node, context: _Context, fixed: Mapping[int, Buffer], moving: Mapping[int, Buffer]) -> None:
    device = context[1][node.device]
    for step in batched((device, command) for command in _commands(node, context, fixed, moving)):
        step()


def _launch(
    plan: LaunchPlan,
    device: Device,
    places: Sequence[tuple[Buffer | None, int, int]],
    moving: Mapping[int, Buffer],
    scalars: bytes,
) -> None:
    plan.run(device, [(buffer or moving[block]).at(offset) for buffer, block, offset in places], scalars)
