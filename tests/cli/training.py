"""Small data sets, and the command run on them in the test's own folder."""

import json

import numpy as np

import tercet
from tercet import cli

SIDE, CLASSES, TRAIN, TEST = 8, 4, 200, 50
DATA = "--data data.npz --batch-size 16"
#: The batches of an epoch; the last has 8 examples.
STEPS = 13


def images(count, seed, classes=CLASSES, side=SIDE):
    """The class is the row that is bright."""
    generator = np.random.default_rng(seed)
    y = generator.permutation(count) % classes
    x = generator.integers(100, size=(count, side, side), dtype=np.uint8)
    x[np.arange(count), y] += 150
    return x, y


def write_data(path, seed=0, **options):
    (x, y), (test_x, test_y) = images(TRAIN, seed, **options), images(TEST, 99, **options)
    np.savez(path, x_train=x, y_train=y, x_test=test_x, y_test=test_y)


def bits(path):
    return {name: array.tobytes() for name, array in tercet.read_weights(path).items()}


class Command:
    def __init__(self, capsys):
        self._capsys, self.log = capsys, ""

    def status(self, line):
        status = cli.main(line.split())
        self.out, self.log = self._capsys.readouterr()
        return status

    def __call__(self, line):
        assert self.status(f"{line} --json") == 0, self.log
        return json.loads(self.out)

    def error(self, line):
        """The message of a command that must fail before it finishes an epoch."""
        assert self.status(line) == 1
        *before, message = self.log.splitlines()
        assert not self.out and message.startswith("tercet: error: ") and "accuracy" not in "".join(before)
        return message
