"""Elementwise operations on Matrix: their values, and the shapes and layouts of their operands."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ..kernels.dtypes import Array, dtype_named
from ..matrix import functions
from ..matrix.matrix import Matrix
from ..matrix.user_kernel import FusedKernel, kernel
from .case import Case
from .floats import FORMATS, rounded, widened
from .operations import FAMILIES, ROUNDED, Operation
from .samples import DTYPES, FLOATS, INTEGERS, LENGTHS, any_bits, edges, ordinary, tamed
from .trial import Bound, Trial

_SAMPLES = 1201
_QUICK = {
    "float64-arithmetic", "float64-functions", "float32-arithmetic", "float32-functions", "float32-logic",
    "int32-arithmetic", "int32-logic", "int64-functions", "float16-exp", "bfloat16-multiply", "uint8-lt", "bool-not",
    "float32-lengths", "float32-layouts", "int8-numbers", "float32-trigonometry", "float32-hyperbolic",
    "float32-special", "float32-rounding", "float32-tests",
}  # fmt: skip


def _operands(trial: Trial, dtype: str) -> list[Array]:
    """Every pair of edge values, random bits, and values in the ranges where the functions are finite."""
    rng, kind, special = trial.rng, dtype_named(dtype), edges(dtype)
    pairs = [(np.repeat(special, special.size), np.tile(special, special.size))]
    pairs += [(make(trial, dtype, _SAMPLES), make(trial, dtype, _SAMPLES)) for make in (any_bits, ordinary)]
    if dtype in FLOATS:
        reach = (FORMATS[dtype].digits - FORMATS[dtype].lowest) * np.log(2)
        logs, small = rng.uniform(-reach, reach, _SAMPLES), 2 ** rng.uniform(-12, 4, _SAMPLES)
        bases = rng.uniform(0.5, 2, _SAMPLES)
        pairs += [(logs, rng.integers(-9, 10, _SAMPLES)), (small, logs / np.log(small)), (bases, logs / np.log(bases))]
    elif dtype in INTEGERS:
        pairs += [(any_bits(trial, dtype, _SAMPLES), rng.integers(-9, 10, _SAMPLES))]
        pairs += [(rng.integers(-9, 10, _SAMPLES), rng.integers(-9, 70, _SAMPLES))]
    a, b = (tamed(trial, np.concatenate([pair[side].astype(kind) for pair in pairs])) for side in (0, 1))
    return [a, b, rng.permutation(b)]


def _numbers(values: Array) -> Array:
    return widened(values) if values.dtype.name in FLOATS else values.astype(np.int64).astype(object)


def _judge(
    trial: Trial, label: str, result: Matrix, expected: Array, dtype: str, bound: Bound = ROUNDED, scale: Any = None
) -> None:
    if dtype in FLOATS:
        trial.close(label, result, expected, dtype, bound, scale=scale)
    elif dtype == "bool":
        trial.equal(label, result, expected != 0)
    else:
        trial.equal(label, result, (expected % 2**64).astype(np.uint64).astype(dtype))


@cache
def _fused(operations: tuple[Operation, ...]) -> FusedKernel:
    return kernel(lambda *abc: tuple(operation.function(*abc[: operation.operands]) for operation in operations))


def _values(trial: Trial, dtype: str, operations: tuple[Operation, ...]) -> None:
    """Several operations share one kernel, which traces the same functions and saves as many builds."""
    arrays = _operands(trial, dtype)
    operands, numbers = [trial.put(array) for array in arrays], [_numbers(array) for array in arrays]
    first = operations[0]
    results = _fused(operations)(*operands) if operations[1:] else [first.function(*operands[: first.operands])]
    for operation, result in zip(operations, results, strict=True):
        own, result_dtype = numbers[: operation.operands], "bool" if operation.is_comparison else dtype
        scale = operation.scale and operation.scale(*own)
        _judge(trial, operation.name, result, operation.reference(*own), result_dtype, operation.bound, scale)


def _lengths(trial: Trial, dtype: str) -> None:
    for number, shape in enumerate([(), (3, 0), (2, 3, 5), *((length,) for length in LENGTHS)]):
        a, b = ordinary(trial, dtype, shape), ordinary(trial, dtype, shape)
        expected = _numbers(a.reshape(-1)) + _numbers(b.reshape(-1))
        for first, second, third in ((0, 0, 0), (1, number % 4, 3)):
            x, y, out = trial.put(a, first, writable=True), trial.put(b, second), trial.blank(shape, dtype, third)
            functions.add(x, y, out=out)
            x += y
            for name, result in (("out=", out), ("in place", x)):
                label = f"add {name}, shape {shape}, offsets {first}, {second} and {third}"
                _judge(trial, label, result.reshape(-1), expected, dtype)


def _layouts(trial: Trial, dtype: str) -> None:
    a, b, base = (ordinary(trial, dtype, shape) for shape in ((67, 5, 13), (10, 1), (13, 6, 135)))
    target, expected = trial.put(base, writable=True), _numbers(base)
    functions.multiply(trial.put(a, 1).T, trial.put(b)[::-2], out=target[:, 1:, 133::-2])
    expected[:, 1:, 133::-2] = _numbers(a).T * _numbers(b)[::-2]
    _judge(trial, "transposed times broadcast, into every other column backwards", target, expected, dtype)


def _with_numbers(trial: Trial, dtype: str) -> None:
    values = ordinary(trial, dtype, 4099)
    x = trial.put(values)
    for number in (0.1, -3.0) if dtype in FLOATS else (3, 127):
        held = widened(rounded(number, dtype)) if dtype in FLOATS else number
        _judge(trial, f"{number} - x", number - x, held - _numbers(values), dtype)


def _fixed_powers(trial: Trial, dtype: str) -> None:
    values = _operands(trial, dtype)[0]
    x, wide = trial.put(values), widened(values)
    for exponent, expected in {
        0: np.ones_like(wide),
        1: wide,
        2: wide * wide,
        -1: 1 / wide,
        0.5: np.sqrt(wide),
    }.items():
        trial.close(f"x ** {exponent}", x**exponent, expected, dtype, Bound(0.5, 3))


def _mixed(trial: Trial, first: str, second: str, result: str) -> None:
    a, b = ordinary(trial, first, 4099), ordinary(trial, second, 4099)
    expected = (
        widened(rounded(a, result)) * widened(rounded(b, result)) if result in FLOATS else _numbers(a) * _numbers(b)
    )
    _judge(trial, f"{first} * {second}", trial.put(a) * trial.put(b), expected, result)


def _integer_ratio(trial: Trial) -> None:
    a, b = _operands(trial, "int32")[:2]
    trial.close("int32 / int32", trial.put(a) / trial.put(b), widened(a) / widened(b), "float64", ROUNDED)


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        operations = [x for members in FAMILIES.values() for x in members if dtype in x.dtypes]
        checks = {operation.name: partial(_values, operations=(operation,)) for operation in operations}
        checks |= {"lengths": partial(_lengths), "layouts": partial(_layouts)}
        if dtype != "bool":
            checks["numbers"] = partial(_with_numbers)
            for family, members in FAMILIES.items():
                if fitting := tuple(x for x in members if dtype in x.dtypes):
                    checks[family] = partial(_values, operations=fitting)
        if dtype in FLOATS:
            checks["fixed-powers"] = partial(_fixed_powers)
        for name, check in checks.items():
            title = f"{dtype}-{name}"
            check = partial(check, dtype=dtype)
            yield Case("elementwise", title, check, quick=title in _QUICK, float64=dtype == "float64")
    for trio in (
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("int8", "float16", "float16"),
        ("int32", "float32", "float64"),
        ("uint8", "int64", "int64"),
        ("bool", "bfloat16", "bfloat16"),
    ):
        check = partial(_mixed, first=trio[0], second=trio[1], result=trio[2])
        yield Case("elementwise", f"{trio[0]}-with-{trio[1]}", check, quick=False, float64="float64" in trio)
    yield Case("elementwise", "int32-divide", _integer_ratio, quick=False, float64=True)
