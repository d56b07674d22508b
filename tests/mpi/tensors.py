"""Data that every rank can compute for every other, and so check its own results against."""

import numpy as np

from tercet import Matrix
from tests.arrays import assert_same_bits, normal

#: Past one chunk, with blocks that end short, no axes, no values, and less than a block.
SHAPES = {"wide": (7, 613), "scalar": (), "empty": (0, 3), "cube": (2, 3, 4), "row": (777,), "one": (1,)}
_EIGHTHS = {1: [8], 2: [3, 5], 3: [5, 0, 3], 4: [1, 2, 0, 5]}


def samples_of(size, step):
    """Uneven, and some are 0. They add up to 8, so that means of `coarse` values are exact."""
    return np.roll(_EIGHTHS[size], step).tolist()


def fine(seed, shapes=SHAPES, dtype="float32"):
    return {name: normal([*seed, n], shape, dtype) for n, (name, shape) in enumerate(shapes.items())}


def coarse(seed, shapes=SHAPES, dtype="float32"):
    """Values that every dtype holds."""
    return {name: np.asarray(np.round(x * 16) / 16).astype(dtype) for name, x in fine(seed, shapes).items()}


def mean(ranks, samples):
    """In float64, of each rank's gradients by name. A missing one counts as zeros, unless all are missing."""
    result = {}
    for name in ranks[0]:
        given = [(n, own[name]) for n, own in zip(samples, ranks) if n and own[name] is not None]
        wide = [n * x.astype(np.result_type(np.float64, x.dtype)) for n, x in given]
        result[name] = np.asarray(sum(wide) / sum(samples)) if given else None
    return result


def narrowed(arrays, dtype="float32"):
    return {name: None if x is None else x.astype(dtype) for name, x in arrays.items()}


def put(device, arrays):
    return {name: None if x is None else Matrix(x, device=device) for name, x in arrays.items()}


def got(arrays):
    return {name: x if isinstance(x, np.ndarray) else x.numpy() for name, x in arrays.items()}


def assert_same_tree(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            assert_same_tree(actual[name], expected[name])
    elif isinstance(expected, np.ndarray):
        assert actual.shape == expected.shape
        reals = (x.ravel().view(x.real.dtype) if x.dtype.kind == "c" else x for x in (actual, expected))
        assert_same_bits(*reals)
    else:
        assert actual == expected, (actual, expected)


class Twins:
    """An optimizer over the ranks, and one without them that is given the exact mean."""

    def __init__(self, job, shard, kind, make, world=None, **options):
        """`make` gives parameters from a seed. Only rank 0's are the twin's."""
        self.world, self.taken = world or job.world, 0
        self.params, self.twin_params = make((self.world.rank,)), make((0,))
        self.opt = kind(self.params, communicator=self.world, shard_state=shard, **options)
        self.twin = kind(self.twin_params, **options)

    def _like_params(self, arrays):
        return {
            name: Matrix(x, device=self.params[name].device)
            if x is not None and isinstance(self.params[name], Matrix)
            else x
            for name, x in arrays.items()
        }

    def step(self, ranks=None, dtype="float32"):
        """`ranks` are all ranks' gradients."""
        self.taken += 1
        shapes, samples = {name: p.shape for name, p in self.params.items()}, samples_of(self.world.size, self.taken)
        ranks = ranks or [coarse((self.taken, rank, 9), shapes, dtype) for rank in range(self.world.size)]
        means = {
            name: x if x is None or self.params[name].dtype in ("float64", "complex128") else _single(x)
            for name, x in mean(ranks, samples).items()
        }
        own = self._like_params(ranks[self.world.rank])
        return self.opt.step(own, samples=samples[self.world.rank]), self.twin.step(self._like_params(means))

    def check(self):
        assert_same_tree(got(self.params), got(self.twin_params))
        assert_same_tree(self.opt.state_dict(), self.twin.state_dict())

    def run(self, steps=2, dtype="float32"):
        for _ in range(steps):
            self.step(dtype=dtype)
        self.check()
        return self


def _single(array):
    return array.astype("complex64" if array.dtype.kind == "c" else "float32")


def on_device(device, dtype="float32", shapes=SHAPES):
    return lambda seed: put(device, fine(seed, shapes, dtype))
