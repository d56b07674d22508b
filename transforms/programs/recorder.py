"""Notes the launches of a running function, and the memory that they use."""

from __future__ import annotations

import gc
import linecache
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...devices.protocol import Device
from ...devices.runtime import recording
from ...devices.runtime.memory import copy
from ...devices.runtime.overlap import address_space, byte_range
from ...devices.runtime.recording import HostCall, RecordingError
from ...devices.runtime.view import Storage, View
from ...kernels.dtypes import FLOATS, RAW, Array
from ...kernels.layout import Layout
from ...kernels.skeletons.base import READS, WRITES
from ..gradients.tape import alias_of
from .graph import Block, Graph, Node, OnHost, Operand, Role
from .memories import Memory, Snapshot, clusters, constant
from .schedule import Limits
from .watch import Watch

MOST_OPERATIONS = 1_000_000
_WORD = 8
#: A trace takes it on trust that Python does not change a larger NumPy array from outside.
_MOST_COPIED = 1 << 26


class Places(list[tuple[int, bytes | None]]):
    """The address of each fixed block, and its bytes if it is a constant."""

    def agree_with(self, others: Places) -> bool:
        return all(
            a == b if a is not None and b is not None else here == there for (here, a), (there, b) in zip(self, others)
        )


class Recorded(NamedTuple):
    graph: Graph
    devices: list[Device]
    #: Packed scalars and calls, which the nodes name by their indices.
    values: list[Any]
    #: For each block, the memories in it and the address at which it starts.
    contents: list[tuple[list[Memory], int]]

    @property
    def limits(self) -> tuple[Limits, ...]:
        return Limits.of(*self.devices)

    def places(self) -> Places:
        views = self.fixed_views()
        return Places((views[at].buffer.address, x[0].data) for at, (x, _) in enumerate(self.contents) if at in views)

    def fixed_views(self) -> dict[int, View]:
        """The bits of each block that has a place of its own."""
        views = {}
        for at, (block, (members, start)) in enumerate(zip(self.graph.blocks, self.contents)):
            if block.role is Role.FIXED:
                view = next(member.view for member in members if member.view is not None)
                raw = RAW[math.gcd(block.nbytes, start, members[0].layout.dtype.itemsize, 8)]
                layout = Layout.dense(raw, (block.nbytes // raw.itemsize,))
                views[at] = view.reshaped(layout, start - view.buffer.address)
        return views


def users_line() -> str:
    """The innermost running line that is neither Tercet's nor NumPy's."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("tercet", "numpy", "contextlib"):
        frame = frame.f_back
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" + (f": {text}" if text else "")


class Recorder(recording.Recorder):
    def __init__(self, name: str, watch: Watch | None) -> None:
        """`name` is for messages. One that begins inside another records the body of a loop."""
        self._name, self._watch = name, watch
        parent = recording.current.recorder
        self.parent = parent if isinstance(parent, Recorder) else None
        #: Called in place of raising, for something that cannot be recorded.
        self.on_interrupt: Callable[[str], None] | None = None
        self.is_loop = False
        #: Temporaries and inputs. An entry goes when the last view does, which shows what the function has kept.
        self._own: WeakKeyDictionary[Storage, Memory] = WeakKeyDictionary()
        self._outside: dict[Hashable, Memory] = {}
        #: A view under each name by which floats from outside have been used.
        self.names: dict[Storage | None, View] = {}
        self._snapshots: dict[Hashable, Snapshot] = {}
        self._nodes: list[tuple[Any, Device, list[tuple[Memory, int, Layout]], tuple[int, ...], tuple[int, ...]]] = []
        self._values: list[Any] = [bytes(_WORD)]
        self._words: dict[bytes, int] = {bytes(_WORD): 0}
        self.checks: list[tuple[HostCall, View, View]] = []
        self.dependencies: list[tuple[str, Callable[[], Any], Any]] = []
        self.actions: list[Callable[[], object]] = []
        #: What stands for the outcome of a call, by that call's index among the values.
        self.stand_ins: dict[int, Any] = {}
        #: The bytes that came from the host as constants.
        self.constant_bytes = 0
        #: The NumPy arrays from outside that it has written to, which the function would still find as they were.
        self.written_numpy: dict[int, tuple[str, Array]] = {}

    # Memory

    def allocated(self, view: View) -> None:
        assert view.storage is not None
        self._own[view.storage] = Memory(view, Role.TEMPORARY)

    def as_input(self, view: View, position: int) -> View:
        """The same memory under a name of its own, so that later calls can put other memory in its place."""
        view = alias_of(view)
        assert view.storage is not None
        self._own[view.storage] = Memory(view, Role.ARGUMENT, position)
        return view

    def own_memory(self, view: View) -> Memory | None:
        storage = view.storage
        while storage is not None and storage not in self._own:
            storage = storage.parent
        return None if storage is None else self._own[storage]

    def is_unwritten(self, view: View) -> bool:
        return (memory := self.own_memory(view)) is not None and memory.role is Role.TEMPORARY

    def _owner(self, storage: Storage | None) -> Storage | None:
        """The name by which the recordings around this one know the memory."""
        while storage is not None and storage.parent is not None:
            recorder = self.parent
            while recorder is not None and storage not in recorder._own:
                recorder = recorder.parent
            if recorder is not None:
                break
            storage = storage.parent
        return storage

    def _reaches(self, view: View) -> bool:
        """Whether another library's array is known to have been there before the function ran."""
        if self._watch is None or self._watch.reaches(view):
            return True
        return self.parent is not None and (bool(self.parent.own_memory(view)) or self.parent._reaches(view))

    def _memory_of(self, view: View, is_written: bool, is_deferred: bool = False) -> Memory:
        if (memory := self.own_memory(view)) is None:
            self.note_name(view)
            owner, array = self._owner(view.storage), view.buffer.handle
            key = owner or (address_space(view), *byte_range(view))
            if (memory := self._outside.get(key)) is None:
                is_numpy = isinstance(array, np.ndarray)
                if (owner is None or is_numpy) and not is_deferred and not self._reaches(view):
                    if is_written:
                        self.refuse(
                            "a write into another library's array that the function made (use np.zeros_like(x))"
                        )
                    if is_numpy:
                        self.from_numpy()
                        return self._snapshot_of(view, None)
                memory = self._outside[key] = Memory(view._replace(storage=owner), Role.FIXED)
            memory.include(view)
            if not (is_written or is_deferred) and isinstance(array, np.ndarray) and _span(view) <= _MOST_COPIED:
                # Python may change the array before the work is done, and even change it back.
                return self._snapshot_of(view, memory)
        if is_written and memory.role is not Role.TEMPORARY and self._watch is not None:
            self.written_numpy |= {id(pair[1]): pair for pair in self._watch.numpy_arrays_in(view)}
        memory.is_written |= is_written
        return memory

    def note_name(self, view: View) -> None:
        if view.layout.dtype in FLOATS and self.own_memory(view) is None:
            self.names[view.storage] = view

    def _snapshot_of(self, view: View, original: Memory | None) -> Memory:
        snapshot = self._snapshots.get(key := byte_range(view))
        if snapshot is None or not snapshot.is_current():
            snapshot = self._snapshots[key] = Snapshot(view, original)
            self.constant_bytes += _span(view) * (original is None)
        return snapshot

    def kept(self, known: Iterable[View]) -> tuple[dict[Memory, View], bool]:
        """A view of each temporary that is still alive, and whether the known views account for them all."""

        def by_memory(views: Iterable[View]) -> dict[Memory, View]:
            found = ((self.own_memory(view), view) for view in views if view.buffer is not None)
            return {memory: view for memory, view in found if memory and memory.role is Role.TEMPORARY}

        explained = by_memory(known)
        if all(memory in explained or memory.role is not Role.TEMPORARY for memory in self._own.values()):
            return explained, True
        gc.collect()
        found = by_memory([item for item in gc.get_objects() if type(item) is View])
        return found, len(found) == len(explained)

    # Work

    def add(
        self,
        work: Any,
        device: Device,
        views: Sequence[View],
        values: bytes | Sequence[Any] = b"",
        settings: tuple[int, ...] = (),
    ) -> None:
        is_call = getattr(work, "runs_python", False)
        operands = [
            (self._memory_of(view, bool(access & WRITES), is_call), view.buffer.address, view.layout)
            for view, access in zip(views, work.access, strict=True)
        ]
        # A loop's checks wait until it has ended, so that its body needs no Python.
        has_effect = not self.is_loop and any(
            access & WRITES and memory.role is not Role.TEMPORARY
            for (memory, _, _), access in zip(operands, work.access)
        )
        if is_call or has_effect:
            self.make_checks()
        if len(self._nodes) >= MOST_OPERATIONS:
            self.refuse(f"a function of more than {MOST_OPERATIONS:,} operations (write its loop with tercet.scan)")
        items = [values[at : at + _WORD] for at in range(0, len(values), _WORD)] if type(values) is bytes else values
        self._nodes.append((work, device, operands, tuple(map(self._index_of, items)), settings))

    def _index_of(self, value: Any) -> int:
        at = self._words.setdefault(value, len(self._values)) if type(value) is bytes else len(self._values)
        self._values += [value] * (at == len(self._values))
        return at

    def upload(self, target: View, array: Array) -> None:
        self.from_numpy()
        self.constant_bytes += array.nbytes
        copy(target, constant(target.device, array))

    def defer(self, call: HostCall, reads: Sequence[View], writes: Sequence[View], stand_in: Any = None) -> None:
        views = [*reads, *writes]
        self.add(OnHost((READS,) * len(reads) + (READS | WRITES,) * len(writes)), views[0].device, views, [call])
        if stand_in is not None:
            self.stand_ins[len(self._values) - 1] = stand_in

    def check(self, call: HostCall, least: View, most: View) -> None:
        self.checks.append((call, least, most))

    def make_checks(self) -> None:
        checks, self.checks = self.checks, []
        for call, *limits in checks:
            self.defer(call, limits, [])

    def from_numpy(self) -> None:
        if self.written_numpy:
            self.refuse(
                "using a value from NumPy after changing a NumPy array, which NumPy still sees as it was "
                "(keep that array as a Matrix, or work the value out first)"
            )

    def depend(self, name: str, read: Callable[[], Any]) -> None:
        if self.parent is not None:
            self.parent.depend(name, read)
            return
        with recording.paused():
            self.dependencies.append((name, read, read()))

    def has_deferred(self, owner: object) -> bool:
        calls = (value for value in self._values if type(value) is HostCall)
        is_own = any(argument is owner for call in calls for argument in call.arguments)
        return is_own or (self.parent is not None and self.parent.has_deferred(owner))

    def after_each_call(self, action: Callable[[], object]) -> None:
        self.actions.append(action)

    def interrupt(self, action: str) -> None:
        if self.on_interrupt is None:
            self.refuse(action)
        else:
            self.on_interrupt(f"{action}, at {users_line()}")

    def refuse(self, action: str) -> None:
        raise RecordingError(f"{self._name} cannot replay {action}, at {users_line()}")

    # The graph

    def keep_only_tables(self) -> dict[Memory, View]:
        """For a trace that will not run: drops all work but that on living temporaries which need no argument.

        A cache that is out of sight may hold such a one, and would give it out later with no values in it.
        """

        def is_settled(memory: Memory) -> bool:
            is_fixed = memory.role is Role.FIXED and self.parent is None and not self.written_numpy
            return memory.data is not None or (not memory.is_written and is_fixed) or memory.role is Role.TEMPORARY

        unsettled: set[Memory] = set()
        nodes, self._nodes = self._nodes, []
        for node in nodes:
            work, memories = node[0], [memory for memory, _, _ in node[2]]
            if getattr(work, "runs_python", False) or any(x in unsettled or not is_settled(x) for x in memories):
                unsettled |= {memory for memory, access in zip(memories, work.access) if access & WRITES}
            else:
                self._nodes.append(node)
        written = {x for node in self._nodes for (x, _, _), access in zip(node[2], node[0].access) if access & WRITES}
        if not any(memory in written and memory not in unsettled for memory in self._own.values()):
            return {}
        return {memory: view for memory, view in self.kept(())[0].items() if memory in written - unsettled}

    def finish(self, results: Iterable[Memory], *, also: Sequence[Memory] = (), joins: bool = True) -> Recorded:
        """`results` are the temporaries that outlive the program. Some memories `also` get a block, used or not."""
        used = list(dict.fromkeys([*(memory for node in self._nodes for memory, _, _ in node[2]), *also]))
        settled = {memory: memory.settled() if isinstance(memory, Snapshot) else memory for memory in used}
        used = list(dict.fromkeys(settled.values()))
        outside = [memory for memory in used if memory.role is not Role.TEMPORARY and memory.data is None]
        shared = [[outside[at] for at in cluster] for cluster in clusters([memory.span for memory in outside])]
        if shared and not joins:
            self.refuse("a write to memory that the function reaches under two names")
        group_of = {memory: group for group in shared for memory in group}
        kept, numbers = set(results), dict[Memory, int]()
        devices: dict[Any, Device] = {}
        blocks: list[Block] = []
        contents = []

        def number_of(device: Device) -> int:
            devices.setdefault(device.info, device)
            return list(devices).index(device.info)

        for memory in used:
            if memory not in numbers:
                group = group_of.get(memory, [memory])
                start, end = min(x.low for x in group), max(x.high for x in group)
                role = Role.RESULT if memory in kept else _role_of(group)
                numbers |= dict.fromkeys(group, len(blocks))
                blocks.append(Block(number_of(memory.device), end - start, role))
                contents.append((group, start))
        nodes = [
            Node(
                work,
                number_of(device),
                tuple(
                    Operand(n := numbers[settled[x]], address - contents[n][1] + x.shift, layout)
                    for x, address, layout in own
                ),
                values,
                settings,
            )
            for work, device, own, values, settings in self._nodes
        ]
        return Recorded(Graph(tuple(blocks), tuple(nodes)), list(devices.values()), self._values, contents)


def _span(view: View) -> int:
    low, high = byte_range(view)
    return high - low


def _role_of(group: Sequence[Memory]) -> Role:
    if any(memory.role is Role.FIXED for memory in group):
        return Role.FIXED
    return Role.SPAN if len(group) > 1 or (group[0].role is Role.ARGUMENT and group[0].has_gaps) else group[0].role
