import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.backends import missing
from tests.project.checkout import ROOT, installed_path, source_folders

OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *arguments):
    run(sys.executable, "-m", "pip", verb, *OFFLINE, *arguments)


def copy_project(target):
    """Building writes beside the source, and leftovers there could hide a missing file."""
    for folder in source_folders():
        shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, target)
    return target


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, copy_project(tmp_path_factory.mktemp("project")))
    [built] = folder.glob("tercet-*.whl")
    return built


@pytest.fixture
def git_url(tmp_path):
    if shutil.which("git") is None:
        missing("git", "it is not on the PATH")
    project = copy_project(tmp_path / "project")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    for words in (["init"], ["add", "."], ["-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "-m", "T"]):
        run("git", *words, cwd=project, env=environment)
    return f"git+{project.as_uri()}"


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    expected = {
        installed_path(path)
        for folder in source_folders()
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".c", ".h", ".typed")
    }
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {"tercet/py.typed", "tercet/devices/backends/cpu/c/pool.c", "tercet/kernels/codegen/c/job.h"} <= expected
    assert held == expected


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_the_installed_demo_runs_outside_the_checkout(origin, request, tmp_path):
    target = tmp_path / "installed"
    pip("install", "--target", target, request.getfixturevalue(origin))
    # With -S no .pth file is read, so an editable install cannot supply what this one lacks.
    folders = [target, *(Path(library.__file__).parents[1] for library in (np, ml_dtypes))]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}}

    place = run(sys.executable, "-S", "-c", "import tercet; print(tercet.__file__)", **options)
    assert Path(place.strip()).is_relative_to(target)
    output = run(sys.executable, "-S", target / "bin" / "tercet", "demo", "--device", "cpu", **options)
    assert float(re.search(r"^cpu .* ([\d.]+)%", output, re.MULTILINE)[1]) > 95
