"""The contract skeleton: matrix products over strided operands, with a traced epilogue.

Each result is one chain of fused multiply-adds from zero, in the order of k. Rows and k may each span several axes
with any strides, so a window view of an image makes a convolution an ordinary product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..codegen.dialects import stored_type, value_type
from ..codegen.render import Printer
from ..dtypes import FLOAT32, FLOAT64, Array, DType, arithmetic
from ..ir.convert import widen
from ..ir.evaluate import Evaluator, raw_array, raw_dtype
from ..ir.graph import Value, cast, ordered
from ..ir.trace import Slot, Stream, Trace
from ..kernel import GROUP_SIZE, Job, Kernel, Launch, Schedule, walk_words
from ..layout import Layout
from .base import READS, Definition, PlannedLaunch
from .map import PER_JOB, Leaves, access, frequencies

_JOB_WORDS = 11
_PART_DEPTH = 1024
_MAX_PARTIALS = 1 << 22
_CPU_ROWS, _CPU_COLUMN_BYTES = 528, 512
_CPU_TASK_PRODUCTS = 1 << 18


class Factor(NamedTuple):
    """Axes in three groups. For A: batch, rows, k. For B: batch, k, columns. Else: batch, rows, columns."""

    batch: Layout
    outer: Layout
    inner: Layout

    @classmethod
    def of(cls, layout: Layout, outer: int = 1, inner: int = 1) -> Factor:
        """From a layout whose last axes are the outer and then the inner ones."""
        rank = len(layout.shape)
        edges = (0, rank - outer - inner, rank - inner, rank)
        return cls(*(layout.permuted(range(start, stop)) for start, stop in zip(edges, edges[1:])))  # noqa: RUF007

    @property
    def whole(self) -> Layout:
        return Layout(self.batch.dtype, sum((part.shape for part in self), ()), sum((p.strides for p in self), ()))


def split_depth(results: int, depth: int) -> tuple[int, int]:
    """Into how many parts k is cut, and their depth. It decides the order of the sum, so it goes by shape alone."""
    parts = min(depth // _PART_DEPTH, _MAX_PARTIALS // max(results, 1)) if depth >= 2 * _PART_DEPTH else 1
    if parts < 2:
        return 1, depth
    part_depth = -(-depth // (16 * parts)) * 16
    return -(-depth // part_depth), part_depth


class Contract(Definition):
    """Arrays: A, B, and the streams that `epilogue(trace, sum)` declares, of shape (matrices, rows, columns).

    The settings of a launch are how many of A's axes are rows, how many are k, and the depth of each part of k. With
    several parts the streams have a matrix for each. The kernels' heavy variant packs A on a CPU, and takes large tiles
    on a GPU.
    """

    def __init__(self, a: DType, b: DType, compute: DType, epilogue: Callable[[Trace, Value], None]) -> None:
        trace = Trace()
        self.factors = [trace.table(a), trace.table(b)]
        self.compute = compute
        self.raw = [Value("variable", arithmetic(raw_dtype(dtype)), detail="raw") for dtype in (a, b)]
        self.widened = [cast(widen(raw, dtype), compute) for raw, dtype in zip(self.raw, (a, b))]
        self.sum = Value("variable", compute, detail="sums[lane]")
        epilogue(trace, self.sum)
        super().__init__(trace)

    def _special_access(self) -> dict[Slot, int]:
        return dict.fromkeys(self.factors, READS)

    def _new_kernel(self, strided: tuple[bool, ...], variant: bool) -> Kernel:
        return _ContractKernel(self, strided, variant)

    def plan_one(self, layouts: Sequence[Layout], settings: tuple[int, ...], schedule: Schedule) -> PlannedLaunch:
        row_axes, k_axes, part_depth = settings
        a, b = Factor.of(layouts[0], row_axes, k_axes), Factor.of(layouts[1], k_axes)
        streams = [Factor.of(layout) for layout in layouts[2:]]
        batches, rows, depth, columns = a.batch.size, a.outer.size, a.inner.size, b.inner.size
        matrices = streams[0].batch.size
        if schedule == "gpu":
            is_heavy = self.compute.itemsize == 4 and min(rows, columns) > 64 and matrices * rows * columns >= 1 << 21
            height = width = 128 if is_heavy else 64
        else:
            height, width = self._cpu_tile(matrices, rows, part_depth, columns)
            # Strides of a large power of two would crowd one cache set.
            is_crowded = a.inner.walk()[0][1] * self.compute.itemsize % 1024 == 0 and columns > 32
            is_heavy = is_crowded or a.batch.dtype != self.compute
        groups = matrices * -(-rows // height) * -(-columns // width)
        words = (batches, rows, columns, depth, part_depth, height, width, matrices)
        quads = _quad_axis(a.outer, a.inner), _quad_axis(b.inner, b.outer)
        walked = tuple(part for factor in (a, b, *streams) for part in factor)
        job = Job(groups, (*words, *quads, *walk_words(walked, _JOB_WORDS)), walked)
        launch = Launch([job], len(self.trace.slots), matrices * rows * columns * (part_depth + 8) // 12, part_depth)
        return PlannedLaunch(self.kernel(tuple(not s.inner.is_dense for s in streams), is_heavy), launch, [0])

    def _cpu_tile(self, matrices: int, rows: int, depth: int, columns: int) -> tuple[int, int]:
        """As large as the caches allow, then cut until there are tasks enough to share."""
        panel = 64 // self.compute.itemsize
        panels, strips = -(-columns // panel), -(-rows // 6)
        down, across = -(-rows // _CPU_ROWS), -(-panels * 64 // _CPU_COLUMN_BYTES)
        wanted = min(matrices * rows * depth * columns // _CPU_TASK_PRODUCTS, 16)
        while matrices * down * across < wanted:
            if across < panels and (rows // down < 128 or columns // across > 64):
                across = min(2 * across, panels)
            elif rows // down >= 96:
                down *= 2
            else:
                break
        return 6 * -(-strips // down), panel * -(-panels // across)


def _quad_axis(other: Layout, depth: Layout) -> int:
    """Bit 0: work-items should go along k, which lies closer in memory. Bit 1: four in that direction are adjacent."""
    along_k = depth.size > 1 and (other.size == 1 or abs(depth.walk()[0][1]) <= abs(other.walk()[0][1]))
    (length, stride), *rest = (depth if along_k else other).walk()
    return along_k + 2 * (stride == 1 and (not rest or length % 4 == 0))


class _ContractKernel(Kernel):
    def __init__(self, definition: Contract, strided: tuple[bool, ...], is_heavy: bool) -> None:
        self._contract = definition
        self._strided = strided
        self._is_heavy = is_heavy
        self._nodes = definition.nodes
        super().__init__(any(node.dtype == FLOAT64 for node in [*self._nodes, *ordered(definition.widened)]))

    def source(self, dialect: str, schedule: Schedule) -> str:
        contract, printer = self._contract, Printer(dialect)
        frequency, used = frequencies(self._nodes), set(self._nodes)
        streams = list(zip(contract.streams, self._strided))
        holes = {
            f"widen_{name}": [*printer.declare(ordered([value])), f"return {printer.name(value)};"]
            for name, value in zip("ab", contract.widened)
        }
        holes |= {
            "per_job": [f"ENTER_STREAM({stored_type(s.dtype)}, {s.index})" for s in contract.streams]
            + printer.declare(node for node in self._nodes if frequency[node] == PER_JOB),
            "per_row": [f"ENTER_ROW({stored_type(s.dtype)}, {s.index})" for s in contract.streams],
            "open": [access("READ" if stream.raw in used else "OPEN", stream, flag) for stream, flag in streams],
            "epilogue": printer.declare(node for node in self._nodes if frequency[node] != PER_JOB)
            + [printer.store(f"a{s.index}[lane]", stored_type(s.dtype), value) for s, value in contract.outputs],
            "close": [access("WRITE", stream, flag) for stream, flag in streams if stream.stored is not None],
        }
        is_float, size = contract.compute.kind == "f", contract.compute.itemsize
        defines = {
            "FLOAT64": self.needs_float64,
            "GROUP": GROUP_SIZE[schedule],
            "ARRAYS": len(contract.trace.slots),
            "WALKS": _JOB_WORDS,
            "LANES": _CPU_COLUMN_BYTES // size if schedule == "cpu" else 4,
            "HEAVY": self._is_heavy,
            "TYPE_A": stored_type(contract.factors[0].dtype),
            "TYPE_B": stored_type(contract.factors[1].dtype),
            # Integers are unsigned here, so that they wrap.
            "SUM": value_type(contract.compute).replace("i", "u"),
            "SUM_BYTES": size,
            "B_IS_FLOAT32": contract.factors[1].dtype == contract.compute == FLOAT32,
            "SUM_IS_FLOAT": is_float,
            "MAX_ROWS": _CPU_ROWS,
            "FMA(a, b, c)": printer.fma(contract.compute) if is_float else "((a) * (b) + (c))",
        }
        files = ("contract.h", "vector.h", "contract_cpu.c") if schedule == "cpu" else ("contract.h", "contract_gpu.c")
        return printer.fill(files, defines, holes)

    def evaluate(self, launch: Launch, addresses: Sequence[int], scalars: bytes) -> None:
        contract, (job,) = self._contract, launch.jobs
        batches, rows, columns, depth, part_depth = job.words[:5]
        layouts = [Factor(*job.layouts[start : start + 3]).whole for start in range(0, len(job.layouts), 3)]

        def factor(which: int, shape: tuple[int, ...]) -> Array:
            raw = raw_array(addresses[which], layouts[which]).reshape(shape)
            return np.asarray(Evaluator([contract.widened[which]])(lambda _: raw)[0])

        a, b = factor(0, (batches, rows, depth)), factor(1, (batches, depth, columns))
        # NumPy takes another route for a matrix and its own transpose, so the bits would depend on where they lie.
        b = b.copy("K") if np.may_share_memory(a, b) else b
        parts = [slice(first, first + part_depth) for first in range(0, max(depth, 1), max(part_depth, 1))]
        with np.errstate(all="ignore"):
            sums = np.concatenate([(a[:, :, part] @ b[:, part]).reshape(-1) for part in parts])
        leaves = Leaves(contract.trace, layouts[2:], addresses, scalars)
        leaves.span, leaves.variables = slice(0, sums.size), {contract.sum: sums}
        for (slot, _), result in zip(contract.outputs, Evaluator([value for _, value in contract.outputs])(leaves)):
            assert isinstance(slot, Stream)
            leaves.streams[slot][:] = result.astype(leaves.dtypes[slot])
