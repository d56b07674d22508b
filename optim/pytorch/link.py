"""Ties a PyTorch optimizer's `param_groups` and `state` to Tercet's stepper, and notices when they have changed."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import numpy as np
import torch

from ...devices.interop.foreign import mark_written, view_of
from ...devices.interop.guard import ArrayGuard
from ...devices.runtime.overlap import find_overlap
from ...devices.runtime.signals import Interrupts
from ..optimizer import Optimizer
from ..options import options_of
from ..result import StepResult
from ..step.coefficients import Conditions
from ..step.parameters import ParameterEntry
from ..step.stepper import Stepper
from .groups import SHARED, GroupReader, conditions_of
from .state import Entry, Groups, borrowed, completed, is_shared, names_in, track

_gradient = attrgetter("grad")
_address = torch.Tensor.data_ptr


class Link:
    """Steps a PyTorch optimizer's tensors.

    It keeps no tensor's memory alive, so `step` is safe only straight after `__init__`, or after `follow` gave True.
    """

    def __init__(self, rule: type[Optimizer], groups: Groups, state: MutableMapping[Any, Entry]) -> None:
        self._conditions = conditions_of(groups)
        self._groups = [(GroupReader(rule, group), list(group["params"])) for group in groups]
        self._tensors: list[torch.Tensor] = []
        #: The parameters for which no state is made until they get a gradient.
        self._idle: list[torch.Tensor] = []
        self._entries: list[Entry] = []
        self._parameters: list[ParameterEntry] = []
        #: The `step` tensors that other processes count in too, by their parameter's place in `_tensors`.
        self._shared: dict[int, torch.Tensor] = {}
        # By identity, so that a parameter that is listed twice is updated once.
        members: dict[int, tuple[torch.Tensor, str | None, GroupReader]] = {}
        for (reader, tensors), group in zip(self._groups, groups):
            for tensor, name in zip(tensors, names_in(group)):
                members.setdefault(id(tensor), (tensor, name, reader))
        for position, (tensor, name, reader) in enumerate(members.values()):
            given = state.get(tensor, {})
            if tensor.grad is None and not (given and tensor.requires_grad):
                self._idle.append(tensor)
                continue
            parameter = track(tensor, position, name, reader)
            entry = completed(rule, parameter, tensor, reader.moments, given, copy=False)
            parameter.steps = entry["step"]
            for key, layout in parameter.state_layouts(reader.moments, options_of(reader.group)).items():
                parameter.state[key] = borrowed(entry[key], f"{key} of {parameter.label}")._replace(layout=layout)
            if is_shared(given.get("step")):
                self._shared[len(self._tensors)] = given["step"]
            self._tensors.append(tensor)
            self._entries.append(entry)
            self._parameters.append(parameter)

        self._passes: list[tuple[Stepper, list[int]]] = []
        for places in _passes(self._parameters, self._conditions):
            self._passes.append((stepper := Stepper(rule, is_for_pytorch=True), places))
            stepper.add([self._parameters[at] for at in places], self._conditions)
        #: A stepper counts a step in one piece with the update, so this one's `steps` tells whether one was applied.
        self._first = self._passes[0][0] if self._passes else Stepper(rule)
        #: Whether a gradient has come lazily conjugated or negated. Asking each one at every step would be slow.
        self._has_lazy_gradients = False
        self._guard = ArrayGuard([parameter.view.device for parameter in self._parameters])
        self._tensors_seen = self._guard.check(self._tensors) if self._tensors else None
        #: Each parameter's count. The unshared `step` tensors lie in it, so one addition counts a step for all.
        self._counts = np.array([parameter.steps for parameter in self._parameters], np.float64)
        self._ones = np.ones_like(self._counts)
        #: The counts as this link left them, which shows whether someone else has written to them.
        self._counted = self._counts.tobytes()
        #: A step that has been counted but may have been skipped, and which parameters had a gradient in it.
        self._in_doubt: tuple[StepResult, list[bool]] | None = None
        #: During a step: `_counted` and `_first.steps` from before it, and which parameters have a gradient.
        self._under_way: tuple[bytes, int, list[bool]] | None = None
        self._needs_recount = False

    def first_step(self, grad_scale: float, state: MutableMapping[Any, Entry]) -> StepResult:
        """The entries go into `state` only once the weights have moved, so that a refused step changes nothing."""
        try:
            result = self.step(grad_scale)
        except BaseException:
            if self._first.steps:
                self._publish(state)
            raise
        self._publish(state)
        return result

    def _publish(self, state: MutableMapping[Any, Entry]) -> None:
        own: dict[int, set[str]] = {}
        steps: set[int] = set()
        with torch.inference_mode(False):
            for at, (tensor, entry, parameter) in enumerate(zip(self._tensors, self._entries, self._parameters)):
                live = state.setdefault(tensor, {})
                # One tensor that was put into two entries cannot hold both counts.
                old = None if id(live.get("step")) in steps else live.get("step")
                entry["step"] = self._shared[at] if at in self._shared else _moved(old, self._counts[at, ...])
                steps.add(id(entry["step"]))
                live.clear()
                live.update(entry)
                own[id(tensor)] = {"step", *parameter.state}
        self._entries = []
        self._is_own = [name in own.get(id(key), ()) for key, entry in state.items() for name in _names(entry)]
        self._is_all_own = all(self._is_own)
        self._state_seen = self._fingerprint(state)
        # While a tensor's storage lives, no other tensor can turn up at its address.
        self._freed: list[object] = []
        storages = [state[tensor][name].untyped_storage() for tensor in self._tensors for name in own[id(tensor)]]
        self._storages = [weakref.ref(storage, self._freed.append) for storage in storages]

    def _fingerprint(self, state: MutableMapping[Any, Entry]) -> object:
        try:
            values = list(chain.from_iterable(map(dict.values, state.values())))
        except TypeError:
            values = [entry[name] for entry in state.values() for name in _names(entry)]
        own = values if self._is_all_own else list(compress(values, self._is_own))
        try:
            return len(values), list(map(id, state)), list(map(id, own)), list(map(_address, own))
        except (TypeError, RuntimeError):
            return None

    def follow(self, groups: Groups, state: MutableMapping[Any, Entry]) -> bool:
        """Take over changed options, and say whether all else is as it was. Unless so, the link is of no more use."""
        if len(groups) != len(self._groups) or self._freed or self._counts.tobytes() != self._counted:
            return False
        for group, (reader, tensors) in zip(groups, self._groups):
            listed, changed = group["params"], reader.follow(group)
            if changed is None or len(listed) != len(tensors) or not all(map(is_, listed, tensors)):
                return False
            if changed and any(name in changed for name in SHARED):
                conditions = conditions_of(groups)
                if conditions.limits.need_norm != self._conditions.limits.need_norm:
                    return False
                self._conditions = conditions
        return (
            (not self._idle or all(map(is_, map(_gradient, self._idle), repeat(None))))
            and self._fingerprint(state) == self._state_seen
            and (not self._tensors or self._guard.check(self._tensors).matches(self._tensors_seen))
            and (not self._shared or self._follow_shared())
        )

    def _follow_shared(self) -> bool:
        """Take over the steps that other processes have counted, which is much quicker than making a new link."""
        counts = {at: step.item() for at, step in self._shared.items()}
        if all(count == self._counts[at] for at, count in counts.items()):
            return True
        if not all(count >= 0 and count % 1 == 0 for count in counts.values()):
            return False
        for stepper, _ in self._passes:
            stepper.forget_plan()
        for at, count in counts.items():
            self._counts[at] = self._parameters[at].steps = int(count)
        self._counted = self._counts.tobytes()
        return True

    def step(self, grad_scale: float) -> StepResult:
        """Whatever this raises, the weights, their state and their counts have taken the whole step or none of it."""
        try:
            return self._step_and_share(grad_scale) if self._shared else self._step(grad_scale)
        except ValueError:
            gradients = [gradient for gradient in map(_gradient, self._tensors) if gradient is not None]
            if self._has_lazy_gradients or not any(gradient.is_conj() or gradient.is_neg() for gradient in gradients):
                raise
        self._has_lazy_gradients = True
        return self.step(grad_scale)

    def _step_and_share(self, grad_scale: float) -> StepResult:
        before = self._counts.copy()
        with Interrupts():
            try:
                return self._step(grad_scale)
            finally:
                self.settle()
                # Added rather than assigned, since another process may have counted in the meantime.
                for at, step in self._shared.items():
                    step.data.add_(int(self._counts[at] - before[at]))

    def _step(self, grad_scale: float) -> StepResult:
        conditions = self._conditions if grad_scale == 1.0 else self._conditions._replace(grad_scale=grad_scale)
        gradients = list(map(_gradient, self._tensors))
        if self._has_lazy_gradients:
            gradients = [
                gradient if gradient is None else gradient.resolve_conj().resolve_neg() for gradient in gradients
            ]
        is_active = list(map(is_not, gradients, repeat(None)))
        try:
            self._under_way = self._counted, self._first.steps, is_active
            if len(self._passes) == 1:
                result = self._first.step(gradients, conditions)
            else:
                result = self._step_in_passes(gradients, conditions)
            if all(is_active):
                mark_written(self._tensors)
                self._counts += self._ones
            else:
                mark_written(list(compress(self._tensors, is_active)))
                self._counts += is_active
            self._counted = self._counts.tobytes()
            if conditions.limits.skip_nonfinite:
                self._in_doubt = result, is_active
        except BaseException:
            # A signal handler can raise anything, and mostly does so between the update and its count.
            self._needs_recount = True
            raise
        finally:
            if self._needs_recount:
                self.settle()
            self._under_way, self._needs_recount = None, False
        return result

    def _step_in_passes(self, gradients: Sequence[Any], conditions: Conditions) -> StepResult:
        # A later pass must not refuse a gradient after an earlier one has run.
        for _, places in self._passes[1:]:
            for parameter, gradient in ((self._parameters[at], gradients[at]) for at in places):
                if gradient is not None:
                    parameter.check_gradient(view_of(gradient, f"the gradient of {parameter.label}"))
        with Interrupts():
            for stepper, places in self._passes:
                stepper.step([gradients[at] for at in places], conditions)
        return StepResult(0.0 if conditions.limits.need_norm else None)

    def settle(self) -> None:
        """Make the counts those of the steps that have been applied. This waits for the last one's verdict."""
        if self._under_way is not None:
            # The step has raised, or a signal handler reads the state. In that case the step goes on and counts again.
            counted, applied, is_active = self._under_way
            with Interrupts():
                self._counts[:] = np.frombuffer(counted)
                if self._first.steps > applied:
                    self._counts += is_active
                    mark_written(list(compress(self._tensors, is_active)))
                self._counted, self._in_doubt, self._needs_recount = self._counts.tobytes(), None, True
        elif (in_doubt := self._in_doubt) is not None:
            result, is_active = in_doubt
            if result.skipped:
                self._uncount(is_active)
            self._in_doubt = None

    def _uncount(self, is_active: list[bool]) -> None:
        with Interrupts():
            # A signal handler that reads the state may have got here first.
            if self._in_doubt is not None:
                counted = np.frombuffer(self._counted)
                np.copyto(self._counts, counted - is_active, where=self._counts == counted)
                self._counted, self._in_doubt = (counted - is_active).tobytes(), None


def _moved(step: Any, count: np.ndarray[Any, Any]) -> torch.Tensor:
    """A `step` tensor in the memory of `count`. One that fits stays the same object, for whoever holds it."""
    view = torch.from_numpy(count)
    fits = type(step) is torch.Tensor and (step.dtype, step.shape, step.device) == (view.dtype, (), view.device)
    if not fits or step.is_inference():
        return view
    step.data = view
    return step


def _names(entry: Any) -> Any:
    """Other code may keep anything in an optimizer's state."""
    return entry if isinstance(entry, MutableMapping) else ()


def _passes(parameters: Sequence[ParameterEntry], conditions: Conditions) -> list[list[int]]:
    """Distinct parameters that share memory are updated one after the other, as in PyTorch."""
    passes, rest = [], list(range(len(parameters)))
    while rest:
        later = []
        while pair := find_overlap([parameters[at].view for at in rest]):
            if conditions.limits.need_norm:
                first, second = (parameters[rest[at]].label for at in pair)
                raise ValueError(
                    f"{first} and {second} share memory, which max_grad_norm and skip_nonfinite do not allow; "
                    f"tie them by using one Parameter in both places"
                )
            later.append(rest.pop(max(pair)))
        passes.append(rest)
        rest = sorted(later)
    return passes
