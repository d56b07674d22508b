"""Models with only a forward pass, and losses that are no plain mean: ranks must train as one process does."""

import numpy as np

import tercet
from tercet import nn
from tests.mpi.sessions import weights


class Tagger(nn.Layer):
    def __init__(self, sparse):
        self.words, self.drop = nn.Embedding(11, 4, sparse=sparse), nn.Dropout(0.2)
        self.mix, self.again, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.again.weight = self.mix.weight

    def forward(self, ids, extra):
        x = self.drop(self.words(ids)) + extra[:, None]
        return self.head(self.again(self.drop(np.tanh(self.mix(x))))).mT


def trained(job, world, loss, sparse):
    random, losses = np.random.default_rng(0), []
    ids, extra, tags = random.integers(11, size=(22, 5)), random.normal(size=(22, 4)), random.integers(3, size=(22, 5))
    # The first rank's rows of the first batch count for nothing, and the last batch has one row.
    tags[:4] = tags[::3, 2:] = -100
    model = Tagger(sparse).initialize(0).to(job.device, "float64")
    optimizer = tercet.optim.SGD(model.parameters(), 0.05, communicator=world)
    batches = [((ids[at : at + 7], extra[at : at + 7]), tags[at : at + 7]) for at in range(0, 22, 7)]
    tercet.TrainingSession(model, loss, optimizer).run(
        batches * 2, progress=lambda *call: losses.append(call[2].item())
    )
    return np.concatenate([losses, weights(model)])


def case_ranks_train_as_one_process(job):
    for sparse, options in ((False, {}), (True, {"weight": [1, 5, 0.5]}), (False, {"reduction": "sum"})):
        alone, shared = (trained(job, world, nn.CrossEntropyLoss(**options), sparse) for world in (None, job.world))
        job.assert_same_on_all([shared])
        np.testing.assert_allclose(shared, alone, rtol=1e-11, atol=1e-14, equal_nan=False)
