"""The built-in elementwise operations, with NumPy's result dtypes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from ...devices.runtime.view import View
from ...kernels.dtypes import BOOL, FLOAT16, FLOAT64, FLOATS, INT8, INT64, DType, arithmetic, promote
from ...kernels.ir import graph
from ...kernels.ir.convert import convert
from ...kernels.ir.graph import Value
from ...kernels.ir.trace import Trace
from ...kernels.math import functions
from ...kernels.skeletons.map import Map
from .elementwise import Operation, TracedOperation
from .operands import Kind, common_dtype

#: Gives the dtype in which operands meet, and that of the result.
Typing: TypeAlias = Callable[[str, Sequence[Kind]], tuple[DType, DType]]


def common(_: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    return (common_dtype(kinds),) * 2


def no_bool(name: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    if common_dtype(kinds) == BOOL:
        raise TypeError(f"{name}: got only bool operands, expected numbers; use ^ or ~, or convert with astype")
    return common(name, kinds)


def bool_as_int8(_: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    return (promote(common_dtype(kinds), INT8) if common_dtype(kinds) == BOOL else common_dtype(kinds),) * 2


def integers_only(name: str, kinds: Sequence[Kind], typing: Typing = common) -> tuple[DType, DType]:
    if common_dtype(kinds) in FLOATS:
        raise TypeError(f"{name}: got {common_dtype(kinds)} operands, expected integers or bool")
    return typing(name, kinds)


def float_or_float64(_: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    return (common_dtype(kinds) if common_dtype(kinds) in FLOATS else FLOAT64,) * 2


def smallest_float(_: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    return (common_dtype(kinds) if common_dtype(kinds) in FLOATS else promote(common_dtype(kinds), FLOAT16),) * 2


def comparing(_: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    dtype = common_dtype(kinds)
    # A Python integer need not fit the array's dtype to be compared with it.
    return INT64 if dtype not in FLOATS and any(kind is int for kind in kinds) else dtype, BOOL


class Builtin(Operation):
    def __init__(self, name: str, function: Callable[..., Value], typing: Typing = common, conditions: int = 0) -> None:
        """The first `conditions` operands are read as bool, and take no part in the result's dtype."""
        super().__init__(name)
        self.function = function
        self._typing = typing
        self._conditions = conditions
        # So that `np.sin(x)` works inside a kernel too.
        graph.LIBRARY[f"numpy.{name}"] = function

    @lru_cache(maxsize=None, typed=True)  # noqa: B019
    def result_dtype(self, *kinds: Kind) -> DType:
        return self._typing(self.name, kinds[self._conditions :])[1]

    def define(self, kinds: Sequence[Kind], outs: Sequence[DType] | None) -> TracedOperation:
        shared, result = self._typing(self.name, kinds[self._conditions :])
        trace, loaded, values, scalars = Trace(), [], [], []
        for position, kind in enumerate(kinds):
            dtype = BOOL if position < self._conditions else shared
            if isinstance(kind, type):
                scalars.append(dtype)
            loaded.append(trace.scalar(arithmetic(dtype)) if isinstance(kind, type) else trace.stream(kind).load())
            values.append(loaded[-1] if isinstance(kind, type) or kind == dtype else convert(loaded[-1], dtype))
        value = self._compute(values, shared)
        stored = result if outs is None else outs[0]
        trace.stream(stored).store(value if stored == result else convert(value, result))
        return TracedOperation(Map(trace), scalars, [result], loaded, [value])

    def _compute(self, values: Sequence[Value], dtype: DType) -> Value:
        return self.function(*values)


ADD = Builtin("add", operator.add)
SUBTRACT = Builtin("subtract", operator.sub, no_bool)
MULTIPLY = Builtin("multiply", operator.mul)
DIVIDE = Builtin("divide", operator.truediv, float_or_float64)
FLOOR_DIVIDE = Builtin("floor_divide", operator.floordiv, bool_as_int8)
REMAINDER = Builtin("remainder", operator.mod, bool_as_int8)
NEGATIVE = Builtin("negative", operator.neg, no_bool)
POSITIVE = Builtin("positive", operator.pos)
ABSOLUTE = Builtin("absolute", abs)
MINIMUM = Builtin("minimum", functions.minimum)
MAXIMUM = Builtin("maximum", functions.maximum)
CLIP = Builtin("clip", lambda x, low, high: functions.minimum(functions.maximum(x, low), high))
WHERE = Builtin("where", graph.where, conditions=1)
SQRT = Builtin("sqrt", graph.sqrt, smallest_float)
EXP = Builtin("exp", functions.exp, smallest_float)
LOG = Builtin("log", functions.log, smallest_float)
TANH = Builtin("tanh", functions.tanh, smallest_float)
LESS = Builtin("less", operator.lt, comparing)
LESS_EQUAL = Builtin("less_equal", operator.le, comparing)
GREATER = Builtin("greater", operator.gt, comparing)
GREATER_EQUAL = Builtin("greater_equal", operator.ge, comparing)
EQUAL = Builtin("equal", operator.eq, comparing)
NOT_EQUAL = Builtin("not_equal", operator.ne, comparing)
AND = Builtin("bitwise_and", operator.and_, integers_only)
OR = Builtin("bitwise_or", operator.or_, integers_only)
XOR = Builtin("bitwise_xor", operator.xor, integers_only)
INVERT = Builtin("invert", operator.invert, integers_only)


def _fixed_power(exponent: float, base: Value, _: Value) -> Value:
    return functions.power(base, exponent if base.is_float else int(exponent))


class _Power(Builtin):
    """Common exponents get kernels of their own, at a fiftieth of the general one's work."""

    _fixed = {e: Builtin("power", partial(_fixed_power, e), bool_as_int8) for e in functions.SHORTCUT_EXPONENTS}  # noqa: RUF012

    def __call__(self, operands: Sequence[Any], outs: Sequence[View] | None = None) -> Sequence[View]:
        base, exponent = operands
        if type(exponent) is not View:
            if exponent < 0 and common_dtype([base.layout.dtype, type(exponent)]) not in FLOATS:
                raise ValueError(f"power: got the exponent {exponent} for integers, expected one of at least 0")
            if float(exponent) in self._fixed:
                return self._fixed[float(exponent)](operands, outs)
        return super().__call__(operands, outs)


POWER = _Power("power", functions.power, bool_as_int8)

#: The operations that stand in for NumPy's ufuncs of the same names, even on memory that NumPy could work on.
UFUNCS = {operation.name: operation for operation in list(globals().values()) if isinstance(operation, Builtin)}
