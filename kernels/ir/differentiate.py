"""Reverse-mode differentiation of a traced graph. The gradients are graphs too, so they can be differentiated again.

`exp` and its kin expand into bit tricks, on which the textbook rules give nonsense. So each states its own rule with
`@derivative`, and is not looked into.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from typing import Any

from .graph import Function, Origin, TraceError, Value, cast, ordered, unify, where

#: Takes the gradient of the result, the result and the operands. Gives each operand's gradient, or None for none.
Rule = Callable[..., Any]


def derivative(rule: Rule) -> Callable[[Function], Function]:
    """Declares the gradient rule of a function of traced values."""

    def declare(function: Function) -> Function:
        @wraps(function)
        def traced(*operands: Any) -> Value:
            result = function(*operands)
            if result.is_float and not any(result is operand for operand in operands):
                result.origin = Origin(rule, tuple(cast(value, result.dtype) for value in unify(*operands)))
            return result

        return traced  # type: ignore[return-value]

    return declare


def flat(_: Value, __: Value, *operands: Value) -> tuple[None, ...]:
    """The rule of a step function, such as `floor`."""
    return (None,) * len(operands)


def passing(g: Value, _: Value, __: Value) -> Value:
    """The rule of a change of dtype."""
    return g


def _unless_zero(g: Value, product: Value) -> Value:
    """Zero where no gradient comes in, even against an infinite slope, so that `where` can guard a `log`.

    To a second derivative this is just the product, whose slope in `g` does not vanish where `g` does.
    """
    result = where(g == 0, 0, product)
    result.origin = Origin(passing, (product,))
    return result


_LINEAR: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "neg": lambda g, y, x: -g,
    "select": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "abs": lambda g, y, x: where(x > 0, g, where(x < 0, -g, where(x == 0, 0, x))),
    "cast": passing,
    "label": passing,
}
_CURVED: dict[str, Rule] = {
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (share := g / b, -share * y),
    "sqrt": lambda g, y, x: g / (2 * y),
}


def _operands(node: Value) -> Sequence[Value]:
    return node.args if node.origin is None else node.origin.operands


def gradients(seeds: Sequence[tuple[Value, Value]], leaves: Sequence[Value]) -> list[Value | None]:
    """From results, each with its gradient, to the gradient of each leaf, or None where none arrives."""
    ends, totals = set(leaves), dict[Value, Value]()
    nodes = ordered([result for result, _ in seeds], edges=lambda node: () if node in ends else _operands(node))
    varying = set(ends)
    for node in nodes:
        if not varying.isdisjoint(_operands(node)):
            varying.add(node)

    def add(node: Value, g: Value) -> None:
        if node.is_float and node in varying:
            totals[node] = totals[node] + cast(g, node.dtype) if node in totals else cast(g, node.dtype)

    for result, g in seeds:
        add(result, g)
    for node in reversed(nodes):
        if node in totals and node not in ends:
            rule = node.origin.rule if node.origin else _LINEAR.get(node.op) or _CURVED.get(node.op)
            if rule is None:
                raise TraceError(f"a kernel's {node.op} has no gradient rule; declare its function with @derivative")
            shares = rule(g := totals[node], node, *_operands(node))
            for operand, share in zip(_operands(node), [shares] if isinstance(shares, Value) else shares, strict=True):
                if share is not None:
                    add(operand, share if share is g or rule in _LINEAR.values() else _unless_zero(g, share))
    return [totals.get(leaf) for leaf in leaves]


def nodes_down_to(roots: Sequence[Value], ends: Collection[Value]) -> list[Value]:
    """All that the roots and their rules need, each after its operands."""
    return ordered(roots, edges=lambda node: () if node in ends else (*node.args, *_operands(node)))


def substituted(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """A copy of the graph, with other values in place of some nodes."""
    copies = dict(replacements)
    for node in nodes_down_to(roots, replacements):
        if node not in copies:
            copy = copies[node] = Value(node.op, node.dtype, tuple(copies[arg] for arg in node.args), node.detail)
            copy.origin = node.origin and Origin(node.origin.rule, tuple(copies[x] for x in node.origin.operands))
    return [copies[root] for root in roots]
