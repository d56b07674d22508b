"""What is public stays as it is pinned, is in the API reference, and is all that the docs and the examples use."""

import ast
import importlib
import inspect
import re

import pytest

from scripts.public import pins, reference, surface
from tests.backends import need
from tests.project.checkout import ROOT
from tests.project.pages import PAGES, code_of


def need_libraries_of(section):
    if section == "tercet.optim.pytorch":
        need("torch")


@pytest.mark.parametrize("section", list(dict.fromkeys([*pins.SECTIONS, *pins.pinned()])))
def test_the_surface_is_as_pinned(section):
    need_libraries_of(section)
    pinned = pins.pinned().get(section, [])
    current = pins.current(section) if section in pins.SECTIONS else []
    assert pins.broken(pinned, current) == [], "programs may rely on these, so they must stay"
    assert current == pinned, "record additions with `make api`"


@pytest.mark.parametrize("section", reference.SECTIONS)
def test_the_reference_is_complete(section):
    need_libraries_of(section)
    head, *parts = reference.PAGE.read_text(encoding="utf-8").split("\n## ")
    written = {part.partition("\n")[0]: f"## {part}" for part in parts}
    assert (head, list(written)) == (reference.head(), list(reference.SECTIONS)), "run `make api`"
    assert written[section] == reference.section(section), "run `make api`"


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=1, *, c=2, d=3)", True),
        ("f(a, b=1, d=3, *, c=2)", True),
        ("f(a=0, b=1, c=2)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
        ("f(a, b=1)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=1.5, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_grow(new, is_kept):
    old = "f(a, b=1, *, c=2)"
    assert pins.broken([old], [new]) == ([] if is_kept else [old])


@pytest.mark.parametrize(
    ("old", "new"),
    [("f(*a)", "f(b=1, *a)"), ("f(**a)", "f(b=1)"), ("Adam betas = (0.9, 0.999)", "Adam betas = (0.9, 0.99)")],
)
def test_other_breaking_changes_are_noticed(old, new):
    assert pins.broken([old], [new]) == [old]


def dotted_uses(source):
    """Each import from Tercet and each chain of attributes on such a name, spelt out in full."""
    tree, meanings = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if full.split(".")[0] == "tercet":
                    meanings[alias.asname or alias.name] = full
                    yield full
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", chain := ast.unparse(node)):
            first, _, rest = chain.partition(".")
            if first in meanings or first == "tercet":
                yield f"{meanings.get(first, first)}.{rest}"


def is_public(dotted):
    module, *rest = dotted.split(".")
    while rest and f"{module}.{rest[0]}" in surface.MODULES:
        module += f".{rest.pop(0)}"
    if not rest:
        return True
    need_libraries_of(module)
    is_name = rest[0] in surface.public_names(module)
    return is_name and not any(part.startswith("_") and not part.endswith("__") for part in rest)


@pytest.mark.parametrize("path", [*PAGES, *sorted(ROOT.glob("examples/*.py"))], ids=lambda path: path.name)
def test_docs_and_examples_use_only_public_names(path):
    source = code_of(path, "py|python") if path.suffix == ".md" else path.read_text(encoding="utf-8")
    assert [name for name in dotted_uses(source) if not is_public(name)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from tercet.matrix.matrix import wrap",
        "import tercet.kernels",
        "import tercet\ntercet.optim.plan.Plan",
        "from tercet import nn as layers\nlayers.layer",
        "from tercet import Matrix\nMatrix._DTYPES",
    ],
)
def test_the_use_of_an_internal_name_is_noticed(source):
    assert not all(map(is_public, dotted_uses(source)))


def test_a_back_end_can_import_every_type_that_the_protocol_names():
    devices = importlib.import_module("tercet.devices")
    protocol = vars(inspect.getmodule(devices.Device))
    words = {
        node.id
        for method in vars(devices.Device).values()
        for annotation in getattr(method, "__annotations__", {}).values()
        for node in ast.walk(ast.parse(annotation))
        if isinstance(node, ast.Name)
    }
    own = {word for word in words if getattr(protocol.get(word), "__module__", "").startswith("tercet")}
    assert {"Buffer", "Layout"} <= own <= set(devices.__all__)
