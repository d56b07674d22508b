"""One forward pass under a tape: its arguments, its results, and the way back from the ones to the others."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...devices.interop.foreign import NUMPY_TYPES, is_device_array, view_of
from ...devices.protocol import Device
from ...devices.registry import host_device
from ...devices.runtime import listening
from ...devices.runtime.checks import check_same_device, check_shape
from ...devices.runtime.memory import dense_copy
from ...devices.runtime.view import Storage, View, unwrap
from ...kernels.dtypes import FLOAT32, FLOAT64, FLOATS, SUPPORTED, DType
from ...matrix.functions import concatenate
from ...matrix.io.stored import HasParameters
from ...matrix.matrix import Matrix, Parameter, wrap
from ...matrix.namespace.arguments import asarray
from ...matrix.rows import RowGradient
from .. import trees
from .tape import INPUT, PARAMETER, Tape, alias, on_device
from .totals import Place, Totals


def device_of(items: Sequence[Any]) -> Device:
    """That of the first Matrix, layer or GPU array. NumPy's arrays follow it."""
    for item in items:
        if isinstance(item, HasParameters):
            item = next(iter(item.parameters().values()), None)
        if is_device_array(item):
            device = view_of(item, "an argument").device
            if isinstance(item, Matrix) or device.info.memory != "host":
                return device
    return listening.current.device or host_device()


def as_matrix(item: Any, device: Device) -> Any:
    """Any library's array as a Matrix, sharing its memory if the device can. Anything else stays as it is."""
    if isinstance(item, Matrix) or not (
        is_device_array(item) or (type(item) in NUMPY_TYPES and item.dtype in SUPPORTED)
    ):
        return item
    if type(item) in NUMPY_TYPES and not item.flags.aligned:
        item = item.copy()
    view = view_of(item, "an argument", device)
    return Matrix(item, device=device) if view.device.info.memory == "host" != device.info.memory else wrap(view)


def _has_gaps(view: View) -> bool:
    return view.layout.extent != (0, view.layout.nbytes) or view.layout.may_repeat_elements


class Source:
    """An array with respect to which a pass is differentiated."""

    def __init__(self, tape: Tape, view: View, kind: int) -> None:
        self.device, self.layout, self.place = view.device, view.layout, tape.follow(view, kind)

    def zeros(self) -> Matrix:
        return Matrix.zeros(self.layout.shape, self.layout.dtype, self.device)


class Pass:
    def __init__(self, device: Device, *, is_lenient: bool = False) -> None:
        self.tape = Tape(device, is_lenient=is_lenient)
        self._aliases: set[Storage | None] = set()
        self._parameters: dict[Storage | None, Source] = {}
        #: The results, as a tree of `_Result`.
        self._results: Any = None

    def argument(self, matrix: Matrix) -> tuple[Matrix, Source]:
        """What to give to the function in its place. Other ways to the same memory stay constants."""
        view = unwrap(matrix)
        if _has_gaps(view):
            # A write to the copy would not reach the caller's array.
            view = dense_copy(view)._replace(writeable=False)
        own = alias(view)
        self._aliases.add(unwrap(own).storage)
        return own, Source(self.tape, unwrap(own), INPUT)

    def parameter(self, parameter: Parameter) -> Source | None:
        """A layer reads its parameters itself, so they are followed wherever they are read. A frozen one is not."""
        view = unwrap(parameter)
        if parameter.requires_grad and view.storage not in self._parameters:
            self._parameters[view.storage] = Source(self.tape, view, PARAMETER)
        return self._parameters.get(view.storage)

    def released(self, item: Any) -> Any:
        """An argument's view that is returned gets its own identity back."""
        if isinstance(item, Matrix) and (view := unwrap(item)).storage in self._aliases:
            return wrap(view._replace(storage=view.storage.parent))  # type: ignore[union-attr]
        return item

    def run(self, function: Callable[[], Any], has_aux: bool = False) -> Any:
        with self.tape.running():
            outcome = function()
            if has_aux and not (isinstance(outcome, tuple | list) and len(outcome) == 2):
                raise TypeError(f"has_aux: got a function that returns {type(outcome).__name__}, expected a pair")
            self._results = trees.mapped(self._result, outcome[0] if has_aux else outcome)
        return trees.mapped(self.released, outcome)

    def _result(self, item: Any) -> _Result:
        listening.before_using(item)
        view = unwrap(item) if isinstance(item, Matrix) else None
        return _Result(view and self.tape.place_of(view), view and view._replace(buffer=None))  # type: ignore[arg-type]

    def ones(self) -> Any:
        """The gradient of the sum of the results."""
        views = [result.view for result in trees.leaves(self._results)]
        return trees.refilled(
            self._results, [x and Matrix.ones(x.layout.shape, x.layout.dtype, x.device) for x in views]
        )

    def pull(
        self, gradients: Any, name: str, *, is_last: bool = False, is_strict: bool = False, totals: Totals | None = None
    ) -> Gradients:
        """From a gradient, or None, for each result. If it `is_strict`, each must have its result's dtype."""
        totals, given = totals or Totals(), set()
        with on_device(self.tape.device):
            for (label, g), result in zip(trees.matching(gradients, self._results, name), trees.leaves(self._results)):
                if g is not None and result.view is not None and result.view.layout.dtype in FLOATS:
                    g = result.fitted(g, label, is_strict)
                    given.add(unwrap(g).storage)
                    if result.place is not None:
                        totals.add(result.place, g)
        self.tape.backward(totals, is_last=is_last)
        return Gradients(totals, given)


class _Result:
    def __init__(self, place: Place | None, view: View | None) -> None:
        """The view has no buffer, so that the result's memory can be freed."""
        self.place, self.view = place, view

    def fitted(self, g: Any, label: str, is_strict: bool) -> Matrix:
        assert self.view is not None
        device, _, (dtype, shape, _), *_ = self.view
        g = asarray(g, dtype, device=device) if isinstance(g, numbers.Real | list | tuple) else as_matrix(g, device)
        if not isinstance(g, Matrix):
            raise TypeError(f"{label}: got {type(g).__name__}, expected an array of shape {shape}")
        check_shape(unwrap(g), label, shape)
        check_same_device(unwrap(g), label, self.view, "the result")
        if is_strict and g.dtype != dtype:
            raise TypeError(f"{label}: got dtype {g.dtype}, expected {dtype}; convert it with astype")
        return g if g.dtype in FLOATS else g.astype(dtype)


class Gradients:
    """What has reached the sources at the end of a backward pass."""

    def __init__(self, totals: Totals, borrowed: set[Storage | None]) -> None:
        self._totals, self._borrowed = totals, borrowed
        self._found: dict[Source, Any] = {}

    def of(self, source: Source, *, is_dense: bool = False) -> Matrix | RowGradient | None:
        """It may share memory with others."""
        if is_dense and self._totals.has_rows(source.place):
            self._totals.region(source.place)
        if source not in self._found:
            if parts := self._totals.take_rows(source.place):
                self._found[source] = _joined(parts, source.layout.shape, source.layout.dtype)
            else:
                self._found[source] = self._totals.take(source.place)
        return self._found[source]  # type: ignore[no-any-return]

    def own(self, source: Source, *, is_dense: bool = False) -> Matrix | RowGradient:
        """In memory that nothing else uses, and zeros where none has arrived."""
        g = self.of(source, is_dense=is_dense)
        if g is None:
            return source.zeros()
        return RowGradient(g.rows, self._unshared(g.values)) if isinstance(g, RowGradient) else self._unshared(g)

    def _unshared(self, g: Matrix) -> Matrix:
        view = unwrap(g)
        is_own = view.storage not in self._borrowed and view.writeable and view.layout.is_dense
        self._borrowed.add(view.storage)
        return g if is_own and view.storage and view.layout.size == view.storage.layout.size else g.copy()


def _joined(parts: Sequence[RowGradient], shape: tuple[int, ...], dtype: DType) -> RowGradient:
    rows = concatenate([part.rows.reshape(-1) for part in parts])
    values = [part.values.reshape(part.rows.size, *shape[1:]) for part in parts]
    return RowGradient(rows, (concatenate(values) if values[1:] else values[0]).astype(dtype, copy=False))


def as_float(item: Any, name: str, device: Device) -> Matrix:
    """A leaf with respect to which something is to be differentiated."""
    if isinstance(item, np.generic | float):
        listening.before_using(item)
        dtype = item.dtype if isinstance(item, np.generic) else FLOAT64 if device.info.float64 else FLOAT32
        item = Matrix.full((), float(item), dtype, device) if dtype in FLOATS else item
    if not isinstance(matrix := as_matrix(item, device), Matrix) or matrix.dtype not in FLOATS:
        came = f"dtype {item.dtype}" if hasattr(item, "dtype") else type(item).__name__
        raise TypeError(f"{name}: got {came}, expected floats to differentiate with respect to, or a Layer")
    return matrix
