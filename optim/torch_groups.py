"""Reads PyTorch's `param_groups`, which are plain dicts that anyone may change between steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

from ..devices.checks import check_count, check_flag, check_number
from ..kernels.update import coefficient_row, state_names
from .coefficients import Conditions
from .guard import Limits
from .optimizer import Optimizer
from .options import COMMON, Group, merged

#: Options of the whole optimizer. Every group holds them, because a state dict has no other place for them.
SHARED = ("max_grad_norm", "skip_nonfinite", "seed")
#: PyTorch's switches that must stay off, and why.
UNSUPPORTED = {
    "capturable": "Tercet's step cannot be captured into a CUDA graph",
    "differentiable": "autograd cannot follow Tercet's step",
}
_UNREAD = object()


def conditions(groups: Sequence[Mapping[str, Any]]) -> Conditions:
    limit, skips, seed = (groups[0][name] for name in SHARED)
    limit = None if limit is None else check_number(limit, "max_grad_norm", above=True, below=False)
    now = Conditions(check_count(seed, "seed"), Limits(limit, check_flag(skips, "skip_nonfinite")))
    for group in groups[1:]:
        for name in SHARED:
            if group[name] != groups[0][name]:
                raise ValueError(
                    f"{name}: got {groups[0][name]!r} in one group and {group[name]!r} in another, expected one "
                    f"value for the whole optimizer; pass it to the constructor, or set optimizer.{name}"
                )
    return now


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
        options = merged(defaults, {name: given[name] for name in defaults if name in given}, rule.__name__)
        self.group = Group(rule.__name__, options, rule.check, ())
        self._rule = rule
        #: The names of the rule's state under these options.
        self.moments = self._moments()
        self._names = [name for name in (*defaults, *SHARED, *UNSUPPORTED) if name in given]
        self._read = itemgetter(*self._names)
        self._seen = [value if _is_constant(value) else _UNREAD for value in self._read(given)]

    def _moments(self) -> tuple[str, ...]:
        return state_names(self._rule, coefficient_row(self._rule, self.group._options, 1)[0])

    def follow(self, given: Mapping[str, Any]) -> Collection[str] | None:
        """Take over what has changed, and give its names; or None if it calls for other state or a refusal."""
        values, seen = self._read(given), self._seen
        if all(map(is_, values, seen)):
            return ()
        changed = [at for at, value in enumerate(values) if value is not seen[at]]
        changes = {self._names[at]: values[at] for at in changed}
        if not changes.keys().isdisjoint(("rounding", "state_dtype", *UNSUPPORTED)):
            return None
        self.group.update({name: value for name, value in changes.items() if name not in SHARED})
        for at in changed:
            seen[at] = values[at] if _is_constant(values[at]) else _UNREAD
        return changes if changes.keys() == {"lr"} or self._moments() == self.moments else None
