"""Sharded state: each rank steps, and keeps state for, one shard of the parameters' values.

Parameters of one device and dtype are laid end to end, and cut into a shard for each rank. A message has a row for
each rank, with the next values of its shard. So every message is balanced, and only one is in memory at a time.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ...devices.interop.foreign import view_of
from ...devices.protocol import Command, Device
from ...devices.runtime import listening
from ...devices.runtime.memory import allocate_arena, copy, download, upload
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import Array, arithmetic
from ...kernels.ir.trace import BLOCK
from ...kernels.layout import Layout, Shape
from ...kernels.update.rules import Rule
from ...matrix.io.stored import ShardedArray, StoredArray
from ...matrix.matrix import Matrix, wrap
from ..result import StepResult
from ..step.coefficients import Conditions
from ..step.parameters import SCALES, ParameterEntry, as_reals
from ..step.row_sums import RowSums
from .packing import ALIGNMENT, Gradients, Packer, Run, aligned, bind_copies, run_of
from .parallel import ROWS, ParallelStepper
from .ranks import MESSAGE, Ranks

_SAVING = "saving sharded state"


class Partition:
    """Tensors end to end, cut among ranks. No cut splits a block, so that rounding and scales do not depend on them."""

    def __init__(self, sizes: Sequence[int], ranks: int) -> None:
        self.sizes = sizes
        *self.starts, total = accumulate(map(aligned, sizes), initial=0)
        self.cuts = [self._block_start(total * rank // ranks) for rank in range(ranks)] + [total]
        self.longest = max(end - start for start, end in pairwise(self.cuts))

    def _block_start(self, place: int) -> int:
        return place - (place - self.starts[bisect_right(self.starts, place) - 1]) % BLOCK

    def span(self, tensor: int, rank: int) -> tuple[int, int]:
        """The indices in a tensor at which a rank's part starts and ends."""
        start, end = (min(max(cut - self.starts[tensor], 0), self.sizes[tensor]) for cut in self.cuts[rank : rank + 2])
        return start, end

    def pieces(self, rank: int, skipped: int, width: int) -> Iterator[tuple[int, int, int, int]]:
        """Within `width` places of a rank's shard: each tensor, its first index there, their count, and the place."""
        low = self.cuts[rank] + skipped
        high = min(low + width, self.cuts[rank + 1])
        for tensor in range(bisect_right(self.starts, low) - 1, bisect_right(self.starts, high)):
            origin = self.starts[tensor]
            start, end = max(low, origin), min(high, origin + self.sizes[tensor])
            if start < end:
                yield tensor, start - origin, end - start, start - low


class Shard(ParameterEntry):
    """A parameter of which the kernels see only this rank's values, flat and perhaps none."""

    __slots__ = ("rank", "span_of")

    def __init__(self, whole: ParameterEntry, span_of: Callable[[int], tuple[int, int]], rank: int) -> None:
        self.span_of, self.rank = span_of, rank
        super().__init__(whole.name, whole.array, whole.group, whole.view.device)
        self.first_block = span_of(rank)[0] // BLOCK

    def views(self, near: Device | None = None) -> tuple[View, View]:
        original, view = super().views(near)
        if not view.layout.is_dense:
            # A range of indices cannot be a strided view of this array, so the step works on a dense copy.
            view = allocate(view.device, Layout.dense(view.layout.dtype, view.layout.shape))
        start, end = self.span_of(self.rank)
        return original, run_of(view, start, end - start)

    @property
    def whole(self) -> View:
        """All values, dense: the parameter's own, or its dense copy."""
        dtype, shape, _ = as_reals(self.original).layout
        return self.view.reshaped(Layout.dense(dtype, shape), -self.span_of(self.rank)[0] * dtype.itemsize)

    def check_gradient(self, gradient: View) -> None:
        """The ranks' gradients were checked before they were summed."""

    def state_span(self, name: str, rank: int) -> tuple[int, int]:
        start, end = self.span_of(rank)
        return (-(-start // BLOCK), -(-end // BLOCK)) if name.endswith(SCALES) else (start, end)

    def saved_shape(self, name: str, layout: Layout) -> Shape:
        whole = self.whole.layout
        return (-(-whole.size // BLOCK),) if name.endswith(SCALES) else whole.shape

    def fill_state(self, name: str, source: Any) -> None:
        (start, end), target, done = self.state_span(name, self.rank), self.state[name], 0
        if start == end:
            return
        if isinstance(source, StoredArray):
            pieces = source.pieces()
        else:
            pieces = iter([np.ravel(source if isinstance(source, np.ndarray) else download(view_of(source, name)))])
        for piece in pieces:
            own = piece[max(start - done, 0) : max(end - done, 0)]
            upload(run_of(target, max(done - start, 0), own.size), own)
            done += piece.size


class _Message(NamedTuple):
    pack: Packer
    gradients: View
    #: Copies this rank's sums out of the message.
    unpack: list[Command]
    #: The same memory, as the weights' dtype.
    weights: View
    #: The places in `weights` of this rank's values, and of the others'.
    own: list[Run]
    others: list[Run]


class ShardedStepper(ParallelStepper):
    """Reduce-scatter, a fused step on this rank's shard, and all-gather."""

    is_sharded = True
    parameters: list[Shard]  # type: ignore[assignment]

    def __init__(self, rule: type[Rule], ranks: Ranks) -> None:
        super().__init__(rule, ranks)
        self._messages: list[_Message] = []
        self._gathers: list[tuple[list[Command], View, list[Command]]] = []
        self._dense_copies: list[tuple[View, View]] = []
        self._is_saving = False

    def _allocate(
        self, added: Sequence[ParameterEntry], kinds: Sequence[Sequence[int]], conditions: Conditions
    ) -> None:
        shards: dict[int, Shard] = {}
        sums: dict[int, Matrix] = {}
        messages: list[_Message] = []
        for kind in kinds:
            partition = Partition([added[at].view.layout.size for at in kind], self.ranks.size)
            own = [Shard(added[at], partial(partition.span, n), self.ranks.rank) for n, at in enumerate(kind)]
            real = arithmetic(own[0].view.layout.dtype)
            views = allocate_arena(own[0].view.device, [shard.view.layout._replace(dtype=real) for shard in own])
            messages += self._messages_for(partition, [len(self.parameters) + at for at in kind], own[0].view, views)
            shards |= zip(kind, own)
            sums |= zip(kind, map(wrap, views))
        self._append([shards[at] for at in range(len(added))], conditions)
        self._sums += [sums[at] for at in range(len(added))]
        self._messages += messages

    def _messages_for(
        self, partition: Partition, positions: Sequence[int], weight: View, sums: Sequence[View]
    ) -> Iterator[_Message]:
        rank, size, dtype = self.ranks.rank, self.ranks.size, weight.layout.dtype
        widest = max(min(partition.longest, MESSAGE // size // ALIGNMENT * ALIGNMENT), ALIGNMENT)
        (memory,) = allocate_arena(weight.device, [Layout.dense(arithmetic(dtype), (size * widest,))])
        for skipped in range(0, partition.longest, widest):
            width = min(widest, partition.longest - skipped)
            own: list[Run] = []
            others: list[Run] = []
            runs, unpacked = [], []
            for row in range(size):
                for tensor, start, count, place in partition.pieces(row, skipped, width):
                    at, position = row * width + place, positions[tensor]
                    runs.append(Run(position, start, run_of(memory, at, count)))
                    (own if row == rank else others).append(Run(position, start, run_of(memory, at, count, dtype)))
                    if row == rank:
                        target = run_of(sums[tensor], start - partition.span(tensor, rank)[0], count)
                        unpacked.append((target, run_of(memory, place, count)))
            gradients, weights = run_of(memory, 0, size * width), run_of(memory, 0, size * width, dtype)
            yield _Message(Packer(runs), gradients, bind_copies(unpacked), weights, own, others)

    def _on_new_memory(self) -> None:
        wholes = [shard.whole for shard in self.parameters]

        def pairs(runs: Sequence[Run]) -> list[tuple[View, View]]:
            return [(place, run_of(wholes[at], start, place.layout.size)) for at, start, place in runs]

        self._gathers = [
            (bind_copies(pairs(m.own)), m.weights, bind_copies([pair[::-1] for pair in pairs(m.others)]))
            for m in self._messages
        ]
        originals = [as_reals(shard.original) for shard in self.parameters]
        self._dense_copies = [pair for pair in zip(wholes, originals) if not pair[1].layout.is_dense]

    def _reduce(self, gradients: Gradients, factors: tuple[float, float]) -> None:
        for message in self._messages:
            message.pack(gradients, factors)
            self.ranks.reduce_scatter(message.gradients)
            for command in message.unpack:
                command()

    def _reduce_with_rows(
        self, gradients: Gradients, own: Mapping[int, RowSums], kinds: bytes, factors: tuple[float, float]
    ) -> dict[int, RowSums]:
        raise ValueError(
            f"the gradient of {self.parameters[kinds.index(ROWS)].label}: got a RowGradient with shard_state=True, "
            f"expected a dense gradient; give that parameter to an optimizer that does not shard its state"
        )

    def _apply(self, gradients: list[Any], summed: Mapping[int, RowSums], conditions: Conditions) -> StepResult:
        # The all-gather writes every parameter, even one that has no gradient.
        if listening.tapes:
            for parameter in self.parameters:
                listening.before_writing(parameter.original)
        for dense_copy, original in self._dense_copies:
            copy(dense_copy, original)
        result = super()._apply(gradients, summed, conditions)
        for pack, weights, unpack in self._gathers:
            for command in pack:
                command()
            self.ranks.all_gather(weights)
            for command in unpack:
                command()
        for dense_copy, original in self._dense_copies:
            copy(original, dense_copy)
        return result

    def _join_squares(self, partials: View) -> None:
        squares = download(partials)
        with np.errstate(all="ignore"):
            rows = self.ranks.rendezvous("a gradient norm", *squares.sum(axis=1, dtype=np.float64))
            squares[...] = 0
            squares[:, 0] = np.cumsum(rows, axis=0)[-1, :3]
        upload(partials, squares)

    def _replicas(self, parameter: ParameterEntry) -> dict[str, View]:
        return {"values": as_reals(parameter.original)}

    def _read(self, position: int, name: str, start: int, end: int, *, for_all: bool) -> Array:
        shard = self.parameters[position]
        spans = [shard.state_span(name, rank) for rank in range(self.ranks.size)]
        counts = [max(min(high, end) - max(low, start), 0) for low, high in spans]
        count, skipped = counts[shard.rank], max(start - spans[shard.rank][0], 0)
        return self.ranks.gather(download(run_of(shard.state[name], skipped, count)), counts, for_all=for_all)

    def _fetch(self, position: int, name: str, start: int, end: int) -> Array:
        self.ranks.rendezvous(_SAVING, position, sorted(self.parameters[position].state).index(name), start, end)
        return self._read(position, name, start, end, for_all=False)

    def arrays(self, copy: bool) -> list[dict[str, Any]]:
        if not self._is_saving:
            self.ranks.check_agreement("gathering the state", self._identity())
        found: list[dict[str, Any]] = [{} for _ in self.parameters]
        for position, shard in enumerate(self.parameters):
            for name, view in shard.state.items():
                dtype, shape = view.layout.dtype, shard.saved_shape(name, view.layout)
                if self._is_saving:
                    found[position][name] = ShardedArray(dtype, shape, partial(self._fetch, position, name))
                    continue
                found[position][name] = np.empty(shape, dtype)
                flat = found[position][name].reshape(-1)
                for start in range(0, flat.size, MESSAGE):
                    flat[start : start + MESSAGE] = self._read(position, name, start, start + MESSAGE, for_all=True)
        return found

    @contextmanager
    def saving(self) -> Iterator[bool]:
        """Rank 0 asks for a piece at a time and the others answer, so that none ever holds the whole state."""
        with self.ranks.together(_SAVING):
            self.ranks.check_agreement(_SAVING, self._identity())
            if self.ranks.rank == 0:
                self._is_saving = True
                try:
                    yield True
                finally:
                    self._is_saving = False
                self.ranks.rendezvous(_SAVING, -1)
                return
            while (request := list(map(int, self.ranks.rendezvous(_SAVING)[0])))[0] >= 0:
                position, number, start, end = request[:4]
                self._read(position, sorted(self.parameters[position].state)[number], start, end, for_all=False)
            yield False
