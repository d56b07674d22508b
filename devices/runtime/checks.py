"""Checks on arguments that the bare kernel, Matrix and the optimizers share."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOAT64, FLOATS, arithmetic
from . import listening
from .view import View, no_float64


def check_number(
    value: Any, argument: str, low: float = 0.0, high: float = math.inf, *, above: bool = False, below: bool = True
) -> float:
    """A float from `low` to `high`; `above` and `below` exclude those ends."""
    number = value
    if type(number) is not float:
        # One-element arrays and tensors count, since schedules often give them.
        if getattr(number, "shape", None) in ((), (1,)) and hasattr(number, "item"):
            number = number.item()
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise TypeError(f"{argument}: got {value!r}, expected a number")
        listening.before_using(number, f"giving it as the option {argument}")
        number = float(number) if abs(number) < 2**1023 else math.nan  # type: ignore[operator]
    if not ((number > low if above else number >= low) and (number < high if below else number <= high)):
        lower = "" if low == -math.inf else f" {'above' if above else 'of at least'} {low:g}"
        upper = "" if high == math.inf else f" and {'below' if below else 'at most'} {high:g}"
        raise ValueError(f"{argument}: got {value!r}, expected a finite number{lower}{upper}")
    return number


def check_count(value: Any, argument: str, low: int = 0, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument}: got {value!r}, expected a whole number")
    if not low <= int(value) <= high:
        raise ValueError(f"{argument}: got {value!r}, expected a whole number from {low} to {high:,}")
    return int(value)


def check_flag(value: Any, argument: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument}: got {value!r}, expected True or False")
    return bool(value)


def check_betas(value: Any, argument: str) -> tuple[float, float]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise TypeError(f"{argument}: got {value!r}, expected a pair of numbers") from None
    return check_number(first, f"{argument}[0]", high=1.0), check_number(second, f"{argument}[1]", high=1.0)


def check_float(view: View, argument: str) -> None:
    dtype = view.layout.dtype
    if dtype not in FLOATS:
        raise TypeError(f"{argument}: got dtype {dtype}, expected one of {FLOATS}")
    if arithmetic(dtype) == FLOAT64 and not view.device.info.float64:
        raise no_float64(view.device, argument)


def check_writeable(view: View, argument: str) -> None:
    if not view.writeable:
        raise ValueError(f"{argument}: got a read-only array, expected one that can be written in place")
    if view.layout.may_repeat_elements:
        raise ValueError(
            f"{argument}: got a view whose elements overlap each other (shape {view.layout.shape}, "
            f"strides {view.layout.strides}), expected one that can be written in place"
        )


def check_same_device(view: View, argument: str, other: View, other_argument: str) -> None:
    if view.device.info is not other.device.info:
        raise ValueError(
            f"{argument} is on device {view.device} but {other_argument} is on device {other.device}; "
            f"data never moves implicitly, so copy one with Matrix(array, device=...) or .to(device)"
        )


def check_shape(view: View, argument: str, shape: tuple[int, ...]) -> None:
    if view.layout.shape != shape:
        raise ValueError(f"{argument}: got shape {view.layout.shape}, expected {shape}")
