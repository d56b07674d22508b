"""Joins the sources of several kernels into one program, in which none sees another's names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..kernel import ENTRY

_MACRO = re.compile(r"^ *#define (\w+)", re.MULTILINE)
_FUNCTION = r"(?<!#define )(?:INLINE|OUTLINE) [\w *]*?(\w+)\(|^ROUTINE\(\w+, (\w+)"
_STRUCT = r"^(?:typedef struct .*)?\} (\w+);"
_POINTER = r"\(\*(tercet_\w+)\)"
_BY_MACROS = r"\b(multiply_6_by_2|vector|flagxW)\b|VECTOR\((\w+), (xW)"
#: All that a source defines outside its functions, and may define differently from another.
_GLOBAL = re.compile(rf"{_FUNCTION}|{_STRUCT}|{_POINTER}|{_BY_MACROS}", re.MULTILINE)
_BITCAST = re.compile(r"^BITCAST\((\w+),", re.MULTILINE)
#: A source only defines these where the compiler has not.
_COMPILERS_OWN = {"__has_builtin", "VECTOR_BYTES"}


def joined(sources: Mapping[str, str]) -> str:
    """Each source comes under a suffix, which its names are given, that of its entry point among them."""
    parts = []
    for suffix, source in sources.items():
        macros = set(_MACRO.findall(source))
        found = [*map("".join, _GLOBAL.findall(source)), *(f"as_{kind}" for kind in _BITCAST.findall(source))]
        if both := macros.intersection(found):
            # A function for one processor and a macro for another cannot be renamed by a macro.
            source = re.sub(rf"\b({'|'.join(sorted(both))})\b", rf"\g<1>{suffix}", source)
        names, macros = sorted({ENTRY, *found} - macros), {name + suffix * (name in both) for name in macros}
        parts += [*(f"#define {name} {name}{suffix}" for name in names), source]
        parts += [f"#undef {name}" for name in (*names, *sorted(macros - _COMPILERS_OWN))]
    return "\n".join(parts)
