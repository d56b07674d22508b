import subprocess
import sys

from tests.backends import on
from tests.project.checkout import ROOT


@on("pocl")
def test_it_agrees_with_numpy_and_gives_the_cpus_bits(device):
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "gru.py", "cpu", str(device)], text=True)
    ours, theirs = (line.split() for line in output.splitlines())
    assert float(ours[1]) < 1e-6 and ours[1:] == theirs[1:]
