"""Joins the definitions of several launches into one: maps, which may follow a product or lead to a reduction.

What one part stores, the next gets as it would have loaded it, so every rounding between them stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from ..dtypes import INT64, DType
from ..ir.graph import Value, ordered
from ..ir.rewrite import Rewriter
from ..ir.trace import Slot, Stream, Trace
from .base import Definition
from .contract import Contract
from .map import Map
from .reduce import Fold, Reduce, Totals


class Part(NamedTuple):
    definition: Definition
    #: For each of its slots, the number of an array.
    arrays: tuple[int, ...]


class Use(NamedTuple):
    """How the fused kernel uses one array."""

    dtype: DType
    #: A "uniform" array is a stream with one value for all elements, which is loaded once.
    kind: Literal["stream", "uniform", "table"]
    is_stored: bool


class Fused(NamedTuple):
    """It takes the scalars of all parts, one after another."""

    definition: Definition
    #: For each of its slots, the number of an array. One that only passes values between parts has none.
    arrays: tuple[int, ...]


def can_fuse(definition: object) -> bool:
    if isinstance(definition, Map):
        trace = definition.trace
        has_blocks = trace.peaks or any(not isinstance(slot, Stream) for slot, _ in definition.outputs)
        return not (has_blocks or trace.settings or trace.skip is not None)
    return isinstance(definition, Contract | Reduce)


class _Builder:
    def __init__(self, trace: Trace, uses: Sequence[Use], first: Sequence[int] = ()) -> None:
        """The arrays in `first` have their slots already."""
        self._trace, self._uses, self._rewriter = trace, uses, Rewriter()
        self.slots: dict[int, Slot] = dict(zip(first, trace.slots))
        #: What each array holds so far, and the dtype that it was stored as.
        self._values: dict[int, tuple[Value, DType]] = {}

    def slot(self, array: int) -> Slot:
        if array not in self.slots:
            dtype, kind, _ = self._uses[array]
            self.slots[array] = (self._trace.stream if kind == "stream" else self._trace.table)(dtype)
        return self.slots[array]

    def _load(self, array: int, dtype: DType, *index: Value) -> Value:
        make = self._rewriter.make
        if array in self._values:
            return self._rewriter.reloaded(*self._values[array], dtype)
        slot = self.slot(array)
        if isinstance(slot, Stream):
            raw = self._rewriter.adopt(slot.raw)
        else:
            raw = make("gather", slot.raw_type, index or [make("const", INT64, detail=INT64.type(0))], slot)
        return raw if slot.dtype == dtype else self._rewriter.reloaded(raw, slot.dtype, dtype)

    def leaves_of(self, part: Part) -> dict[Value, Value]:
        """Declares the part's scalars."""
        own, trace = part.definition.trace, self._trace
        self._first_scalar = len(trace.scalars)
        trace.scalars += own.scalars
        return {own.start: trace.start, own.lane: trace.lane}

    def copy(self, part: Part, roots: Sequence[Value], leaves: dict[Value, Value]) -> list[Value]:
        copies = dict(leaves)
        for node in ordered(roots):
            if node.op in ("load", "gather"):
                index = [copies[arg] for arg in node.args]
                copies[node] = self._load(part.arrays[node.detail.index], node.detail.dtype, *index)
            elif node.op == "scalar":
                copies[node] = self._rewriter.make("scalar", INT64, detail=self._first_scalar + node.detail)
            elif node not in copies:
                copies[node] = self._rewriter.like(node, [copies[arg] for arg in node.args])
        return [copies[root] for root in roots]

    def add(self, part: Part, leaves: dict[Value, Value]) -> None:
        outputs = part.definition.outputs
        for (slot, _), value in zip(outputs, self.copy(part, [value for _, value in outputs], leaves)):
            self._values[part.arrays[slot.index]] = value, slot.dtype

    def store(self) -> None:
        for array, (value, stored) in self._values.items():
            if (use := self._uses[array]).is_stored:
                is_as_it_is = stored == use.dtype or stored.itemsize < 4
                self.slot(array).store_raw(value if is_as_it_is else self._rewriter.reloaded(value, stored, use.dtype))


@lru_cache(maxsize=2048)
def fuse(parts: tuple[Part, ...], uses: tuple[Use, ...]) -> Fused:
    """Equal parts that are wired alike share one definition, and so its compiled kernels."""
    head = next((part for part in parts if not isinstance(part.definition, Map)), parts[0])
    own, builders = head.definition, []

    def add_all(trace: Trace, chosen: Sequence[Part], leaves: dict[Value, Value], first: Sequence[int]) -> _Builder:
        builders.append(builder := _Builder(trace, uses, first))
        for part in chosen:
            builder.add(part, builder.leaves_of(part) | leaves)
        return builder

    definition: Definition
    if isinstance(own, Contract):
        a, b = (factor.dtype for factor in own.factors)
        definition = Contract(
            a, b, own.compute, lambda trace, total: add_all(trace, parts, {own.sum: total}, head.arrays[:2]).store()
        )
    elif isinstance(own, Reduce):
        definition = _ending_in(head, own, trace := Trace(), add_all(trace, parts[:-1], {}, ()))
    else:
        add_all(trace := Trace(), parts, {}, ()).store()
        definition = Map(trace)
    return Fused(definition, tuple(builders[0].slots))


def _ending_in(part: Part, reduce: Reduce, trace: Trace, builder: _Builder) -> Reduce:
    loaded = builder.copy(part, reduce.loaded, leaves := builder.leaves_of(part))
    for stream in () if any(isinstance(slot, Stream) for slot in trace.slots) else reduce.streams[:1]:
        # Only a stream tells the shape, so there has to be one even if nothing is loaded.
        builder.slot(part.arrays[stream.index])

    def combine(left: Totals, right: Totals) -> Totals:
        return Rewriter().copy(reduce.combined, dict(zip([*reduce.left, *reduce.right], [*left, *right])))

    def finish(totals: Totals) -> None:
        values = builder.copy(part, [value for _, value in reduce.outputs], leaves | dict(zip(reduce.total, totals)))
        for (slot, _), value in zip(reduce.outputs, values):
            builder.slot(part.arrays[slot.index]).store_raw(value)

    return Reduce(trace, loaded, Fold(reduce.identity, combine), finish, whole_rows=reduce.whole_rows)
