"""The base of all layers, and a chain of them."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from ..devices.interop.foreign import view_of
from ..devices.protocol import Device
from ..devices.registry import get_device
from ..devices.runtime.checks import check_count, check_flag
from ..devices.runtime.signals import Interrupts
from ..kernels.dtypes import FLOATS, as_dtype
from ..kernels.math.random import name_key, step_key
from ..matrix.io.names import misfit
from ..matrix.io.stored import HasParameters, HasTraits, Traits, traits_of
from ..matrix.matrix import Matrix, Parameter, wrap
from .description import built_in, is_built_in, options_of
from .functional.arrays import as_input, gradient_of
from .options import HasOptions, members

Self = TypeVar("Self", bound="Layer")


class Layer(HasOptions, HasTraits, HasParameters):
    """Subclass it with `forward` and `backward`.

    Parameters and Layers are found among its attributes, also inside lists, tuples and dicts.
    """

    #: The names of Matrix attributes that are saved with the parameters but not trained. Update them in place.
    buffers: ClassVar[tuple[str, ...]] = ()
    training = True
    #: What the class says of itself. `_declared_traits` adds what depends on an instance's options.
    _TRAITS: ClassVar[Traits] = Traits()

    def forward(self, x: Matrix) -> Matrix:
        """The output. Keep on `self` whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward(x)")

    def backward(self, gradient: Matrix) -> Matrix:
        """From the gradient of the last output, set each parameter's `.grad` and return the gradient of the input."""
        raise NotImplementedError(f"{type(self).__name__} defines no backward(gradient)")

    def _forward_to_train(self, x: Matrix) -> Matrix:
        """The forward pass where nobody will call an inner layer's `backward` by hand."""
        return self(x)

    def _backward_to_parameters(self, gradient: Matrix) -> None:
        """`backward` where nobody wants the input's gradient. A subclass's own `backward` is never passed over."""
        owner = next(kind for kind in type(self).__mro__ if "backward" in vars(kind))
        (self._fill_gradients if "_fill_gradients" in vars(owner) else self.backward)(gradient)

    def _fill_gradients(self, gradient: Matrix) -> object:
        """The part of `backward` that sets each parameter's `.grad`."""
        return self.backward(gradient)

    def _may_follow(self, other: Layer) -> bool:
        """Whether running this layer after the next one instead gives the same results for less work."""
        return False

    def _declared_traits(self) -> Traits:
        # A subclass may have another `forward`, so what its base says of shapes need not hold.
        return self._TRAITS if is_built_in(self) else self._TRAITS._replace(output_shape=None)

    @staticmethod
    def _weight_shape(options: Mapping[str, Any]) -> list[Any] | None:
        """The shape of the weight that the constructor would allocate for these unchecked arguments, if any."""
        return None

    def _initialize(self, key: int) -> None:
        """Draw this layer's own parameters."""

    def _reseed(self, key: int, step: int) -> None:
        """Set where this layer's random numbers go on from."""

    def _place_rows(self, first: int, count: int) -> None:
        """Say which rows of a global batch the next passes get."""

    def __call__(self, x: Any) -> Matrix:
        argument = f"the input of {type(self).__name__}"
        if not isinstance(x, Matrix):
            # Several devices can share host memory, so the weights say which one is meant.
            x = wrap(view_of(x, argument, next((array.device for array in self.state_dict().values()), None)))
        return self.forward(as_input(x, argument, None))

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

    def layers(self) -> dict[str, Layer]:
        """This layer, named "", and all inside it by their dotted names."""
        found: dict[str, Layer] = {}
        names: dict[int, str] = {}
        pending: list[tuple[str, Layer]] = [("", self)]
        while pending:
            path, layer = pending.pop()
            if names.setdefault(id(layer), path) != path:
                raise ValueError(
                    f"layers {names[id(layer)]!r} and {path!r} are the same {type(layer).__name__}, expected two; "
                    f"a layer remembers one input for its backward pass"
                )
            found[path] = layer
            pending += reversed([(_join(path, name), child) for name, child in layer._children()])
        return found

    def parameters(self) -> dict[str, Parameter]:
        """The parameters by PyTorch's names, ready for an optimizer."""
        found = {name: array for name, array in self.state_dict().items() if isinstance(array, Parameter)}
        names: dict[int, str] = {}
        for name, parameter in found.items():
            if names.setdefault(id(parameter), name) != name:
                raise ValueError(
                    f"{names[id(parameter)]!r} and {name!r} are the same Parameter, expected two; "
                    f"each layer's backward pass would overwrite the other's gradient"
                )
        return found

    def state_dict(self) -> dict[str, Matrix]:
        """The parameters and buffers themselves, not copies, by PyTorch's names."""
        return {_join(path, name): array for path, layer in self.layers().items() for name, array in layer._arrays()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in arrays of any library, such as a PyTorch module's `state_dict()`; or raise and change nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict: got {type(state_dict).__name__}, expected a dict of arrays by name")
        own = self.state_dict()
        shapes = {name: tuple(map(int, x.shape)) if hasattr(x, "shape") else "none" for name, x in state_dict.items()}
        expected = {name: f"shape {tuple(map(int, array.shape))}" for name, array in own.items()}
        if problem := misfit(expected, {name: f"shape {shape}" for name, shape in shapes.items()}):
            raise ValueError(f"state_dict does not fit the {type(self).__name__}; {problem}")
        converted = {name: Matrix(state_dict[name], array.dtype, array.device) for name, array in own.items()}
        with Interrupts():
            for name, array in own.items():
                array[...] = converted[name]

    def train(self: Self, mode: bool = True) -> Self:
        """Switch Dropout and BatchNorm to training, which is how layers start."""
        mode = check_flag(mode, "mode")
        for layer in self.layers().values():
            layer.training = mode
        return self

    def eval(self: Self) -> Self:
        return self.train(False)

    def initialize(self: Self, seed: int) -> Self:
        """Draw the built-in layers' weights and dropout masks from a seed and their names, equally on every device."""
        for path, layer in self.layers().items():
            layer._initialize(_key(seed, path))
        reseed(self, seed, 0)
        return self

    def to(self: Self, device: str | Device | None = None, dtype: object = None) -> Self:
        """Move the layer, or convert its floats. Parameters are replaced, so do this before making an optimizer."""
        target = None if device is None else get_device(device)
        real = None if dtype is None else as_dtype(dtype, FLOATS)
        layers = self.layers().values()
        # All are copied before any is replaced, so that a failure changes nothing.
        copies: dict[int, Matrix] = {}
        for array in (item for layer in layers for _, item in members(vars(layer)) if isinstance(item, Matrix)):
            wanted = array.dtype if real is None or array.dtype not in FLOATS else real, target or array.device
            if id(array) not in copies and (wanted[0] != array.dtype or wanted[1] is not array.device):
                copy = copies[id(array)] = type(array)(array, *wanted)
                if isinstance(copy, Parameter):
                    gradient_of(copy)
        for layer, attributes in [(layer, _replaced(vars(layer), copies)) for layer in layers]:
            vars(layer).update(attributes)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in options_of(self).items())})"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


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


def buffers_of(layers: Iterable[Layer]) -> list[Matrix]:
    return [array for layer in layers for _, array in layer._arrays() if not isinstance(array, Parameter)]


def forward_to_train(model: Layer, x: Matrix) -> Matrix:
    return model._forward_to_train(x)


def backward_to_parameters(model: Layer, gradient: Matrix) -> None:
    model._backward_to_parameters(gradient)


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

    #: The layers that ran after their successors in the last pass.
    _swaps: tuple[int, ...] = ()

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        self._layers = {str(position): layer for position, layer in enumerate(layers)}
        for name, layer in named.items():
            if not name or "." in name or name in self._layers:
                raise ValueError(f"layers: got the name {name!r}, expected a new one without a dot")
            self._layers[name] = layer
        for name, layer in self._layers.items():
            if not isinstance(layer, Layer):
                raise TypeError(f"layer {name}: got {layer!r}, expected a Layer such as ReLU()")
        self.layers()

    def _children(self) -> Iterator[tuple[str, Layer]]:
        return iter(self._layers.items())

    def forward(self, x: Matrix) -> Matrix:
        self._swaps = ()
        for layer in self._layers.values():
            x = layer(x)
        return x

    def _forward_to_train(self, x: Matrix) -> Matrix:
        if any(getattr(type(self), name) is not vars(Sequential)[name] for name in ("forward", "backward")):
            return self(x)
        layers = list(self._layers.values())
        self._swaps = tuple(at for at in range(len(layers) - 1) if layers[at]._may_follow(layers[at + 1]))
        for layer in self._as_run():
            x = layer._forward_to_train(x)
        return x

    def _as_run(self) -> list[Layer]:
        layers = list(self._layers.values())
        for at in self._swaps:
            layers[at : at + 2] = layers[at + 1], layers[at]
        return layers

    def backward(self, gradient: Matrix) -> Matrix:
        for layer in reversed(self._as_run()):
            gradient = layer.backward(gradient)
        return gradient

    def _fill_gradients(self, gradient: Matrix) -> None:
        layers = self._as_run()
        first = next((position for position, layer in enumerate(layers) if layer.parameters()), None)
        if first is not None:
            for layer in reversed(layers[first + 1 :]):
                gradient = layer.backward(gradient)
            layers[first]._backward_to_parameters(gradient)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers.values())

    def __getitem__(self, key: int | str) -> Layer:
        """A layer by its position or its name."""
        return self._layers[key] if isinstance(key, str) else list(self._layers.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_layers", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute or layer {name!r}")
        return self._layers[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Such a layer would be accepted and never run.
        if name != "_layers" and any(isinstance(item, Layer) for _, item in members(value)):
            raise AttributeError(f"cannot set the layer {name!r} of a Sequential; make a new Sequential")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = "".join(f"\n{name}: {layer!r}" for name, layer in self._layers.items())
        return "Sequential(" + lines.replace("\n", "\n    ") + "\n)"
