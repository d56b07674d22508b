import ast
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from tests.project.checkout import ROOT, installed_path, source_folders

_ARRAYS = {"kernels", "devices", "matrix"}
_LIBRARY = _ARRAYS | {"optim", "nn", "formats"}
_EVERYTHING = _LIBRARY | {"train", "conformance", "cli", "api"}
MAY_IMPORT = {
    "kernels": set(),
    "devices": {"kernels"},
    "matrix": {"kernels", "devices"},
    "optim": _ARRAYS,
    "nn": _ARRAYS,
    "formats": _ARRAYS,
    "train": _LIBRARY,
    "conformance": _LIBRARY | {"train"},
    "cli": _EVERYTHING,
    "api": _EVERYTHING,
}


def imports(source):
    """The line and the dotted name of each import, lazy ones and those for type checking included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            yield from ((node.lineno, start + alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from ((node.lineno, name.value) for name in node.args[:1] if isinstance(name, ast.Constant))


def violations(folder, package, source):
    for line, name in imports(source):
        library = name.partition(".")[0]
        if name.startswith("."):
            target = resolve_name(name, package).split(".")[1]
            target = target if target in MAY_IMPORT else "api"
            if target != folder and target not in MAY_IMPORT[folder]:
                yield f"{line}: {folder} may not import {target}"
        elif library == "tercet" or library in MAY_IMPORT:
            yield f"{line}: {name} must be imported relatively"
        elif library in ("cupy", "cupyx", "pyopencl") and folder != "devices":
            yield f"{line}: only devices may import {library}"
        elif folder == "kernels" and library not in {"numpy", "ml_dtypes", *sys.stdlib_module_names}:
            yield f"{line}: kernels may not import {library}"


@pytest.mark.parametrize("folder", source_folders())
def test_a_folder_imports_only_what_lies_below_it(folder):
    assert folder in MAY_IMPORT, "a new source folder needs a place in MAY_IMPORT"
    found = []
    for path in sorted((ROOT / folder).rglob("*.py")):
        package = installed_path(path).rpartition("/")[0].replace("/", ".")
        found += [f"{path.relative_to(ROOT)}:{text}" for text in violations(folder, package, path.read_bytes())]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("folder", "source", "complaint"),
    [
        ("kernels", "from ..devices.view import View", "kernels may not import devices"),
        ("nn", "def f():\n    from .. import optim", "nn may not import optim"),
        ("formats", "from ..nn import Linear", "formats may not import nn"),
        ("matrix", "from .. import get_device", "matrix may not import api"),
        ("optim", "import tercet.kernels", "must be imported relatively"),
        ("cli", "import pyopencl.array", "only devices may import pyopencl"),
        ("matrix", "importlib.import_module('cupy')", "only devices may import cupy"),
        ("kernels", "import torch", "kernels may not import torch"),
    ],
)
def test_a_wrong_import_is_noticed(folder, source, complaint):
    [found] = violations(folder, f"tercet.{folder}", source)
    assert complaint in found


def test_importing_tercet_imports_no_optional_library():
    code = "import sys, tercet, tercet.cli, tercet.optim; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "tercet.optim" in loaded
    assert not loaded & {"cupy", "pyopencl", "torch", "mpi4py"}
