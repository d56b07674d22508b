"""The elementwise functions. They also work on the traced values inside a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_instance, mark_written
from ...devices.runtime import recording
from ...devices.runtime.checks import check_writeable
from ...kernels.dtypes import BOOL, as_dtype
from ...kernels.ir.graph import Value, is_tracing
from .. import functions
from ..matrix import Axis, Matrix, apply, asmatrix, into
from ..ops import arithmetic, indexing, mathematics, selection
from ..ops.arithmetic import Builtin
from ..ops.operands import NUMBERS, check_kind, common_dtype
from . import reductions
from .arguments import as_arrays, asarray, beside, whole

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "conj",
    "conjugate", "copysign", "cos", "cosh", "divide", "equal", "erf", "exp", "exp2", "expm1", "floor", "floor_divide",
    "greater", "greater_equal", "hypot", "invert", "isfinite", "isinf", "isnan", "left_shift", "less",
    "less_equal", "lgamma", "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logical_xor", "maximum", "minimum", "mod", "multiply", "negative", "nextafter", "not_equal",
    "positive", "pow", "power", "reciprocal", "remainder", "right_shift", "rint", "sigmoid", "sign",
    "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc",
]  # fmt: skip

_REDUCTIONS: dict[str, Callable[..., Matrix]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
    "logaddexp": reductions.logsumexp,
}
_TESTS = ("less", "greater", "equal", "not_equal", "is", "logical", "signbit")
_ACCUMULATING = ("add", "multiply", "maximum", "minimum")
_SCATTERING = (*_ACCUMULATING, "subtract")


def _is_number(item: Any) -> bool:
    return type(item) in NUMBERS or isinstance(item, np.generic) or (type(item) is np.ndarray and not item.ndim)


def elementwise(function: Callable[..., Any], name: str, items: Sequence[Any], out: Any = None) -> Any:
    """Call one of `functions`. Of numbers alone it gives a NumPy scalar, which is an operand on every device."""
    kinds = set(map(type, items))
    if Value in kinds or is_tracing() or (Matrix in kinds and kinds.isdisjoint((list, tuple))):
        return function(*items, out=out)
    if not all(map(_is_number, items)):
        return function(
            *as_arrays(name, [*items, *([] if out is None else [out])], keep_numbers=True)[: len(items)], out=out
        )
    # The operand that becomes an array must be one whose dtype counts already, if there is such a one.
    at = next((at for at, item in enumerate(items) if type(item) not in NUMBERS), 0)
    with recording.paused():
        result = function(*items[:at], Matrix(items[at], device="numpy"), *items[at + 1 :]).numpy()[()]
    return result if out is None else apply(arithmetic.POSITIVE, [beside(result, asmatrix(out))], out)


class Ufunc:
    """An elementwise function, with `out=` and `dtype=`."""

    def __init__(self, name: str) -> None:
        self._operation: Builtin = arithmetic.UFUNCS.get(name) or mathematics.OPERATIONS[name]
        self._call = lambda *items, out=None: functions.apply_or_trace(self._operation, items, out)
        self.__name__ = name
        #: The number of operands.
        self.nin: int = getattr(getattr(np, name, None), "nin", 1)

    def __call__(self, *operands: Any, out: Any = None, dtype: Any = None, **options: Any) -> Any:
        name, items = self.__name__, operands[: self.nin]
        if options:
            advice = "; choose with tercet.numpy.where" if "where" in options else ""
            raise TypeError(f"{name}: got the option {next(iter(options))}=, expected only out= and dtype={advice}")
        if not self.nin <= len(operands) <= self.nin + (out is None):
            raise TypeError(f"{name}: got {len(operands)} operands, expected {self.nin}")
        out = operands[-1] if len(operands) > self.nin else out[0] if type(out) is tuple and len(out) == 1 else out
        # A comparison's dtype is that of its result.
        if dtype is not None and not (as_dtype(dtype) == BOOL and name.startswith(_TESTS)):
            items = tuple(_converted(item, as_dtype(dtype), name) for item in items)
        return elementwise(self._call, name, items, out)

    def _check_among(self, names: Sequence[str], method: str) -> None:
        if self.__name__ not in names:
            raise TypeError(f"tercet.numpy has no {self.__name__}.{method}; only {', '.join(names)} have one")

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """`a[indices] += b` and the like, in which an index that repeats counts each time, in its order."""
        self._check_among(_SCATTERING, "at")
        name, target = f"{self.__name__}.at", asmatrix(a)
        check_writeable(target._view, f"the array of {name}")
        kind: Any = type(b) if type(b) in NUMBERS else (b := beside(b, target)).dtype
        check_kind(f"the array of {name}", target.dtype, self._operation.result_dtype(target.dtype, kind))
        if indexing.is_basic(indices):
            view = target[indexing.with_ellipsis(indices)]
            apply(self._operation, [view, b], view)
        else:
            values = beside(b, target, common_dtype([target.dtype, kind])) if isinstance(kind, type) else b
            selection.scatter(selection.select(target._view, indices), values._view, self._operation)
        mark_written([a] if is_instance(a, "torch", "Tensor") else [])

    def reduce(self, array: Any, axis: Axis = 0, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Matrix:
        self._check_among(list(_REDUCTIONS), "reduce")
        if self.__name__ in ("add", "multiply"):
            return _REDUCTIONS[self.__name__](array, axis, dtype, out, keepdims)
        return into(_REDUCTIONS[self.__name__](asarray(array, dtype), axis, keepdims=keepdims), out)

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Matrix:
        self._check_among(_ACCUMULATING, "accumulate")
        return into(reductions.accumulate(self._operation, array, whole(axis, "axis"), dtype), out)

    def outer(self, A: Any, B: Any, /, **options: Any) -> Any:
        first, second = as_arrays(f"{self.__name__}.outer", [A, B])
        return self(first[(..., *[None] * second.ndim)], second, **options)

    def __repr__(self) -> str:
        return f"<tercet.numpy.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__


def _converted(item: Any, dtype: Any, name: str) -> Any:
    if isinstance(item, Value):
        return item.astype(dtype)
    item = item if _is_number(item) or isinstance(item, np.ndarray) else asarray(item)
    check_kind(f"dtype of {name}", dtype, common_dtype([dtype, type(item) if type(item) in NUMBERS else item.dtype]))
    return dtype.type(item) if _is_number(item) else item.astype(dtype)


add, subtract, multiply, divide = map(Ufunc, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, power = map(Ufunc, ("floor_divide", "remainder", "power"))
negative, positive, absolute, sign = map(Ufunc, ("negative", "positive", "absolute", "sign"))
square, sqrt, reciprocal, hypot = map(Ufunc, ("square", "sqrt", "reciprocal", "hypot"))
minimum, maximum, copysign, nextafter = map(Ufunc, ("minimum", "maximum", "copysign", "nextafter"))
exp, exp2, expm1, logaddexp = map(Ufunc, ("exp", "exp2", "expm1", "logaddexp"))
log, log2, log10, log1p = map(Ufunc, ("log", "log2", "log10", "log1p"))
sin, cos, tan = map(Ufunc, ("sin", "cos", "tan"))
arcsin, arccos, arctan, arctan2 = map(Ufunc, ("arcsin", "arccos", "arctan", "arctan2"))
sinh, cosh, tanh = map(Ufunc, ("sinh", "cosh", "tanh"))
arcsinh, arccosh, arctanh = map(Ufunc, ("arcsinh", "arccosh", "arctanh"))
sigmoid, erf, lgamma = map(Ufunc, ("sigmoid", "erf", "lgamma"))
floor, ceil, trunc, rint = map(Ufunc, ("floor", "ceil", "trunc", "rint"))
isnan, isinf, isfinite, signbit = map(Ufunc, ("isnan", "isinf", "isfinite", "signbit"))
less, less_equal, greater, greater_equal = map(Ufunc, ("less", "less_equal", "greater", "greater_equal"))
equal, not_equal = map(Ufunc, ("equal", "not_equal"))
logical_and, logical_or, logical_xor, logical_not = (Ufunc(f"logical_{x}") for x in ("and", "or", "xor", "not"))
bitwise_and, bitwise_or, bitwise_xor = (Ufunc(f"bitwise_{x}") for x in ("and", "or", "xor"))
invert, left_shift, right_shift = map(Ufunc, ("invert", "left_shift", "right_shift"))

abs, mod, pow, true_divide = absolute, remainder, power, divide
asin, acos, atan, atan2, asinh, acosh, atanh = arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift
conj = conjugate = positive
