"""A long run of a tiny transformer, with residuals, dropout and tied weights. A short one can hide a divergence."""

from __future__ import annotations

import numpy as np

from ..devices.protocol import Device
from ..kernels.dtypes import Array
from ..matrix.matrix import Matrix
from ..nn import GELU, CrossEntropyLoss, Dropout, Embedding, Layer, LayerNorm, Linear, MultiheadAttention, Sequential
from ..optim import AdamW
from ..optim.schedules import Cosine
from ..train.recipes.batches import shuffled
from ..train.session import TrainingSession

STEPS = 1000
_TOKENS, _WIDTH, _CONTEXT, _BATCH = 13, 16, 9, 5


class _Transformer(Layer):
    def __init__(self, device: Device) -> None:
        self.tokens, self.places = (Embedding(count, _WIDTH, device=device) for count in (_TOKENS, _CONTEXT))
        self.norm, self.drop = LayerNorm(_WIDTH, device=device), Dropout(0.1)
        self.attention = MultiheadAttention(_WIDTH, 2, 0.1, batch_first=True, device=device)
        self.mlp = Sequential(
            LayerNorm(_WIDTH, device=device),
            Linear(_WIDTH, 37, device=device),
            GELU(),
            Linear(37, _WIDTH, device=device),
        )
        self.head = Linear(_WIDTH, _TOKENS, device=device)
        self.head.weight = self.tokens.weight

    def forward(self, ids: Matrix) -> Matrix:
        h = self.norm(x := self.tokens(ids) + self.places.weight)
        x = x + self.drop(self.attention(h, h, h, need_weights=False, is_causal=True)[0])
        x = x + self.drop(self.mlp(x))
        return self.head(self.norm(x) / 4).mT  # type: ignore[no-any-return]


def _sequences(count: int, seed: int) -> tuple[Array, Array]:
    """Each target is the token two places back, which only attention can find."""
    ids = shuffled(np.arange(count * _CONTEXT), seed, 0).reshape(count, _CONTEXT) % _TOKENS
    return ids, np.where(np.arange(_CONTEXT) < 2, -100, np.roll(ids, 2, axis=1))


def train(device: Device) -> tuple[Layer, float]:
    """The trained model, and its loss on new sequences."""
    model, loss = _Transformer(device).initialize(0), CrossEntropyLoss(label_smoothing=0.1)
    optimizer = AdamW(model.parameters(), lr=0.01, max_grad_norm=1.0, schedule=Cosine(STEPS))
    with TrainingSession(model, loss, optimizer, batch_size=_BATCH, input_shape=(_CONTEXT,)) as session:
        session.run([_sequences(STEPS * _BATCH, seed=0)])
    ids, targets = _sequences(100, seed=1)
    return model, loss(model.eval()(Matrix(ids, device=device)), Matrix(targets, device=device)).item()
