"""The elementwise operations, each with its reference and its bound."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..kernels.dtypes import Array
from ..matrix import functions
from ..matrix.namespace import ufuncs
from .floats import WIDE
from .samples import DTYPES, FLOATS, INTEGERS
from .trial import Bound

ROUNDED = Bound(0.5, 0.5)
_NUMBERS, _WHOLE = (*FLOATS, *INTEGERS), (*INTEGERS, "bool")


class Operation(NamedTuple):
    name: str
    operands: int
    #: Takes Matrix objects, or traced values.
    function: Callable[..., Any]
    #: Takes wide floats, or arrays of Python's integers.
    reference: Callable[..., Any]
    dtypes: tuple[str, ...] = DTYPES
    bound: Bound = ROUNDED
    is_comparison: bool = False
    #: Where the result may be a small difference of large terms: their size, at which the units are taken.
    scale: Callable[..., Any] | None = None


def _minimum(a: Array, b: Array) -> Array:
    return np.where((a < b) | (a != a) | ((a == b) & np.signbit(a.astype(float))), a, b)


def _maximum(a: Array, b: Array) -> Array:
    return -_minimum(-a, -b)


def _whole_power(base: int, exponent: int) -> int:
    return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0


def _power(a: Array, b: Array) -> Array:
    # Multiplying quiets a signalling NaN, to which C's special cases do not apply.
    return np.asarray(np.frompyfunc(_whole_power, 2, 1)(a, b) if a.dtype == object else np.power(a * 1, b * 1))


def _or_zero(division: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.where(b == 0, 0, division(a, np.where(b == 0, 1, b)))


def _by_python(function: Callable[[float], float]) -> Callable[[Array], Array]:
    """For what NumPy lacks. Python raises at a pole and on overflow."""

    def call(x: float) -> float:
        try:
            return function(float(x))
        except (ValueError, OverflowError):
            return math.inf

    return lambda values: np.array(list(map(call, values)), WIDE)


def _elementary(name: str, ulps: float, reference: Any = None, scale: Any = None) -> Operation:
    function = getattr(ufuncs, name)
    bound = Bound(ulps, ulps + 4) if ulps > 0.5 else ROUNDED
    return Operation(name, function.nin, function, reference or getattr(np, name), FLOATS, bound, scale=scale)


def _exact(name: str, reference: Any, dtypes: tuple[str, ...] = DTYPES, *, is_test: bool = False) -> Operation:
    function = getattr(ufuncs, name)
    return Operation(name, function.nin, function, reference, dtypes, is_comparison=is_test)


def _shift(shift: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """A count outside the dtype's width shifts every bit out."""
    return lambda a, count: shift(a, np.where((count < 0) | (count > 64), 64, count))


_ARITHMETIC = (
    Operation("add", 2, operator.add, operator.add),
    Operation("subtract", 2, operator.sub, operator.sub, _NUMBERS),
    Operation("multiply", 2, operator.mul, operator.mul),
    Operation("divide", 2, operator.truediv, operator.truediv, FLOATS, Bound(0.5, 2.5)),
    Operation("negative", 1, operator.neg, operator.neg, _NUMBERS),
    Operation("abs", 1, functions.abs, np.abs),
    Operation("minimum", 2, functions.minimum, _minimum),
    Operation("maximum", 2, functions.maximum, _maximum),
    Operation("clip", 3, functions.clip, lambda x, low, high: _minimum(_maximum(x, low), high)),
    Operation("where", 3, functions.where, lambda condition, a, b: np.where(condition != 0, a, b)),
)
_FUNCTIONS = (
    Operation("floor_divide", 2, operator.floordiv, _or_zero(operator.floordiv), INTEGERS),
    Operation("remainder", 2, operator.mod, _or_zero(operator.mod), INTEGERS),
    Operation("sqrt", 1, functions.sqrt, np.sqrt, FLOATS, Bound(0.5, 3)),
    Operation("exp", 1, functions.exp, np.exp, FLOATS, Bound(1, 3)),
    Operation("log", 1, functions.log, np.log, FLOATS, Bound(1, 3)),
    Operation("tanh", 1, functions.tanh, np.tanh, FLOATS, Bound(3, 5)),
    Operation("power", 2, functions.power, _power, _NUMBERS, Bound(2, 16)),
)
_LOGIC = (
    Operation("and", 2, operator.and_, operator.and_, _WHOLE),
    Operation("or", 2, operator.or_, operator.or_, _WHOLE),
    Operation("xor", 2, operator.xor, operator.xor, _WHOLE),
    Operation("invert", 1, operator.invert, operator.invert, INTEGERS),
    Operation("not", 1, operator.invert, lambda a: a == 0, ("bool",)),
    *(
        Operation(compare.__name__, 2, compare, compare, is_comparison=True)
        for compare in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    ),
)
_TRIGONOMETRY = tuple(_elementary(name, 4) for name in ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"))
_HYPERBOLIC = tuple(_elementary(name, 3) for name in ("sinh", "cosh", "arcsinh", "arccosh", "arctanh", "hypot"))
_SPECIAL = (
    *(_elementary(name, 2) for name in ("exp2", "expm1", "log1p", "log2", "log10")),
    _elementary("logaddexp", 3, scale=lambda a, b: np.fmin(np.abs(np.fmax(a, b)), 1)),
    _elementary("sigmoid", 3, lambda x: 1 / (1 + np.exp(-x))),
    # Python's own errors, in float64, are part of these two bounds.
    _elementary("erf", 3, _by_python(math.erf)),
    _elementary(
        "lgamma", 8, _by_python(math.lgamma), lambda x: 16 + np.fmin(_by_python(math.lgamma)(1 + abs(x)), 1e20)
    ),
)
_ROUNDING = (
    *(_elementary(name, 0.5) for name in ("floor", "ceil", "trunc", "rint", "remainder")),
    _elementary("floor_divide", 2),
    _exact("copysign", lambda a, b: np.where(b == b, np.copysign(a, b), np.nan), FLOATS)._replace(
        function=lambda a, b: functions.where(b == b, ufuncs.copysign(a, b), b)
    ),
    _exact("sign", lambda x: np.where(x == 0, 0, np.sign(x)), _NUMBERS),
    _exact("square", lambda x: x * x, _NUMBERS),
    _elementary("reciprocal", 0.5)._replace(bound=Bound(0.5, 2.5)),
    _exact("left_shift", _shift(operator.lshift), INTEGERS),
    _exact("right_shift", _shift(operator.rshift), INTEGERS),
)
_TESTS = (
    *(_exact(name, getattr(np, name), FLOATS, is_test=True) for name in ("isnan", "isinf", "isfinite")),
    _exact("signbit", lambda x: np.signbit(x.astype(float)) & (x == x), is_test=True)._replace(
        function=lambda x: ufuncs.signbit(x) & (x == x)
    ),
    _exact("logical_and", lambda a, b: (a != 0) & (b != 0), is_test=True),
    _exact("logical_or", lambda a, b: (a != 0) | (b != 0), is_test=True),
    _exact("logical_xor", lambda a, b: (a != 0) ^ (b != 0), is_test=True),
    _exact("logical_not", lambda a: a == 0, is_test=True),
)
#: The operations of a family fit in one kernel.
FAMILIES: dict[str, tuple[Operation, ...]] = {
    "arithmetic": _ARITHMETIC,
    "functions": _FUNCTIONS,
    "logic": _LOGIC,
    "trigonometry": _TRIGONOMETRY,
}
FAMILIES |= {"hyperbolic": _HYPERBOLIC, "special": _SPECIAL, "rounding": _ROUNDING, "tests": _TESTS}
