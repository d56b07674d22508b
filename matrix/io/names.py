"""Arrays by name, as models, optimizers and files hold them, and errors that list names."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_LISTED = 20
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxtuple = 200, 2, 8, 8

#: A `repr` that is cut short, for what a user or a file has supplied.
shown = _BRIEF.repr


def listed(items: Iterable[Any], show: Callable[[Any], str] = shown, most: int = _LISTED) -> str:
    texts = list(map(show, items))
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "none") + more


def mismatched_names(expected: Iterable[str], given: Mapping[str, Any]) -> str:
    names = dict.fromkeys(expected)
    missing, unexpected = (n for n in names if n not in given), (n for n in given if n not in names)
    return f"missing: {listed(missing)}; unexpected: {listed(unexpected)}"


def misfit(expected: Mapping[str, str], given: Mapping[str, str]) -> str | None:
    """How two sets of arrays differ, if they do. Each array is given as a description, such as "shape (2, 3)"."""
    if expected == given:
        return None
    wrong = [f"{shown(n)} (got {x}, expected {expected[n]})" for n, x in given.items() if expected.get(n, x) != x]
    return f"{mismatched_names(expected, given)}; mismatched: {listed(wrong, str)}"


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def check_collection(arrays: Any, argument: str, or_else: str = "") -> None:
    if is_array(arrays) or isinstance(arrays, str | bytes | set | frozenset) or not isinstance(arrays, Iterable):
        raise TypeError(
            f"{argument}: got {type(arrays).__name__}, expected a list of arrays or a dict of them by name{or_else}"
        )


def by_name(arrays: Any, argument: str, first: int = 0, or_else: str = "") -> dict[str, Any]:
    """From a dict, pairs or a list. An item with no name is named by its position, counted from `first`."""
    check_collection(arrays, argument, or_else)
    found = {}
    for position, item in enumerate(arrays.items() if isinstance(arrays, Mapping) else arrays, first):
        is_pair = isinstance(item, tuple) and len(item) == 2 and not is_array(item[0])
        name, array = item if is_pair else (str(position), item)
        if not isinstance(name, str):
            raise TypeError(f"{argument}: got the name {shown(name)}, expected a string")
        if name in found:
            raise ValueError(f"{argument}: got the name {shown(name)} twice, expected each name once")
        found[name] = array
    return found
