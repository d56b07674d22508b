import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.project.checkout import ROOT, installed_path, source_folders

_ARRAYS = {"kernels", "devices", "matrix"}
_LIBRARY = _ARRAYS | {"transforms", "optim", "nn", "formats"}
_EVERYTHING = _LIBRARY | {"train", "conformance", "cli", "api"}
MAY_IMPORT = {
    "kernels": set(),
    "devices": {"kernels"},
    "matrix": {"kernels", "devices"},
    "optim": _ARRAYS,
    "transforms": _ARRAYS,
    "nn": _ARRAYS | {"transforms"},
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


def sources():
    """Each module's dotted name, with `__init__` spelt out, and its text."""
    paths = [path for folder in source_folders() for path in (ROOT / folder).rglob("*.py")]
    return {installed_path(path).removesuffix(".py").replace("/", "."): path.read_text("utf-8") for path in paths}


def circle(modules):
    """Files and subfolders of one folder that import each other, lazily or not, if there are any."""
    graph = {}
    for module, source in modules.items():
        for _, name in imports(source.replace("if TYPE_CHECKING:\n    from", "if TYPE_CHECKING:\n    0 # from")):
            target = resolve_name(name, module.rpartition(".")[0])
            target = next((x for x in (target, target.rpartition(".")[0]) if {x, f"{x}.__init__"} & modules.keys()), "")
            ours, theirs = module.split("."), (target if target in modules else f"{target}.__init__").split(".")
            fork = next((n for n, (a, b) in enumerate(zip(ours, theirs), 1) if a != b), 0)
            if fork > 2:
                graph.setdefault(".".join(ours[:fork]), set()).add(".".join(theirs[:fork]))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_package_has_a_circle_of_imports():
    assert circle(sources()) is None


def test_a_circle_through_a_subfolder_is_noticed():
    modules = {"t.p.a": "def f():\n    from .sub.b import g", "t.p.sub.b": "", "t.p.sub.c": "from .. import a"}
    assert set(circle(modules)) == {"t.p.a", "t.p.sub"}


def private_reads(modules):
    """Uses of `x._name` where only another package defines that name."""
    owners, reads = {}, []
    for module, source in modules.items():
        package = module.split(".")[1]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
                reads.append((package, node.attr, f"{module}:{node.lineno}"))
            elif isinstance(node, ast.FunctionDef | ast.AnnAssign) or isinstance(getattr(node, "ctx", 0), ast.Store):
                name = node.name if isinstance(node, ast.FunctionDef) else ast.unparse(getattr(node, "target", node))
                owners.setdefault(name.rpartition(".")[2], set()).add(package)
    return [
        f"{place} {name}"
        for package, name, place in reads
        if name[0] == "_" and name[-1] != "_" and package not in owners.get(name, {package})
    ]


def test_no_package_reads_the_private_attributes_of_another():
    assert private_reads(sources()) == []


def test_such_a_read_is_noticed():
    assert private_reads({"t.a.x": "self._kept = 1; other._kept", "t.b.y": "thing._kept"}) == ["t.b.y:1 _kept"]


def test_importing_tercet_imports_no_optional_library():
    code = "import sys, tercet, tercet.cli, tercet.optim; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "tercet.optim" in loaded
    assert not loaded & {"cupy", "pyopencl", "torch", "mpi4py"}
