"""Groups of parameters, and the checks on their options."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

from ..devices.runtime import recording
from ..devices.runtime.checks import check_betas, check_flag, check_number
from ..kernels.dtypes import DTypes, as_dtype

#: An optimizer's hook that refuses options which do not go together.
Check: TypeAlias = Callable[[Mapping[str, Any]], None]

#: The options that every optimizer has, whatever its rule.
COMMON: dict[str, Any] = {
    "lr": 1e-3,
    "weight_decay": 0.0,
    "decoupled_weight_decay": False,
    "l1_penalty": 0.0,
    "maximize": False,
    "rounding": "master",
    "state_dtype": None,
}
_FIXED = ("rounding", "state_dtype")
_ROUNDINGS = ("master", "stochastic", "nearest")


def _check_rounding(value: Any, argument: str) -> str:
    if not isinstance(value, str) or value not in _ROUNDINGS:
        raise ValueError(f"{argument}: got {value!r}, expected one of {', '.join(map(repr, _ROUNDINGS))}")
    return value


def _check_state_dtype(value: Any, argument: str) -> str | None:
    if value is None:
        return None
    try:
        return as_dtype(value, DTypes("float32", "bfloat16", "int8"), argument).name
    except TypeError as error:
        raise ValueError(f"{error}, or None") from None


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "betas": check_betas,
    "dampening": partial(check_number, low=-math.inf),
    "rounding": _check_rounding,
    "state_dtype": _check_state_dtype,
    **dict.fromkeys(
        ("lr", "eps", "weight_decay", "l1_penalty", "momentum", "lr_decay", "initial_accumulator_value"), check_number
    ),
}


def _check_like(default: Any, value: Any, name: str) -> Any:
    """An option of a user's own optimizer must be of its default's kind."""
    if isinstance(default, bool):
        return check_flag(value, name)
    if isinstance(default, int | float):
        # Infinity is a natural value for a limit.
        number = check_number(value, name, -math.inf, below=False)
        return int(value) if isinstance(default, int) and isinstance(value, numbers.Integral) else number
    if isinstance(default, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(default):
            raise TypeError(f"{name}: got {value!r}, expected {len(default)} values")
        return tuple(_check_like(like, item, f"{name}[{n}]") for n, (like, item) in enumerate(zip(default, value)))
    return value


def _is_known(name: str, default: Any) -> bool:
    """A user's optimizer may give a familiar name another meaning, such as three betas or a pair for eps."""
    try:
        if name not in COMMON:
            _CHECKS[name](default, name)
    except (KeyError, TypeError, ValueError):
        return False
    return name in _CHECKS


def merged(defaults: Mapping[str, Any], changes: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """`defaults` with checked changes."""
    result = dict(defaults)
    for name, value in changes.items():
        if name not in defaults:
            raise TypeError(f"{owner} has no option {name!r}; it has {', '.join(defaults)}")
        is_known = _is_known(name, defaults[name])
        result[name] = _CHECKS[name](value, name) if is_known else _check_like(defaults[name], value, name)
    return result


class Group(Mapping[str, Any]):
    """The options of some parameters. Assign to one, as in `group["lr"] = 0.01`; it holds from the next step."""

    def __init__(self, owner: str, options: dict[str, Any], check: Check, names: tuple[str, ...]) -> None:
        check(options)
        self._owner = owner
        self._options = options
        self._check = check
        #: The names of the group's parameters.
        self.names = names

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        recording.forbid("setting an optimizer's option (do that between calls, or give it a schedule)")
        options = merged(self._options, changes, self._owner)
        for name in _FIXED:
            if options[name] != self._options[name]:
                raise ValueError(f"{name} decides how state is stored, so it cannot change; make a new optimizer")
        self._check(options)
        return options

    def update(self, changes: Mapping[str, Any] | None = None, **more: Any) -> None:
        """Change several options at once, or none if one is refused."""
        self._options = self._changed({**(changes or {}), **more})

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __getitem__(self, name: str) -> Any:
        if recording.current.recorder is not None:
            recording.current.recorder.depend(f"the optimizer's {name}", partial(self.__getitem__, name))
        return self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __setattr__(self, name: str, value: Any) -> None:
        # `group.lr = x` would otherwise be accepted and do nothing.
        if not name.startswith("_") and (name != "names" or hasattr(self, "names")):
            raise AttributeError(f"cannot set {name!r} on a group; set an option with group[{name!r}] = value")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Group of {len(self.names)} parameter(s): {self._options}>"


#: A group's options as a dict. A change replaces it, so a step can tell by its identity that there has been none.
options_of: Callable[[Group], dict[str, Any]] = attrgetter("_options")


def replace_options(group: Group, options: dict[str, Any]) -> None:
    """With options that have been checked."""
    group._options = options


def update_all(groups: Sequence[Group], changes: Mapping[str, Any]) -> None:
    """Change every group, or none if one refuses."""
    for group, options in zip(groups, [group._changed(changes) for group in groups]):
        group._options = options
