"""What a call of `forward` leaves for `backward`. Layers and losses share this.

Under `grad` or in a session, a forward pass is simply part of that tape. Called plainly, it gets a tape of its own.
A class with a `backward` of the user's is not looked into, and joins a tape as one step (`own_backward.py`).
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cached_property, partial, wraps
from typing import Any, ClassVar, NamedTuple

from ..devices.runtime import listening, recording
from ..devices.runtime.view import unwrap
from ..kernels.dtypes import FLOATS
from ..matrix.io.stored import Watched
from ..matrix.matrix import Matrix, Parameter, wrap
from ..transforms import trees
from ..transforms.gradients import tape
from ..transforms.gradients.passes import Gradients, Pass, Source, device_of
from . import observers
from .converted import Converted
from .description import BUILT_IN


class _Thread(threading.local):
    #: The ids of the layers whose `forward` is running, and of those among them that have opened a tape.
    entered: tuple[int, ...] = ()
    taping: tuple[int, ...] = ()
    #: Stands for the outermost running `forward` that has a `backward` of the user's.
    scope: object = None


_thread = _Thread()


def _is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(f"{__package__}.")


def has_own_backward(layer: Any) -> bool:
    """Whether that of a layer, a loss or their class is the user's."""
    return not _is_ours(layer.backward)


def has_own_forward(layer: Any) -> bool:
    return not _is_ours(layer.forward)


class Taped(NamedTuple):
    run: Pass
    #: A `Source` or None for each input, in the inputs' structure, and for each parameter.
    inputs: Any
    sources: list[Source | None]


class PutOff:
    """A built-in layer's pass in evaluation. Its gradient is rarely wanted, so only then does it run under a tape."""

    def __init__(self, layer: HasForward, forward: Callable[..., Any], x: Matrix) -> None:
        self._twin, self._forward = object.__new__(type(layer)), forward
        vars(self._twin).update(vars(layer), _taped_pass=None)
        self._arrays = {name: array for name, array in vars(layer).items() if isinstance(array, Matrix)}
        # This tape only holds the values, and copies them before they change.
        self._keeper, self._kept = tape.Tape(x.device, is_lenient=True), list[Any]()
        self._keeper.keep(self._kept, [unwrap(x), *map(unwrap, self._arrays.values())])

    @cached_property
    def taped(self) -> Taped:
        for (name, array), view in zip(self._arrays.items(), self._kept[1:]):
            if view is not unwrap(array):
                earlier = vars(self._twin)[name] = type(array)(wrap(view))
                if isinstance(array, Parameter) and isinstance(earlier, Parameter):
                    earlier.requires_grad = array.requires_grad
        self._keeper.close()
        return self._twin._taped(self._forward, (wrap(self._kept[0]),), {}, self._twin._taped_parameters())[1]


class LastPass:
    """A copy of a layer shares it. A pickle leaves it out, since it is users' data and often larger than the model."""

    def __init__(self, taped: Taped | PutOff, parameters: list[Parameter]) -> None:
        self.taped, self.parameters, self.scope = taped, parameters, _thread.scope
        #: Whether it has replaced another pass of the same scope, and whether it has been used.
        self.is_second = self.is_used = False

    def __deepcopy__(self, memo: dict[int, Any]) -> LastPass:
        return LastPass(self.taped, deepcopy(self.parameters, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def set_gradients(found: Gradients, parameters: list[tuple[Parameter, Source]]) -> None:
    """A gradient goes into the array that `.grad` already is. A parameter that the pass skipped gets None."""
    for parameter, source in parameters:
        g = found.of(source)
        if isinstance(g, Matrix) and isinstance(parameter.grad, Matrix):
            parameter.grad[...] = g
        else:
            parameter.grad = None if g is None else found.own(source)


def forget_passes(items: Iterable[HasForward]) -> None:
    for item in items:
        if item._taped_pass is not None:
            item._taped_pass = None


class HasForward(Watched):
    _UNWATCHED = ("_taped_pass", "_taped_calls")
    _taped_pass: LastPass | None = None
    #: How many of the leading arguments of `forward` have gradients.
    _DIFFERENTIATED: ClassVar[int | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        """`forward` is wrapped, and not `__call__`, because subclasses and parents also call it directly."""
        super().__init_subclass__(**options)
        forward = inspect.getattr_static(cls, "forward")
        if inspect.isfunction(forward) and not hasattr(forward, "is_heard") and HasForward not in cls.__bases__:
            cls.forward = _heard(forward, cls)  # type: ignore[attr-defined]

    def _taped_parameters(self) -> list[Parameter]:
        return []

    def _may_run_again(self) -> bool:
        """Whether a pass has no effects, and depends on nothing but its input and this object's own attributes."""
        return False

    def _needs_tape(self) -> bool:
        return True

    def _as_one_step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _prepare_tape(self, run: Pass) -> None:
        """Set up a tape of this layer's own."""

    def _taped(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], parameters: list[Parameter]
    ) -> tuple[Any, Taped]:
        given = args[: self._DIFFERENTIATED]
        arrays = trees.leaves(given)
        is_first = arrays and isinstance(arrays[0], Matrix)
        run = Pass(
            arrays[0].device if is_first else device_of([*trees.leaves([args, kwargs]), *parameters]), is_lenient=True
        )
        self._prepare_tape(run)
        sources = list(map(run.parameter, parameters))
        # A user's `forward` may take those for ids, so it must get the very object.
        pairs = [
            run.argument(x)
            if isinstance(x, Matrix) and x.dtype in FLOATS and not (type(x) is Converted and has_own_forward(self))
            else (x, None)
            for x in arrays
        ]
        if len(given) == 1 and is_first and arrays[0] is given[0]:
            own, inputs = pairs[0][:1], pairs[0][1:]
        else:
            own, inputs = (trees.refilled(given, [pair[at] for pair in pairs]) for at in (0, 1))
        before, _thread.taping = _thread.taping, (*_thread.taping, id(self))
        try:
            output = run.run(partial(forward, self, *own, *args[len(given) :], **kwargs))
        finally:
            _thread.taping = before
        return output, Taped(run, inputs[0] if len(inputs) == 1 else inputs, sources)

    def _on_own_tape(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parameters, earlier, vars(self)["_taped_pass"] = self._taped_parameters(), self._taped_pass, None
        taped: Taped | PutOff
        if self._may_run_again() and len(args) == 1 and isinstance(args[0], Matrix) and not kwargs:
            taped, output = PutOff(self, forward, args[0]), forward(self, args[0])
        else:
            output, taped = self._taped(forward, args, kwargs, parameters)
        vars(self)["_taped_pass"] = last = LastPass(taped, parameters)
        if recording.current.recorder is not None:
            # A replay leaves no tape, and `backward` must not take an earlier pass for this one.
            recording.current.recorder.after_each_call(partial(forget_passes, [self]))
        last.is_second = earlier is not None and earlier.scope is last.scope is not None
        return output

    def _backward_by_tape(self, gradient: Any) -> Any:
        name, last = type(self).__name__, self._taped_pass
        if last is None:
            raise RuntimeError(f"{name}.backward was called before its forward pass")
        run, inputs, sources = last.taped.taped if isinstance(last.taped, PutOff) else last.taped
        own = run.tape
        if last.is_second and last.is_used and own.keeps_anything():
            raise RuntimeError(
                f"a {name} ran twice in one forward pass, and backward knows only the last run; leave out the backward "
                f"of the layer around it, which Tercet then derives, or give each use a {name} of its own"
            )
        if error := own.errors.get(tape.PARAMETER) or (None if any(sources) else own.errors.get(tape.INPUT)):
            raise listening.GradientError(f"{name}.backward cannot follow its forward pass: {error}")
        gradient = run.ones() if self._DIFFERENTIATED else gradient
        found = run.pull(gradient, f"the gradient for {name}", is_strict=True)
        last.is_used = own.is_spent = True
        set_gradients(found, [(parameter, source) for parameter, source in zip(last.parameters, sources) if source])

        def of_input(source: Source | None) -> Matrix | None:
            if source is None:
                return None
            # A first layer may prepare its input with another library. Its parameters' gradients are still right.
            if tape.INPUT in own.errors:
                return source.zeros() + float("nan")
            g = found.of(source, is_dense=True)
            return g if isinstance(g, Matrix) and unwrap(g).writeable else found.own(source)  # type: ignore[return-value]

        return trees.mapped(of_input, inputs)


def _heard(forward: Callable[..., Any], owner: type) -> Callable[..., Any]:
    first = list(inspect.signature(forward).parameters)[1:2]

    @wraps(forward)
    def call(self: HasForward, /, *args: Any, **kwargs: Any) -> Any:
        if not args and first and first[0] in kwargs:
            args = (kwargs.pop(first[0]),)
        if id(self) in _thread.entered:
            return run(self, args, kwargs)
        entered, scope, _thread.entered = _thread.entered, _thread.scope, (*_thread.entered, id(self))
        try:
            if not has_own_backward(self):
                return run(self, args, kwargs)
            if not tape.thread.running:
                _thread.scope = scope or object()
                return run(self, args, kwargs)
            _thread.scope = object()
            return self._as_one_step(lambda *given, **named: run(self, given, named), args, kwargs)
        finally:
            _thread.entered, _thread.scope = entered, scope

    extends_ours = not _is_ours(owner) and any(BUILT_IN.get(kind.__name__) is kind for kind in owner.__mro__)
    work = observers.free_to_look(forward) if extends_ours else forward

    def run(self: HasForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_ours(owner):
            return observers.noted(self, args, partial(choose, self, args, kwargs))
        return choose(self, args, kwargs)

    def choose(self: HasForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if has_own_backward(owner):
            return forward(self, *args, **kwargs)
        if id(self) in _thread.taping:
            return work(self, *args, **kwargs)
        # A plain caller may go on to call the `backward` of a built-in layer by hand, wherever that stands.
        is_wanted = not tape.thread.running or (listening.current.is_lenient and _is_ours(owner))
        if is_wanted and (not _is_ours(owner) or self._needs_tape()):
            return self._on_own_tape(work, args, kwargs)
        if self._taped_pass is not None:
            self._taped_pass = None
        return work(self, *args, **kwargs)

    call.is_heard = True  # type: ignore[attr-defined]
    return call
