"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag
from ...matrix.functions import concatenate
from ...matrix.matrix import Matrix
from ...matrix.namespace.joining import stack
from ..description import built_in
from ..functional.arrays import WeightShapes, draw_uniform, input_of, new_parameter, wide
from ..functional.recurrent import GRU_CELL, LSTM_CELL, WEIGHT_NAMES, Cell, Weights, as_state, run_through
from ..layer import Layer, fresh_key
from .dropout import Dropout, check_probability


def _suffixes(layer: int, bidirectional: bool) -> list[str]:
    return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bidirectional]


class _Recurrent(Layer):
    _CELL: ClassVar[Cell]
    _HOLDS_LAYERS = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.input_size = check_count(input_size, "input_size", 1)
        self.hidden_size = check_count(hidden_size, "hidden_size", 1)
        self.num_layers = check_count(num_layers, "num_layers", 1)
        self.bias = check_flag(bias, "bias")
        self.batch_first = check_flag(batch_first, "batch_first")
        self.dropout = check_probability(dropout, "dropout")
        self.bidirectional = check_flag(bidirectional, "bidirectional")
        for name, shape in self._weight_shapes(vars(self)):
            setattr(self, name, new_parameter(tuple(shape), dtype, device))
        self._dropouts = [Dropout() for _ in range(self.num_layers - 1)]
        self._initialize(fresh_key())

    @classmethod
    def _weight_shapes(cls, options: Mapping[str, Any]) -> WeightShapes:
        inputs, size, layers = (check_count(options[x], x, 1) for x in ("input_size", "hidden_size", "num_layers"))
        has_bias, bidirectional = (check_flag(options[name], name) for name in ("bias", "bidirectional"))
        rows = cls._CELL.gates * size
        for layer in range(layers):
            shapes = [[rows, size * (1 + bidirectional) if layer else inputs], [rows, size], *[[rows]] * 2 * has_bias]
            for suffix in _suffixes(layer, bidirectional):
                yield from ((name + suffix, shape) for name, shape in zip(WEIGHT_NAMES, shapes))

    def _initialize(self, key: int) -> None:
        for number, (name, _) in enumerate(self._weight_shapes(vars(self))):
            draw_uniform(getattr(self, name), 1 / math.sqrt(self.hidden_size), key, number)

    def _weights(self, layer: int) -> Iterator[Weights]:
        for suffix in _suffixes(layer, self.bidirectional):
            yield Weights(*(getattr(self, name + suffix) for name in WEIGHT_NAMES[: 4 if self.bias else 2]))

    def _run(self, x: Any, hx: Any) -> tuple[Matrix, list[Matrix]]:
        like = next(self._weights(0)).weight_ih
        given = input_of(self, x, like)
        is_batch, is_turned = given.ndim == 3, given.ndim == 3 and self.batch_first
        if given.ndim not in (2, 3) or given.shape[-1] != self.input_size or not given.shape[is_turned]:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"the input of {type(self).__name__}: got shape {given.shape}, expected ({axes}, {self.input_size}) "
                f"or (steps, {self.input_size}), with at least one step"
            )
        x = wide(given.transpose(1, 0, 2) if is_turned else given if is_batch else given[:, None])
        runs, batch = self.num_layers * (1 + self.bidirectional), x.shape[1]
        shape = (runs, batch, self.hidden_size) if is_batch else (runs, self.hidden_size)
        parts = [part if is_batch else part[:, None] for part in as_state(self._CELL, hx, like, shape)]
        starts, ends = zip(*parts), []
        for layer in range(self.num_layers):
            if layer:
                # With the batch first, a sample's mask does not depend on how ranks share the batch.
                x = self._dropouts[layer - 1]._at(self.dropout, x.transpose(1, 0, 2)).transpose(1, 0, 2)
            results = [
                run_through(self._CELL, x, next(starts), weights, reverse=bool(direction))
                for direction, weights in enumerate(self._weights(layer))
            ]
            ends += [state for state, _ in results]
            x = concatenate([y for _, y in results], -1) if self.bidirectional else results[0][1]
        y = x.astype(like.dtype, copy=False)
        last = [stack(part, dtype=like.dtype).reshape(shape) for part in zip(*ends)]
        return y.transpose(1, 0, 2) if is_turned else y if is_batch else y[:, 0], last


@built_in
class GRU(_Recurrent):
    """Gated recurrent units, with PyTorch's formulas and its names for the weights, such as `weight_ih_l0`."""

    _CELL = GRU_CELL

    def forward(self, x: Matrix, hx: Matrix | None = None) -> tuple[Matrix, Matrix]:
        """The last layer's output at each step, and each layer's last state. `hx` is the first, or else zeros."""
        y, (h,) = self._run(x, hx)
        return y, h


@built_in
class LSTM(_Recurrent):
    """Long short-term memory, with PyTorch's formulas and its names for the weights, such as `weight_ih_l0`."""

    _CELL = LSTM_CELL

    def forward(self, x: Matrix, hx: tuple[Matrix, Matrix] | None = None) -> tuple[Matrix, tuple[Matrix, Matrix]]:
        """The last layer's output at each step, and each layer's last (h, c). `hx` is the first, or else zeros."""
        y, (h, c) = self._run(x, hx)
        return y, (h, c)
