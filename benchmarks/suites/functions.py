"""`tercet.numpy` on 2**20 float32 values, beside PyTorch: elementary functions, softmax, gather and scatter-add."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tercet
import tercet.numpy as tnp

from ..adams import peer
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload

PYTORCH = "PyTorch"
_SIZE, _TABLE_SIZE = 2**20, 2**22


def workloads(bench: Bench) -> dict[str, Workload]:
    found: dict[str, Workload] = {name: partial(_function, bench, name, (_SIZE,)) for name in ("sin", "tanh", "exp")}
    for width in (16, 64, 1024, _SIZE):
        found[f"softmax-{width}"] = partial(_function, bench, "softmax", (_SIZE // width, width))
    for width in (16, 64, 1024):
        found |= {f"gather-{width}": partial(_gather, bench, width), f"add-at-{width}": partial(_add_at, bench, width)}
    return found


def _race(bench: Bench, arrays: list[Any], ours: Callable[..., Any], theirs: Callable[..., Any]) -> list[Row]:
    """`theirs` takes the module `torch` before its arrays."""
    run = partial(ours, *(tercet.Matrix(array, device=bench.device) for array in arrays))
    contenders: dict[str, Contender | Missing] = {TERCET: Contender(run, bench.device.synchronize)}
    try:
        torch, is_cuda = peer("torch"), bench.backend == "cuda"
        if is_cuda and not torch.cuda.is_available():
            raise Missing("this PyTorch has no CUDA")
        torch.set_num_threads(tercet.get_num_threads())
        place = f"cuda:{bench.index}" if is_cuda else "cpu"
        rival = partial(theirs, torch, *(torch.tensor(array, device=place) for array in arrays))
        wide = (torch.tensor(x, dtype=torch.float64 if x.dtype.kind == "f" else None) for x in arrays)
        if not np.allclose(run().numpy(), theirs(torch, *wide).numpy(), 1e-5, 1e-12 if len(arrays) == 1 else 1e-5):
            raise Disagreement(f"{TERCET} differs from {PYTORCH}'s result in float64")
        contenders[PYTORCH] = Contender(rival, partial(torch.cuda.synchronize, place) if is_cuda else lambda: None)
    except Missing as error:
        contenders[PYTORCH] = error
    return bench.compare(contenders, {PYTORCH: 1} if bench.backend == "cpu" else {})


def _function(bench: Bench, name: str, shape: tuple[int, ...]) -> list[Row]:
    x, axis = 3 * np.random.default_rng(0).standard_normal(shape, np.float32), [-1] * (name == "softmax")
    return _race(bench, [x], getattr(tnp, name), lambda torch, x: getattr(torch, name)(x, *axis))


def _rows(width: int) -> list[Any]:
    """A table, random indices of its rows with repeats among them, and a row of values for each index."""
    random = np.random.default_rng(0)
    table, values = (random.standard_normal((size // width, width), np.float32) for size in (_TABLE_SIZE, _SIZE))
    return [table, random.integers(len(table), size=len(values)), values]


def _gather(bench: Bench, width: int) -> list[Row]:
    return _race(bench, _rows(width)[:2], lambda table, rows: table[rows], lambda _, x, rows: x.index_select(0, rows))


def _add_at(bench: Bench, width: int) -> list[Row]:
    def ours(table: Any, rows: Any, values: Any) -> Any:
        tnp.add.at(table, rows, values)
        return table

    return _race(bench, _rows(width), ours, lambda _, table, rows, values: table.index_add_(0, rows, values))
