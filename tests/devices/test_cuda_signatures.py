"""The stand-in for CuPy, and the back end's calls, held against the installed CuPy."""

import ast
import inspect
from pathlib import Path

import pytest

import tercet.devices
from tests import real_cupy
from tests.backends import missing
from tests.emulation import cupy as stand_in

CHECKED_SPECIAL_METHODS = ("__dlpack__", "__dlpack_device__", "__cuda_stream__", "__cuda_array_interface__")
#: CuPy publishes no parameters for these.
UNDESCRIBED = ("cupy.cuda.Graph", "cupy.cuda.Stream.null", "cupy.cuda.Stream.ptds")
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@pytest.fixture(scope="module")
def describe():
    with real_cupy.child() as call:
        if obstacle := call(real_cupy.obstacle, False):
            missing("cupy", obstacle)
        yield lambda path: call(real_cupy.describe, path)


def public_names(owner, path):
    if inspect.ismodule(owner):
        names = owner.__all__
    elif inspect.isclass(owner) and owner.__module__.startswith("tests."):
        names = [name for name in vars(owner) if name[0] != "_" or name in CHECKED_SPECIAL_METHODS]
    else:
        names = []
    for name in names:
        yield f"{path}.{name}", (member := getattr(owner, name))
        yield from public_names(member, f"{path}.{name}")


def mismatches(ours, real):
    """The ways in which a call that `ours` accepts could mean something else to `real`."""
    parameters = [p for p in ours.parameters.values() if p.name != "self"]
    positions = [p.name for p in real.parameters.values() if p.kind in POSITIONAL]
    takes_any_number = any(p.kind is p.VAR_POSITIONAL for p in real.parameters.values())
    for at, p in enumerate(parameters):
        if p.kind is p.KEYWORD_ONLY:
            fits = p.name in real.parameters
        elif p.kind is p.POSITIONAL_OR_KEYWORD:
            fits = positions[at : at + 1] == [p.name]
        else:
            fits = takes_any_number
        if not fits:
            yield f"takes {p.name}"
    required = {p.name for p in parameters if p.default is p.empty}
    for p in real.parameters.values():
        if p.kind in POSITIONAL and p.default is p.empty and p.name not in required:
            yield f"does not require {p.name}"


def test_the_stand_in_accepts_no_name_or_parameter_that_cupy_lacks(describe):
    problems, compared = [], 0
    for path, member in public_names(stand_in, "cupy"):
        real = describe(path)
        is_error = inspect.isclass(member) and issubclass(member, Exception)
        if isinstance(member, int):
            problems += [] if member == real else [f"{path} is {member}, not {real}"]
        elif callable(member) and member.__module__.startswith("tests.") and not is_error and path not in UNDESCRIBED:
            compared += 1
            problems += [f"{path} {problem}: {real}" for problem in mismatches(inspect.signature(member), real)]
    assert problems == []
    assert compared > 60


def test_the_comparison_notices_a_difference():
    real = inspect.signature(lambda a, b, c=None: None)
    assert list(mismatches(inspect.signature(lambda a, b: None), real)) == []
    assert list(mismatches(inspect.signature(lambda a, c, *, d: None), real)) == [
        "takes c",
        "takes d",
        "does not require b",
    ]


def uses_of_cupy(tree):
    """Each dotted name that starts at an import from CuPy, with its call if it is called."""
    roots = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            roots |= {alias.asname or alias.name: alias.name for alias in node.names if alias.name == "cupy"}
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "cupy":
            roots |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name):
            root, dot, rest = ast.unparse(node).partition(".")
            if root in roots and all(part.isidentifier() for part in rest.split(".") if dot):
                yield roots[root] + dot + rest, calls.get(node)


def test_every_call_in_the_back_end_fits_cupys_signature(describe):
    """This also reaches the branches that no test takes."""
    called = set()
    for file in Path(tercet.devices.__file__).parent.rglob("*.py"):
        for path, call in uses_of_cupy(ast.parse(file.read_text())):
            real = describe(path)
            if call is not None and not any(isinstance(argument, ast.Starred) for argument in call.args):
                real.bind(*call.args, **{keyword.arg: None for keyword in call.keywords if keyword.arg})
                called.add(path)
    assert {"cupy.cuda.runtime.memcpyAsync", "cupy.cuda.nvrtc.compileProgram", "cupy.ndarray"} <= called
