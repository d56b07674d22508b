import os
import subprocess
import sys

from tests.backends import on
from tests.project.checkout import ROOT


@on("cpu")
def test_it_learns_a_text_whose_next_letter_depends_on_earlier_ones(device, tmp_path):
    line = "one café, two cafés, one tea, two teas.\n"
    (tmp_path / "text").write_text(line * 20, encoding="utf-8")
    command = [sys.executable, "-X", "utf8", ROOT / "examples" / "transformer.py", tmp_path / "text", "150"]
    output = subprocess.check_output(command, encoding="utf-8", env={**os.environ, "TERCET_DEVICE": str(device)})
    assert output.startswith(line * 8)
