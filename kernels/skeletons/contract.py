"""The contract skeleton: matrix products over strided operands, with a traced epilogue.

Each result is one chain of fused multiply-adds from zero, in the order of k. Rows and k may each span several axes
with any strides, so a window view of an image makes a convolution an ordinary product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..codegen.dialects import stored_type, value_type
from ..codegen.render import Printer, c_files
from ..dtypes import FLOAT64, Array, DType, arithmetic
from ..ir.convert import widen
from ..ir.evaluate import Evaluator, raw_array, raw_dtype
from ..ir.graph import Value, cast, ordered
from ..ir.trace import Slot, Stream, Trace
from ..kernel import Job, Kernel, Launch, Schedule, walk_words
from ..layout import Layout
from . import tiles
from .base import READS, Definition, PlannedLaunch, common_macros
from .map import PER_JOB, Leaves, access, frequencies

_JOB_WORDS = 12
_PART_DEPTH = 1024
_MAX_PARTIALS = 1 << 22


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
    several parts the streams have a matrix for each. The kernels' variant packs A on a CPU, and takes large tiles on
    a GPU.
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
        matrices, given = streams[0].batch.size, tuple(part for factor in (a, b, *streams) for part in factor)
        if schedule == "gpu":
            variant = self.compute.itemsize == 4 and min(rows, columns) > 64 and matrices * rows * columns >= 1 << 21
            height = width = 128 if variant else 64
            options = _quad_axis(a.outer, a.inner), _quad_axis(b.inner, b.outer), 0
        else:
            # So few columns would leave most lanes idle.
            is_turned = columns <= 4 and rows >= 4 * columns and a.batch.dtype == b.batch.dtype
            if is_turned:
                b, a, *streams = (Factor(x.batch, x.inner, x.outer) for x in (a, b, *streams))
                rows, columns = columns, rows
            height, width, packs, pass_depth = tiles.cpu_tile(a[1:], b[1:], matrices, part_depth, self.compute)
            variant, options = bool(packs & 1), (is_turned, packs, pass_depth)
        groups = matrices * -(-rows // height) * -(-columns // width)
        words = (batches, rows, columns, depth, part_depth, height, width, matrices, *options)
        walked = [part for factor in (a, b, *streams) for part in factor]
        job = Job(groups, (*words, *walk_words(walked, _JOB_WORDS)), given)
        work = matrices * (rows * columns * (part_depth + 8) // 12 + (rows + columns) * part_depth // 4)
        launch = Launch([job], len(self.trace.slots), work, part_depth)
        return PlannedLaunch(self.kernel(tuple(not s.inner.is_dense for s in streams), variant), launch, [0])


def _quad_axis(other: Layout, depth: Layout) -> int:
    """Bit 0: work-items should go along k, which lies closer in memory. Bit 1: four in that direction are adjacent."""
    along_k = depth.size > 1 and (other.size == 1 or abs(depth.walk()[0][1]) <= abs(other.walk()[0][1]))
    (length, stride), *rest = (depth if along_k else other).walk()
    return along_k + 2 * (stride == 1 and (not rest or length % 4 == 0))


class _ContractKernel(Kernel):
    def __init__(self, definition: Contract, strided: tuple[bool, ...], variant: bool) -> None:
        self._contract = definition
        self._strided = strided
        self._variant = variant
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
        a, b = (factor.dtype for factor in contract.factors)
        common = common_macros(self, schedule) | {
            "WALKS": _JOB_WORDS,
            "TYPE_A": stored_type(a),
            "TYPE_B": stored_type(b),
            # Integers are unsigned here, so that they wrap.
            "SUM": value_type(contract.compute).replace("i", "u"),
            "SUM_BYTES": size,
            "SUM_IS_FLOAT": is_float,
            "FMA(a, b, c)": printer.fma(contract.compute) if is_float else "((a) * (b) + (c))",
        }
        defines = {"ARRAYS": len(contract.trace.slots), "LANES": "MAX_COLUMNS" if schedule == "cpu" else 4}
        if schedule == "gpu":
            return printer.fill(["contract_gpu.c"], defines | {"LARGE": self._variant}, holes, common, ["contract.h"])
        # In C one source serves with A packed and without.
        may_stay = a == contract.compute and not (self._variant and dialect == "opencl")
        common |= {"A_MAY_STAY": may_stay, "B_IS_SUM": b == contract.compute, **tiles.LIMITS}
        routine = c_files("vector.h", "turn.h", "strips.c")
        return printer.fill(["contract_cpu.c"], defines, holes, common, ["contract.h", "strips.h"], [routine])

    def evaluate(self, launch: Launch, addresses: Sequence[int], scalars: bytes) -> None:
        contract, (job,) = self._contract, launch.jobs
        (batches, rows, depth, _, _, columns), part_depth = (part.size for part in job.layouts[:6]), job.words[4]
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
