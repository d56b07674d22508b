import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.backends import missing
from tests.project.checkout import ROOT


@pytest.mark.slow
def test_the_example_registers_by_entry_point_and_passes(tmp_path):
    if shutil.which("cc") is None:
        missing("cpu", "cc is not on the PATH")
    shutil.copy(ROOT / "examples/backend.py", tmp_path)
    (metadata := tmp_path / "serial-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: serial\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tercet.backends]\nserial = backend:devices\n")
    form = ["--full"] if os.environ.get("TERCET_TEST_FULL") == "1" else []
    command = [sys.executable, "-W", "error", "-m", "tercet", "conformance", "--device", "serial", "--json", *form]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = json.loads(done.stdout)["devices"]
    assert (report["name"], report["exact"]) == ("serial", True)
    assert {feature["same_bits"] for feature in report["features"].values()} == {True}
