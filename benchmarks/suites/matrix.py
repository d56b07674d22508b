"""Matrix in float32: products, a fused kernel, reductions, and the cost of one tiny call."""

from __future__ import annotations

import ctypes
import ctypes.util
import operator
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tercet
from tercet import Matrix

from ..adams import device_copy, peer, upload
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload
from ..models import Array, values

NUMPY, CLBLAST, CUBLAS, COPY = "NumPy", "CLBlast", "cuBLAS", "device copy"
GENERATED = "Tercet, generated kernel"

#: m, k and n of a dense layer, and of a convolution as a product.
_LAYERS = {"dense": (64, 784, 64), "conv": (12544, 144, 32)}
#: For C = A B: the sizes of the product, and whether each operand is stored transposed. dA = dC B', and dB = A' dC.
_FORMS = {
    "nn": ("mkn", False, False),
    "nt": ("mkn", False, True),
    "tn": ("mkn", True, False),
    "da": ("mnk", False, True),
    "db": ("kmn", True, False),
}
#: Those of attention's 64 heads and of a layer with one output. A shape, and whether it is stored transposed.
_OTHER_PRODUCTS = {
    "scores": ((64, 64, 16), False, (64, 16, 64), True),
    "mixing": ((64, 64, 64), False, (64, 64, 16), False),
    "mixing-db": ((64, 64, 64), True, (64, 64, 16), False),
    "tiny-batches": ((1024, 8, 8), False, (1024, 8, 8), False),
    "one-column": ((4096, 64), False, (64, 1), False),
    "one-column-db": ((64, 4096), True, (4096, 1), False),
}
_TINY: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "scale": lambda a, _: a * 0.5,
    "iadd": operator.iadd,
    "sum": lambda a, _: a.sum(),
    "matmul": operator.matmul,
}
#: Each gives its result, or the array that it wrote to.
_INDEXING: dict[str, Callable[[Any, Any], Any]] = {
    "row": lambda a, _: a[1],
    "slice": lambda a, _: a[1:3, ::2],
    "fill": lambda a, _: a.__setitem__(..., 0) or a,
    "assign": lambda a, b: a.__setitem__(..., b) or a,
    "copy": lambda a, _: a.copy(),
}
#: OpenBLAS's threads spin for 2**28 cycles after a product, which is this long at 1 GHz.
_BLAS_SPIN = 0.27
# CBLAS's numbers, which CLBlast shares.
_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112


def workloads(bench: Bench) -> dict[str, Workload]:
    def products(name: str, sizes: tuple[int, int, int], forms: str, target: float | None) -> dict[str, Workload]:
        return {f"{name}-{form}": partial(_product, bench, sizes, form, target) for form in forms.split()}

    layer, square = {"cuda": (None, 0.9), "opencl": (None, None) if bench.is_gpu else (3, 3)}.get(
        bench.backend, (1, 0.9)
    )
    found: dict[str, Workload] = {}
    for name, sizes in _LAYERS.items():
        found |= products(name, sizes, "nn da db" if bench.is_gpu else " ".join(_FORMS), layer)
    # A square product's backward products are its transposed forms.
    for side in (1024, 4096) if bench.is_gpu else (1024,):
        found |= products(str(side), (side, side, side), "nn nt tn", square)
    if bench.backend == "cpu":
        found |= {name: partial(_beside_numpy, bench, *shapes) for name, shapes in _OTHER_PRODUCTS.items()}
    # A GPU would hold most of 2**24 values in its cache.
    size = 2**26 if bench.is_gpu else 2**24
    target = 3 if bench.backend == "cpu" else None
    found |= {
        "fused": partial(_stream, bench, size, 3, _FUSED, _five_operations, target),
        "sum": partial(_stream, bench, size, 1, Matrix.sum, np.sum, None),
        "stats": partial(_stream, bench, size, 1, Matrix.stats, _numpy_stats, target),
    }
    if bench.backend == "cpu":
        found |= {f"tiny-{name}": partial(_tiny, bench, operation) for name, operation in _TINY.items()}
        found |= {f"tiny-{name}": partial(_indexing, bench, operation) for name, operation in _INDEXING.items()}
    return found


def _check(name: str, found: Any, expected: Any) -> None:
    """Tight enough to refuse a product in TF32."""
    error = np.abs(np.asarray(found, np.float64) - expected).max() / np.abs(expected).max()
    if not error < 5e-5:
        raise Disagreement(f"{name} is off the reference by {error:.2g} of the largest value")


def _without_spinning(bench: Bench) -> Bench:
    return replace(bench, pause=max(bench.pause, _BLAS_SPIN)) if bench.pause and not bench.is_gpu else bench


def _beside_numpy(bench: Bench, a: Any, is_a_turned: bool, b: Any, is_b_turned: bool) -> list[Row]:
    operands = [
        x.reshape(*x.shape[:-2], *x.shape[:-3:-1]).copy().mT if is_turned else x.copy()
        for x, is_turned in zip(values([a, b], seed=0), (is_a_turned, is_b_turned))
    ]
    ours = partial(operator.matmul, *map(tercet.asmatrix, operands))
    _check(TERCET, ours().numpy(), operands[0].astype(np.float64) @ operands[1])
    contenders = {TERCET: Contender(ours), NUMPY: Contender(partial(np.matmul, *operands))}
    return _without_spinning(bench).compare(contenders, {NUMPY: 1})


def _product(bench: Bench, sizes: tuple[int, int, int], form: str, target: float | None) -> list[Row]:
    letters, *transposed = _FORMS[form]
    m, k, n = (sizes["mkn".index(letter)] for letter in letters)
    stored = values([shape[::-1] if flag else shape for shape, flag in zip([(m, k), (k, n)], transposed)], seed=0)

    def operands(place: Callable[[Array], Any]) -> list[Any]:
        return [place(array).T if flag else place(array) for array, flag in zip(stored, transposed)]

    def ours(device: tercet.Device) -> Callable[[], Any]:
        return partial(operator.matmul, *operands(partial(Matrix, device=device)))

    contenders: dict[str, Contender | Missing] = {}
    runs = {TERCET: ours(bench.device)}
    rival = {"cuda": CUBLAS, "opencl": CLBLAST}.get(bench.backend, NUMPY)
    try:
        if rival == CLBLAST:
            runs[rival] = _clblast(bench, stored, transposed, m, k, n)
        elif rival == CUBLAS:
            runs[GENERATED] = ours(tercet.get_device(bench.device, reproducible=True))
            runs[rival] = partial(_cublas, peer("cupy"), bench.index, *operands(partial(upload, bench)))
        else:
            runs[rival] = partial(np.matmul, *operands(np.copy))
            bench = _without_spinning(bench)
    except Missing as error:
        contenders[rival] = error

    left, right = operands(np.asarray)
    some = slice(None, None, 1 + m // 16)
    expected = left[some].astype(np.float64) @ right
    for name, run in runs.items():
        _check(name, tercet.asmatrix(run())[some].numpy(), expected)
    contenders = {name: Contender(run, bench.device.synchronize) for name, run in runs.items()} | contenders

    rows = {row.subject: row for row in bench.compare(contenders, {rival: target} if target else {})}
    for row in rows.values():
        if row.value:
            row.note = f"{2 * m * k * n / row.value / 1e9:,.1f} GFLOP/s"
    rows[TERCET].note += f", {m}x{k}x{n}"
    if rival == NUMPY and "OPENBLAS_CORETYPE" in os.environ:
        rows[NUMPY].note += "; OPENBLAS_CORETYPE is set, and may hold it back"
    # On a CPU, `@` is the generated kernel.
    generated, theirs = rows.get(GENERATED, rows[TERCET]).value, rows[rival].value
    if m == k == n and rival != CLBLAST and generated and theirs:
        least = 0.5 if rival == CUBLAS else 0.75
        return [*rows.values(), Row(f"{rival} over the generated kernel", theirs, "s", theirs / generated, least)]
    return list(rows.values())


def _cublas(cupy: Any, index: int, a: Any, b: Any) -> Any:
    with cupy.cuda.Device(index):
        return cupy.matmul(a, b)


def _clblast(bench: Bench, stored: list[Array], transposed: list[bool], m: int, k: int, n: int) -> Callable[[], Any]:
    """SGEMM on Tercet's own queue, into an array that is made once."""
    if (path := ctypes.util.find_library("clblast")) is None:
        raise Missing("its library was not found (libclblast1 on Debian)")
    sgemm, size, pointer = ctypes.CDLL(path).CLBlastSgemm, ctypes.c_size_t, ctypes.c_void_p
    arrays = [peer("pyopencl.array").to_device(bench.queue, x) for x in (*stored, np.zeros((m, n), np.float32))]
    a, b, c = ((pointer(array.base_data.int_ptr), size(0), size(array.shape[1])) for array in arrays)
    forms = [_TRANSPOSED if flag else _AS_STORED for flag in transposed]
    alpha, beta, queue = ctypes.c_float(1), ctypes.c_float(0), ctypes.byref(pointer(bench.queue.int_ptr))
    arguments = (_ROW_MAJOR, *forms, size(m), size(n), size(k), alpha, *a, *b, beta, *c, queue, None)

    def run() -> Any:
        if status := sgemm(*arguments):
            raise RuntimeError(f"CLBlastSgemm failed with status {status}")
        return arrays[2]

    return run


def _five_operations(x: Any, y: Any) -> Any:
    return (2 * x + y) * (x - y) + 0.5


_FUSED = tercet.kernel(_five_operations)


def _numpy_stats(x: Array) -> tuple[Any, ...]:
    return x.min(), x.max(), x.mean(), np.abs(x).sum(), np.linalg.norm(x)


def _stream(
    bench: Bench, size: int, streams: int, ours: Callable[..., Any], theirs: Callable[..., Any], target: float | None
) -> list[Row]:
    """Work that memory bounds. `streams` counts the arrays that it reads and, if it has several, the one it writes."""
    arrays = [array + np.float32(0.01) for array in values([(size,)] * max(streams - 1, 1), seed=0)]
    run = partial(ours, *(Matrix(array, device=bench.device) for array in arrays))
    result = run()
    if streams > 1:
        _check(TERCET, result[::997].numpy(), theirs(*(array[::997].astype(np.float64) for array in arrays)))
    else:
        expected = np.atleast_1d(theirs(arrays[0].astype(np.float64)))
        for found, wanted in zip(result if isinstance(result, tuple) else [result], expected, strict=True):
            _check(TERCET, float(found), wanted)
    traffic = 4 * size * streams
    rival = {COPY: device_copy(bench, traffic)} if bench.is_gpu else {NUMPY: Contender(partial(theirs, *arrays))}
    contenders = {TERCET: Contender(run, bench.device.synchronize), **rival}
    rows = _without_spinning(bench).compare(contenders, {NUMPY: target} if target else {})
    for row in rows:
        if row.value and row.subject != NUMPY:
            row.note = f"{traffic / row.value / 1e9:,.1f} GB/s on {size:,} values"
    return rows


def _tiny(bench: Bench, operation: Callable[[Any, Any], Any]) -> list[Row]:
    arrays = [array.copy() for array in values([(4, 4)] * 2, seed=0)]
    ours = partial(operation, *(Matrix(array, device=bench.device) for array in arrays))
    theirs = partial(operation, *arrays)
    _check(TERCET, ours().numpy(), theirs())
    return bench.compare({TERCET: Contender(ours), NUMPY: Contender(theirs)}, {NUMPY: 0.1})


def _indexing(bench: Bench, operation: Callable[[Any, Any], Any]) -> list[Row]:
    """Against Tercet's own tiny addition, which is the cost of one launch."""
    arrays = [array.copy() for array in values([(4, 4)] * 2, seed=0)]
    a, b = (Matrix(array, device=bench.device) for array in arrays)
    if not np.array_equal(operation(a, b).numpy(), operation(*arrays)):
        raise Disagreement(f"{TERCET} differs from NumPy")
    contenders = {TERCET: Contender(partial(operation, a, b)), "a + b": Contender(lambda: a + b)}
    return bench.compare(contenders, {"a + b": 1})
