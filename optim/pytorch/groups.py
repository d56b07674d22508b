"""Reads PyTorch's `param_groups`, which are plain dicts that anyone may change between steps."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np

from ...devices.runtime.checks import check_count, check_flag, check_number
from ...kernels.update.fused import coefficient_row, state_names
from ..optimizer import Optimizer
from ..options import COMMON, Group, merged, options_of, replace_options
from ..step.coefficients import Conditions
from ..step.norm import Limits

#: Options of the whole optimizer. Every group holds them, because a state dict has no other place for them.
SHARED = ("max_grad_norm", "skip_nonfinite", "seed")
#: PyTorch's switches that must stay off, and why.
UNSUPPORTED = {
    "capturable": "Tercet's step cannot be captured into a CUDA graph",
    "differentiable": "autograd cannot follow Tercet's step",
}
_UNREAD = object()


def conditions_of(groups: Sequence[Mapping[str, Any]]) -> Conditions:
    if not groups:
        return Conditions(0, Limits())
    limit, skips, seed = (groups[0][name] for name in SHARED)
    limit = None if limit is None else check_number(limit, "max_grad_norm", above=True, below=False)
    conditions = Conditions(check_count(seed, "seed"), Limits(limit, check_flag(skips, "skip_nonfinite")))
    for group in groups[1:]:
        for name in SHARED:
            if group[name] != groups[0][name]:
                raise ValueError(
                    f"{name}: got {groups[0][name]!r} in one group and {group[name]!r} in another, expected one "
                    f"value for the whole optimizer; pass it to the constructor, or set optimizer.{name}"
                )
    return conditions


def _number(value: Any, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    """A float strictly between the limits. PyTorch also takes a bool, and one element in any shape."""
    if type(value) is not float:
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if isinstance(value, bool):
            value = int(value)
    return check_number(value, name, low, high, above=True)


def _betas(value: Any, name: str) -> tuple[float, float]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise TypeError(f"{name}: got {value!r}, expected a pair of numbers") from None
    return _number(first, f"{name}[0]", -1.0, 1.0), _number(second, f"{name}[1]", -1.0, 1.0)


def _flag(value: Any, name: str) -> bool:
    """PyTorch asks only whether a flag is true, so 1 and None serve."""
    return bool(value)


# PyTorch checks ranges in its constructors and never in a group, where a scheduler that aims at a rate of 0 may well
# leave -3e-20. So a group may hold whatever the formulas can compute with.
_PYTORCHS: dict[str, Callable[[Any, str], Any]] = {
    "betas": _betas,
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "dampening"), _number),
    **dict.fromkeys(("amsgrad", "nesterov", "maximize", "decoupled_weight_decay"), _flag),
}


def _checked(name: str, value: Any) -> Any:
    return _PYTORCHS[name](value, name) if name in _PYTORCHS else merged(COMMON, {name: value}, "a group")[name]


def check_arguments(rule: type[Optimizer], arguments: Mapping[str, Any]) -> None:
    """Refuse what PyTorch's constructor refuses though a group may hold it, such as a negative rate."""
    rule.check(merged({**COMMON, **rule.defaults}, GroupReader(rule, arguments).group, rule.__name__))
    conditions_of([arguments])


def plain(value: Any) -> Any:
    """An option in Python's own types, which `torch.load` trusts, instead of NumPy's or a configuration library's."""
    if isinstance(value, np.ndarray | np.generic):
        value = tuple(value) if value.ndim else value.item()  # type: ignore[arg-type]
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str):
        # `str(value)` would give the name of an enumeration's member.
        return str.__str__(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return (list if type(value) is list else tuple)(map(plain, value))
    return value


def _is_constant(value: Any) -> bool:
    """A scheduler changes a tensor in place, so seeing the same one again says nothing."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, float | int | str)


class GroupReader:
    """Keeps a checked `Group` equal to one of PyTorch's dicts."""

    def __init__(self, rule: type[Optimizer], given: Mapping[str, Any]) -> None:
        for name, reason in UNSUPPORTED.items():
            if given.get(name):
                raise ValueError(f"{name}: got {given[name]!r}, expected False; {reason}")
        defaults = {**COMMON, **rule.defaults}
        options = defaults | {name: _checked(name, given[name]) for name in defaults if name in given}
        self.group = Group(rule.__name__, options, Optimizer.check, ())
        self._rule = rule
        #: The names of the rule's state under these options.
        self.moments = self._moments()
        self._names = [name for name in (*defaults, *SHARED, *UNSUPPORTED) if name in given]
        self._read = itemgetter(*self._names)
        self._seen = [value if _is_constant(value) else _UNREAD for value in self._read(given)]

    def _moments(self) -> tuple[str, ...]:
        return state_names(self._rule, coefficient_row(self._rule, options_of(self.group), 1)[0])

    def follow(self, given: Mapping[str, Any]) -> Collection[str] | None:
        """Take over what has changed, and give its names; or None if it calls for other state or a refusal."""
        try:
            values, seen = self._read(given), self._seen
        except KeyError:
            return None
        if all(map(is_, values, seen)):
            return ()
        changed = [at for at, value in enumerate(values) if value is not seen[at]]
        changes = {self._names[at]: values[at] for at in changed}
        if not changes.keys().isdisjoint(("rounding", "state_dtype", *UNSUPPORTED)):
            return None
        checked = {name: _checked(name, value) for name, value in changes.items() if name not in SHARED}
        replace_options(self.group, options_of(self.group) | checked)
        for at in changed:
            seen[at] = values[at] if _is_constant(values[at]) else _UNREAD
        return changes if changes.keys() == {"lr"} or self._moments() == self.moments else None
