"""`@kernel`: a user's function of scalars as one fused kernel."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, overload

import numpy as np

from ..devices.runtime.checks import check_flag
from ..devices.runtime.view import View
from ..kernels.dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, DType, arithmetic, promote
from ..kernels.ir.convert import convert
from ..kernels.ir.graph import TraceError, Value, labelled, ordered, tracing, unify
from ..kernels.ir.trace import Trace
from ..kernels.kernel import Kernel
from ..kernels.skeletons.map import Map
from ..kernels.skeletons.reduce import Reduction
from .matrix import wrap
from .ops import reductions
from .ops.elementwise import Operation, TracedOperation
from .ops.operands import Kind, as_scalar, broadcast_shapes, gather_operands, result_device

_REDUCTIONS = ("sum", "mean", "min", "max")


def _stored_dtype(result: Value, real: DType) -> DType:
    """A result is stored as the arrays that it was computed from, if they compute in its dtype."""
    found, seen, pending = set(), set(), [result]
    while pending:
        node = pending.pop()
        if node.op == "label":
            found.add(node.detail)
        elif node.dtype != BOOL and node not in seen:
            seen.add(node)
            pending += node.args
    fitting = [dtype for dtype in found if arithmetic(dtype) == result.dtype]
    dtype = promote(*fitting) if fitting else real if arithmetic(real) == result.dtype else result.dtype
    return INT32 if dtype.kind == "i" and dtype.itemsize == 2 else dtype


class _Traced(Operation):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(f"kernel {getattr(function, '__name__', 'function')!r}")
        self._function = function
        self.is_tuple = False

    def trace(self, trace: Trace, kinds: Sequence[Kind]) -> tuple[list[tuple[Value, DType]], list[DType], list[Value]]:
        """The results with their dtypes, the dtypes of the numbers, and the arguments."""
        arrays = [kind for kind in kinds if not isinstance(kind, type)]
        floats = [dtype for dtype in arrays if dtype in FLOATS]
        # Among integer arrays, a NumPy float is the way to ask for less than float64.
        named = [np.dtype(kind) for kind in kinds if isinstance(kind, type) and issubclass(kind, np.generic)]
        real = promote(*(floats or [dtype for dtype in named if dtype in FLOATS] or [FLOAT64]))
        whole = INT64 if floats or INT64 in arrays else INT32
        arguments, scalars = [], []
        for kind in kinds:
            if isinstance(kind, type):
                scalars.append({"b": BOOL, "i": whole, "u": whole}.get(np.dtype(kind).kind, arithmetic(real)))
                arguments.append(trace.scalar(scalars[-1]))
            else:
                arguments.append(labelled(trace.stream(kind).load(), kind))
        with tracing(arithmetic(real)):
            returned = self._function(*arguments)
            self.is_tuple = isinstance(returned, tuple | list)
            results = list(returned) if self.is_tuple else [returned]
            if not results or any(result is None for result in results):
                raise TraceError(f"{self.name} returned {returned!r}, expected a value or a tuple of values")
            values = [unify(result)[0] for result in results]
        if {node for node in ordered(values) if node.op in ("load", "scalar")} - set(ordered(arguments)):
            raise TraceError(f"{self.name} uses a traced value kept from another call; pass it as an argument")
        return [(value, _stored_dtype(value, real)) for value in values], scalars, arguments

    def define(self, kinds: Sequence[Kind], outs: Sequence[DType] | None) -> TracedOperation:
        trace = Trace()
        results, scalars, arguments = self.trace(trace, kinds)
        if outs is not None and len(outs) != len(results):
            raise ValueError(f"out: got {len(outs)} array(s), expected {len(results)}, one for each result")
        for position, (value, dtype) in enumerate(results):
            stored = dtype if outs is None else outs[position]
            trace.stream(stored).store(value if stored == dtype or value.is_float else convert(value, dtype))
        return TracedOperation(Map(trace), scalars, [dtype for _, dtype in results], arguments, [x for x, _ in results])


def _drop_plans(maps: Mapping[Any, TracedOperation], reducing: Mapping[Any, tuple[Reduction, Any]]) -> None:
    """A definition and its kernels refer to each other, so its commands would hold memory until a collection."""
    passes = [
        each for reduction, _ in reducing.values() for each in (reduction.first, reduction.second, reduction.only)
    ]
    for definition in (*(traced.map for traced in maps.values()), *passes):
        definition.plans.clear()


class FusedKernel:
    """What `@tercet.kernel` makes. Call it with arrays, which broadcast, and numbers."""

    def __init__(self, function: Callable[..., Any], reduce: str | None) -> None:
        if not callable(function):
            raise TypeError(f"kernel: got {function!r}, expected a function; write @tercet.kernel(reduce='sum')")
        self._function = function
        self._signature = inspect.signature(function)
        self._reserved = ("out",) if reduce is None else ("axis", "keepdims")
        for name, parameter in self._signature.parameters.items():
            if name in self._reserved or parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
                raise TraceError(f"kernel: got the parameter {name!r}, expected plain ones not called {self._reserved}")
        self._operation = _Traced(function)
        self._reduce = reduce
        self._reductions: dict[tuple[Kind, ...], tuple[Reduction, Sequence[DType]]] = {}
        weakref.finalize(self, _drop_plans, self._operation._definitions, self._reductions).atexit = False
        update_wrapper(self, function)

    def _operands(self, args: Sequence[Any], kwargs: dict[str, Any], outs: Sequence[Any] = ()) -> list[Any]:
        if kwargs or len(args) != len(self._signature.parameters):
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._operation.name}: {error}") from None
            bound.apply_defaults()
            args = bound.args
        return gather_operands(self._operation.name, args, outs)

    def _reduction(self, operands: Sequence[Any]) -> tuple[Reduction, Sequence[DType]]:
        kinds = tuple(item.layout.dtype if type(item) is View else type(item) for item in operands)
        if kinds not in self._reductions:
            traced = self._operation.traced(operands)
            if self._operation.is_tuple:
                raise TraceError(f"{self._operation.name} returned a tuple, expected one value to reduce")
            widen = {"sum": reductions.summed_dtype, "mean": reductions.averaged_dtype}.get(str(self._reduce))
            dtype = widen(traced.results[0]) if widen else traced.results[0]

            def element(trace: Trace) -> Value:
                value = self._operation.trace(trace, kinds)[0][0][0]
                # Wrapping does not keep order, so 8-bit values wrap before they are compared.
                return value if widen or value.is_float else convert(value, dtype)

            self._reductions[kinds] = reductions.combining(str(self._reduce), element, dtype, traced), traced.scalars
        return self._reductions[kinds]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """An elementwise kernel also takes `out=`; one that reduces takes `axis=` and `keepdims=`."""
        if any(isinstance(item, Value) for item in (*args, *kwargs.values())):
            if self._reduce is not None:
                raise TraceError(f"{self._operation.name} reduces, so call it outside and pass its result in")
            return self._function(*args, **kwargs)
        if self._reduce is not None:
            return self._call_reduced(args, kwargs.pop("axis", None), kwargs.pop("keepdims", False), kwargs)
        out = kwargs.pop("out", None)
        if out is None:
            results = tuple(map(wrap, self._operation(self._operands(args, kwargs))))
            return results if self._operation.is_tuple else results[0]
        outs = list(out) if isinstance(out, tuple | list) else [out]
        operands = self._operands(args, kwargs, outs)
        inputs = len(operands) - len(outs)
        self._operation(operands[:inputs], tuple(operands[inputs:]))
        return tuple(outs) if self._operation.is_tuple else outs[0]

    def _call_reduced(self, args: Sequence[Any], axis: Any, keepdims: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = self._operation.name, self._operands(args, kwargs)
        reduction, dtypes = self._reduction(operands)
        views = [item for item in operands if type(item) is View]
        numbers = [item for item in operands if type(item) is not View]
        shape, device = broadcast_shapes(name, [view.layout.shape for view in views]), result_device(views)
        axes = reductions.as_axes(axis, len(shape))
        if self._reduce in ("min", "max"):
            reductions.check_not_empty(name, shape, axes)
        inputs = [view._replace(device=device, layout=view.layout.broadcast(shape)) for view in views]
        scalars = [as_scalar(number, dtype, name) for number, dtype in zip(numbers, dtypes)]
        keepdims = check_flag(keepdims, "keepdims")
        return wrap(reductions.reduce(reduction, inputs, axes, keepdims, scalars)[0])

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The generated source for the dtypes and the device of these arguments. Nothing is run."""
        operands = self._operands(args, kwargs)
        info = next(item for item in operands if type(item) is View).device.info
        if self._reduce is None:
            _, definition, plan, *_ = self._operation.dispatch(operands, None)
            generated: Kernel = plan.kernel if plan else definition.map.kernel()
        else:
            generated = self._reduction(operands)[0].only.kernel()
        return generated.source(info.dialect, info.schedule)

    def __repr__(self) -> str:
        return f"<{self._operation.name}>"

    def __deepcopy__(self, _: object = None) -> FusedKernel:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By its name in its module, as a function is pickled; without one, as its function."""
        names = vars(sys.modules.get(self.__module__, sys))
        name = next((name for name, value in list(names.items()) if value is self), None)
        function = self._function
        if name is not None and self.__module__ != "__main__":
            return name
        if name is not None and isinstance(function, FunctionType) and names.get(function.__name__) is not function:
            # joblib's workers do not import the script, so they need the function itself. `pickle` looks for that
            # under its qualified name, which the decorator has taken over.
            function.__qualname__ = f"{name}.__wrapped__"
        return FusedKernel, (function, self._reduce)


@overload
def kernel(function: Callable[..., Any], *, reduce: str | None = None) -> FusedKernel: ...
@overload
def kernel(*, reduce: str | None = None) -> Callable[[Callable[..., Any]], FusedKernel]: ...
def kernel(function: Callable[..., Any] | None = None, *, reduce: str | None = None) -> Any:
    """Turn a function of scalars into one fused kernel for every device and dtype.

    The function is traced once for each combination of dtypes, so numbers that change belong among its arguments.
    With `reduce` ("sum", "mean", "min" or "max") its values are combined without being stored.
    """
    if reduce is not None and reduce not in _REDUCTIONS:
        raise ValueError(f"reduce: got {reduce!r}, expected one of {', '.join(map(repr, _REDUCTIONS))}")
    return partial(FusedKernel, reduce=reduce) if function is None else FusedKernel(function, reduce)
