"""What a call leaves behind in Python: its result, and new contents for the lists and dicts that it was given.

Both are turned into functions that build them again from the arrays of a later call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from ...devices.protocol import Device
from ...devices.runtime.view import View, unwrap
from ...matrix.matrix import Matrix, wrap
from .. import trees
from ..programs.graph import Role
from ..programs.memories import Memory
from ..programs.slots import is_plain, plain_key
from .arguments import children, rebuilt


class Frame(NamedTuple):
    """One call's own objects."""

    arrays: Sequence[Any]
    containers: Sequence[Any]
    inputs: Sequence[View]
    outputs: Sequence[View]
    outcomes: Mapping[int, Any]


Build = Callable[[Frame], Any]


class Given(NamedTuple):
    """What the function was handed in place of the caller's arrays and containers."""

    arrays: Sequence[Matrix]
    containers: Sequence[Any]
    contents: Sequence[list[Any]]

    @classmethod
    def of(cls, arrays: Sequence[Matrix], containers: Sequence[Any]) -> Given:
        return cls(arrays, containers, list(map(_contents, containers)))

    def changed(self) -> list[int]:
        return [
            at
            for at, (container, before) in enumerate(zip(self.containers, self.contents))
            if len(now := _contents(container)) != len(before) or not all(map(is_, now, before))
        ]


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def views_in(tree: Any, depth: int = 0) -> list[View]:
    if (inner := children(tree)) is None:
        return [unwrap(tree)] if isinstance(tree, Matrix) else []
    trees.check_depth(depth)
    return [view for item in inner for view in views_in(item, depth + 1)]


class Outcome:
    def __init__(
        self,
        result: Any,
        given: Given,
        stand_ins: Mapping[int, Any],
        is_lasting: Callable[[object], bool],
        memory_of: Callable[[View], Memory | None] = lambda _: None,
    ) -> None:
        """Without `memory_of`, the arrays are taken as they are, which serves for the call that made them."""
        #: The temporaries that each call has to allocate.
        self.outputs: dict[Memory, int] = {}
        #: Equal for two traces that build equal things.
        self.form: list[Any] = []
        #: The type of something that cannot be built again.
        self.obstacle: type | None = None
        self._known: dict[int, Any] = {id(x): ("container", at) for at, x in enumerate(given.containers)}
        self._known |= {id(x): ("array", at) for at, x in enumerate(given.arrays)}
        self._known |= {id(x): ("outcome", at) for at, x in stand_ins.items()}
        self._helpers: Any = is_lasting, memory_of
        self._result = self._builder(result, True)
        self._changes = [(at, self._container(given.containers[at], False, 0)) for at in given.changed()]
        self._helpers = None

    def _builder(self, item: Any, is_result: bool, depth: int = 0) -> Build:
        is_lasting, memory_of = self._helpers
        if known := self._known.get(id(item)):
            self.form.append(known)
            return _known_builder(known[0], known[1], is_result)
        if type(item) is Matrix and (memory := memory_of(view := unwrap(item))) is not None:
            is_output = memory.role is Role.TEMPORARY
            at = self.outputs.setdefault(memory, len(self.outputs)) if is_output else memory.position
            place = is_output, at, view.layout, view.buffer.address - memory.address, view.writeable
            self.form.append(place)
            if is_output and place[2:] == (memory.layout, 0, True):
                return lambda frame: wrap(frame.outputs[at])
            return _view_builder(*place)
        if children(item) is not None and not is_lasting(item):
            return self._container(item, is_result, depth)
        if isinstance(item, Matrix):
            self.obstacle = type(item) if memory_of(unwrap(item)) else self.obstacle
            self.form.append((unwrap(item).buffer.address, unwrap(item).layout))
        else:
            is_constant = is_plain(item) or is_lasting(item) or isinstance(item, type | Device)
            self.obstacle = self.obstacle if is_constant else type(item)
            self.form.append(plain_key(item) if is_plain(item) else id(item))
        return lambda _: item

    def _container(self, item: Any, is_result: bool, depth: int) -> Build:
        trees.check_depth(depth)
        inner = children(item) or ()
        # Only the type and the keys are kept, so that no array of this call stays alive.
        like, parts = rebuilt(item, [None] * len(inner)), [self._builder(x, is_result, depth + 1) for x in inner]
        self.form.append((type(item), *(item if isinstance(item, dict) else [len(inner)])))
        if type(item) is dict:
            return lambda frame: {key: part(frame) for key, part in zip(like, parts)}
        if type(item) is tuple:
            return lambda frame: tuple([part(frame) for part in parts])
        return lambda frame: rebuilt(like, [part(frame) for part in parts])

    @property
    def changed(self) -> list[int]:
        return [at for at, _ in self._changes]

    def apply(self, frame: Frame) -> Any:
        """Change the caller's containers, and give the result."""
        result = self._result(frame)
        if not self._changes:
            return result
        for at, new in [(at, build(frame)) for at, build in self._changes]:
            if isinstance(container := frame.containers[at], dict):
                container.clear()
                container.update(new)
            else:
                container[:] = new
        return result


def _known_builder(kind: str, at: int, is_result: bool) -> Build:
    if kind == "outcome":
        return lambda frame: frame.outcomes[at]
    if kind == "container":
        return lambda frame: frame.containers[at]
    # A container gets back the very array that it held, of whatever library.
    return lambda frame: array if type(array := frame.arrays[at]) is Matrix or not is_result else wrap(frame.inputs[at])


def _view_builder(is_output: bool, at: int, layout: Any, offset: int, writeable: bool) -> Build:
    def build(frame: Frame) -> Matrix:
        view = (frame.outputs if is_output else frame.inputs)[at].reshaped(layout, offset)
        return wrap(view if writeable else view._replace(writeable=False))

    return build
