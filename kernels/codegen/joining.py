"""Joins the sources of several OpenCL kernels into one program, in which none sees another's names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..kernel import ENTRY

_MACRO = re.compile(r"^ *#define (\w+)", re.MULTILINE)
_FUNCTION = r"(?<!#define )(?:INLINE|OUTLINE) [\w *]*?(\w+)\(|^ROUTINE\(\w+, (\w+)"
_STRUCT = r"^(?:typedef struct .*)?\} (\w+);"
#: All that a source defines outside its functions, and may define differently from another. Macros make the last two.
_GLOBAL = re.compile(rf"{_FUNCTION}|{_STRUCT}|\b(multiply_6_by_2|vector)\b", re.MULTILINE)


def joined(sources: Sequence[str]) -> tuple[str, list[str]]:
    """The program, and the entry point of each kernel."""
    parts = []
    for number, source in enumerate(sources):
        macros = set(_MACRO.findall(source))
        names = sorted({ENTRY, *("".join(groups) for groups in _GLOBAL.findall(source))} - macros)
        parts += [*(f"#define {name} {name}_{number}" for name in names), source]
        parts += [f"#undef {name}" for name in (*names, *sorted(macros - {"__has_builtin"}))]
    return "\n".join(parts), [f"{ENTRY}_{number}" for number in range(len(sources))]
