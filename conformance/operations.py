"""The elementwise operations, each with its reference and its bound."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..kernels.dtypes import Array
from ..matrix import functions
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
#: The operations of a family fit in one kernel.
FAMILIES = {"arithmetic": _ARITHMETIC, "functions": _FUNCTIONS, "logic": _LOGIC}
