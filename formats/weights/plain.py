"""Plain data as strict JSON, with tags for what JSON lacks: `{"$float": "nan"}` and `{"$tensor": name}`."""

from __future__ import annotations

import json
import math
import numbers
import re
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from ...matrix.io.names import shown
from ..io.refusal import Refusal
from .tensor import Tensor

MAX_DEPTH = 64
# Room for the objects in which a format wraps the data.
_MAX_JSON_DEPTH = MAX_DEPTH + 8
# The closing quote is optional so that an unfinished string is scanned once, not from every quote in it.
_NOT_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^][{}"]+', re.DOTALL)

Path = tuple[str | int, ...]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise Refusal(f"got the key {shown(key)} twice in one object, expected each key once")
        result[key] = value
    return result


def parse(text: str | bytes, what: str, parse_int: Callable[[str], Any] | None = None) -> dict[str, Any]:
    """A JSON object. Depth is checked first, since the parser recurses on the C stack."""
    try:
        text = text if isinstance(text, str) else text.decode()
        steps = (1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
        if any(depth > _MAX_JSON_DEPTH for depth in accumulate(steps)):
            raise Refusal(f"{what} is nested too deeply, expected at most {_MAX_JSON_DEPTH} levels")
        value = json.loads(text, object_pairs_hook=_without_repeats, parse_int=parse_int)
    except Refusal:
        raise
    except json.JSONDecodeError as error:
        content = error.doc.rstrip()
        may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(content) or not content.endswith("}")
        raise Refusal(f"{what} is {'truncated or ' * may_be_cut}not valid JSON: {error}") from None
    except ValueError as error:
        raise Refusal(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{what} is {shown(value)}, expected a JSON object")
    return value


def dump(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _place(path: Path) -> str:
    return f"{path[0]}" + "".join(f"[{shown(key)}]" for key in path[1:8]) + "..." * (len(path) > 8)


def simplified(value: Any, path: Path, convert: Callable[[Any, str], Any] | None = None) -> Any:
    """A user's data in Python's own types. `convert` is given each array and its place."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"{_place(path)}: got data nested more than {MAX_DEPTH} deep, or that contains itself")
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{_place(path)}: got the key {shown(wrong[0])}, expected only strings as keys")
        return {key: simplified(item, (*path, key), convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [simplified(item, (*path, number), convert) for number, item in enumerate(value)]
    if convert is not None and hasattr(value, "shape") and not isinstance(value, np.generic):
        return convert(value, _place(path))
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(
        f"{_place(path)}: got {type(value).__name__}, expected None, a bool, a number, a string, a list or a dict"
    )


def tagged(value: Any, store: Callable[[Tensor, Path], str], path: Path = ()) -> Any:
    """Simplified data for `dump`. `store` takes each tensor and gives its name."""
    if isinstance(value, Tensor):
        return {"$tensor": store(value, path)}
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: tagged(item, store, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [tagged(item, store, (*path, number)) for number, item in enumerate(value)]
    return {"$float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def untagged(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Each tensor is taken out of `tensors`, so that a small file cannot convert into a huge one."""
    if isinstance(value, list):
        return [untagged(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") and not key.startswith("$$") for key in value):
        return {key.removeprefix("$"): untagged(item, tensors) for key, item in value.items()}
    if len(value) == 1 and value.get("$float") in ("nan", "inf", "-inf"):
        return float(value["$float"])
    if len(value) == 1 and isinstance(name := value.get("$tensor"), str) and name in tensors:
        return tensors.pop(name)
    raise Refusal(f"got the tag {shown(value)}, expected $float, or $tensor with the name of an unused tensor")


def metadata_and_sections(record: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """From the record that a checkpoint or an archive keeps of them."""
    metadata, sections = untagged(record.get("metadata", {}), {}), untagged(record.get("sections", {}), tensors)
    for name, value in (("metadata", metadata), ("sections", sections)):
        if not isinstance(value, dict):
            raise Refusal(f"its {name}: got {shown(value)}, expected an object")
    return metadata, sections
