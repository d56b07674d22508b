"""The reduce skeleton: load, combine, finish.

The order of combination depends on the length of a row alone. A row is cut into chunks. Within a chunk element i goes
to lane i % 128, and each lane combines its elements in order; the lanes then combine as (0 + 1) + (2 + 3) in each
four, and those 32 results by halving. If there are several chunks, their totals are reduced in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..codegen.dialects import stored_type, value_type
from ..codegen.render import Printer, strided_moves
from ..codegen.stages import Stages
from ..dtypes import FLOAT64, INT64, Array
from ..ir.evaluate import Evaluator, raw_array
from ..ir.graph import Value, ordered
from ..ir.trace import Trace
from ..kernel import Job, Kernel, Launch, Schedule, walk_words
from ..layout import Layout
from .base import Definition, PlannedLaunch, common_macros
from .map import PER_JOB, Leaves, access, declare_arrays, frequencies

Totals: TypeAlias = Sequence[Value]

CHUNK = 8192
_LANES = 128
#: The elements that a CPU loads at a time: along a row or, where lanes run across rows, one of each.
_CPU_RUN = 256
#: The totals that it holds for all lanes of all those rows.
_HELD_ACROSS = 8192
_GPU_TEAMS = 8
_JOB_WORDS = 6

#: The element's place in its row.
POSITION = Value("variable", INT64, detail="position")


class Fold(NamedTuple):
    """How totals combine. Combining with the identity must change nothing."""

    identity: Totals
    combine: Callable[[Totals, Totals], Totals]


class Rows(NamedTuple):
    """One tensor's part in a launch: a layout for each stream, in which the last `axes` axes are reduced."""

    layouts: Sequence[Layout]
    axes: int


def split_axes(layout: Layout, axes: int) -> tuple[int, int]:
    """The number of rows, and their length."""
    kept = len(layout.shape) - axes
    return int(np.prod(layout.shape[:kept], dtype=object)), int(np.prod(layout.shape[kept:], dtype=object))


def keep(trace: Trace, totals: Totals) -> None:
    """Store each value in a new table of its own dtype."""
    for total in totals:
        trace.table(total.dtype).store(total)


def lanes_for(length: int) -> int:
    """The lanes past these would hold only the identity."""
    return min(_LANES, 1 << max(length - 1, 3).bit_length())


def count_chunks(length: int) -> int:
    return max(1, -(-length // CHUNK))


class Reduce(Definition):
    """One pass. `finish` stores its results in tables of the trace, which get one entry for each row and chunk.

    The settings of a launch are the axes to reduce. Its kernels' variant is the one whose lanes run across rows.
    """

    def __init__(
        self, trace: Trace, loaded: Totals, fold: Fold, finish: Callable[[Totals], None], *, whole_rows: bool
    ) -> None:
        self.loaded = loaded
        self.identity = fold.identity
        self.whole_rows = whole_rows
        self.left, self.right, self.total = (
            [Value("variable", value.dtype, detail=f"{name}.v{n}") for n, value in enumerate(fold.identity)]
            for name in ("left", "right", "total")
        )
        self.combined = fold.combine(self.left, self.right)
        finish(self.total)
        super().__init__(trace)

    def _roots(self) -> list[Value]:
        return [*self.loaded, *self.combined, *super()._roots()]

    def _new_kernel(self, strided: tuple[bool, ...], variant: bool) -> Kernel:
        return _ReduceKernel(self, strided, variant)

    def plan_one(
        self, layouts: Sequence[Layout], settings: tuple[int, ...], schedule: Schedule
    ) -> PlannedLaunch | None:
        inputs = [layouts[stream.index] for stream in self.streams]
        order = (*(axis for axis in range(len(inputs[0].shape)) if axis not in settings), *sorted(settings))
        return next(iter(self.plan([Rows([x.permuted(order) for x in inputs], len(settings))], schedule)), None)

    def plan(self, tensors: Sequence[Rows], schedule: Schedule) -> list[PlannedLaunch]:
        patterns: dict[tuple[tuple[bool, ...], bool], tuple[list[Job], list[int]]] = {}
        for position, (layouts, axes) in enumerate(tensors):
            rows, length = split_axes(layouts[0], axes)
            if rows == 0:
                continue
            kept = len(layouts[0].shape) - axes
            order = (*range(kept, kept + axes), *range(kept))
            turned = [layout.permuted(order) for layout in layouts]
            # Where rows lie side by side in memory, SIMD lanes and neighbouring work-items take neighbouring rows.
            at = next((at for at, layout in enumerate(layouts) if not layout.may_repeat_elements), 0)
            across = rows >= 4 and length > 1 and 0 < abs(turned[at].walk()[0][1]) < abs(layouts[at].walk()[0][1])
            # So do very short rows, which would leave most lanes idle.
            across |= schedule == "cpu" and rows >= 32 and 1 < length <= 4
            walked = turned if across and schedule == "cpu" else layouts
            chunk, chunks = (max(length, 1), 1) if self.whole_rows else (CHUNK, count_chunks(length))
            if schedule == "gpu":
                tasks, per_group = rows * chunks, _GPU_TEAMS
            elif across:
                per_group = min(_CPU_RUN, _HELD_ACROSS // lanes_for(length))
                tasks = -(-rows // per_group) * per_group * chunks
            else:
                tasks, per_group = rows * chunks, max(1, CHUNK // max(length, 32))
            strided = tuple([not layout.is_dense for layout in walked])
            walks = walk_words([layout for layout, flag in zip(walked, strided) if flag], _JOB_WORDS)
            jobs, members = patterns.setdefault((strided, across), ([], []))
            jobs.append(Job(-(-tasks // per_group), (rows, length, chunk, chunks, per_group, *walks), tuple(layouts)))
            members.append(position)
        return [
            PlannedLaunch(
                self.kernel(*key), Launch(jobs, len(self.trace.slots), sum(j.layouts[0].size for j in jobs) // 2), at
            )
            for key, (jobs, at) in patterns.items()
        ]


class _ReduceKernel(Kernel):
    def __init__(self, definition: Reduce, strided: tuple[bool, ...], across: bool) -> None:
        self._reduce = definition
        self._strided = strided
        self._across = across
        self._results = [value for _, value in definition.outputs]
        super().__init__(any(node.dtype == FLOAT64 for node in definition.nodes))

    def source(self, dialect: str, schedule: Schedule) -> str:
        reduce, printer = self._reduce, Printer(dialect)
        nodes = ordered(reduce.loaded)
        frequency = frequencies(nodes)
        varying = [node for node in nodes if frequency[node] != PER_JOB]
        stages = Stages(varying, reduce.loaded) if dialect == "c" else None
        fields = [(value_type(value.dtype), n) for n, value in enumerate(reduce.identity)]

        def totals(values: Totals) -> str:
            return "{" + ", ".join(map(printer.name, values)) + "}"

        holes = {
            "fields": [f"#define FIELDS(X, a, b) {' '.join(f'X({kind}, {n}, a, b)' for kind, n in fields)}"],
            "identity": [f"const totals result = {totals(reduce.identity)};"],
            "combine": [
                *printer.declare(ordered(reduce.combined)),
                f"const totals result = {totals(reduce.combined)};",
            ],
            "arrays": declare_arrays(reduce.trace.slots, self._strided),
            "per_job": printer.declare(node for node in nodes if frequency[node] == PER_JOB),
            "open": [access("READ", stream, flag) for stream, flag in zip(reduce.streams, self._strided)],
            "fetch": [f"FETCH_ROWS({stream.index})" for stream, flag in zip(reduce.streams, self._strided) if not flag],
            "early_loops": stages.early_loops(printer) if stages else [],
            "load": [
                *(stages.last_body(printer) if stages else printer.declare(varying)),
                f"const totals element = {totals(reduce.loaded)};",
            ],
            "finish": printer.declare(ordered(self._results))
            + [printer.store(f"a{s.index}[place]", stored_type(s.dtype), value) for s, value in reduce.outputs],
        }
        defines = {
            "ARRAYS": len(reduce.trace.slots),
            "WALKS": _JOB_WORDS,
            "LOAD_SIMD": "SIMD" if len(varying) <= 4 else "SHORT_SIMD",
            "HAS_POSITION": any(node is POSITION for node in nodes),
            "LANES": _CPU_RUN if schedule == "cpu" else 4,
            "HELD_ACROSS": _HELD_ACROSS,
            "ACROSS": self._across,
        }
        if schedule == "gpu":
            return printer.fill(("reduce.h", "reduce_gpu.c"), defines, holes, common_macros(self, schedule))
        files, moves = ("reduce.h", "turn.h", "reduce_cpu.c"), strided_moves(holes["open"])
        return printer.fill(files, defines, holes, common_macros(self, schedule), routines=moves)

    def evaluate(self, launch: Launch, addresses: Sequence[int], scalars: bytes) -> None:
        reduce = self._reduce
        load, finish = Evaluator(reduce.loaded), Evaluator(self._results)
        for number, job in enumerate(launch.jobs):
            rows, length, chunk, chunks = job.words[:4]
            leaves = Leaves(reduce.trace, job.layouts, addresses[number * launch.arrays :][: launch.arrays], scalars)
            outputs = [
                raw_array(leaves.addresses[slot.index], Layout.dense(slot.dtype, (rows * chunks,)))
                for slot, _ in reduce.outputs
            ]
            # Slabs of whole rows, or of whole chunks of one row, keep the temporaries small.
            width = max(1, 32 * CHUNK // max(min(length, chunk), 1))
            slabs = (
                [(row, min(width, rows - row), 0, length) for row in range(0, rows, width)]
                if chunks == 1
                else [
                    (row, 1, first, min(width * chunk, length - first))
                    for row in range(rows)
                    for first in range(0, length, width * chunk)
                ]
            )
            for row, count, first, size in slabs:
                leaves.span = slice(row * length + first, row * length + first + count * size)
                leaves.variables = {POSITION: np.tile(np.arange(first, first + size), count)}
                loaded = [np.broadcast_to(values, count * size).reshape(count, size) for values in load(leaves)]
                totals = self._fold(loaded, min(chunk, max(size, 1)))
                leaves.variables = dict(zip(reduce.total, totals))
                place = row * chunks + first // chunk
                for output, result in zip(outputs, finish(leaves)):
                    output[place : place + len(totals[0])] = result.astype(output.dtype)

    def _fold(self, loaded: list[Array], chunk: int) -> list[Array]:
        """The totals of each chunk of each row, combined in the skeleton's order."""
        reduce, evaluator = self._reduce, Evaluator(self._reduce.combined)

        def combine(left: list[Array], right: list[Array]) -> list[Array]:
            known = dict(zip([*reduce.left, *reduce.right], [*left, *right]))
            return evaluator(known.__getitem__)

        def padded(values: Array, multiple: int, identity: Any) -> Array:
            result = np.full((len(values), max(1, -(-values.shape[1] // multiple)) * multiple), identity)
            result[:, : values.shape[1]] = values
            return result

        lanes = lanes_for(chunk)
        blocks = []
        for values, identity in zip(loaded, reduce.identity):
            by_chunk = padded(padded(values, chunk, identity.detail).reshape(-1, chunk), lanes, identity.detail)
            blocks.append(by_chunk.reshape(len(by_chunk), -1, lanes))
        totals = [np.asarray(identity.detail) for identity in reduce.identity]
        for step in range(blocks[0].shape[1]):
            totals = combine(totals, [block[:, step] for block in blocks])
        for _ in range(2):
            totals = combine([t[:, 0::2] for t in totals], [t[:, 1::2] for t in totals])
        while (half := totals[0].shape[1] // 2) > 0:
            totals = combine([t[:, :half] for t in totals], [t[:, half:] for t in totals])
        return [total[:, 0] for total in totals]


class Reduction:
    """A whole reduction: one pass for short rows, and for long ones a pass to partial totals and a pass over those.

    `load` declares the inputs and gives one element's totals. `finish` declares the outputs, as tables, and stores
    them; it is also given the length of a row.
    """

    #: What it computes, for its gradient rule: a name, and the traced function of the elements, if there is one.
    meaning: tuple[str, Any] = "", None

    def __init__(
        self, load: Callable[[Trace], Totals], fold: Fold, finish: Callable[[Trace, Totals, Value], None]
    ) -> None:
        self.partial_dtypes = [value.dtype for value in fold.identity]

        def final_pass(source: Callable[[Trace], Totals]) -> Reduce:
            trace = Trace()
            loaded = source(trace)
            length = trace.scalar(INT64)
            return Reduce(trace, loaded, fold, lambda totals: finish(trace, totals, length), whole_rows=True)

        trace = Trace()
        #: Arrays: the inputs and the partial totals. Scalars: the inputs'.
        self.first = Reduce(trace, load(trace), fold, lambda totals: keep(trace, totals), whole_rows=False)
        #: Arrays: the partial totals and the outputs. Scalar: the length.
        self.second = final_pass(lambda trace: [trace.stream(dtype).load() for dtype in self.partial_dtypes])
        #: Arrays: the inputs and the outputs. Scalars: the inputs', and the length.
        self.only = final_pass(load)
