"""Training runs that are the same code for one process and for several ranks."""

import numpy as np

import tercet
from tercet import nn
from tercet.optim import SGD
from tercet.train import recipes

#: Batches of 10 leave 7 of these, which no number of ranks divides, or 1, which only rank 0 gets.
UNEVEN, SHORT = 27, 21


def data(count):
    generator = np.random.default_rng(count)
    return generator.normal(size=(count, 1, 4, 4)).astype("float32"), generator.integers(3, size=count)


def session_of(name, device, world=None, *, shard=False, record=True):
    """Only rank 0 has the weights of a lone process."""
    model = recipes.MODELS[name]((1, 4, 4), 3, tercet.get_device(device))[0].initialize(world.rank if world else 0)
    optimizer = SGD(model.parameters(), lr=0.05, momentum=0.9, communicator=world, shard_state=shard)
    return tercet.TrainingSession(model, nn.NLLLoss(), optimizer, batch_size=10, seed=5, record=record)


def weights(model):
    return np.concatenate([array.numpy().ravel() for array in model.state_dict().values()])


def train(session, counts=(UNEVEN, SHORT, SHORT, UNEVEN), *, background=False, callbacks=()):
    """An epoch for each count. It gives the losses and then the weights."""
    losses = []
    options = {"progress": lambda _, state, loss, step: losses.append(loss.item()), "callbacks": callbacks}
    for count in counts:
        (session.start if background else session.run)([data(count)], **options)
        session.finish()
    return np.concatenate([losses, weights(session.model)])


def masks(device, world=None):
    """Three passes of one's own loop, with zeros in other ranks' rows. Most ranks sit out the second."""
    model, result = nn.Sequential(nn.Dropout(0.5)).initialize(3), np.zeros((3, 7, 40), "float32")
    for number, count in enumerate((7, 1, 7)):
        rows = world.share(count, model) if world else slice(0, count)
        if rows.stop > rows.start:
            result[number, rows] = model(tercet.Matrix(np.ones_like(result[number, rows]), device=device)).numpy()
    return result
