"""How NumPy's own functions reach `tercet.numpy`, which lies above Matrix and announces itself here.

On host memory NumPy does the work itself and gives an ndarray, as programs have always been able to rely on. The
exceptions are the operators' ufuncs, which `Matrix.__array_ufunc__` keeps. On any other device it cannot, so the call
goes to Tercet's function of the same name. Inside `grad` it does so on every device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from ..devices.runtime import listening
from ..devices.runtime.view import ViewOwner, unwrap
from ..kernels.ir.names import numpy_name
from .ops.values import MAX_AXES

#: `import tercet` puts the real module here.
namespace = ModuleType("tercet.numpy")

#: What to write for some of the things that `tercet.numpy` lacks.
_INSTEAD = {
    name: advice
    for names, advice in {
        "append insert block dstack r_ c_": "concatenate or stack",
        "delete compress extract": "an index with a mask",
        "flipud fliplr rot90": "flip",
        "hsplit vsplit dsplit": "split with axis=",
        "put putmask place copyto fill_diagonal": "m[index] = values",
        "median percentile quantile partition": "sort and an index",
        "argpartition": "argsort",
        "nansum nanmean nanmax nanmin nanstd nanvar nanprod": "where with isnan, and then the reduction",
        "average": "sum(x * weights) / sum(weights)",
        "ptp": "max(x) - min(x)",
        "inner vdot": "tensordot or vecdot",
        "kron cross": "einsum",
        "select piecewise choose heaviside": "where",
        "digitize histogram interp": "searchsorted",
        "flatnonzero argwhere": "nonzero",
        "divmod fmod": "// and %",
        "fabs": "abs",
        "float_power cbrt": "power",
        "deg2rad rad2deg radians degrees": "a product with pi / 180 or its inverse",
        "fmax fmin": "maximum or minimum, in which NaN wins",
        "convolve correlate": "tercet.nn.Conv2d",
        "vectorize apply_along_axis": "@tercet.kernel",
        "random": "Matrix.normal or Matrix.uniform",
        "int16 uint16": "int32",
        "uint32 uint64": "int64",
    }.items()
    for name in names.split()
}
#: NumPy makes these arrays through a Matrix only when that is given as `like=`.
_MAKERS = frozenset({"arange", "array", "asarray", "empty", "eye", "full", "identity", "ones", "tri", "zeros"})
#: These write into an ndarray, and would complain in words of their own.
_WRITERS = frozenset({"copyto", "fill_diagonal", "place", "put", "putmask"})
#: NumPy's functions call a method of their own name if there is one, and would then no longer give an ndarray.
_with_methods = {"around"}
#: Its `__array_function__` runs a function's own implementation.
_NDARRAY = np.empty(0)


class HostMemoryError(TypeError):
    """NumPy asked for the memory of a Matrix that is on another device."""


def instead_of(name: str) -> str:
    advice = f"write {_INSTEAD[name]}, or " if name in _INSTEAD else ""
    return f"tercet.numpy has no {name}; {advice}copy to the host with .numpy() and use NumPy there"


def method(name: str) -> Callable[..., Any]:
    """A method of Matrix that is the function of the same name."""

    def call(self: ViewOwner, *args: Any, **kwargs: Any) -> Any:
        return getattr(namespace, name)(self, *args, **kwargs)

    call.__name__, call.__qualname__, call.__doc__ = name, f"Matrix.{name}", f"`tercet.numpy.{name}` of this Matrix."
    _with_methods.add(name)
    return call


def _find(name: str | None) -> Any:
    found: Any = namespace
    for part in name.split(".") if name else [""]:
        found = getattr(found, part, None)
    return found


def matrices_in(items: Sequence[Any], depth: int = 0) -> Iterator[Any]:
    """Each Matrix in nested lists and tuples."""
    if depth > MAX_AXES + 1:
        raise ValueError(f"got lists nested more than {MAX_AXES} deep, expected at most {MAX_AXES} axes")
    # A long row of numbers is passed over at C's speed.
    if any(issubclass(kind, ViewOwner | list | tuple) for kind in set(map(type, items))):
        for item in items:
            if isinstance(item, ViewOwner):
                yield item
            elif isinstance(item, list | tuple):
                yield from matrices_in(item, depth + 1)


def stacked(item: Any) -> Any:
    """A list with a Matrix in it as one Matrix, made on the device. Anything else stays as it is."""
    return (
        namespace.asarray(item) if type(item) in (list, tuple) and next(matrices_in(item), None) is not None else item
    )


def _is_on_host(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return all(unwrap(item).device.info.memory == "host" for item in matrices_in([*args, *kwargs.values()]))


def _refuse(name: str) -> NoReturn:
    raise TypeError(f"NumPy cannot work on this device's memory, and {instead_of(name)}") from None


def _shared(item: Any) -> Any:
    return (
        tuple(map(_shared, item)) if type(item) is tuple else np.asarray(item) if isinstance(item, ViewOwner) else item
    )


def _is_tercets_work(own: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return not _is_on_host(args, kwargs) or (listening.current.device is not None and own is not None)


def _call_own(own: Callable[[], Any], by_numpy: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return own()
    except (TypeError, ValueError):
        # A layer that is only ever run forward may rely on arguments that NumPy alone takes.
        if not (listening.current.is_lenient and _is_on_host(args, kwargs)):
            raise
    return by_numpy()


def call_ufunc(ufunc: np.ufunc, form: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """`form` is "__call__", or a method of the ufunc such as "at"."""

    def by_numpy() -> Any:
        with _naming(name):
            return getattr(ufunc, form)(*map(_shared, inputs), **{key: _shared(x) for key, x in options.items()})

    name = ufunc.__name__ if form == "__call__" else f"{ufunc.__name__}.{form}"
    own = getattr(_find(numpy_name(ufunc)), form, None)
    if not _is_tercets_work(own, inputs, options):
        return by_numpy()
    out = {"out": options["out"][0]} if "out" in options else {}
    return _call_own(partial(own or _refuse(name), *inputs, **options | out), by_numpy, inputs, options)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Around NumPy's own work on a Matrix, for when it cannot have the values."""
    try:
        yield
    except HostMemoryError:
        _refuse(name)
    except listening.GradientError:
        raise listening.GradientError(
            f"NumPy's {name} has no gradient, since tercet.numpy lacks it; write {_INSTEAD.get(name, 'it out')}, give "
            f"it a rule with tercet.custom_gradient, or make its input a constant with tercet.stop_gradient"
        ) from None


class _WithoutMethods:
    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._matrix.__array__(dtype, copy)


def call_function(like: ViewOwner, function: Any, types: Sequence[type], args: Any, kwargs: dict[str, Any]) -> Any:
    if not all(issubclass(kind, ViewOwner | np.ndarray) for kind in types):
        return NotImplemented
    name = numpy_name(function)
    if name in _MAKERS:
        return _find(name)(*args, **kwargs | {"device": unwrap(like).device})

    def by_numpy() -> Any:
        given, options = args, kwargs
        if name in _with_methods and isinstance(first := args[0] if args else kwargs.get("a"), ViewOwner):
            hidden = _WithoutMethods(first)
            given, options = ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"a": hidden})
        # Some need no memory, such as `np.shape`, or only methods that a Matrix has.
        with _naming(name or function.__name__):
            return _NDARRAY.__array_function__(function, (), given, options)

    def by_tercet() -> Any:
        if unknown := kwargs.keys() & {"where", "initial"}:
            raise TypeError(f"{name}: got {unknown.pop()}=, which Tercet lacks; first choose with tercet.numpy.where")
        return own(*args, **kwargs)

    own = _find(name)
    if not _is_tercets_work(own, [like, *args], kwargs):
        return by_numpy()
    if name in _WRITERS:
        _refuse(name)
    return by_numpy() if own is None else _call_own(by_tercet, by_numpy, args, kwargs)
