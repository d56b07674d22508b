"""The base of all layers, and a chain of them."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from ..devices.protocol import Device
from ..devices.registry import get_device
from ..devices.runtime.checks import check_count, check_flag
from ..devices.runtime.signals import Interrupts
from ..devices.runtime.view import unwrap
from ..kernels.dtypes import FLOATS, arithmetic, as_dtype
from ..kernels.math.random import name_key, step_key
from ..matrix.io.names import listed, misfit
from ..matrix.io.stored import HasParameters, HasTraits, Traits, is_optional, traits_of
from ..matrix.matrix import Matrix, Parameter, wrap
from .description import BUILT_IN, built_in, is_built_in, options_of
from .functional.arrays import add_gradient, as_arguments
from .members import members
from .own_backward import as_one_step
from .passes import HasForward, has_own_backward, has_own_forward

Self = TypeVar("Self", bound="Layer")


class Layer(HasForward, HasTraits, HasParameters):
    """Subclass it with `forward`, which may take and give anything.

    Parameters and Layers are found among its attributes, also inside lists, tuples and dicts.
    """

    #: The names of Matrix attributes that are saved with the parameters but not trained.
    buffers: ClassVar[tuple[str, ...]] = ()
    training = True
    #: Whether a session leaves integer inputs as they are. With None it does, unless the layer has its own `backward`.
    takes_integers: bool | None = None
    #: What the class says of itself. `_declared_traits` adds what depends on an instance's options.
    _TRAITS: ClassVar[Traits] = Traits()
    #: The buffers that are never narrower than float32.
    _WIDE: ClassVar[tuple[str, ...]] = ()
    #: A built-in class says so if it has layers inside.
    _HOLDS_LAYERS: ClassVar[bool] = False

    def forward(self, x: Any) -> Any:
        """The output."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward(x)")

    def backward(self, gradient: Any) -> Any:
        """From the gradient of the last output, set each parameter's `.grad` and return the gradient of the input.

        With several inputs it returns a tuple. A subclass may write its own.
        """
        return self._backward_by_tape(gradient)

    def draw_parameters(self, seed: int) -> None:
        """An optional hook, which `initialize` calls with a seed for this layer, after the layers inside it."""

    def _is_leaf(self) -> bool:
        """Whether it is a built-in layer with no others inside."""
        return is_built_in(self) and not self._HOLDS_LAYERS

    def _taped_parameters(self) -> list[Parameter]:
        if self._is_leaf():
            return list({id(x): x for x in vars(self).values() if isinstance(x, Parameter)}.values())
        return list(self.parameters().values())

    def _may_run_again(self) -> bool:
        return not self.training and self._is_leaf()

    def _as_one_step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parts, parameters = list(self.layers().values()), list(self.parameters().values())
        return as_one_step(forward, self.backward, args, kwargs, parts, parameters, None)

    def _declared_traits(self) -> Traits:
        # A subclass may have another `forward`, so what its base says of shapes need not hold.
        return self._TRAITS if is_built_in(self) else self._TRAITS._replace(output_shape=None)

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> Iterable[tuple[str, list[Any]]]:
        """The name and shape of each weight that the constructor would allocate for all these unchecked arguments."""
        return ()

    def _initialize(self, key: int) -> None:
        """Draw this layer's own parameters."""

    def _reseed(self, key: int, step: int) -> None:
        """Set where this layer's random numbers go on from."""

    def _place_rows(self, first: int, count: int) -> None:
        """Say which rows of a global batch the next passes get."""

    def _begin_step(self, device: Device) -> None:
        """A session's step begins, in which this layer may run any number of times."""

    def _end_step(self) -> None:
        """That step has ended, or has failed."""

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not inputs and named.keys() == {"x"} and "x" not in inspect.signature(self.forward).parameters:
            inputs, named = (named["x"],), {}
        if named or len(inputs) != 1 or not isinstance(inputs[0], Matrix):
            # Several devices can share host memory, so the weights say which one is meant.
            inputs, named = as_arguments(
                (inputs, named),
                f"the input of {type(self).__name__}",
                lambda: next((array.device for array in self.state_dict().values()), None),
            )
        return self.forward(*inputs, **named)

    def _children(self) -> Iterator[tuple[str, Layer]]:
        return ((name, item) for name, item in members(vars(self)) if isinstance(item, Layer))

    def _arrays(self) -> Iterator[tuple[str, Matrix]]:
        """This layer's own parameters and buffers, each under the first name that it has."""
        seen = set()
        for name, item in members(vars(self)):
            is_buffer = name.partition(".")[0] in self.buffers and item is not None
            if is_buffer and not isinstance(item, Matrix):
                raise TypeError(f"the buffer {name!r} of {type(self).__name__}: got {item!r}, expected a Matrix")
            if (is_buffer or (isinstance(item, Parameter) and name[0] != "_")) and id(item) not in seen:
                seen.add(id(item))
                yield name, item

    def _layer_places(self) -> Iterator[tuple[str, Layer]]:
        """This layer and all inside it, each as often as it stands anywhere."""
        pending: list[tuple[str, Layer, tuple[int, ...]]] = [("", self, ())]
        while pending:
            path, layer, around = pending.pop()
            if id(layer) in around:
                raise ValueError(f"layer {path!r}: got a {type(layer).__name__} that holds itself, expected a tree")
            yield path, layer
            pending += reversed([(_join(path, name), x, (*around, id(layer))) for name, x in layer._children()])

    def layers(self) -> dict[str, Layer]:
        """This layer, named "", and all inside it by their dotted names. One that stands twice has its first name."""
        return _distinct(self._layer_places())

    def parameters(self) -> dict[str, Parameter]:
        """The parameters by PyTorch's names, ready for an optimizer. A tied one has its first name."""
        named = [(name, array) for name, array in self.state_dict().items() if isinstance(array, Parameter)]
        if len(found := _distinct(named)) < len(named):
            self._check_ties()
        return found

    def _check_ties(self) -> None:
        for path, layer in self._layer_places():
            names: dict[int, str] = {}
            for name, array in layer.state_dict().items() if has_own_backward(layer) else ():
                if isinstance(array, Parameter) and names.setdefault(id(array), name) != name:
                    raise ValueError(
                        f"{_join(path, names[id(array)])!r} and {_join(path, name)!r} are the same Parameter, so the "
                        f"backward of {type(layer).__name__} would overwrite one gradient with the other; leave it out"
                    )

    def state_dict(self) -> dict[str, Matrix]:
        """The parameters and buffers themselves, not copies, by PyTorch's names. A tied one has all its names."""
        return {_join(path, name): array for path, layer in self._layer_places() for name, array in layer._arrays()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> tuple[list[str], list[str]] | None:
        """Copy in arrays of any library, such as a PyTorch module's `state_dict()`; or raise and change nothing.

        Unless it is `strict`, it loads the names that both have, and gives the missing and the unexpected ones.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict: got {type(state_dict).__name__}, expected a dict of arrays by name")
        own, strict = self.state_dict(), check_flag(strict, "strict")
        filled = {id(array) for name, array in own.items() if name in state_dict}
        missing = [name for name, array in own.items() if id(array) not in filled and not is_optional(name)]
        unexpected = [name for name in state_dict if name not in own]
        own = {name: array for name, array in own.items() if name in state_dict or (strict and name in missing)}
        if not own and state_dict and not strict:
            raise ValueError(f"state_dict has no name in common with the {type(self).__name__}: {listed(unexpected)}")
        shapes = {name: _shape_of(x, own.get(name)) for name, x in state_dict.items() if strict or name in own}
        if problem := misfit({name: f"shape {array.shape}" for name, array in own.items()}, shapes):
            raise ValueError(f"state_dict does not fit the {type(self).__name__}; {problem}")
        converted = {name: Matrix(state_dict[name], x.dtype, x.device).reshape(x.shape) for name, x in own.items()}
        first: dict[int, str] = {}
        for name, array in own.items():
            twin = first.setdefault(id(array), name)
            if twin != name and converted[twin].numpy().tobytes() != converted[name].numpy().tobytes():
                raise ValueError(f"state_dict: {twin!r} and {name!r} differ, but are one array in the model")
        with Interrupts():
            for name, array in own.items():
                array[...] = converted[name]
        return None if strict else (missing, unexpected)

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        """With False, freeze the parameters of this layer and of all inside it, and any BatchNorm's statistics."""
        for parameter in self.parameters().values():
            parameter.requires_grad = requires_grad
        return self

    def train(self: Self, mode: bool = True) -> Self:
        """Switch Dropout and BatchNorm to training, which is how layers start."""
        mode = check_flag(mode, "mode")
        for layer in self.layers().values():
            layer.training = mode
        return self

    def eval(self: Self) -> Self:
        return self.train(False)

    def initialize(self: Self, seed: int) -> Self:
        """Draw the weights and dropout masks from a seed and the layers' names, equally on every device."""
        for path, layer in reversed(self.layers().items()):
            layer._initialize(_key(seed, path))
            layer.draw_parameters(_key(seed, path) % 2**63)
        reseed(self, seed, 0)
        return self

    def to(self: Self, device: str | Device | None = None, dtype: object = None) -> Self:
        """Move the layer, or convert its floats. Parameters are replaced, so do this before making an optimizer."""
        target = None if device is None else get_device(device)
        real = None if dtype is None else as_dtype(dtype, FLOATS)
        layers = self.layers().values()
        # All are copied before any is replaced, so that a failure changes nothing.
        copies: dict[int, Matrix] = {}
        for layer, (name, array) in ((each, pair) for each in layers for pair in members(vars(each))):
            if isinstance(array, Matrix) and id(array) not in copies:
                dtype = array.dtype if real is None or array.dtype not in FLOATS else real
                wanted = arithmetic(dtype) if name in layer._WIDE else dtype, target or array.device
                if wanted[0] != array.dtype or wanted[1] is not array.device:
                    copy = copies[id(array)] = type(array)(array, *wanted)
                    if isinstance(copy, Parameter):
                        add_gradient(copy)
        _keep_views([array for layer in layers for _, array in members(vars(layer))], copies)
        for layer, attributes in [(layer, _replaced(vars(layer), copies)) for layer in layers]:
            vars(layer).update(attributes)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in options_of(self).items())})"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    first: dict[int, str] = {}
    return {name: item for name, item in pairs if first.setdefault(id(item), name) == name}


def _shape_of(array: Any, own: Matrix | None) -> str:
    shape = tuple(map(int, array.shape)) if hasattr(array, "shape") else "none"
    # Early versions of PyTorch stored a single number with one axis.
    return f"shape {() if shape == (1,) and own is not None and not own.shape else shape}"


def _views_a_parameter(item: Any) -> bool:
    return type(item) is Matrix and (storage := unwrap(item).storage) is not None and storage.is_trained


def _keep_views(items: Sequence[Any], copies: dict[int, Matrix]) -> None:
    """A view of a Parameter, such as a transposed tie, becomes the same view of its copy."""
    moved = {unwrap(x).storage: x for x in items if isinstance(x, Parameter) and id(x) in copies}
    for item in items:
        if _views_a_parameter(item) and (parameter := moved.get((view := unwrap(item)).storage)) is not None:
            old, new = unwrap(parameter), unwrap(copies[id(parameter)])
            offset = (view.buffer.address - old.buffer.address) // old.layout.dtype.itemsize * new.layout.dtype.itemsize
            if old.layout.strides == new.layout.strides:
                copies[id(item)] = wrap(new.reshaped(view.layout._replace(dtype=new.layout.dtype), offset))


def _replaced(value: Any, copies: Mapping[int, Matrix]) -> Any:
    """With the copy in place of each array that has one. Containers that hold none stay the objects they are."""
    if not any(id(item) in copies for _, item in members(value)):
        return value
    if isinstance(value, dict):
        return {key: _replaced(item, copies) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_replaced(item, copies) for item in value)
    return copies[id(value)]


def _key(seed: int, path: str) -> int:
    return step_key(check_count(seed, "seed"), name_key(path))


def fresh_key() -> int:
    return secrets.randbits(63)


def reseed(model: Layer, seed: int, step: int) -> None:
    """Make the next training pass draw the random numbers of `step`."""
    for path, layer in model.layers().items():
        layer._reseed(_key(seed, path), step)


def place_rows(layers: Iterable[Layer], rows: slice) -> None:
    """Say which rows of a global batch the next passes get. With none, the layers sit out one training pass."""
    for layer in layers:
        layer._place_rows(rows.start, rows.stop - rows.start)


@contextmanager
def as_one_pass(layers: Sequence[Layer], device: Device) -> Iterator[None]:
    """Around a step. The layers' random numbers move on once, however often each runs, so they follow from the step."""
    try:
        for layer in layers:
            layer._begin_step(device)
        yield
    finally:
        for layer in layers:
            layer._end_step()


def buffers_of(layers: Iterable[Layer]) -> list[Matrix]:
    return [array for layer in layers for _, array in layer._arrays() if not isinstance(array, Parameter)]


def takes_integers(layer: Layer) -> bool:
    """Layers that were written for floats rely on a session to convert integers for them."""
    if layer.takes_integers is not None:
        return layer.takes_integers
    if isinstance(layer, Sequential) and not has_own_backward(layer):
        first = next((x for x in layer if traits_of(x).output_shape != "flat"), None)
        return first is not None and takes_integers(first)
    return not has_own_backward(layer) and not any(BUILT_IN.get(x.__name__) is x for x in type(layer).__mro__)


def traits_in_order(layer: Layer) -> Iterator[Traits]:
    """Those of the layers that a model runs one after another, as far as that is known."""
    if type(layer).forward is Sequential.forward:
        for _, child in layer._children():
            yield from traits_in_order(child)
    else:
        yield traits_of(layer)


@built_in
class Sequential(Layer):
    """Layers one after another: `Sequential(a, b)` names them "0" and "1", and `Sequential(fc=a, act=b)` as given."""

    _HOLDS_LAYERS = True

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        self._layers = {str(position): layer for position, layer in enumerate(layers)}
        for name, layer in named.items():
            if not name or "." in name or name in self._layers:
                raise ValueError(f"layers: got the name {name!r}, expected a new one without a dot")
            self._layers[name] = layer
        for name, layer in self._layers.items():
            if not isinstance(layer, Layer):
                raise TypeError(f"layer {name}: got {layer!r}, expected a Layer such as ReLU()")

    def _children(self) -> Iterator[tuple[str, Layer]]:
        return iter(self._layers.items())

    def _needs_tape(self) -> bool:
        """Without one, each layer keeps its own pass. That serves unless gradients have to be added up across them."""
        places = list(self._layers.values())
        if all(layer._is_leaf() for layer in places):
            # This is asked at every call, and most chains need no walk.
            arrays = held = [x for layer in places for x in vars(layer).values() if isinstance(x, Matrix)]
        else:
            places, arrays = [layer for _, layer in self._layer_places()][1:], list(self.state_dict().values())
            held = [item for layer in places for item in vars(layer).values()]
            if any(has_own_forward(x) and not has_own_backward(x) for x in places):
                return True
        return (
            len({*map(id, places), *map(id, arrays)}) < len(places) + len(arrays)
            or not all(x.requires_grad for x in arrays if isinstance(x, Parameter))
            or any(map(_views_a_parameter, held))
        )

    def forward(self, x: Any) -> Any:
        for layer in list(self._layers.values()):
            x = layer(x)
        return x

    def backward(self, gradient: Any) -> Any:
        if self._taped_pass is not None or self._needs_tape():
            return self._backward_by_tape(gradient)
        for layer in reversed(self._layers.values()):
            gradient = layer.backward(gradient)
        return gradient

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers.values())

    def __getitem__(self, key: int | str) -> Layer:
        """A layer by its position or its name."""
        return self._layers[key] if isinstance(key, str) else list(self._layers.values())[key]

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        """Replace a layer, such as a pretrained model's head."""
        name = key if isinstance(key, str) else list(self._layers)[key]
        if name not in self._layers:
            raise KeyError(f"got the name {name!r}, expected one of {listed(self._layers)}; or make a new Sequential")
        if not isinstance(layer, Layer):
            raise TypeError(f"layer {name}: got {layer!r}, expected a Layer such as ReLU()")
        self._layers[name] = layer

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_layers", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute or layer {name!r}")
        return self._layers[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_layers", ()) and isinstance(value, Layer):
            self[name] = value
        elif name != "_layers" and any(isinstance(item, Layer) for _, item in members(value)):
            # Such a layer would be accepted and never run.
            raise AttributeError(f"cannot add the layer {name!r} to a Sequential; make a new Sequential")
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = "".join(f"\n{name}: {layer!r}" for name, layer in self._layers.items())
        return "Sequential(" + lines.replace("\n", "\n    ") + "\n)"
