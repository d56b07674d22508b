"""The interfaces through which formats/, optim/ and nn/ meet, since none of them imports another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeGuard

from ...devices.runtime.view import View
from ...kernels.dtypes import Array, DType
from ...kernels.layout import Shape


class StoredArray:
    """An array in a state dict that is still in its file, so that loading needs no second copy of it."""

    #: Gives its values in index order, a flat piece at a time.
    pieces: Callable[[], Iterator[Array]]

    def copy_into(self, view: View) -> None:
        """Fill a view of the same dtype and shape."""
        raise NotImplementedError


@dataclass(frozen=True)
class ShardedArray:
    """An array in a state dict that lies on several ranks, as the one that writes the file sees it."""

    dtype: DType
    shape: Shape
    #: Gives the values from one flat index up to another.
    read: Callable[[int, int], Array]


class Checkpointed:
    """The base of Optimizer, whose ranks have to save and load together."""

    def _saving(self) -> AbstractContextManager[bool]:
        raise NotImplementedError

    def _loading(self) -> AbstractContextManager[None]:
        raise NotImplementedError


def saving(optimizer: object) -> AbstractContextManager[bool]:
    """Around writing its state. Of several ranks only one is given True, and the others help it where they must."""
    return optimizer._saving() if isinstance(optimizer, Checkpointed) else nullcontext(True)


def loading(optimizer: object) -> AbstractContextManager[None]:
    return optimizer._loading() if isinstance(optimizer, Checkpointed) else nullcontext()


class Traits(NamedTuple):
    """What a layer says of itself, so that no other code has to know its class."""

    #: "same" if its output has its input's shape, "flat" if it only joins axes, and None if nothing is known.
    output_shape: Literal["same", "flat"] | None = None
    #: The lengths of the last axis of its input and of its output, if it works on that axis alone.
    features: tuple[int, int] | None = None
    #: Whether a sample has exactly three axes.
    takes_images: bool = False
    #: Where its windows expect the channels, or None if it has no windows.
    is_channels_last: bool | None = None
    has_running_statistics: bool = False
    #: The fewest samples that it can be trained on at once.
    least_samples: int = 1
    #: Whether it is a transposed convolution, whose weight has the inputs on its first axis.
    is_transposed: bool = False


class HasTraits:
    """The base of Layer."""

    def _declared_traits(self) -> Traits:
        raise NotImplementedError


class Watched:
    """One of Tercet's own objects into which `jit` looks, as it does into a user's, to see whether it has changed."""

    #: The attributes on which no trace depends.
    _UNWATCHED: ClassVar[tuple[str, ...]] = ()

    def _watched_parts(self) -> Iterable[tuple[str, Any]]:
        """What lies behind those attributes and does matter, by name."""
        return ()


def watched_in(item: object) -> tuple[Iterable[tuple[str, Any]], tuple[str, ...]]:
    return (item._watched_parts(), item._UNWATCHED) if isinstance(item, Watched) else ((), ())


class HasParameters:
    """The base of Layer, by which `grad` knows one."""

    def parameters(self) -> Mapping[str, Any]:
        raise NotImplementedError


def is_optional(name: str) -> bool:
    """Whether weights may lack the array of this name. PyTorch's older versions had no such count."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def traits_of(layer: object) -> Traits:
    """Windows and statistics are known by PyTorch's names for their attributes, so that users' layers count too."""
    declared = layer._declared_traits() if isinstance(layer, HasTraits) else Traits()
    if hasattr(layer, "kernel_size"):
        declared = declared._replace(is_channels_last=getattr(layer, "layout", None) == "NHWC")
    return declared._replace(has_running_statistics=hasattr(layer, "running_mean"))


class Network(Protocol):
    """A Layer, or a user's wrapper that passes these calls on to one."""

    def layers(self) -> Mapping[str, object]: ...

    def state_dict(self) -> Mapping[str, object]: ...


def is_network(model: object) -> TypeGuard[Network]:
    return callable(getattr(model, "layers", None)) and hasattr(model, "state_dict")
