"""The numbers that a step's kernels read, computed on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...kernels.math.random import step_key
from ...kernels.update.fused import Signature, coefficient_row
from ...kernels.update.rules import Rule, has_same_switches
from ..options import options_of
from .norm import Limits
from .parameters import ParameterEntry


class Conditions(NamedTuple):
    """What holds for a whole step, in every group."""

    seed: int
    limits: Limits
    grad_scale: float = 1.0
    #: The schedule's factor on every group's rate.
    rate_factor: float = 1.0


def _is_noisy(options: Mapping[str, Any]) -> bool:
    return options["state_dtype"] is not None or options["rounding"] == "stochastic"


def coefficients(
    rule: type[Rule], options: dict[str, Any], step: int, conditions: Conditions
) -> tuple[Signature, list[float]]:
    if conditions.rate_factor != 1.0:
        options = options | {"lr": options["lr"] * conditions.rate_factor}
    return coefficient_row(
        rule, options, step, conditions.grad_scale, step_key(conditions.seed, step) if _is_noisy(options) else 0
    )


class Bucket:
    """Parameters of one group with one step count, which share their coefficients."""

    def __init__(self, rule: type[Rule], first: ParameterEntry, conditions: Conditions) -> None:
        self._rule, self._first = rule, first
        options, step = options_of(first.group), first.steps + 1
        self.signature, row = coefficients(rule, options, step, conditions)
        self.length = len(row)
        self._is_noisy = _is_noisy(options)
        # Most of a row's cost is in checking the signature, which cannot change if the rule says so and gives floats.
        given = rule.coefficients(options, step) if has_same_switches(rule) else {}
        self._has_fixed_signature = bool(given) and all(type(value) in (float, bool) for value in given.values())
        #: The options and conditions of the last checked row, and its first part, which depends on them alone.
        self._checked: tuple[object, object, list[float]] = None, None, []

    def row(self, conditions: Conditions) -> list[float] | None:
        """The coefficients of the next step, or None if they call for other kernels."""
        step, options = self._first.steps + 1, options_of(self._first.group)
        old_options, old_conditions, head = self._checked
        if options is old_options and conditions is old_conditions:
            row = head + [x for x in self._rule.coefficients(options, step).values() if type(x) is not bool]
            if self._is_noisy:
                row[0] = step_key(conditions.seed, step)
            return row
        signature, row = coefficients(self._rule, options, step, conditions)
        if signature != self.signature:
            return None
        if self._has_fixed_signature and conditions.rate_factor == 1.0:
            self._checked = options, conditions, row[: len(row) - sum(switch is None for _, switch in signature)]
        return row
