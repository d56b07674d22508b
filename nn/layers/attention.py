"""Attention with several heads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag, check_shape
from ...devices.runtime.view import unwrap
from ...matrix.matrix import Matrix, Parameter
from ..description import built_in
from ..functional.arrays import WeightShapes, as_input, draw_uniform, new_parameter
from ..functional.attention import as_mask, attend
from ..functional.linear import linear
from ..layer import Layer, fresh_key
from .dropout import Dropout, check_probability
from .linear import Linear


def _projections(width: int, kdim: Any, vdim: Any) -> dict[str, list[Any]]:
    """As in PyTorch, the three weights are one array where their shapes allow it."""
    if kdim in (None, width) and vdim in (None, width):
        return {"in_proj_weight": [3 * width, width]}
    return {f"{name}_proj_weight": [width, width if n is None else n] for name, n in zip("qkv", (width, kdim, vdim))}


@built_in
class MultiheadAttention(Layer):
    """Projects queries, keys and values, attends with each head's share of them, and projects the joined results."""

    # A mask of bools that was converted to floats would be added to the scores.
    takes_integers = True
    _HOLDS_LAYERS = True

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.embed_dim = width = check_count(embed_dim, "embed_dim", 1)
        self.num_heads = check_count(num_heads, "num_heads", 1)
        if width % self.num_heads:
            raise ValueError(f"num_heads: got {num_heads}, expected a divisor of embed_dim, which is {width}")
        self.dropout = check_probability(dropout, "dropout")
        self.kdim = width if kdim is None else check_count(kdim, "kdim", 1)
        self.vdim = width if vdim is None else check_count(vdim, "vdim", 1)
        self.batch_first = check_flag(batch_first, "batch_first")
        shapes = _projections(width, self.kdim, self.vdim)
        weights = {name: new_parameter(tuple(shape), dtype, device) for name, shape in shapes.items()}
        self.in_proj_weight = weights.get("in_proj_weight")
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (weights.get(f"{x}_proj_weight") for x in "qkv")
        self.in_proj_bias = new_parameter((3 * width,), dtype, device) if check_flag(bias, "bias") else None
        self.out_proj = Linear(width, width, bias, dtype=dtype, device=device)
        self._dropout = Dropout()
        self._initialize(fresh_key())

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        width = check_count(options["embed_dim"], "embed_dim", 1)
        yield from _projections(width, options["kdim"], options["vdim"]).items()
        yield "out_proj.weight", [width, width]

    def _input_weights(self) -> list[Parameter]:
        weights = self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        return [weight for weight in weights if weight is not None]

    def _initialize(self, key: int) -> None:
        """Glorot's uniform distribution. `out_proj` has drawn its own weight by now."""
        for number, weight in enumerate(self._input_weights()):
            draw_uniform(weight, math.sqrt(6 / sum(weight.shape)), key, number)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                bias[...] = 0

    def _sequences(self, query: Any, key: Any, value: Any) -> tuple[list[Matrix], bool]:
        """Each as (batch, length, features), after checking them, and whether they came with a batch axis."""
        like = self._input_weights()[0]
        given = [as_input(x, name, like) for x, name in ((query, "query"), (key, "key"), (value, "value"))]
        if (rank := given[0].ndim) in (2, 3) and all(x.ndim == rank for x in given):
            q, k, v = (x[None] if rank == 2 else x if self.batch_first else x.transpose(1, 0, 2) for x in given)
            widths = tuple(x.shape[-1] for x in given)
            if widths == (self.embed_dim, self.kdim, self.vdim) and (len(q), k.shape[1]) == k.shape[:2] == v.shape[:2]:
                if not k.shape[1]:
                    raise ValueError(f"key: got shape {given[1].shape}, expected at least one key")
                return [q, k, v], rank == 3
        queries, keys = ("N, L", "N, S") if self.batch_first else ("L, N", "S, N")
        raise ValueError(
            f"query, key and value: got shapes {given[0].shape}, {given[1].shape} and {given[2].shape}, expected "
            f"({queries}, {self.embed_dim}), ({keys}, {self.kdim}) and ({keys}, {self.vdim}), or all three without N"
        )

    def _heads(self, sequences: list[Matrix]) -> list[Matrix]:
        """Each as (batch, heads, length, features).

        They are three products even of one array, so that the bits do not depend on whether the arguments are one.
        """
        width, heads, own = self.embed_dim, self.num_heads, self._input_weights()
        weights = own if len(own) == 3 else list(own[0].reshape(3, width, width))
        biases = [None] * 3 if self.in_proj_bias is None else list(self.in_proj_bias.reshape(3, width))
        return [
            linear(x, weight, bias).reshape(*x.shape[:2], heads, width // heads).transpose(0, 2, 1, 3)
            for x, weight, bias in zip(sequences, weights, biases)
        ]

    def _masks(self, attn_mask: Any, key_padding_mask: Any, q: Matrix, keys: int, is_batch: bool) -> list[Matrix]:
        """Each as floats that broadcast to (batch, heads, queries, keys)."""
        (batch, queries, _), masks = q.shape, []
        if attn_mask is not None:
            mask = as_mask(attn_mask, "attn_mask", q, hiding=True)
            if mask.shape not in (shapes := [(queries, keys), (batch * self.num_heads, queries, keys)]):
                raise ValueError(f"attn_mask: got shape {mask.shape}, expected {shapes[0]} or {shapes[1]}")
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, self.num_heads, queries, keys))
        if key_padding_mask is not None:
            mask = as_mask(key_padding_mask, "key_padding_mask", q, hiding=True)
            check_shape(unwrap(mask), "key_padding_mask", (batch, keys) if is_batch else (keys,))
            masks.append(mask.reshape(batch, 1, 1, keys))
        return masks

    def forward(  # type: ignore[override]
        self,
        query: Matrix,
        key: Matrix,
        value: Matrix,
        key_padding_mask: Matrix | None = None,
        need_weights: bool = True,
        attn_mask: Matrix | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Matrix, Matrix | None]:
        """The output, and the attention weights or None. In a mask of bools, True marks what may not be seen."""
        (q, k, v), is_batch = self._sequences(query, key, value)
        masks = self._masks(attn_mask, key_padding_mask, q, k.shape[1], is_batch)
        is_causal, need_weights = check_flag(is_causal, "is_causal"), check_flag(need_weights, "need_weights")
        is_averaged = check_flag(average_attn_weights, "average_attn_weights")
        queries, keys, values = self._heads([q, k, v])
        y, weights = attend(
            queries, keys, values, masks, is_causal, None, lambda x: self._dropout._at(self.dropout, x), need_weights
        )
        y = self.out_proj(y.transpose(0, 2, 1, 3).reshape(q.shape))
        if weights is not None:
            weights = (weights.mean(1) if is_averaged else weights).astype(y.dtype, copy=False)
        if not is_batch:
            return y[0], None if weights is None else weights[0]
        return y if self.batch_first else y.transpose(1, 0, 2), weights
