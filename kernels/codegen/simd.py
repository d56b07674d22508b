"""Prints a map's body as a software pipeline of explicit vectors, for the processors that c/x86.h serves.

Left to itself, a compiler emits one long chain for each vector, through the square root and the divide. The processor
runs out of registers before it sees the next chains, and waits. So the body is cut into stages at those slow
operations, and each turn of the loop runs every stage, each on a different vector.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..dtypes import BOOL, INT32
from ..ir.graph import Value, constant, is_zero
from ..ir.trace import Slot, Stream
from .dialects import SPELLINGS, WRAPPING, stored_type, value_type
from .render import Printer

_SLOW = ("sqrt", "div")
_LAST_STAGE = 3
# The body is printed up to six times, so a longer one would take seconds to compile.
_LONGEST = 400


def suits(nodes: Collection[Value], streams: Collection[Stream], is_long_chain: bool) -> bool:
    """Whether these nodes, which change with every element, all have a vector form and gain from it."""
    sizes = {stream.dtype.itemsize for stream in streams}
    # A polynomial that ends in a divide gains more from the loops of stages.py.
    gains = min(sizes) < 4 or any(node.op == "sqrt" or (node.op == "div" and not is_long_chain) for node in nodes)
    return gains and max(sizes) < 8 and len(nodes) <= _LONGEST and all(map(_has_vector_form, nodes))


def _has_vector_form(node: Value) -> bool:
    return not (
        node.op in ("gather", "fma")
        or (node.op == "div" and not node.is_float)
        or (node.op in ("lt", "le") and node.args[0].dtype == BOOL)
        or any(value.dtype.itemsize == 8 for value in (node, *node.args))
    )


def _type(node: Value) -> str:
    return f"{value_type(node.dtype)}xW"


def _shifts_by_16(node: Value, op: str) -> bool:
    if node.op != op:
        return False
    # The tracer masks every count, and only in a fused kernel is that worked out beforehand.
    count = node.args[1].args[0] if node.args[1].op == "and" else node.args[1]
    return count.op == "const" and bool(count.detail == 16)


class VectorLoop:
    """One loop over the lanes below `whole`.

    It computes `nodes`, and reads the `saved` ones that an earlier loop left. All others are the same in every lane.
    """

    def __init__(self, printer: Printer, nodes: Sequence[Value], saved: Sequence[Value] = ()) -> None:
        self._printer = printer
        self._nodes = [*saved, *nodes]
        self._computed, self._saved = set(nodes), set(saved)
        #: The statements that use a result, and the value that each stream is given.
        self._effects: list[tuple[Value, str]] = []
        self._stored: dict[Slot, Value] = {}
        # Printing notes what comes before the loop and after it, what each node reads, and the fixed conditions.
        self._before = dict[str, None]()
        self._after: list[str] = []
        self._reads: list[Value] = []
        self._sources: dict[Value, Slot] = {}
        self._conditions: dict[str, None] = {}

    def store(self, stream: Slot, value: Value) -> None:
        if stream.dtype.itemsize == 4:
            kind = f"{stored_type(stream.dtype)}xW"
            text = f"*({kind} *)(a{stream.index} + lane) = ({kind}){self._name(value)};"
        else:
            value, skip = (value.args[0], 2) if value in self._computed and _shifts_by_16(value, "shr") else (value, 0)
            self._before[f"u32xW even{stream.index} = {{0}};"] = None
            text = f"STORE_{8 * stream.dtype.itemsize}({stream.index}, (i32xW){self._name(value)}, {skip})"
        self._stored[stream] = value
        self._effects.append((value, text))

    def save(self, value: Value) -> None:
        self._effects.append((value, f"{self._saved_at(value)} = {self._name(value)};"))

    def find_peak(self, number: int, value: Value) -> None:
        self._before[f"i32xW peaks{number} = {{0}};"] = None
        self._effects.append((value, f"peaks{number} = larger(peaks{number}, {self._name(value)});"))
        self._after.append(f"peak{number} = largest_lane(peaks{number});")

    def lines(self) -> list[str]:
        """A loop in which stages check that they have a vector, around a tight one for when all of them do."""
        if not self._effects:
            return []
        stages = self._stages()
        filled = len(stages) - 1
        indices = sorted({stream.index for stream in self._sources.values()})
        tight = [f"FETCH_TURN(a{index} + turn)" for index in indices]
        # The last stage comes first, so that each takes what the one before it left in the previous turn.
        lagging = list(enumerate(stages))[::-1]
        for ahead in (0, 1):
            for lag, stage in lagging:
                place = f"const i64 lane = turn + {ahead - lag} * W, odd = {(filled + ahead - lag) % 2};"
                tight += _block("", [place, *stage])
        loop = "for (; turn <= whole - 2 * W; turn += 2 * W) "
        usual = [*(f"const flag {name} = 1;" for name in self._conditions), *tight]
        full = _block(f"if ({' && '.join(self._conditions)}) {loop}", usual) if self._conditions else []
        turn = _block(f"if (turn == {filled} * W) ", [*full, *_block("else " * bool(full) + loop, tight)])
        for lag, stage in lagging:
            place = f"const i64 lane = turn - {lag} * W, odd = (u64)lane / W & 1;"
            turn += _block(f"if ((u64)(turn - {lag} * W) < (u64)whole) ", [place, *stage])
        whole = _block(f"for (i64 turn = 0; turn < whole + {filled} * W; turn += W) ", turn)
        return [*self._before, *whole, *self._after]

    def _stages(self) -> list[list[str]]:
        texts: dict[Value, str] = {}
        reads: dict[Value, list[Value]] = {}
        needed = {value for value, _ in self._effects}
        for node in reversed(self._nodes):
            if node in needed:
                self._reads = reads[node] = []
                texts[node] = self._expression(node)
                needed.update(self._reads)
        nodes = [node for node in self._nodes if node in texts]
        first = self._place(nodes, reads)
        last = dict(first)
        for node in nodes:
            last.update({arg: max(last[arg], first[node]) for arg in reads[node]})

        stages: list[list[str]] = [[] for _ in range(1 + max(first.values(), default=0))]
        passed_on = []
        for node in nodes:
            name, text = f"v{self._printer.name(node)}", texts[node]
            for number in range(first[node], last[node] + 1):
                stages[number].append(f"const {_type(node)} {name} = {text};")
                if number < last[node]:
                    text = f"{name}_{number}"
                    self._before[f"{_type(node)} {text} = {{0}};"] = None
                    passed_on.append((number, f"{text} = {name};"))
        for number, text in [*((first.get(value, -1), text) for value, text in self._effects), *passed_on]:
            stages[number].append(text)
        return stages

    def _place(self, nodes: Sequence[Value], reads: Mapping[Value, Sequence[Value]]) -> dict[Value, int]:
        """The stage of each node."""
        stage: dict[Value, int] = {}
        for node in nodes:
            ready = max((stage[arg] + (arg.op in _SLOW) for arg in reads[node]), default=0)
            # A square root is slow enough to have a stage to itself.
            stage[node] = min(ready + (node.op == "sqrt"), _LAST_STAGE)
        # The rest waits until it is needed, so that few values pass between stages.
        latest = {node: stage[node] for node in nodes if node.op in _SLOW}
        latest |= {value: stage.get(value, _LAST_STAGE) for value, _ in self._effects}
        for node, stream in self._sources.items():
            # A load must precede its own stream's store, and an input may be the same array as any output.
            limit = stage.get(self._stored[stream], 0) if stream in self._stored else 0
            latest[node] = min(latest.get(node, limit), limit)
        for node in reversed(nodes):
            stage[node] = latest[node]
            latest |= {arg: min(latest.get(arg, _LAST_STAGE), stage[node]) for arg in reads[node]}
        return stage

    def _varies(self, node: Value) -> bool:
        return node in self._computed or node in self._saved

    def _saved_at(self, node: Value) -> str:
        return f"*({_type(node)} *)({self._printer.name(node)}s + lane)"

    def _name(self, node: Value) -> str:
        """A condition's vector is a mask: all ones where it holds."""
        scalar, is_constant = self._printer.name(node), node.op == "const"
        name = f"{_type(node)}_{node.detail.tobytes().hex()}" if is_constant else f"v{scalar}"
        if self._varies(node):
            self._reads.append(node)
        else:
            spread = f"SPREAD({value_type(node.dtype)}, {'-' if node.dtype == BOOL else ''}{scalar})"
            self._before[f"{_type(node)} {name} = {spread};" + (f" OPAQUE({name})" if is_constant else "")] = None
        return name

    def _expression(self, node: Value) -> str:
        kind, name = _type(node), self._name
        if node in self._saved:
            return self._saved_at(node)
        match node.op:
            case "variable":
                self._before["COUNT_LANES"] = None
                return "lanes += NEXT_LANES"
            case "load":
                stream = self._sources[node] = node.detail
                if stream.dtype.itemsize == 4:
                    return f"*({kind} *)(a{stream.index} + lane)"
                return f"({kind})LOAD_{stored_type(stream.dtype)}({stream.index})"
            case "shortcut":
                return f"{node.detail}({name(node.args[1])})"
            case "select":
                return self._select(node)
            case "shl" | "shr" if not self._varies(node.args[1]):
                return self._shift(node)
            case "sqrt":
                return f"square_root({name(node.args[0])})"
            case "abs":
                return f"({kind})((i32xW){name(node.args[0])} & {name(constant(0x7FFFFFFF, INT32))})"
            case "cast" if node.args[0].dtype == BOOL:
                return f"__builtin_convertvector(-{name(node.args[0])}, {kind})"
            case "cast" if node.is_float or node.args[0].is_float:
                return f"__builtin_convertvector({name(node.args[0])}, {kind})"
            case "cast" | "bitcast":
                return f"({kind}){name(node.args[0])}"
        unsigned = "(u32xW)" if node.op in WRAPPING and node.dtype == INT32 else ""
        return f"({kind})({SPELLINGS[node.op].format(*(unsigned + name(arg) for arg in node.args))})"

    def _shift(self, node: Value) -> str:
        value, kind, count = node.args[0], _type(node), self._printer.name(node.args[1])
        if node.op == "shr":
            return f"{self._name(value)} >> {count}"
        is_narrow_load = value.op == "load" and value in self._computed and value.detail.dtype.itemsize == 2
        if is_narrow_load and _shifts_by_16(node, "shl"):
            self._sources[node] = value.detail
            return f"({kind})LOAD_HIGH({value.detail.index})"
        return f"({kind})((u32xW){self._name(value)} << {count})"

    def _select(self, node: Value) -> str:
        (condition, a, b), kind, name = node.args, _type(node), self._name
        if condition.op == "const":
            return name(a if condition.detail else b)
        if not self._varies(condition):
            # A copy of the tight loop is built for the first choice, and does not compute the other.
            self._conditions[self._printer.name(condition)] = None
            return f"{self._printer.name(condition)} ? {name(a)} : {name(b)}"
        if node.dtype == INT32 and condition.op == "lt" and set(condition.args) == {a, b}:
            return f"{'smaller' if condition.args[0] is a else 'larger'}({name(a)}, {name(b)})"
        if is_zero(a) or is_zero(b):
            mask, kept = (f"~{name(condition)}", b) if is_zero(a) else (name(condition), a)
            return f"({kind})({mask} & (i32xW){name(kept)})"
        return f"({kind})blend({name(condition)}, (i32xW){name(a)}, (i32xW){name(b)})"


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head}{{", *(f"    {line}" for line in lines), "}"]
