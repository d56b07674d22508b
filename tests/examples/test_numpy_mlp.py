import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends import missing, on
from tests.project.checkout import ROOT

#: Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def run_example(*arguments):
    return subprocess.run([sys.executable, ROOT / "examples/numpy_mlp.py", *arguments], capture_output=True, text=True)


@on("cpu", slow=["pocl"])
def test_it_reaches_85_percent_on_fashion_mnist(device):
    if not FASHION_MNIST.is_dir():
        missing("fashion-mnist", "install Debian's dataset-fashion-mnist")
    done = run_example(FASHION_MNIST, "--device", str(device))
    assert done.returncode == 0, done.stderr
    assert f"Adam on {device} " in done.stdout
    assert float(re.findall(r"test accuracy ([\d.]+)%", done.stdout)[-1]) >= 85


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "numpy"], "found no data"),
        (["--device", "gpu"], "got 'gpu'"),
        (["--epochs", "0"], "at least 1"),
    ],
)
def test_bad_input_gives_a_message_and_no_traceback(words, message, tmp_path):
    done = run_example(tmp_path, *words)
    assert done.returncode != 0
    assert message in done.stderr and "Traceback" not in done.stderr
