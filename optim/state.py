"""An optimizer's state dict: plain numbers, strings, lists and dicts, and arrays under "state"."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..devices.interop.foreign import view_of
from ..devices.runtime.checks import check_count, check_flag, check_number
from ..devices.runtime.memory import download
from ..devices.runtime.overlap import find_overlap
from ..kernels.layout import Layout
from ..kernels.update.fused import coefficient_row, state_names
from ..matrix.io.names import is_array, listed, mismatched_names
from ..matrix.io.stored import StoredArray
from . import schedules
from .options import Check, Group, merged, replace_options
from .schedules import Schedule
from .step.coefficients import Conditions
from .step.norm import Limits
from .step.parameters import SCALES, ParameterEntry, allocate_state
from .step.stepper import Stepper

_KEYS = ("optimizer", "steps", "seed", "max_grad_norm", "skip_nonfinite", "schedule", "groups", "state")


def export(
    stepper: Stepper, groups: Sequence[Group], conditions: Conditions, schedule: Schedule | None, copy: bool
) -> dict[str, Any]:
    stepper.settle(conditions)
    return {
        "optimizer": stepper.rule.__name__,
        "steps": stepper.steps,
        "seed": conditions.seed,
        **conditions.limits._asdict(),
        "schedule": schedules.describe(schedule),
        "groups": [{"params": list(group.names), **group} for group in groups],
        "state": {p.name: {"step": p.steps} | arrays for p, arrays in zip(stepper.parameters, stepper.arrays(copy))},
    }


def _mapping(value: Any, argument: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{argument}: got {type(value).__name__}, expected a dict")
    return value


def _check_names(expected: Any, given: Mapping[str, Any], argument: str) -> None:
    if given.keys() != set(expected):
        raise ValueError(f"{argument} does not fit the optimizer; {mismatched_names(expected, given)}")


def _group_options(
    groups: Sequence[Group], defaults: Mapping[str, Any], check: Check, saved_groups: Any
) -> list[dict[str, Any]]:
    """For each of the optimizer's groups, the options that its parameters were saved with."""
    if not isinstance(saved_groups, list | tuple):
        raise TypeError(f"state_dict['groups']: got {type(saved_groups).__name__}, expected a list")
    by_name: dict[str, dict[str, Any]] = {}
    for number, saved in enumerate(saved_groups):
        argument = f"state_dict['groups'][{number}]"
        _check_names(["params", *defaults], _mapping(saved, argument), argument)
        names = saved["params"]
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{argument}['params']: got {type(names).__name__}, expected a list of names")
        options = merged(defaults, {k: v for k, v in saved.items() if k != "params"}, argument)
        check(options)
        if twice := [name for name in names if name in by_name]:
            raise ValueError(f"{argument}['params']: {listed(twice)} are in an earlier group too")
        by_name |= dict.fromkeys(names, options)
    _check_names([name for group in groups for name in group.names], by_name, "state_dict['groups']")

    def of(group: Group) -> dict[str, Any]:
        if others := [name for name in group.names if by_name[name] != by_name[group.names[0]]]:
            raise ValueError(
                f"state_dict: {listed(others)} and {group.names[0]!r} were saved with different options but are in "
                f"one group here; group the parameters as they were saved"
            )
        return dict(by_name[group.names[0]] if group.names else group)

    return [of(group) for group in groups]


def _layouts(
    parameter: ParameterEntry, needed: tuple[str, ...], saved: Mapping[str, Any], options: Any
) -> dict[str, Layout]:
    """The state that is needed, and any that options which are now off have left behind."""
    spare = [str(n) for n in saved if n not in ("step", "master", "residual", *needed) and not str(n).endswith(SCALES)]
    return parameter.state_layouts([*needed, *spare], options)


def _problems(parameter: ParameterEntry, layouts: Mapping[str, Layout], saved: Mapping[str, Any]) -> list[str]:
    if saved.keys() != {"step", *layouts}:
        return [f"{parameter.label} ({mismatched_names(['step', *layouts], saved)})"]
    problems = []
    for name, layout in layouts.items():
        array, dtype, shape = saved[name], layout.dtype, parameter.saved_shape(name, layout)
        came = (
            f"{str(array.dtype).removeprefix('torch.')} {tuple(array.shape)}" if is_array(array) else repr(array)[:40]
        )
        if came != f"{dtype} {shape}":
            problems.append(f"{name} of {parameter.label} (got {came}, expected {dtype} {shape})")
    return problems


def _sources(parameters: Sequence[ParameterEntry], saved: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """The saved arrays by parameter and name, such that copying them into the state can no longer go wrong."""
    arrays: dict[tuple[str, str], Any] = {}
    views = {}
    for parameter in parameters:
        for name in saved[parameter.name].keys() - {"step"}:
            key, array = (parameter.name, name), saved[parameter.name][name]
            if isinstance(array, StoredArray):
                arrays[key] = array
                continue
            # An array that is mapped from a file may start at any byte, and one with no axes may be a scalar.
            is_awkward = isinstance(array, np.generic) or (isinstance(array, np.ndarray) and not array.flags.aligned)
            arrays[key] = np.array(array) if is_awkward else array
            views[key] = view_of(arrays[key], f"{name} of {parameter.label}", parameter.view.device)
    # Views from `copy=False` could be overwritten before they are read.
    if find_overlap([*views.values(), *(view for p in parameters for view in p.state.values())]):
        return arrays | {key: download(view) for key, view in views.items()}
    return arrays


def prepare_load(
    stepper: Stepper,
    groups: Sequence[Group],
    defaults: Mapping[str, Any],
    check: Check,
    schedule: Schedule | None,
    saved: Mapping[str, Any],
) -> tuple[Conditions, Schedule | None, Callable[[], None]]:
    """Make every check and allocation. Gives what was saved, and a function that writes the options and the state."""
    rule, names = stepper.rule, [parameter.name for parameter in stepper.parameters]
    _check_names(_KEYS, _mapping(saved, "state_dict"), "state_dict")
    if saved["optimizer"] != rule.__name__:
        raise ValueError(f"state_dict: got the state of {saved['optimizer']!r}, expected that of {rule.__name__!r}")
    _check_names(names, _mapping(saved["state"], "state_dict['state']"), "state_dict['state']")
    steps, limit = check_count(saved["steps"], "state_dict['steps']"), saved["max_grad_norm"]
    limits = Limits(
        None if limit is None else check_number(limit, "state_dict['max_grad_norm']", above=True, below=False),
        check_flag(saved["skip_nonfinite"], "state_dict['skip_nonfinite']"),
    )
    conditions = Conditions(check_count(saved["seed"], "state_dict['seed']"), limits)
    schedule = schedules.rebuild(saved["schedule"], schedule)
    options = dict(zip(map(id, groups), _group_options(groups, defaults, check, saved["groups"])))

    counts, wanted, problems = [], [], []
    for parameter in stepper.parameters:
        own, entry = options[id(parameter.group)], _mapping(saved["state"][parameter.name], parameter.label)
        counts.append(check_count(entry.get("step"), f"the step of {parameter.label}"))
        needed = state_names(rule, coefficient_row(rule, own, counts[-1] + 1)[0])
        wanted.append(layouts := _layouts(parameter, needed, entry, own))
        problems += _problems(parameter, layouts, entry)
    if problems:
        raise ValueError(f"state_dict does not fit the optimizer; mismatched: {listed(problems, str)}")
    sources = _sources(stepper.parameters, saved["state"])
    # State that fits is written in place, so that loading needs no second copy of it.
    missing = [
        (p, {name: x for name, x in layouts.items() if name not in p.state or p.state[name].layout != x})
        for p, layouts in zip(stepper.parameters, wanted)
    ]
    fresh = allocate_state(missing)

    def write() -> None:
        stepper.set_steps(steps)
        for group in groups:
            replace_options(group, options[id(group)])
        for parameter, count, layouts, added in zip(stepper.parameters, counts, wanted, fresh):
            parameter.steps = count
            parameter.state = {name: added.get(name) or parameter.state[name] for name in layouts}
            for name in layouts:
                parameter.fill_state(name, sources[parameter.name, name])

    return conditions, schedule, write
