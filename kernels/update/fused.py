"""Wraps an update rule into a map kernel: gradient scaling, penalties, and the storage of weights and state."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import cache, wraps
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, arithmetic
from ..ir.graph import TraceError, Value, cast, tracing, unify, where
from ..ir.trace import Packer, Trace, from_word
from ..math.functions import sign
from ..math.random import rounding_noise
from ..skeletons.map import Map
from . import norm
from .precision import hold_state, hold_weight
from .rules import Rule

#: A rule's coefficients by name: a bool for a switch, and None for a run-time number.
Signature: TypeAlias = tuple[tuple[str, bool | None], ...]

_RESERVED = ("step", "master", "residual")
#: With block scales, this many fill a kernel's arrays.
MAX_STATE = 5
# The two switches that every signature starts with.
_DECOUPLED, _L1 = "(decoupled)", "(l1)"
_BOOLS = (bool, np.bool_)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def remembered(function: _Function) -> _Function:
    """A cache that lies in the rule, so that a class takes its kernels with it when it is dropped."""

    def lookup(*key: Any) -> Any:
        known = (key[0].rule if type(key[0]) is Update else key[0])._traced
        return known[key] if key in known else known.setdefault(key, function(*key))

    return wraps(function)(lookup)  # type: ignore[return-value]


class Update(NamedTuple):
    """Everything that selects an update kernel.

    Its arrays are: the weight, the gradient, the coefficient row, the verdict if `has_verdict`, the master if any, and
    each state value, followed by its block scales if it is int8. Its settings are the key of the parameter's name, and
    the number of its first block, which is not 0 in a shard.
    """

    rule: type[Rule]
    signature: Signature
    weight: DType
    gradient: DType
    state: DType
    master: str | None = None
    stochastic: bool = False
    has_verdict: bool = False


def coefficient_row(
    rule: type[Rule], options: Mapping[str, Any], step: int, grad_scale: float = 1.0, noise_key: int = 0
) -> tuple[Signature, list[float]]:
    """What the kernel needs for one step, computed in float64."""
    decay, is_decoupled = options["weight_decay"], options["decoupled_weight_decay"]
    row = [
        noise_key,
        (-1.0 if options["maximize"] else 1.0) / grad_scale,
        1.0 - options["lr"] * decay if is_decoupled else decay,
        options["l1_penalty"],
    ]
    signature: list[tuple[str, bool | None]] = [(_DECOUPLED, is_decoupled), (_L1, options["l1_penalty"] != 0)]
    given: Any = rule.coefficients(options, step)
    if type(given) is not dict and not isinstance(given, Mapping):
        raise TypeError(f"{rule.__name__}.coefficients returned {type(given).__name__}, expected a dict of numbers")
    for name, value in given.items():
        if type(value) is float:
            signature.append((name, None))
            row.append(value)
        elif isinstance(value, _BOOLS):
            signature.append((name, bool(value)))
        elif isinstance(value, Real):
            signature.append((name, None))
            row.append(float(value))
        else:
            raise TypeError(f"{rule.__name__}.coefficients: got {value!r} for {name!r}, expected a number or a bool")
    return tuple(signature), row


@cache
def row_packer(dtype: DType, length: int) -> Packer:
    return Packer([INT64, *[dtype] * (length - 1)])


class _State:
    """The `state` argument of a rule: each attribute that is read comes from `fetch`."""

    def __init__(self, fetch: Callable[[str], Value]) -> None:
        self.__fetch = fetch

    def __getattr__(self, name: str) -> Value:
        setattr(self, name, value := self.__fetch(name))
        return value


class _Coefficients(SimpleNamespace):
    def __getattr__(self, name: str) -> Value:
        raise TraceError(f"update reads c.{name}, but coefficients gives only {', '.join(vars(self))}")


def _run(
    rule: type[Rule],
    signature: Signature,
    p: Value,
    g: Value,
    fetch: Callable[[str], Value],
    number: Callable[[], Value],
) -> tuple[Value, dict[str, Value]]:
    state = _State(fetch)
    c = _Coefficients(**{name: number() if switch is None else switch for name, switch in signature[2:]})
    with tracing(p.dtype):
        result = rule.update(p, g, state, c)
        if not isinstance(result, Value):
            raise TraceError(f"{rule.__name__}.update returned {type(result).__name__}, expected the new parameter")
        values = {name: unify(value)[0] for name, value in vars(state).items() if name != "_State__fetch"}
    return result, values


@remembered
def state_names(rule: type[Rule], signature: Signature) -> tuple[str, ...]:
    """The state that a rule uses with these switches."""
    anything = Value("variable", FLOAT32)
    names = tuple(_run(rule, signature, anything, anything, lambda _: anything, lambda: anything)[1])
    if taken := [name for name in names if name in _RESERVED or not name.isidentifier()]:
        raise TraceError(f"{rule.__name__}.update: got the state name {taken[0]!r}, expected none of {_RESERVED}")
    if len(names) > MAX_STATE:
        raise TraceError(f"{rule.__name__}.update: got {len(names)} state values, expected at most {MAX_STATE}")
    return names


@remembered
def update_map(spec: Update) -> Map:
    trace_update(trace := Trace(), spec)
    return Map(trace)


def trace_update(trace: Trace, spec: Update) -> None:
    """Declare the update's arrays in a trace, and record what it stores in them."""
    compute = arithmetic(spec.weight)
    weight, gradient, row = trace.stream(spec.weight), trace.stream(spec.gradient), trace.table(INT64)
    places, common = itertools.count(), dict(spec.signature)
    key = row.load(next(places)) ^ trace.setting()
    draws = rounding_noise(key, trace.block + trace.setting(), trace.place_in_block)

    def number() -> Value:
        return from_word(row.load(next(places)), compute)

    def noise(bits: int) -> Value:
        return cast(next(draws) >> 32 - bits, INT32)

    scale, decay, l1 = number(), number(), number()
    # A float64 gradient is scaled down before it is narrowed, in case it only fits afterwards.
    g = gradient.load() * scale
    if spec.has_verdict:
        verdict = trace.table(INT64)
        trace.skip = verdict.load(norm.SKIP) != 0
        g = g * from_word(verdict.load(norm.CLIP64 if g.dtype == FLOAT64 else norm.CLIP32), g.dtype)
    g = cast(g, compute)
    p, store_weight = hold_weight(trace, weight, spec.master, noise if spec.stochastic else None)
    held = {
        name: hold_state(trace, spec.state, compute, name in spec.rule.squares, noise)
        for name in state_names(spec.rule, spec.signature)
    }

    if not common[_DECOUPLED]:
        # Selected rather than multiplied by zero, so that an infinite weight does not become NaN.
        # The usual choice comes first, which is the one that simd.py makes fastest.
        g = where(decay == 0, g, g + decay * p)
    if common[_L1]:
        g = g + l1 * sign(p)
    new, state = _run(
        spec.rule, spec.signature, p * decay if common[_DECOUPLED] else p, g, lambda name: held[name].value, number
    )

    store_weight(cast(new, compute))
    for name, value in state.items():
        held[name].store(value)
