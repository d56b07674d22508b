"""Run on another platform: the pinned checksums, and a run of `tercet train` that is stopped, saved and resumed.

The arguments are a device, and the words that its description and this Python's platform must hold between them.
"""

import contextlib
import itertools
import os
import signal
import sys
import sysconfig
import tempfile

import numpy as np

import tercet
from tercet import cli
from tercet.conformance import runs
from tercet.train.checksum import checksum
from tercet.train.step import TrainingStep


@contextlib.contextmanager
def ctrl_c_in_step(step):
    usual, counter = TrainingStep.__call__, itertools.count(1)

    def press(*arguments):
        if next(counter) == step:
            signal.raise_signal(signal.SIGINT)
        return usual(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    TrainingStep.__call__ = press
    try:
        yield
    finally:
        TrainingStep.__call__ = usual


def check_resuming(device, run):
    train, test = runs.strokes(run.examples, seed=0), runs.strokes(runs.TEST_EXAMPLES, seed=1)
    with tempfile.TemporaryDirectory(suffix=" é") as folder:
        data, out = (os.path.join(folder, name) for name in ("data.npz", "out.safetensors"))
        np.savez(data, x_train=train.x, y_train=train.y, x_test=test.x, y_test=test.y)
        options = f"--device {device} --model {run.model} --optimizer adam --lr {runs.RATE} --epochs {run.epochs}"
        line = ["train", out, "--data", data, "--reproducible", "--auto-resume", *options.split()]
        with ctrl_c_in_step(11):
            assert cli.main(line) == 130
        assert cli.main(line) == 0
        assert checksum(tercet.TrainingSession.open(out, device=device).model) == run.checksum


def main(name, *words):
    device = tercet.get_device(name)
    tercet.set_num_threads(2)
    print(found := f"{sysconfig.get_platform()}: {device.info.description}")
    assert all(word in found for word in words), f"expected {words}"
    assert device.info.exact
    # It fails if an exact device ends with other weights than the pinned ones.
    assert cli.main(["demo", "--device", name]) == 0
    check_resuming(name, runs.RUNS[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
