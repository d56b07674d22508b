"""Splits a kernel's source, so that what many kernels have in common is compiled once."""

from __future__ import annotations

import re

from ....kernels.codegen.render import BEGIN_ROUTINE, END_ROUTINE

#: The name under which a library gives its routine.
SYMBOL = "tercet_routine"
_ROUTINE = re.compile(f"{re.escape(BEGIN_ROUTINE)}(.*?){re.escape(END_ROUTINE)}", re.DOTALL)
_HEAD = re.compile(r"^ROUTINE\((\w+), (\w+), (.*)\) \{$", re.MULTILINE)
_EXPORT = f"#define ROUTINE(result, name, parameters) EXPORTED result {SYMBOL} parameters\n"


def split(source: str) -> tuple[str, dict[str, str]]:
    """The kernel with a pointer in place of each routine, and each routine's source by the name of that pointer."""
    before, routines = source.partition(BEGIN_ROUTINE)[0], {}

    def as_pointer(found: re.Match[str]) -> str:
        ((result, name, parameters),) = _HEAD.findall(found[1])
        routines[f"tercet_{name}"] = _EXPORT + before + found[1]
        return f"EXPORTED {result} (*tercet_{name}){parameters};\n#define {name} tercet_{name}\n"

    return _ROUTINE.sub(as_pointer, source), routines
