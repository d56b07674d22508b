"""A character-level transformer that learns a text and writes more like it. With no file, it learns its own source.

python examples/transformer.py [FILE [STEPS]]
"""

import sys
from pathlib import Path

import numpy as np

import tercet
from tercet import Matrix, nn

WIDTH, HEADS, CONTEXT, BATCH = 64, 4, 32, 16


class Block(nn.Layer):
    def __init__(self) -> None:
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))

    def forward(self, x: Matrix) -> Matrix:
        h = self.norm(x)
        x = x + self.attention(h, h, h, need_weights=False, is_causal=True)[0]
        return x + self.mlp(x)


class Transformer(nn.Layer):
    def __init__(self, letters: int) -> None:
        self.letters, self.places = nn.Embedding(letters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, letters))

    def forward(self, ids: Matrix) -> Matrix:
        """Scores of shape (batch, letters, places), since the loss takes its classes on axis 1."""
        return self.body(self.letters(ids) + self.places.weight[: ids.shape[1]]).mT


def main(file: str = __file__, steps: str = "600") -> None:
    alphabet, text = np.unique(list(Path(file).read_text(encoding="utf-8-sig")), return_inverse=True)
    model, random = Transformer(len(alphabet)).initialize(seed=0), np.random.default_rng(0)
    starts = random.integers(len(text) - CONTEXT, size=(int(steps), BATCH, 1))
    batches = ((text[at + np.arange(CONTEXT)], text[at + np.arange(CONTEXT) + 1]) for at in starts)
    with tercet.TrainingSession(model, nn.CrossEntropyLoss(), tercet.optim.AdamW(model.parameters(), 3e-3)) as session:
        session.run(batches, progress=tercet.train.ProgressBar(len(starts)))

    written = list(text[:CONTEXT])
    for _ in range(300):
        scores = model(Matrix([written[-CONTEXT:]]))[0, :, -1].numpy()
        # With Gumbel noise, the largest score is a draw from the softmax. Halving the noise favours likely letters.
        written.append(np.argmax(scores + 0.5 * random.gumbel(size=len(scores))))
    print("".join(alphabet[written]))


if __name__ == "__main__":
    main(*sys.argv[1:])
