"""What an update rule is, and Adam's. That one lies below the optimizers because every device supplies it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from math import sqrt as host_sqrt
from typing import Any, ClassVar, TypeVar

from ..ir.graph import Value, sqrt, where
from ..math.functions import maximum

_HOOKS = {"coefficients": ("options", "step"), "update": ("p", "g", "state", "c"), "check": ("options",)}
_same_switches: list[Callable[..., Any]] = []


Hook = TypeVar("Hook", bound=Callable[..., Any])


def same_switches(coefficients: Hook) -> Hook:
    """Marks a `coefficients` whose names and bools follow from the options alone, so a step need not check them."""
    _same_switches.append(coefficients)
    return coefficients


def has_same_switches(rule: type[Rule]) -> bool:
    return rule.coefficients in _same_switches


class Rule:
    """The two hooks that define an optimizer. Weight decay, scaling and precision are applied around them."""

    #: The names of the state values that are never negative, such as a mean of squares.
    squares: ClassVar[tuple[str, ...]] = ()
    #: Whether `step` starts again at 1 when an option gives the rule its first state.
    counts_from_state: ClassVar[bool] = False
    _traced: ClassVar[dict[Any, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._traced = {}
        if isinstance(cls.squares, str):
            raise TypeError(f"{cls.__name__}.squares: got a string, expected a tuple such as ({cls.squares!r},)")
        for hook, arguments in _HOOKS.items():
            try:
                if hook in vars(cls):
                    inspect.signature(getattr(cls, hook)).bind(*arguments)
            except TypeError:
                raise TypeError(
                    f"{cls.__name__}.{hook}: expected a @staticmethod that takes ({', '.join(arguments)}), without self"
                ) from None

    @staticmethod
    @same_switches
    def coefficients(options: Mapping[str, Any], step: int) -> Mapping[str, float | bool]:
        """Runs on the host, in float64, before each step; `step` counts from 1.

        A float reaches `update` as a run-time value. A bool reaches it as a plain bool, and selects a kernel.
        """
        return {"lr": options["lr"]}

    @staticmethod
    def update(p: Value, g: Value, state: Any, c: Any) -> Any:
        """Traced once. Returns the new parameter; reads and assigns attributes of `state`, which start at zero."""
        raise NotImplementedError("an optimizer defines update(p, g, state, c)")


class AdamRule(Rule):
    """Kingma and Ba (2015), with AMSGrad from Reddi, Kale and Kumar (2018)."""

    squares = ("exp_avg_sq", "max_exp_avg_sq")

    @staticmethod
    @same_switches
    def coefficients(options: Mapping[str, Any], step: int) -> Mapping[str, float | bool]:
        beta1, beta2 = options["betas"]
        return {
            "gain1": 1 - beta1,
            "beta2": beta2,
            "gain2": 1 - beta2,
            "step_size": options["lr"] / one_minus_power(beta1, step),
            "unbias2": 1 / host_sqrt(one_minus_power(beta2, step)),
            "eps": options["eps"],
            "amsgrad": options["amsgrad"],
        }

    @staticmethod
    def update(p: Value, g: Value, state: Any, c: Any) -> Any:
        state.exp_avg = m = lerp(state.exp_avg, g, c.gain1)
        v = state.exp_avg_sq = c.beta2 * state.exp_avg_sq + c.gain2 * g * g
        if c.amsgrad:
            v = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, v)
        return p - m / (sqrt(v) * c.unbias2 + c.eps) * c.step_size


def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Interpolate from the nearer end, so that weights of 0 and 1 are exact."""
    near_start = weight < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


def one_minus_power(beta: float, step: int) -> float:
    """1 - beta**step by doubling, without cancellation and without the C library's `pow`, which varies by system."""
    # The two parts repeat from step to step, so they are remembered.
    high, low = _one_minus_power(beta, step & ~63), _one_minus_power(beta, step & 63)
    return high + (low - high * low)


@lru_cache(maxsize=1024)
def _one_minus_power(beta: float, step: int) -> float:
    result, doubled = 0.0, 1.0 - beta
    while step:
        if step & 1:
            result += doubled - result * doubled
        doubled *= 2.0 - doubled
        step >>= 1
    return result
