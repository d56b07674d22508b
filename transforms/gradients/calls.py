"""`grad` and its kin."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np

from ...devices.runtime.checks import check_flag
from ...devices.runtime.view import Storage, unwrap
from ...kernels.dtypes import FLOATS
from ...matrix.io.stored import HasParameters
from ...matrix.matrix import Matrix, Parameter
from ...matrix.namespace.joining import stack
from .. import trees
from .passes import Gradients, Pass, Source, as_float, as_matrix, device_of
from .tape import alias

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class _Call:
    """A function that has run under a tape."""

    def __init__(
        self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], argnums: Argnums, has_aux: bool
    ) -> None:
        positions = _positions(argnums, len(args))
        device = device_of(trees.leaves([*(args[at] for at in positions), *args, kwargs]))
        self._pass = Pass(device)
        #: Parameters that were passed by themselves, and those of the layers that were.
        self._passed: set[Storage | None] = set()
        try:
            given, sources = list(args), []
            for at in positions:
                pairs = [self._source(leaf, name) for name, leaf in trees.named_leaves(args[at], f"args[{at}]")]
                given[at] = trees.refilled(args[at], [argument for argument, _ in pairs])
                sources.append(trees.refilled(args[at], [source for _, source in pairs]))
            #: The arguments' structure, with a `Source` or None for each array.
            self.sources = sources[0] if isinstance(argnums, numbers.Integral) else tuple(sources)
            given = [item if at in positions else trees.mapped(self._constant, item) for at, item in enumerate(given)]
            if self._passed:
                self._pass.tape.refuses = partial(_read_directly, self._passed)
            outcome = self._pass.run(partial(function, *given, **trees.mapped(self._constant, kwargs)), has_aux)
            self.aux: Any
            value, self.aux = outcome if has_aux else (outcome, None)
            self.value = trees.refilled(value, [self._output(*x) for x in trees.named_leaves(value, "the result")])
        except BaseException:
            self.close()
            raise

    def _source(self, leaf: Any, name: str) -> tuple[Any, Any]:
        if leaf is None:
            return None, None
        if isinstance(leaf, HasParameters):
            return leaf, {key: self._pass.parameter(parameter) for key, parameter in leaf.parameters().items()}
        if isinstance(leaf, Parameter):
            if not leaf.requires_grad:
                return leaf, None
            self._passed.add(unwrap(leaf).storage)
        return self._pass.argument(as_float(leaf, name, self._pass.tape.device))

    def _constant(self, leaf: Any) -> Any:
        if isinstance(leaf, Matrix) and unwrap(leaf).storage in self._passed:
            return alias(unwrap(leaf))
        return as_matrix(leaf, self._pass.tape.device)

    def _output(self, name: str, item: Any) -> Matrix:
        """A branch may return a constant."""
        device = self._pass.tape.device
        result = as_float(float(item), name, device) if isinstance(item, int | float) else item
        result = as_matrix(np.asarray(result) if isinstance(result, np.generic) else result, device)
        if not isinstance(result, Matrix):
            raise TypeError(f"{name} of the function: got {type(item).__name__}, expected an array")
        return result

    def pull(self, gradients: Any, *, is_last: bool = False, is_dense: bool = False) -> Any:
        found: Gradients = self._pass.pull(gradients, "the gradient", is_last=is_last)
        return trees.mapped(lambda x: found.own(x, is_dense=is_dense) if isinstance(x, Source) else None, self.sources)

    def close(self) -> None:
        self._pass.tape.close()


def _read_directly(passed: set[Storage | None], storage: Storage) -> str | None:
    if storage not in passed:
        return None
    return (
        "the function reads a Parameter that is also its argument, and only the argument has a gradient; to "
        "differentiate a layer, pass the layer itself, and for a constant, write tercet.stop_gradient(parameter)"
    )


def _positions(argnums: Argnums, count: int) -> list[int]:
    given: Any = argnums if isinstance(argnums, tuple | list) else [argnums]
    if not all(-count <= at < count for at in given) or len({at % count for at in given}) < len(given):
        raise ValueError(f"argnums: got {argnums!r}, expected distinct positions among the call's {count} argument(s)")
    return [at % count for at in given]


def _check(function: Function, argnums: Argnums, has_aux: bool) -> None:
    if not callable(function):
        raise TypeError(f"function: got {type(function).__name__}, expected something to call")
    given = argnums if isinstance(argnums, tuple | list) else [argnums]
    if not all(isinstance(at, numbers.Integral) and not isinstance(at, bool) for at in given):
        raise TypeError(f"argnums: got {argnums!r}, expected a whole number or a tuple of them")
    check_flag(has_aux, "has_aux")


def _like(function: Function) -> Callable[[Function], Function]:
    """A layer's attributes are not for the wrapper."""
    return wraps(function, updated=())


def value_and_grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives `function`'s value, which is one number, and its gradient for the arguments at `argnums`.

    With `has_aux`, `function` gives a pair whose second part is passed on, as in `(value, aux), gradient`.
    """
    _check(function, argnums, has_aux)

    @_like(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        run = _Call(function, args, kwargs, argnums, has_aux)
        try:
            value = run.value
            if not isinstance(value, Matrix) or value.shape or value.dtype not in FLOATS:
                came = f"{value.dtype} of shape {value.shape}" if isinstance(value, Matrix) else type(value).__name__
                raise TypeError(
                    f"the result of the function: got {came}, expected one float with no axes; sum it, "
                    f"or use has_aux=True, tercet.vjp or tercet.jacobian"
                )
            return (value, run.aux) if has_aux else value, run.pull(1.0, is_last=True)
        finally:
            run.close()

    return call


def grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `value_and_grad`, without the value. With `has_aux` it gives `gradient, aux`."""
    both = value_and_grad(function, argnums, has_aux)

    @_like(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return call


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function that turns a gradient of that into a tuple with one for each primal.

    With `has_aux`, the second part of the function's result comes third.
    """
    _check(function, 0, has_aux)
    run = _Call(function, primals, {}, tuple(range(len(primals))), has_aux)
    value, aux, run.value, run.aux = run.value, run.aux, None, None
    return (value, lambda gradient: run.pull(gradient), aux)[: 2 + has_aux]


def jacobian(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives each result's derivatives, of shape `result.shape + argument.shape`.

    It takes one backward pass for each element of the result.
    """
    _check(function, argnums, has_aux)

    @_like(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        run = _Call(function, args, kwargs, argnums, has_aux)
        try:
            found = trees.refilled(run.value, [_block(run, at) for at in range(len(trees.leaves(run.value)))])
            return (found, run.aux) if has_aux else found
        finally:
            run.close()

    return call


def _block(run: _Call, position: int) -> Any:
    """The derivatives of one of the results."""
    results = trees.leaves(run.value)
    result, rows = results[position], []
    if result.dtype not in FLOATS:
        raise TypeError(f"the result of the function: got dtype {result.dtype}, expected floats")
    for element in range(result.size):
        (unit := Matrix.zeros(result.size, result.dtype, result.device))[element] = 1
        seeds = [unit.reshape(result.shape) if at == position else None for at in range(len(results))]
        rows.append(trees.leaves(run.pull(trees.refilled(run.value, seeds), is_dense=True)))

    def joined(at: int, source: Source) -> Matrix:
        shape = (*result.shape, *source.layout.shape)
        return stack([row[at] for row in rows]).reshape(shape) if rows else source.zeros().broadcast_to(shape).copy()

    return trees.refilled(run.sources, [x and joined(at, x) for at, x in enumerate(trees.leaves(run.sources))])


def hessian(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the second derivatives: the Jacobian of the Jacobian."""
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)


def stop_gradient(x: Any) -> Any:
    """The same values as constants: read-only views of an array, or of those in lists, tuples and dicts."""
    return trees.mapped(lambda item: alias(unwrap(item), is_stop=True) if isinstance(item, Matrix) else item, x)
