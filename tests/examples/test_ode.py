import subprocess
import sys

import numpy as np

from tests.backends import on
from tests.project.checkout import ROOT


@on("pocl")
def test_it_finds_the_rates_with_the_cpus_bits(device):
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "ode.py", "cpu", str(device)], text=True)
    true, ours, theirs = (line.split()[1:] for line in output.splitlines())
    assert ours == theirs and ours[4] == "checksum"
    np.testing.assert_allclose(np.array(ours[:4], float), np.array(true, float), 0.02)
