"""The map skeleton: one traced body for every element, over any number of tensors in one launch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..codegen import simd
from ..codegen.dialects import stored_type, value_type
from ..codegen.render import Printer, strided_moves
from ..codegen.stages import Stages
from ..dtypes import FLOAT64, Array
from ..ir.evaluate import Evaluator, gather, raw_array
from ..ir.graph import Value, is_rare, ordered
from ..ir.trace import BLOCK, Slot, Stream, Table, Trace
from ..kernel import Job, Kernel, Launch, Schedule, walk_words
from ..layout import Layout
from .base import READS, Definition, PlannedLaunch, common_macros

#: Elements that one group handles.
CHUNK = 4096
_SHORT_BODY, _UNROLLED_BODY = 16, 96
_EVALUATOR_CHUNK = 1 << 15

# How often a node changes: once a job, once a run of lanes, or with every element.
PER_JOB, PER_RUN, PER_ELEMENT = range(3)


class Operands(NamedTuple):
    """One tensor's part in a launch: a layout for each stream, and the job's settings."""

    layouts: Sequence[Layout]
    settings: tuple[int, ...] = ()


def frequencies(nodes: Sequence[Value]) -> dict[Value, int]:
    result: dict[Value, int] = {}
    for node in nodes:
        if node.op == "variable":
            result[node] = PER_RUN if node.detail == "start" else PER_ELEMENT
        elif node.op in ("load", "block_max"):
            result[node] = PER_ELEMENT if node.op == "load" else PER_RUN
        else:
            result[node] = max((result[arg] for arg in node.args), default=PER_JOB)
    return result


def declare_arrays(slots: Sequence[Slot], strided: Sequence[bool]) -> list[str]:
    """A pointer `m` for each array, and for each strided stream the `walk` that locates its elements."""
    lines = [f"GLOBAL {stored_type(s.dtype)} *m{s.index} = ARRAY({stored_type(s.dtype)}, {s.index});" for s in slots]
    streams = [slot for slot in slots if isinstance(slot, Stream)]
    walked = [stream for stream, flag in zip(streams, strided) if flag]
    lines += [f"WORDS walk{stream.index} = job + job[WALKS + {n}];" for n, stream in enumerate(walked)]
    return lines + [f"#define a{slot.index} m{slot.index}" for slot in slots if isinstance(slot, Table)]


def access(verb: str, stream: Stream, strided: bool, widened: bool = False) -> str:
    """A line that opens, reads or writes a run of lanes; the macros are in job.h."""
    form = "STRIDED" if strided else "WIDENED" if widened else "DENSE"
    return f"{verb}_{form}({stored_type(stream.dtype)}, {stream.index})"


class Map(Definition):
    """Its streams all have one size, and pair up in C order. A launch has the settings that the trace declares."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        #: Whether results depend on the logical index, so that elements must be visited in C order.
        self.is_positional = bool(trace.peaks) or any(node is trace.start for node in self.nodes)
        self._first_output = next(n for n, stream in enumerate(self.streams) if stream.stored is not None)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator([value for _, value in self.outputs])

    def _special_access(self) -> dict[Slot, int]:
        return {slot: READS for slot, _ in self.outputs if self.trace.skip is not None or isinstance(slot, Table)}

    def _new_kernel(self, strided: tuple[bool, ...], variant: bool) -> Kernel:
        return _MapKernel(self, strided)

    def plan_one(
        self, layouts: Sequence[Layout], settings: tuple[int, ...], schedule: Schedule
    ) -> PlannedLaunch | None:
        return next(iter(self.plan([Operands([layouts[stream.index] for stream in self.streams], settings)])), None)

    def plan(self, tensors: Sequence[Operands]) -> list[PlannedLaunch]:
        """The launches that cover the tensors; empty ones take no part."""
        patterns: dict[tuple[bool, ...], tuple[list[Job], list[int]]] = {}
        for position, (layouts, settings) in enumerate(tensors):
            size = layouts[0].size
            if size == 0:
                continue
            first = layouts[self._first_output]
            if not self.is_positional and not first.is_dense and all(x.shape == first.shape for x in layouts):
                order = first.memory_order
                layouts = [layout.permuted(order) for layout in layouts]
            strided = tuple([not layout.is_dense for layout in layouts])
            walks = walk_words([layout for layout, flag in zip(layouts, strided) if flag], 2 + len(settings))
            jobs, members = patterns.setdefault(strided, ([], []))
            jobs.append(Job(-(-size // CHUNK), (size, *settings, *walks), tuple(layouts)))
            members.append(position)
        cost = 1 + len(self.nodes) // 32
        return [
            PlannedLaunch(
                self.kernel(strided), Launch(jobs, len(self.trace.slots), cost * sum(j.words[0] for j in jobs)), at
            )
            for strided, (jobs, at) in patterns.items()
        ]


class _MapKernel(Kernel):
    def __init__(self, definition: Map, strided: tuple[bool, ...]) -> None:
        self._map = definition
        self._strided = strided
        super().__init__(any(node.dtype == FLOAT64 for node in definition.nodes))

    def source(self, dialect: str, schedule: Schedule) -> str:
        trace, nodes, printer = self._map.trace, self._map.nodes, Printer(dialect)
        frequency = frequencies(nodes)
        streams = list(zip(self._map.streams, self._strided))
        varying = [node for node in nodes if frequency[node] == PER_ELEMENT]
        is_long = schedule == "cpu" and len(varying) > _SHORT_BODY
        widened = {stream for stream, flag in streams if is_long and stream.dtype.itemsize < 4 and not flag}
        # Nodes that need a block's maximum run in a second loop; what they use of the first is carried over.
        late: set[Value] = set()
        for node in nodes:
            if node.op == "block_max" or any(arg in late for arg in node.args):
                late.add(node)

        def declare(how_often: int, is_late: bool) -> list[str]:
            return printer.declare(n for n in nodes if frequency[n] == how_often and (n in late) == is_late)

        def stores(kind: type[Slot], index: str, is_late: bool | None = None) -> list[str]:
            return [
                printer.store(f"a{slot.index}[{index}]", "i32" if slot in widened else stored_type(slot.dtype), value)
                for slot, value in self._map.outputs
                if isinstance(slot, kind) and is_late in (None, value in late)
            ]

        needed = (arg for node in nodes if node in late and node.op != "block_max" for arg in node.args)
        carried = list(dict.fromkeys(arg for arg in needed if arg not in late and frequency[arg] == PER_ELEMENT))
        used = set(nodes)
        peaks = [(peak.detail, peak.args[0]) for peak in trace.peaks]
        if_live = "if (lane < count) " if schedule == "gpu" else ""
        holes = {
            "arrays": declare_arrays(trace.slots, self._strided),
            "per_job": declare(PER_JOB, False)
            + ([] if trace.skip is None else [f"if ({printer.name(trace.skip)}) return;"]),
            "open": [
                access("READ" if stream.raw in used else "OPEN", stream, flag, stream in widened)
                for stream, flag in streams
            ],
            "per_run": declare(PER_RUN, False)
            + [f"i32 peak{number} = 0;" for number, _ in peaks]
            + [f"{value_type(node.dtype)} {printer.name(node)}s[LANES];" for node in carried],
            "body": declare(PER_ELEMENT, False)
            + stores(Stream, "lane", False)
            + [f"{printer.name(node)}s[lane] = {printer.name(node)};" for node in carried]
            + [f"{if_live}peak{number} = MAX(peak{number}, {printer.name(value)});" for number, value in peaks],
            "share_peaks": [f"SHARE_PEAK({number})" for number, _ in peaks],
            "gather_peaks": [f"GATHER_PEAK({number})" for number, _ in peaks],
            "per_block": declare(PER_RUN, True),
            "block_stores": stores(Table, "start / BLOCK"),
            "late_body": [f"const {value_type(n.dtype)} {printer.name(n)} = {printer.name(n)}s[lane];" for n in carried]
            + declare(PER_ELEMENT, True)
            + stores(Stream, "lane", True),
            "close": [
                access("WRITE", stream, flag, stream in widened)
                for stream, flag in streams
                if stream.stored is not None
            ],
        }
        rare = [] if peaks else list(dict.fromkeys(node.args[0] for node in varying if is_rare(node)))

        def usual(roots: Iterable[Value]) -> list[Value]:
            return [node for node in ordered(roots, usual=True) if frequency[node] == PER_ELEMENT]

        results = [value for _, value in self._map.outputs]
        stages = Stages(usual(results), results, usual=True)
        has_vectors = (
            dialect == "c" and is_long and not rare and simd.suits(varying, self._map.streams, stages.are_several)
        )
        is_staged = dialect == "c" and stages.are_several and not peaks and not has_vectors
        holes["find_rare"] = printer.declare(usual(rare), usual=True) + [
            f"is_rare |= {printer.name(condition)};" for condition in rare
        ]
        holes["early_loops"] = stages.early_loops(printer) if is_staged else []
        if is_staged:
            holes["usual_body"] = stages.last_body(printer) + stores(Stream, "lane")
            holes["open"] += [f"FETCH_AHEAD({stored_type(s.dtype)}, {s.index})" for s, flag in streams if not flag]
        else:
            holes["usual_body"] = printer.declare(usual(results), usual=True) + stores(Stream, "lane") if rare else []
        if is_staged and not rare:
            holes["body"] = []
        loops = self._vector_loops(printer, varying, late, carried) if has_vectors else ([], [])
        holes["vector_body"], holes["vector_late_body"] = loops
        unstaged_lanes = BLOCK if any(self._strided) or self._map.is_positional else CHUNK
        defines = {
            "ARRAYS": len(trace.slots),
            "SETTINGS": 2,
            "WALKS": 2 + trace.settings,
            "CHUNK": CHUNK,
            "BLOCK": BLOCK,
            "LANES": 4 if schedule == "gpu" else BLOCK if widened or is_staged else unstaged_lanes,
            # Unrolling a long body gains nothing, and takes seconds to compile.
            "BODY_SIMD": "SIMD" if len(varying) <= _UNROLLED_BODY else "SHORT_SIMD",
            "PEAKS": len(peaks),
            "HAS_RARE": bool(rare),
            "USUAL_SIMD": "STAGE_SIMD" if is_staged else "SIMD",
            "IS_STAGED": is_staged,
            "GATHERS": any(node.op == "gather" and frequency[node] == PER_ELEMENT for node in nodes),
        }
        if has_vectors:
            in_pairs = not peaks and all(stream.dtype.itemsize == 2 for stream, _ in streams)
            defines |= {"UNSTAGED_LANES": unstaged_lanes, "IN_PAIRS": in_pairs}
            defines["HAS_NARROW_STREAMS"] = any(stream.dtype.itemsize < 4 for stream, _ in streams)
        files = ["x86.h"] * has_vectors + [f"map_{schedule}.c"]
        moves = strided_moves(holes["open"] + holes["close"]) if schedule == "cpu" else []
        return printer.fill(files, defines, holes, common_macros(self, schedule), routines=moves)

    def _vector_loops(
        self, printer: Printer, varying: Sequence[Value], late: set[Value], carried: Sequence[Value]
    ) -> tuple[list[str], list[str]]:
        first = simd.VectorLoop(printer, [node for node in varying if node not in late])
        second = simd.VectorLoop(printer, [node for node in varying if node in late], carried)
        for slot, value in self._map.outputs:
            if isinstance(slot, Stream):
                (second if value in late else first).store(slot, value)
        for node in carried:
            first.save(node)
        for peak in self._map.trace.peaks:
            first.find_peak(peak.detail, peak.args[0])
        return first.lines(), second.lines()

    def evaluate(self, launch: Launch, addresses: Sequence[int], scalars: bytes) -> None:
        trace = self._map.trace
        evaluator = self._map.evaluator
        for number, job in enumerate(launch.jobs):
            size = job.words[0]
            leaves = Leaves(trace, job.layouts, addresses[number * launch.arrays :][: launch.arrays], scalars)
            leaves.settings = job.words[1:]
            if trace.skip is not None and Evaluator([trace.skip])(leaves)[0]:
                continue
            for start in range(0, size, _EVALUATOR_CHUNK):
                leaves.span = span = slice(start, min(start + _EVALUATOR_CHUNK, size))
                for (slot, _), result in zip(self._map.outputs, evaluator(leaves)):
                    result = np.broadcast_to(result, span.stop - start)
                    if isinstance(slot, Stream):
                        leaves.streams[slot][span] = result.astype(leaves.dtypes[slot])
                    else:
                        blocks = Layout.dense(slot.dtype, (-(-span.stop // BLOCK),))
                        raw_array(leaves.addresses[slot.index], blocks)[start // BLOCK :] = result[::BLOCK]


class Leaves:
    """Gives the evaluator one job's loads, indices and scalars for the elements in `span`."""

    def __init__(self, trace: Trace, layouts: Sequence[Layout], addresses: Sequence[int], scalars: bytes) -> None:
        self.addresses = addresses
        self.settings: Sequence[int] = ()
        self.span = slice(0, 0)
        self.variables: Mapping[Value, Any] = {}
        self._scalars = np.frombuffer(scalars, np.int64)
        streams = [slot for slot in trace.slots if isinstance(slot, Stream)]
        arrays = {
            s: raw_array(addresses[s.index], layout._replace(dtype=s.dtype)) for s, layout in zip(streams, layouts)
        }
        self.dtypes = {slot: array.dtype for slot, array in arrays.items()}
        self.streams: dict[Slot, Any] = {
            slot: array.reshape(-1) if array.flags.c_contiguous else array.flat for slot, array in arrays.items()
        }

    def __call__(self, node: Value, *args: Array) -> Any:
        if node in self.variables:
            return self.variables[node]
        match node.op:
            case "load":
                return np.array(self.streams[node.detail][self.span])
            case "gather":
                return gather(self.addresses[node.detail.index], node.detail.dtype, args[0])
            case "scalar":
                return self._scalars[node.detail]
            case "setting":
                return self.settings[node.detail]
        index = np.arange(self.span.start, self.span.stop)
        if node.op == "block_max":
            peaks = np.maximum.reduceat(np.broadcast_to(args[0], index.shape), np.arange(0, index.size, BLOCK))
            return np.repeat(peaks, BLOCK)[: index.size]
        return index % BLOCK if node.detail == "lane" else index - index % BLOCK
