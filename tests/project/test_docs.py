"""Every ```python and ```console block of the README and docs runs. Fence one that cannot run everywhere as ```py."""

import subprocess
import sys

import pytest

from tercet.kernels.dtypes import FLOAT32
from tercet.matrix.ops import arithmetic
from tests.backends import need
from tests.project.checkout import ROOT
from tests.project.pages import PAGES, code_of, script_of
from tests.ranks import mpiexec


def run_page(page, folder):
    script = folder / f"{page.stem}_md.py"
    script.write_text(script_of(page), encoding="utf-8")
    return subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_in_a_page_runs(page, tmp_path):
    if "import torch" in code_of(page):
        need("torch")
    if "Communicator(" in code_of(page):
        mpiexec()
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stderr


def test_blocks_share_names_and_a_failure_gives_its_line_in_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nmake\n```\n- Then:\n  ```python\n  1 / x\n  ```\n")
    done = run_page(page, tmp_path)
    assert done.returncode == 1
    assert "line 9" in done.stderr and "ZeroDivisionError" in done.stderr


def test_a_command_must_print_what_its_page_shows(tmp_path):
    (page := tmp_path / "page.md").write_text("```console\n$ tercet --version\ntercet\nnonsense\n```\n")
    assert "line 4" in run_page(page, tmp_path).stderr


def test_the_readmes_commands_for_a_table_are_those_that_run():
    shown = [line for line in code_of(ROOT / "README.md", "sh").split("\n") if line.startswith("tercet ")]
    assert shown and all(f"$ {line}\n" in code_of(ROOT / "docs" / "tables.md", "console") for line in shown)


def test_the_architecture_page_quotes_the_generated_source():
    kernel = arithmetic.MULTIPLY.define([FLOAT32, FLOAT32], None).map.kernel()
    quoted = code_of(ROOT / "docs" / "architecture.md", "c").split()
    assert quoted and " ".join(quoted) in " ".join(kernel.source("c", "cpu").split())
