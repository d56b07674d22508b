"""Adam on 1,024 rows of each of two tables of 32 columns, beside PyTorch's SparseAdam, and on tables of two lengths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import numpy as np

import tercet
from tercet.kernels.dtypes import Array

from .. import trainers
from ..adams import LR
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload

PYTORCH, LONG = "PyTorch's SparseAdam", "Tercet, on tables 100 times as long"
_ROWS, _COLUMNS = 1024, 32
#: The steps go round so many batches of indices, so that a long table's rows are not all in a cache.
_BATCHES = 256
#: PyTorch adds eps before it corrects the bias, so the two agree only where eps is too small to matter.
_EPS = 1e-20


def workloads(bench: Bench) -> dict[str, Workload]:
    return {"factors": partial(_beside_pytorch, bench, (100_000, 20_000)), "length": partial(_lengths, bench, 10_000)}


def _batches(lengths: Sequence[int]) -> tuple[list[list[Array]], Array]:
    """Indices for each step and table, and the values that go with all of them."""
    random = np.random.default_rng(0)
    batches = [[random.integers(length, size=_ROWS) for length in lengths] for _ in range(_BATCHES)]
    return batches, random.standard_normal((_ROWS, _COLUMNS), np.float32)


def _ours(bench: Bench, lengths: Sequence[int]) -> tuple[Contender, Callable[[], Array]]:
    """The contender, and a way to read its first table."""
    (batches, values), place = _batches(lengths), partial(tercet.Matrix, device=bench.device)
    tables = [tercet.Matrix.zeros((length, _COLUMNS), device=bench.device) for length in lengths]
    optimizer, placed = tercet.optim.Adam(tables, LR, eps=_EPS), place(values)
    gradients = cycle([[tercet.RowGradient(place(rows), placed) for rows in batch] for batch in batches])
    return Contender(lambda: optimizer.step(next(gradients)), bench.device.synchronize), tables[0].numpy


def _theirs(bench: Bench, lengths: Sequence[int]) -> tuple[Contender, Callable[[], Array]]:
    (torch, device, wait), (batches, values) = trainers.torch_on(bench), _batches(lengths)
    tables = [torch.zeros(length, _COLUMNS, device=device, requires_grad=True) for length in lengths]
    optimizer, placed = torch.optim.SparseAdam(tables, LR, eps=_EPS), torch.tensor(values, device=device)
    sparse = partial(torch.sparse_coo_tensor, device=device, check_invariants=False)
    gradients = cycle([[sparse(rows[None], placed, x.shape) for rows, x in zip(batch, tables)] for batch in batches])

    def step() -> None:
        for table, gradient in zip(tables, next(gradients)):
            table.grad = gradient
        optimizer.step()

    return Contender(step, wait), lambda: tables[0].detach().cpu().numpy()


def _beside_pytorch(bench: Bench, lengths: Sequence[int]) -> list[Row]:
    ours, our_table = _ours(bench, lengths)
    try:
        theirs, their_table = _theirs(bench, lengths)
    except Missing as error:
        return bench.compare({TERCET: ours, PYTORCH: error})
    for contender in (ours, theirs) * 3:
        contender.run()
    if not np.allclose(our_table(), their_table(), 0, LR / 100):
        raise Disagreement(f"{TERCET} differs from {PYTORCH} after three steps")
    return bench.compare({TERCET: ours, PYTORCH: theirs}, {PYTORCH: 1} if bench.backend == "cpu" else {})


def _lengths(bench: Bench, length: int) -> list[Row]:
    return bench.compare({TERCET: _ours(bench, [length] * 2)[0], LONG: _ours(bench, [100 * length] * 2)[0]})
