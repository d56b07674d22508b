"""The rest of NumPy's elementwise operations, and three that it lacks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from ...kernels.dtypes import BOOL, HALVES, DType
from ...kernels.ir.convert import narrow, widen
from ...kernels.ir.differentiate import passing
from ...kernels.ir.graph import Operand, Origin, Value, bitcast, bits_of, cast, unify, where
from ...kernels.math import floats, functions, hyperbolic, special, trigonometry
from .arithmetic import Builtin, bool_as_int8, common, integers_only, no_bool, smallest_float
from .operands import Kind


def _test(name: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    return common(name, kinds)[0], BOOL


def _shifted(name: str, kinds: Sequence[Kind]) -> tuple[DType, DType]:
    return integers_only(name, kinds, bool_as_int8)


def _of_values(function: Callable[..., Value]) -> Callable[..., Value]:
    """Inside a user's kernel an operand may be a plain number."""
    return lambda *operands: function(*unify(*operands))


def _logical(name: str, function: Callable[..., Value], operands: int = 2) -> Builtin:
    return Builtin(name, lambda *items: function(*(cast(unify(x)[0], BOOL) for x in items)), common, operands)


def _sign(x: Value) -> Value:
    # For 8-bit integers, the selects that floats use crash Mesa's compiler.
    return where(x == 0, 0, functions.sign(x)) if x.is_float else x >> 8 * x.dtype.itemsize - 1 | cast(x > 0, x.dtype)


def _sign_bit(x: Value) -> Value:
    return bits_of(x) < 0 if x.is_float else x < 0


def _is_in_width(count: Value) -> Value:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def _next_after(first: Operand, second: Operand, stored: DType | None = None) -> Value:
    x, goal = floats.as_floats(first, second)
    is_half = stored is not None and stored in HALVES
    size = narrow(abs(x), stored) if stored is not None and is_half else bits_of(abs(x))
    size = where((x == 0) | ((x < goal) == (x > 0)), size + 1, size - 1)
    moved = widen(size, stored) if stored is not None and is_half else bitcast(size, x.dtype)
    result = where(x == goal, goal, floats.with_sign_of(where(x == 0, goal, x), moved))
    result = where((x != x) | (goal != goal), math.nan, result)
    result.origin = Origin(passing, (x,))
    return result


class _NextAfter(Builtin):
    """The next 16-bit float is not the next of the 32-bit ones in which it is computed."""

    def _compute(self, values: Sequence[Value], dtype: DType) -> Value:
        return _next_after(values[0], values[1], dtype)


#: By name.
OPERATIONS = {
    operation.name: operation
    for operation in (
        Builtin("sin", trigonometry.sin, smallest_float),
        Builtin("cos", trigonometry.cos, smallest_float),
        Builtin("tan", trigonometry.tan, smallest_float),
        Builtin("arcsin", trigonometry.arcsin, smallest_float),
        Builtin("arccos", trigonometry.arccos, smallest_float),
        Builtin("arctan", trigonometry.arctan, smallest_float),
        Builtin("arctan2", trigonometry.arctan2, smallest_float),
        Builtin("sinh", hyperbolic.sinh, smallest_float),
        Builtin("cosh", hyperbolic.cosh, smallest_float),
        Builtin("arcsinh", hyperbolic.arcsinh, smallest_float),
        Builtin("arccosh", hyperbolic.arccosh, smallest_float),
        Builtin("arctanh", hyperbolic.arctanh, smallest_float),
        Builtin("hypot", hyperbolic.hypot, smallest_float),
        Builtin("exp2", functions.exp2, smallest_float),
        Builtin("expm1", functions.expm1, smallest_float),
        Builtin("log1p", functions.log1p, smallest_float),
        Builtin("log2", functions.log2, smallest_float),
        Builtin("log10", functions.log10, smallest_float),
        Builtin("logaddexp", functions.logaddexp, smallest_float),
        Builtin("sigmoid", functions.sigmoid, smallest_float),
        Builtin("erf", special.erf, smallest_float),
        Builtin("lgamma", special.lgamma, smallest_float),
        Builtin("floor", floats.floor),
        Builtin("ceil", floats.ceil),
        Builtin("trunc", floats.trunc),
        Builtin("rint", floats.rint, smallest_float),
        Builtin("copysign", floats.copysign, smallest_float),
        _NextAfter("nextafter", _next_after, smallest_float),
        Builtin("sign", _of_values(_sign), no_bool),
        Builtin("square", _of_values(lambda x: x * x), bool_as_int8),
        Builtin("reciprocal", lambda x: functions.power(x, -1), bool_as_int8),
        Builtin("signbit", _of_values(_sign_bit), _test),
        Builtin("isnan", _of_values(lambda x: x != x), _test),
        Builtin("isinf", _of_values(lambda x: abs(x) == math.inf if x.is_float else x != x), _test),
        Builtin("isfinite", _of_values(lambda x: abs(x) < math.inf if x.is_float else x == x), _test),
        Builtin("left_shift", _of_values(lambda x, count: where(_is_in_width(count), x << count, 0)), _shifted),
        Builtin("right_shift", _of_values(lambda x, count: x >> where(_is_in_width(count), count, -1)), _shifted),
        _logical("logical_and", operator.and_),
        _logical("logical_or", operator.or_),
        _logical("logical_xor", operator.xor),
        _logical("logical_not", operator.invert, 1),
    )
}
