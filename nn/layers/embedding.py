"""A table of vectors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag
from ...kernels.math.random import step_key
from ...matrix.matrix import Matrix, Parameter
from ..description import built_in
from ..functional.arrays import WeightShapes, new_parameter
from ..functional.embedding import check_padding_idx, embedding
from ..layer import Layer, fresh_key


@built_in
class Embedding(Layer):
    """A row of the weight for each integer. The row `padding_idx` starts at zero, and gets no gradient.

    With `sparse` the weight's gradient is a `RowGradient`, so that a step costs only the rows that were used.
    """

    takes_integers = True

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.num_embeddings = check_count(num_embeddings, "num_embeddings", 1)
        self.embedding_dim = check_count(embedding_dim, "embedding_dim", 1)
        self.padding_idx = check_padding_idx(padding_idx, self.num_embeddings)
        self.sparse = check_flag(sparse, "sparse")
        shape = self.num_embeddings, self.embedding_dim
        self.weight = Parameter.zeros(shape, dtype, device) if self.sparse else new_parameter(shape, dtype, device)
        self._initialize(fresh_key())

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        yield "weight", [options["num_embeddings"], options["embedding_dim"]]

    def _initialize(self, key: int) -> None:
        weight = self.weight
        weight[...] = Matrix.normal(weight.shape, seed=step_key(key, 0), dtype=weight.dtype, device=weight.device)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0

    def forward(self, x: Matrix) -> Matrix:
        return embedding(x, self.weight, self.padding_idx, sparse=self.sparse)
