"""The renderer: prints a graph as C statements, one temporary a node, and fills them into a skeleton."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Template

from ..dtypes import BOOL, FLOAT32, DType
from ..ir.graph import Value, is_rare, is_zero
from .dialects import DIALECTS, SPELLINGS, WRAPPING, literal, value_type

BEGIN_ROUTINE, END_ROUTINE = "/* A routine begins. */\n", "/* The routine ends. */\n"


@cache
def c_files(*names: str) -> str:
    return "\n".join((Path(__file__).parent / "c" / name).read_text(encoding="utf-8") for name in names)


class Printer:
    """Names and spells the nodes of one kernel."""

    def __init__(self, dialect: str) -> None:
        self.dialect = DIALECTS[dialect]
        self._names: dict[Value, str] = {}
        self._tested: set[Value] = set()

    def name(self, node: Value) -> str:
        if node.op == "const":
            return literal(node.detail, self.dialect)
        return self._names.setdefault(node, f"t{len(self._names)}")

    def declare(self, nodes: Iterable[Value], *, usual: bool = False) -> list[str]:
        """With `usual`, the code is for lanes in which no rare condition holds."""
        nodes = list(nodes)
        if self.dialect is DIALECTS["c"]:
            # Where the result of a select is compared, GCC makes branches of it, and then no SIMD at all.
            compared = (arg for node in nodes if node.dtype == BOOL for arg in node.args)
            self._tested |= {arg for arg in compared if arg.op == "select" and arg.dtype == FLOAT32}
        return [
            f"const {value_type(node.dtype)} {self.name(node)} = "
            f"{self.name(node.args[2]) if usual and is_rare(node) else self._expression(node)};"
            for node in nodes
            if node.op != "const"
        ]

    def store(self, target: str, stored: str, node: Value) -> str:
        return f"{target} = ({stored}){self.name(node)};"

    def fma(self, dtype: DType) -> str:
        return SPELLINGS["fma"].format("a", "b", "c", suffix=self.dialect.float32_suffix if dtype == FLOAT32 else "")

    def _expression(self, node: Value) -> str:
        args = [self.name(arg) for arg in node.args]
        kind = value_type(node.dtype)
        match node.op:
            case "variable":
                return str(node.detail)
            case "load":
                return f"a{node.detail.index}[lane]"
            case "gather":
                return f"a{node.detail.index}[{args[0]}]"
            case "scalar":
                return f"scalars[{node.detail}]"
            case "setting":
                return f"job[SETTINGS + {node.detail}]"
            case "block_max":
                return f"peak{node.detail}"
        # As a mask, because GCC threads chains of selects into far more blends than they need.
        if node.op == "select" and node.dtype.itemsize == 4 and any(map(is_zero, node.args[1:])):
            mask, kept = (f"-{args[0]}", args[1]) if is_zero(node.args[2]) else (f"({args[0]} - 1)", args[2])
            return f"as_f32(as_u32({kept}) & {mask})" if node.is_float else f"{kept} & {mask}"
        if node in self._tested:
            return f"as_f32((as_u32({args[1]}) & -{args[0]}) | (as_u32({args[2]}) & ({args[0]} - 1)))"
        if node.op in WRAPPING and node.dtype.kind == "i":
            return f"({kind})({SPELLINGS[node.op].format(*(f'(u{kind[1:]}){arg}' for arg in args))})"
        suffix = self.dialect.float32_suffix if node.dtype == FLOAT32 else ""
        return SPELLINGS[node.op].format(*args, type=kind, suffix=suffix)

    def fill(
        self,
        files: Sequence[str],
        defines: Mapping[str, object],
        holes: Mapping[str, Sequence[str]],
        common: Mapping[str, object],
        head: Sequence[str] = (),
        routines: Iterable[str] = (),
    ) -> str:
        """The whole source: the dialect's header, and the skeleton's files with each `$hole` line replaced.

        A routine is the same in many kernels, so it sees only the `common` macros and the files of the `head`.
        """

        def indented(found: re.Match[str]) -> str:
            return "".join(f"{found[1]}{line}\n" for line in holes[found[2]])

        def filled(names: Iterable[str]) -> str:
            return re.sub(r"^( *)\$(\w+)\n", indented, c_files(*names), flags=re.MULTILINE)

        parts = [_macros(common), c_files(self.dialect.header, "job.h"), filled(head)]
        parts += [f"{BEGIN_ROUTINE}{routine}{END_ROUTINE}" for routine in routines]
        return "\n".join([*parts, _macros(defines), filled(files)])


def _macros(defines: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {int(x) if isinstance(x, bool) else x}\n" for name, x in defines.items())


def strided_moves(lines: Iterable[str]) -> list[str]:
    """The routines for the streams that these lines read and write on a CPU."""
    moves = sorted({found.groups() for line in lines if (found := re.match(r"(READ|WRITE)_STRIDED\((\w+)", line))})
    text = Template(c_files("strided.c"))
    return [
        text.substitute(name=f"{verb.lower()}_{kind}", type=kind, reads=int(verb == "READ")) for verb, kind in moves
    ]
