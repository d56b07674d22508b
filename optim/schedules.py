"""Learning-rate schedules: functions of the steps applied so far, from 0, that give a factor on the rate.

They use plain arithmetic only. The C library's `pow` and `cos` differ between systems in the last bit.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..devices.runtime.checks import check_count, check_number

Schedule: TypeAlias = Callable[[int], float]

__all__ = ["Cosine", "Exponential", "StepDecay", "Warmup"]

_CUSTOM = "custom"
_MAX_NESTING = 32


def check_schedule(value: Any, argument: str) -> Schedule | None:
    if value is not None and (not callable(value) or isinstance(value, type)):
        raise TypeError(f"{argument}: got {value!r}, expected a function of the step, such as Cosine(1000), or None")
    return value


def _power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def _sine(angle: float) -> float:
    """For angles up to a quarter turn."""
    series = 1.0
    for k in range(24, 0, -2):
        series = 1.0 - series * angle * angle / (k * (k + 1))
    return min(angle * series, 1.0)


def _set(schedule: object, **fields: Any) -> None:
    vars(schedule).update(fields)


@dataclass(frozen=True)
class Warmup:
    """Rises in a line from 1/steps to 1. Then it stays at 1, or follows `then` from its own step 0."""

    steps: int
    then: Schedule | None = None

    def __post_init__(self) -> None:
        _set(self, steps=check_count(self.steps, "steps"), then=check_schedule(self.then, "then"))

    def __call__(self, step: int) -> float:
        if step < self.steps:
            return (step + 1) / self.steps
        return 1.0 if self.then is None else self.then(step - self.steps)


@dataclass(frozen=True)
class Cosine:
    """Falls along half a cosine from 1 to `final` over `steps`, and stays there."""

    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        _set(self, steps=check_count(self.steps, "steps", 1), final=check_number(self.final, "final"))

    def __call__(self, step: int) -> float:
        if step <= 0:
            return 1.0
        sine = _sine(math.pi / 2 * max(self.steps - step, 0) / self.steps)
        return self.final + (1.0 - self.final) * sine * sine


@dataclass(frozen=True)
class StepDecay:
    """Multiplies by `gamma` after each `every` steps."""

    every: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        _set(self, every=check_count(self.every, "every", 1), gamma=check_number(self.gamma, "gamma"))

    def __call__(self, step: int) -> float:
        return _power(self.gamma, max(step, 0) // self.every)


@dataclass(frozen=True)
class Exponential:
    """Multiplies by `gamma` after each step."""

    gamma: float

    def __post_init__(self) -> None:
        _set(self, gamma=check_number(self.gamma, "gamma"))

    def __call__(self, step: int) -> float:
        return _power(self.gamma, max(step, 0))


_BUILT_IN: dict[str, Any] = {"warmup": Warmup, "cosine": Cosine, "step_decay": StepDecay, "exponential": Exponential}


def describe(schedule: Any) -> dict[str, Any] | None:
    """A schedule as data. A user's function is code, so it is only noted."""
    if schedule is None:
        return None
    for kind, built_in in _BUILT_IN.items():
        if type(schedule) is built_in:
            fields = {field.name: getattr(schedule, field.name) for field in dataclasses.fields(schedule)}
            return {"kind": kind} | fields | ({"then": describe(fields["then"])} if "then" in fields else {})
    return {"kind": _CUSTOM}


def rebuild(description: Any, current: Any, depth: int = 0) -> Schedule | None:
    """The schedule that was described, with `current`'s function wherever that had a user's own."""
    if description is None:
        return None
    kind = description.get("kind") if isinstance(description, Mapping) else None
    if kind == _CUSTOM:
        if current is None:
            raise ValueError("state_dict: it was saved with a schedule function, so give this optimizer that schedule")
        return current  # type: ignore[no-any-return]
    if not isinstance(kind, str) or kind not in _BUILT_IN or depth > _MAX_NESTING:
        raise ValueError(f"state_dict['schedule']: got the kind {kind!r}, expected one of {', '.join(_BUILT_IN)}")
    fields = {name: value for name, value in description.items() if name != "kind"}
    if "then" in fields:
        fields["then"] = rebuild(fields["then"], getattr(current, "then", None), depth + 1)
    try:
        return _BUILT_IN[kind](**fields)  # type: ignore[no-any-return]
    except (TypeError, ValueError) as error:
        raise ValueError(f"state_dict['schedule']: {error}") from None
