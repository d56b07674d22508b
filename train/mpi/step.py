"""A training step that ranks share: each is given the global batch, and works on its own rows of it."""

from __future__ import annotations

import zlib
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ...devices.runtime.view import allocate, unwrap
from ...kernels.dtypes import arithmetic
from ...kernels.layout import Layout
from ...matrix.matrix import Matrix, wrap
from ...nn.description import options_of
from ...nn.layer import Layer, buffers_of, place_rows
from ...nn.losses import Loss, share_of
from ...optim.distributed.ranks import ranks_of
from ...optim.optimizer import Optimizer
from ...optim.result import StepResult
from ..batches import arrays_of
from ..step import TrainingStep, as_batch
from .communicator import Communicator

_TARGETS = "the first batch's targets (give every rank the same data, and each takes its share)"


def _facts_of(model: Layer, loss: Loss) -> dict[str, str]:
    parts: dict[str, object] = {f"layer {name!r}" if name else "the model": x for name, x in model.layers().items()}
    facts = {
        name: f"{type(x).__name__} {options_of(x) or ''}".strip() for name, x in (parts | {"the loss": loss}).items()
    }
    return facts | {repr(name): f"{array.dtype} {array.shape}" for name, array in model.state_dict().items()}


class ParallelStep(TrainingStep):
    def __init__(self, model: Layer, loss: Loss, optimizer: Optimizer, *, record: bool = True) -> None:
        super().__init__(model, loss, optimizer, record=record)
        self._communicator: Communicator = optimizer.communicator
        self._ranks = ranks_of(self._communicator)
        self._ranks.check_agreement("making a session", _facts_of(model, loss))
        self._ranks.broadcast([unwrap(array) for array in model.state_dict().values()])
        self._count, self._rows = 0, slice(0, 0)
        self._number = Layout.dense(arithmetic(self.dtype), ())

    def begin(self, seed: int, step: int) -> None:
        facts = {"the session's seed": str(seed), "the session's step": str(step)}
        self._ranks.check_agreement("the start of a run", _facts_of(self._model, self._loss) | facts)
        self._ranks.broadcast([unwrap(array) for array in self._model.state_dict().values()])
        super().begin(seed, step)
        self._count = 0

    def should_stop(self, wish: bool) -> bool:
        return any(row[0] for row in self._ranks.rendezvous("a training step", wish))

    def end(self) -> None:
        self._ranks.rendezvous("the end of its data")

    def fail(self, error: BaseException) -> None:
        self._ranks.report(error)

    def __call__(self, x: Any, y: Any) -> tuple[Matrix, StepResult]:
        x, y = as_batch(x, "the batch's inputs"), as_batch(y, "the batch's targets")
        count = len(x)
        if not self._count:
            # A rank that was given only its own shard of the data would train on a share of that.
            targets = zlib.crc32(b"".join((a.numpy() if isinstance(a, Matrix) else a).tobytes() for a in arrays_of(y)))
            facts = {"the size of the global batch": str(count), _TARGETS: f"the checksum {targets:08x}"}
            self._ranks.check_agreement("a run's first batch", facts)
        if count != self._count:
            self._count, self._rows = count, self._communicator.share(count, self._model)
        else:
            # Again, because a callback may have shared out a batch of its own.
            place_rows(self.layers, self._rows)
        rows = self._rows
        samples = rows.stop - rows.start
        self._save_buffers()
        own = self._fill_gradients(x[rows], y[rows]).item() if samples else 0.0
        share = share_of(self._loss, y, rows)
        samples = 0 if share == 0 else samples
        own *= samples / count if share is None else share
        counts, shares, sizes = list(zip(*self._ranks.rendezvous("a batch's loss", count, own, samples)))[:3]
        if len(set(counts)) > 1:
            self._ranks.check_agreement("a batch's loss", {"the size of the global batch": str(count)})
        # The optimizer weighs the ranks by their samples, and the scale turns that into their shares.
        result = self._optimizer.step(
            samples=samples, grad_scale=samples / sum(sizes) / share if share and samples else 1.0
        )
        self._undo_if_skipped(result)
        if buffers := buffers_of(layer for layer in self.layers if layer.buffers):
            self._ranks.broadcast(list(map(unwrap, buffers)))
        loss = allocate(self.device, self._number)
        with np.errstate(over="ignore"):
            self.device.write(loss.buffer, self._number.dtype.type(reduce(add, shares)).tobytes())
        return wrap(loss), result
