"""Builds one graph out of copies of others, for fused kernels. No rule here changes a result's bits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..dtypes import BOOL, INT32, DType, arithmetic
from .evaluate import Evaluator, raw_dtype
from .graph import Value, bitcast, cast, is_zero, ordered

#: These take their value from the skeleton, so they cannot be worked out beforehand.
_LEAVES = frozenset({"load", "gather", "scalar", "setting", "variable", "block_max"})
_EXACT_ON_FLOATS = frozenset({"bitcast", "lt", "le", "eq", "ne"})


def _adds_zero(node: Value) -> bool:
    return node.op == "add" and node.is_float and is_zero(node.args[1])


class Rewriter:
    """Equal operations on equal operands become one node."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Value] = {}
        self._own: set[Value] = set()

    def __len__(self) -> int:
        return len(self._nodes)

    def copy(self, roots: Sequence[Value], leaves: Mapping[Value, Value]) -> list[Value]:
        """The roots, with `leaves` in place of some nodes that have no arguments."""
        copies = self.copy_all(ordered(roots, edges=lambda x: () if x in self._own else x.args), leaves)
        return [copies[root] for root in roots]

    def copy_all(self, nodes: Iterable[Value], leaves: Mapping[Value, Value]) -> dict[Value, Value]:
        """The same for nodes that are in order already."""
        copies = dict(leaves)
        for node in nodes:
            if node not in copies:
                copies[node] = node if node in self._own else self.like(node, [copies[arg] for arg in node.args])
        return copies

    def adopt(self, leaf: Value) -> Value:
        """Take a skeleton's own node as it is."""
        self._own.add(leaf)
        return leaf

    def like(self, node: Value, args: Sequence[Value]) -> Value:
        # A skeleton knows its variables by their identity.
        return self.adopt(node) if node.op == "variable" else self.make(node.op, node.dtype, args, node.detail)

    def make(self, op: str, dtype: DType, args: Sequence[Value] = (), detail: Any = None) -> Value:
        if op in ("add", "mul") and args[0].op == "const":
            args = args[::-1]
        if args and (simpler := self._simplified(op, dtype, args)) is not None:
            return simpler
        ids = sorted(map(id, args)) if op in ("add", "mul") else list(map(id, args))
        if op == "mul" and args[0] is args[1] and args[0].op == "sub" and dtype.kind == "f":
            # (a - b)**2 is (b - a)**2, so the distances between all pairs of points are worked out once.
            ids = [0, *sorted(map(id, args[0].args))]
        key = op, dtype, detail.tobytes() if op == "const" else detail, *ids
        if (node := self._nodes.get(key)) is None:
            self._own.add(node := self._nodes.setdefault(key, Value(op, dtype, tuple(args), detail)))
        return node

    def _simplified(self, op: str, dtype: DType, args: Sequence[Value]) -> Value | None:
        first = args[0]
        if op == "label" or (op == "cast" and first.dtype == dtype):
            return first
        if op == "select" and (first.op == "const" or args[1] is args[2]):
            return args[1] if first.op != "const" or first.detail else args[2]
        if op == "bitcast" and first.op == "bitcast":
            return first.args[0]
        if first.op == "cast" and first.args[0].dtype == BOOL and args[-1].op == "const":
            # A condition that has been stored and loaded again.
            if op == "and" and args[1].detail & 1:
                return first
            if op == "ne" and not args[1].detail:
                return first.args[0]
        if op == "add" and all(map(is_zero, args)):
            return first
        if op == "add" and dtype.kind == "f" and (_adds_zero(first) or _adds_zero(args[1])):
            # Adding zero only turns -0.0 into 0.0, which it is enough to do once, at the end of a sum.
            a, b = (x.args[0] if _adds_zero(x) else x for x in args)
            zero = (first if _adds_zero(first) else args[1]).args[1]
            return first if is_zero(b) else self.make(op, dtype, (self.make(op, dtype, (a, b)), zero))
        is_exact = op in _EXACT_ON_FLOATS or not (first.is_float or dtype.kind == "f")
        if is_exact and op not in _LEAVES and all(arg.op == "const" for arg in args):
            (number,) = Evaluator([Value(op, dtype, tuple(args))])(dict[Value, Any]().__getitem__)
            # The spelling of a constant does not keep a NaN's sign.
            return None if np.isnan(number) else self.make("const", dtype, detail=number[()])
        return None

    def reloaded(self, value: Value, stored: DType, loaded: DType) -> Value:
        """What a load of one dtype gives where `value` was stored as another of the same size."""
        raw, spare = raw_dtype(loaded), 32 - 8 * loaded.itemsize
        if value.dtype == raw == raw_dtype(stored):
            return value
        if spare <= 0:
            value = bitcast(cast(value, raw_dtype(stored)), arithmetic(raw))
        elif raw.kind == "i":
            value = (cast(value, INT32) << spare) >> spare
        else:
            value = cast(value, INT32) & (1 << 8 * raw.itemsize) - 1
        return self.copy([value], {})[0]
