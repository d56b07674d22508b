"""The numbers that a step's kernels read, computed on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...kernels.math.random import step_key
from ...kernels.update.fused import Signature, coefficient_row
from ...kernels.update.rules import Rule
from ..options import Group
from .norm import Limits


class Conditions(NamedTuple):
    """What holds for a whole step, in every group."""

    seed: int
    limits: Limits
    grad_scale: float = 1.0
    #: The schedule's factor on every group's rate.
    rate_factor: float = 1.0


def _is_noisy(options: Mapping[str, Any]) -> bool:
    return options["state_dtype"] is not None or options["rounding"] == "stochastic"


def coefficients(rule: type[Rule], group: Group, step: int, conditions: Conditions) -> tuple[Signature, list[float]]:
    options = group._options
    if conditions.rate_factor != 1.0:
        options = options | {"lr": options["lr"] * conditions.rate_factor}
    return coefficient_row(
        rule, options, step, conditions.grad_scale, step_key(conditions.seed, step) if _is_noisy(options) else 0
    )


class Bucket:
    """Parameters of one group with one step count, which share their coefficients."""

    __slots__ = (
        "_conditions",
        "_head",
        "_is_noisy",
        "_is_quick",
        "_options",
        "group",
        "length",
        "rule",
        "signature",
        "steps",
    )

    def __init__(self, rule: type[Rule], group: Group, steps: int, conditions: Conditions) -> None:
        self.rule, self.group = rule, group
        #: Their count when the plan was made.
        self.steps = steps
        self.signature, row = coefficients(rule, group, steps + 1, conditions)
        self.length = len(row)
        self._options: object = None
        self._conditions: object = None
        self._head: list[float] = []
        self._is_noisy = _is_noisy(group._options)
        # Plain floats and switches that never change need no check at later steps.
        is_marked = hasattr(rule.coefficients, "has_same_switches")
        given = rule.coefficients(group._options, steps + 1) if is_marked else {}
        self._is_quick = bool(given) and all(type(value) in (float, bool) for value in given.values())

    def row(self, taken: int, conditions: Conditions) -> list[float] | None:
        """The coefficients after so many steps of the plan, or None if they call for other kernels."""
        step, options = self.steps + taken + 1, self.group._options
        if options is self._options and conditions is self._conditions:
            row = self._head + [x for x in self.rule.coefficients(options, step).values() if type(x) is not bool]
            if self._is_noisy:
                row[0] = step_key(conditions.seed, step)
            return row
        signature, row = coefficients(self.rule, self.group, step, conditions)
        if signature != self.signature:
            return None
        if self._is_quick and conditions.rate_factor == 1.0:
            self._head = row[: len(row) - sum(switch is None for _, switch in signature)]
            self._options, self._conditions = options, conditions
        return row
