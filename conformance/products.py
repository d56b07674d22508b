"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..devices.runtime.view import unwrap
from ..kernels.dtypes import Array, dtype_named
from ..matrix.matrix import Matrix, matmul
from .case import Case
from .chains import chained_product
from .floats import computed_in, rounded, widened
from .samples import DTYPES, FLOATS, any_bits, ordinary
from .trial import Bound, Trial

#: At the size of the sum of the terms' magnitudes.
_BOUND = Bound(4, 8)

# Each is (m, k, n), around the sizes of tiles. From 2,048 on, k is cut into parts.
_SMALL = ((1, 1, 1), (0, 3, 5), (3, 0, 5), (5, 3, 1), (7, 17, 19), (64, 16, 64), (67, 131, 71), (389, 7, 131))
_DEEP = ((5, 2053, 7), (1, 3067, 37))
# A GPU takes larger tiles for a million results, and a CPU packs an operand whose stride is a large power of two.
_LARGE = ((1031, 5, 1021), (256, 37, 67))
_QUICK = {"float32-small", "float32-deep", "float32-large", "float32-batches", "float32-vendor", "float32-specials"}
_QUICK |= {"float64-small", "float16-small", "int8-small"}


def _whole(trial: Trial, dtype: str, shape: tuple[int, ...]) -> Array:
    """Floats are small integers, so that every order of summing gives the same, exact sum."""
    if dtype == "bool":
        return np.asarray(trial.rng.random(shape) < 0.1)
    return (
        trial.rng.integers(-4, 5, shape).astype(dtype_named(dtype))
        if dtype in FLOATS
        else any_bits(trial, dtype, shape)
    )


def _judge_whole(trial: Trial, label: str, result: Matrix, a: Array, b: Array, dtype: str) -> None:
    sums = np.asarray(a.astype(np.int64) @ b.astype(np.int64))
    expected = sums.astype(dtype_named(dtype))
    got = trial.fetch(label, result, dtype, expected.shape)
    # Adding zero turns -0 into +0: only an exact device promises that sign.
    trial.equal(label, np.asarray(got + np.zeros_like(got)), expected)
    trial.compare_bits(label, got, expected)


def _judge_real(trial: Trial, label: str, result: Matrix, a: Array, b: Array) -> Array:
    got, left, right = result.numpy(), widened(a), widened(b)
    scale = np.abs(left).astype(np.float64) @ np.abs(right).astype(np.float64)
    trial.close(label, got, left @ right, a.dtype.name, _BOUND, scale=scale, bits=False)
    return got


def _put(trial: Trial, values: Array, *, transposed: bool, offset: int = 0) -> Matrix:
    return trial.put(values.T, offset).T if transposed else trial.put(values, offset)


def _shapes(trial: Trial, dtype: str, shapes: tuple[tuple[int, int, int], ...]) -> None:
    for m, k, n in shapes:
        is_large = m * n > 1 << 20
        # Each turn transposes other operands, and large shapes take fewer.
        for turn in (0,) if is_large else (0, 3) if m * k * n > 1 << 16 else range(4):
            a, b = _whole(trial, dtype, (m, k)), _whole(trial, dtype, (k, n))
            left, right = _put(trial, a, transposed=turn > 1, offset=turn % 3), _put(trial, b, transposed=turn % 2 == 1)
            out = trial.blank((m, n), dtype, turn)
            label = f"{m}x{k} {'transposed ' * (turn > 1)}@ {k}x{n}{' transposed' * (turn % 2)}"
            _judge_whole(trial, label, matmul(left, right, out=out), a, b, dtype)
        if dtype in FLOATS and not is_large:
            a, b, real = ordinary(trial, dtype, (m, k)), ordinary(trial, dtype, (k, n)), computed_in(dtype)
            label = f"random {m}x{k} @ {k}x{n}"
            got = _judge_real(trial, label, trial.put(a) @ trial.put(b), a, b)
            trial.compare_bits(label, got, rounded(chained_product(a.astype(real), b.astype(real)), dtype))


def _batches(trial: Trial, dtype: str) -> None:
    for shapes in (
        ((3, 7, 19), (3, 19, 5)),
        ((2, 1, 7, 19), (3, 19, 5)),
        ((3, 7, 19), (19, 5)),
        ((19,), (3, 19, 5)),
        ((7, 19), (19,)),
        ((19,), (19,)),
    ):
        a, b = (_whole(trial, dtype, shape) for shape in shapes)
        x, y = trial.put(a, 1), trial.put(b)
        _judge_whole(trial, f"{a.shape} @ {b.shape}", x @ y, a, b, dtype)
        _judge_whole(trial, f"{a.shape} @ {b.shape}, reversed", x[..., ::-1] @ y[::-1], a[..., ::-1], b[::-1], dtype)


def _specials(trial: Trial, dtype: str) -> None:
    """They reach their own row or column, and no padding spreads them."""
    a, b = ordinary(trial, dtype, (7, 19)), ordinary(trial, dtype, (19, 21))
    a[2, -1], a[6, 0], b[-1, -1] = np.nan, np.inf, -np.inf
    _judge_real(trial, "NaN and infinities", trial.put(a) @ trial.put(b), a, b)


def _vendor(trial: Trial, dtype: str) -> None:
    """`gemm` may decline any product. One that it takes has no promised bits, but the same bound."""
    m, k, n = 131, 257, 67
    for turn in range(4):
        batch = (3,) if turn == 3 else ()
        for make in (_whole, ordinary):
            a, b = make(trial, dtype, (*batch, m, k)), make(trial, dtype, (*batch, k, n))
            out = trial.blank((*batch, m, n), dtype, turn % 2)
            operands = out, _put(trial, a, transposed=turn == 1, offset=turn % 2), _put(trial, b, transposed=turn == 2)
            if command := trial.bare.gemm(*((unwrap(x).buffer, unwrap(x).layout) for x in operands)):
                command()
                label = f"gemm of {a.shape} and {b.shape}{('', ', A transposed', ', B transposed', '')[turn]}"
                if make is _whole:
                    _judge_whole(trial, label, out, a, b, dtype)
                else:
                    _judge_real(trial, f"random {label}", out, a, b)


def _mixed(trial: Trial) -> None:
    a, b = _whole(trial, "uint8", (67, 131)), _whole(trial, "float32", (131, 19))
    _judge_whole(trial, "uint8 @ float32", trial.put(a) @ trial.put(b), a, b, "float32")


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        checks = {
            "small": partial(_shapes, shapes=_SMALL),
            "deep": partial(_shapes, shapes=_DEEP),
            "large": partial(_shapes, shapes=_LARGE),
            "batches": partial(_batches),
        }
        if dtype in FLOATS:
            checks |= {"specials": partial(_specials), "vendor": partial(_vendor)}
        for title, check in checks.items():
            name = f"{dtype}-{title}"
            yield Case("products", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
    yield Case("products", "uint8-with-float32", _mixed, quick=False)
