"""The tracer: operators on a `Value` record an expression graph instead of computing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from ..dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType, arithmetic, as_dtype
from .names import numpy_name

Operand: TypeAlias = "Value | float | int | bool | np.generic"
Function = TypeVar("Function", bound="Callable[..., Value]")

#: The detail of a select that `rarely` made.
RARE = "rare"
MAX_NODES = 20_000
#: The functions that a Value's methods call and that are themselves written with Values, by name.
LIBRARY: dict[str, Callable[..., Value]] = {}
_RANK = {dtype: rank for rank, dtype in enumerate((BOOL, INT32, UINT32, INT64, UINT64, FLOAT32, FLOAT64))}
_default_float: ContextVar[DType | None] = ContextVar("default_float", default=None)


class TraceError(TypeError):
    """A kernel function did something that cannot be traced."""


def in_library(function: Function) -> Function:
    LIBRARY[function.__name__] = function
    return function


@contextmanager
def tracing(dtype: DType) -> Iterator[None]:
    """Around a user's function. Python floats that meet no traced one, as in `where(c, 0.1, 0.2)`, take `dtype`."""
    token = _default_float.set(dtype)
    try:
        yield
    finally:
        _default_float.reset(token)


def is_tracing() -> bool:
    return _default_float.get() is not None


def _float_in_use() -> DType:
    dtype = _default_float.get()
    return FLOAT32 if dtype is None else dtype


def _operator(build: Callable[[Value, Value], Value]) -> tuple[Callable[[Value, Operand], Value], ...]:
    """The forward and the reflected method of a binary operator."""
    return (lambda a, b: build(*unify(a, b))), (lambda a, b: build(*unify(b, a)))


def _numeric(op: str) -> Callable[[Value, Value], Value]:
    def build(a: Value, b: Value) -> Value:
        if a.dtype == BOOL:
            a, b = cast(a, INT32), cast(b, INT32)
        return Value(op, a.dtype, (a, b))

    return build


def _bitwise(op: str, symbol: str) -> Callable[[Value, Value], Value]:
    def build(a: Value, b: Value) -> Value:
        if a.is_float:
            raise TraceError(
                f"{symbol} got {a.dtype} values, expected integers or conditions; "
                f"put comparisons in parentheses, as in (x > 0) & (y > 0)"
            )
        if op in ("shl", "shr"):
            return _numeric(op)(a, b & (8 * max(a.dtype.itemsize, 4) - 1))
        return Value(op, a.dtype, (a, b))

    return build


def _comparison(op: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: Value(op, BOOL, (a, b))


def _divide(a: Value, b: Value) -> Value:
    a, b = to_float(a), to_float(b)
    return Value("div", a.dtype, (a, b))


def _floor_divide(a: Value, b: Value) -> Value:
    """Integer division as in NumPy: rounded down, and 0 for a divisor of 0."""
    if a.is_float:
        return LIBRARY["float_floor_divide"](a, b)
    if a.dtype == BOOL:
        raise TraceError("// and % got bool values, expected numbers; convert with .astype('int32')")
    # Hardware traps on x / 0 and on the smallest integer / -1.
    divisor = where((b == 0) | (b == -1), 1, b)
    quotient = Value("div", a.dtype, (a, divisor))
    quotient = where((quotient * divisor != a) & ((a ^ divisor) < 0), quotient - 1, quotient)
    return where(b == 0, 0, where(b == -1, -a, quotient))


def _remainder(a: Value, b: Value) -> Value:
    return LIBRARY["float_remainder"](a, b) if a.is_float else where(b == 0, 0, a - a // b * b)


class Origin(NamedTuple):
    """The call that a value is the result of, where that has a gradient rule of its own."""

    rule: Callable[..., Any]
    operands: tuple[Value, ...]


class Value:
    """One scalar inside a kernel. It has arithmetic, comparisons, `abs`, `&`, `|`, `~` and `astype`."""

    __slots__ = ("args", "detail", "dtype", "op", "origin")

    def __init__(self, op: str, dtype: DType, args: tuple[Value, ...] = (), detail: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.detail = detail
        self.origin: Origin | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    __add__, __radd__ = _operator(_numeric("add"))
    __sub__, __rsub__ = _operator(_numeric("sub"))
    __mul__, __rmul__ = _operator(_numeric("mul"))
    __truediv__, __rtruediv__ = _operator(_divide)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide)
    __mod__, __rmod__ = _operator(_remainder)
    __and__, __rand__ = _operator(_bitwise("and", "&"))
    __or__, __ror__ = _operator(_bitwise("or", "|"))
    __xor__, __rxor__ = _operator(_bitwise("xor", "^"))
    __lshift__, __rlshift__ = _operator(_bitwise("shl", "<<"))
    __rshift__, __rrshift__ = _operator(_bitwise("shr", ">>"))
    __lt__, __gt__ = _operator(_comparison("lt"))
    __le__, __ge__ = _operator(_comparison("le"))
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return Value("eq", BOOL, unify(self, other))

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return Value("ne", BOOL, unify(self, other))

    def __neg__(self) -> Value:
        return Value("neg", self.dtype, (self,)) if self.is_float else 0 - self

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        if self.is_float:
            return Value("abs", self.dtype, (self,))
        return self if self.dtype == BOOL else where(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == BOOL else -1)

    def __pow__(self, exponent: Operand) -> Value:
        return LIBRARY["power"](self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return LIBRARY["power"](base, self)

    def astype(self, dtype: object) -> Value:
        """Convert as `Matrix.astype` does. A narrow dtype rounds the value; arithmetic goes on in 32 bits."""
        return labelled(LIBRARY["convert"](self, as_dtype(dtype)), as_dtype(dtype))

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a traced value has no truth value, so it cannot steer if, while, and, or, not, min or max; "
            "write tercet.where(condition, a, b), join conditions with &, | and ~, "
            "and use tercet.minimum and tercet.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value is not a Python number, so float(), int(), range() and the math module cannot take it; "
            "write x.astype('float32'), or tercet.exp, log, sqrt, tanh and power; loop over fixed counts only"
        )

    __int__ = __index__ = __round__ = __floor__ = __ceil__ = __float__

    def __getitem__(self, _: object = None) -> NoReturn:
        raise TraceError(
            "a kernel sees one element of each argument, so it cannot index, slice or iterate over it; "
            "slice the Matrix in the call, as in f(x[1:], x[:-1])"
        )

    __iter__ = __len__ = __matmul__ = __rmatmul__ = __getitem__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a traced value has no attribute {name!r}: a kernel sees one element of each argument; write "
            f"tercet.exp(x) and the like, and reduce with @tercet.kernel(reduce='sum')"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `np.float32(2) * x` arrives here too.
        return _call_numpy(ufunc, "" if method == "__call__" else f".{method}", inputs, options)

    def __array_function__(self, function: Any, _: object, args: Any, options: Any) -> Value:
        return _call_numpy(function, "", args, options)


def _call_numpy(called: Any, method: str, operands: Any, options: Any) -> Value:
    name, function = called.__name__ + method, LIBRARY.get(f"numpy.{numpy_name(called)}{method}")
    if function is None or options or any(operand is None for operand in operands):
        raise TraceError(
            f"numpy.{name} cannot be traced{' with these arguments' if function else ''}; a kernel sees one element of "
            f"each array, so write operators and the elementwise functions of tercet.numpy"
        )
    return function(*unify(*operands)) if name != "where" else function(*operands)


def constant(number: Any, dtype: DType) -> Value:
    if dtype.kind in "iu":
        bits = 8 * dtype.itemsize
        if not -(1 << bits - 1) <= int(number) < 1 << (bits if dtype.kind == "u" else bits - 1):
            raise TraceError(f"the constant {number} does not fit in {dtype}; convert with .astype('int64') first")
        number = int(number) % (1 << bits) if dtype.kind == "u" else int(number)
    with np.errstate(over="ignore"):
        return Value("const", dtype, detail=dtype.type(number))


def _as_number(operand: Any) -> Value | bool | int | float:
    if isinstance(operand, np.ndarray) and operand.ndim == 0:
        operand = operand[()]
    if isinstance(operand, np.generic):
        operand = float(operand) if arithmetic(operand.dtype).kind == "f" else operand.item()
    if not isinstance(operand, Value | bool | int | float):
        raise TraceError(
            f"a kernel got a value of type {type(operand).__name__}, expected a traced value or a number; "
            f"pass arrays to the kernel as arguments"
        )
    return operand


def unify(*operands: Operand) -> tuple[Value, ...]:
    """The operands in one dtype: the widest traced one, which Python numbers adopt unless they need a wider kind."""
    items = [_as_number(operand) for operand in operands]
    dtype = max((item.dtype for item in items if isinstance(item, Value)), key=_RANK.__getitem__, default=BOOL)
    if dtype.kind != "f" and any(isinstance(item, float) for item in items):
        dtype = _float_in_use()
    elif dtype == BOOL and any(type(item) is int for item in items):
        dtype = INT32
    return tuple(cast(item, dtype) if isinstance(item, Value) else constant(item, dtype) for item in items)


def to_float(operand: Operand) -> Value:
    (value,) = unify(operand)
    return value if value.is_float else cast(value, _float_in_use())


def cast(value: Value, dtype: DType) -> Value:
    """C's conversion. A float must already lie inside the range of an integer `dtype`."""
    if value.dtype == dtype:
        return value
    return value != 0 if dtype == BOOL else Value("cast", dtype, (value,))


def labelled(value: Value, stored: DType) -> Value:
    """The same value, marked with the dtype that a result computed from it should be stored in."""
    return Value("label", value.dtype, (value,), stored)


def bitcast(value: Value, dtype: DType) -> Value:
    """The same bits read as another dtype of the same size; a float pairs with an unsigned integer."""
    if value.is_float == (dtype.kind == "f"):
        return cast(value, dtype)
    unsigned = UINT32 if dtype.itemsize == 4 else UINT64
    if value.is_float:
        return cast(Value("bitcast", unsigned, (value,)), dtype)
    return Value("bitcast", dtype, (cast(value, unsigned),))


def bits_of(value: Value) -> Value:
    """A float's bits as a signed integer."""
    return bitcast(value, INT32 if value.dtype == FLOAT32 else INT64)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    return Value("select", a.dtype, (cast(unify(condition)[0], BOOL), a, b))


def rarely(condition: Value, if_true: Value, usual: Value) -> Value:
    """`where`, for a costly `if_true` that is seldom needed. A CPU's map skips it in a chunk that does not need it."""
    return Value("select", usual.dtype, (condition, if_true, usual), RARE)


def sqrt(operand: Operand) -> Value:
    value = to_float(operand)
    return Value("sqrt", value.dtype, (value,))


def fma(a: Value, b: Value, c: Value) -> Value:
    return Value("fma", a.dtype, (a, b, c))


def is_zero(node: Value) -> bool:
    return node.op == "const" and not any(node.detail.tobytes())


def is_rare(node: Value) -> bool:
    return node.op == "select" and node.detail is RARE


def ordered(
    roots: Iterable[Value], *, usual: bool = False, edges: Callable[[Value], Sequence[Value]] | None = None
) -> list[Value]:
    """Every node that the roots depend on, each after its arguments. With `usual`, no rare condition holds."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
            if len(done) > MAX_NODES:
                raise TraceError(f"a kernel may hold {MAX_NODES:,} operations and this one has more; split it")
        elif node not in done:
            stack.append((node, True))
            args = edges(node) if edges else node.args[2:] if usual and is_rare(node) else node.args
            stack.extend((arg, False) for arg in reversed(args))
    return list(done)
