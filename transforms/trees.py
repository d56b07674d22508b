"""Nested lists, tuples and dicts. Anything else is a leaf."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

MAX_DEPTH = 100
_BRANCHES = list, tuple, dict


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"got lists, tuples and dicts nested more than {MAX_DEPTH} deep, or one that holds itself")


def _items(tree: Any, depth: int) -> list[tuple[Any, Any]] | None:
    check_depth(depth)
    return (
        list(tree.items()) if isinstance(tree, dict) else [*enumerate(tree)] if isinstance(tree, list | tuple) else None
    )


def named_leaves(tree: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the expression that reaches it from `name`."""
    if (items := _items(tree, depth)) is None:
        yield name, tree
    for key, item in items or ():
        yield from named_leaves(item, f"{name}[{key!r}]", depth + 1)


def leaves(tree: Any, depth: int = 0) -> list[Any]:
    if not isinstance(tree, _BRANCHES):
        return [tree]
    check_depth(depth)
    found: list[Any] = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(item, depth + 1) if isinstance(item, _BRANCHES) else (item,)
    return found


def mapped(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """A tree of the same types with a function applied to each leaf. Where that changes nothing, it is not rebuilt."""
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    check_depth(depth)
    old = tree.values() if isinstance(tree, dict) else tree
    new = [mapped(function, item, depth + 1) for item in old]
    if all(map(is_, new, old)):
        return tree
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        twin.update(zip(tree, new))
        return twin
    return getattr(tree, "_make", type(tree))(new)


def refilled(tree: Any, values: list[Any]) -> Any:
    """The tree with these leaves, in order."""
    remaining = iter(values)
    return mapped(lambda _: next(remaining), tree)


def matching(tree: Any, like: Any, name: str) -> list[tuple[str, Any]]:
    """The named leaves of `tree`, in the order of those of `like`. Where that has a leaf, `tree` may have a list."""
    if (items := _items(like, 0)) is None:
        return [(name, tree)]
    keys = [key for key, _ in items]
    if (
        isinstance(tree, dict) != isinstance(like, dict)
        or {key for key, _ in _items(tree, 0) or [(None, 0)]} - {*keys}
        or len(tree) != len(keys)
    ):
        expected = f"a dict with the keys {keys}" if isinstance(like, dict) else f"a list or tuple of {len(keys)}"
        raise ValueError(f"{name}: got {type(tree).__name__}, expected {expected}")
    return [pair for key, item in items for pair in matching(tree[key], item, f"{name}[{key!r}]")]
