import subprocess
import sys

import pytest

from tests.backends import missing, open_backend
from tests.examples.test_numpy_mlp import FASHION_MNIST
from tests.project.checkout import ROOT


@pytest.mark.slow
def test_compact_modes_keep_up_with_float32_over_one_epoch():
    open_backend("cpu")
    if not FASHION_MNIST.is_dir():
        missing("fashion-mnist", "install Debian's dataset-fashion-mnist")
    words = [FASHION_MNIST, "--modes", "six-bytes", "float16-master", "--epochs", "1", "--seeds", "1"]
    done = subprocess.run(
        [sys.executable, ROOT / "examples/precision_modes.py", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = {name: list(map(float, numbers)) for name, *numbers in map(str.split, done.stdout.splitlines()[1:])}
    assert {name: row[0] for name, row in rows.items()} == {"float32": 16, "six-bytes": 6.03, "float16-master": 16}
    assert all(accuracy > 82 and abs(change) <= 0.5 for _, accuracy, change, _ in rows.values())
