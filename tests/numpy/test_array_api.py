"""The namespace against the standard's reference implementation, and under a library that is written for it."""

import inspect
import re

import numpy as np
import pytest

import tercet.numpy as tnp
from tercet import Matrix
from tests.backends import need, on
from tests.numpy.comparing import assert_same, far_device
from tests.project.checkout import ROOT


@pytest.fixture(scope="module")
def strict():
    module = need("array_api_strict")
    with module.ArrayAPIStrictFlags(api_version=tnp.__array_api_version__):
        yield module


def standard_names(strict):
    own = ("ArrayAPIStrictFlags", "Array", "Device", "ModuleType")
    newer = ("broadcast_shapes", "isin")
    return [name for name in strict.__all__ if name not in own + newer and "strict" not in name and name[0] != "_"]


def listed_as_absent():
    section = (ROOT / "docs" / "numpy.md").read_text(encoding="utf-8").partition("## What is absent")[2]
    cells = re.findall(r"^\| (.*?) \|", section.partition("\n## ")[0], re.MULTILINE)
    return set(re.findall(r"`([a-z][\w.]*)`", " ".join(cells)))


def test_each_name_of_the_standard_is_there_or_in_the_table(strict):
    absent = {name for name in standard_names(strict) if not hasattr(tnp, name)}
    assert absent and absent <= listed_as_absent()


def test_what_the_table_lists_is_absent():
    for name in listed_as_absent():
        with pytest.raises(AttributeError, match=r"tercet\.numpy has no .*\.numpy\(\)"):
            eval(f"tnp.{name}")


def test_each_function_takes_the_standards_arguments(strict):
    refused = []
    for name in standard_names(strict):
        if inspect.isfunction(theirs := getattr(strict, name)):
            parameters = inspect.signature(theirs).parameters.values()
            for by_name in (False, True):
                named = [
                    p.name
                    for p in parameters
                    if p.kind == p.KEYWORD_ONLY or (by_name and p.kind == p.POSITIONAL_OR_KEYWORD)
                ]
                placed = [p for p in parameters if p.name not in named]
                try:
                    inspect.signature(getattr(tnp, name)).bind(*placed, **dict.fromkeys(named))
                except TypeError as error:
                    refused.append(f"{name}: {error}")
    assert not refused


def test_a_matrix_has_the_standards_members(strict):
    theirs = {name for name in dir(strict.asarray(0)) if name not in dir(object) and not re.match("_[a-z]", name)}
    python = {
        "__annotations__",
        "__dict__",
        "__buffer__",
        "__release_buffer__",
        "__static_attributes__",
        "__firstlineno__",
    }
    assert theirs - set(dir(Matrix)) <= python | {"__complex__"}
    assert Matrix([1], device="numpy").__array_namespace__() is tnp
    assert complex(Matrix(2.5, device="numpy")) == 2.5


LINES = """
    xp.sum(x, axis=0, keepdims=True), xp.std(x, axis=1, correction=1), xp.mean(x), xp.prod(n), xp.max(x, axis=(0, 1))
    xp.concat([x, x], axis=None), xp.stack([x, x], axis=-1), xp.permute_dims(x, (1, 0)), xp.expand_dims(x, axis=-1)
    xp.sort(n, descending=True), xp.argsort(n, descending=True), xp.unique_all(n), xp.unique_counts(n)
    xp.cumulative_sum(x, axis=1, include_initial=True), xp.diff(x, axis=0, n=2), xp.count_nonzero(n, axis=0)
    xp.clip(x, min=0.0), xp.where(x > 0, x, 0.0), xp.astype(x, xp.int32), xp.pow(x, 2.0), x.mT @ x
    xp.take(x, xp.reshape(n, (-1,)) % 3, axis=0), xp.take_along_axis(x, n % 4, axis=1), x[n > 1], xp.nonzero(n)
    xp.linalg.vector_norm(x, axis=1, ord=3), xp.linalg.matrix_norm(x, ord=1), xp.roll(x, (1, 2), axis=(0, 1))
    xp.zeros_like(x, dtype=xp.int8), xp.arange(2, 9, 3, device=x.device), xp.eye(2, 3, k=1, device=x.device)
    xp.isdtype(x.dtype, "real floating"), xp.can_cast(xp.int8, xp.int32), float(xp.finfo(x.dtype).eps)
    xp.iinfo(n.dtype).max, xp.vecdot(x, x, axis=-2), xp.unstack(x, axis=1)
"""


@pytest.mark.parametrize("line", LINES.strip().splitlines(), ids=lambda line: line.strip()[:30])
def test_a_line_means_what_the_standard_says(strict, line):
    def plain(result):
        return (
            tuple(map(plain, result))
            if isinstance(result, tuple)
            else np.from_dlpack(result)
            if hasattr(result, "shape")
            else result
        )

    random = np.random.default_rng(0)
    arrays = {"x": random.normal(size=(3, 4)).astype("float32"), "n": random.integers(0, 4, (3, 4))}
    expected = eval(line, {"xp": strict} | {name: strict.asarray(x) for name, x in arrays.items()})
    actual = eval(line, {"xp": tnp} | {name: Matrix(x, device=far_device()) for name, x in arrays.items()})
    assert_same(actual, plain(expected), far_device())


@on("numpy", "pocl")
def test_einops_works(device):
    einops, through_the_api = need("einops"), need("einops.array_api")
    array = np.random.default_rng(0).normal(size=(2, 6, 4)).astype("float32")
    for call in (
        lambda e, x: e.rearrange(x, "b (h d) t -> (b h) t d", h=3),
        lambda e, x: e.rearrange([x, x], "two b c t -> b (two c) t"),
        lambda e, x: e.reduce(x, "b (h d) t -> t h", "max", d=2),
        lambda e, x: e.repeat(x, "b c t -> b (c 2) t r", r=3),
        lambda e, x: e.pack([x, x[:, 0]], "b * t")[0],
        lambda e, x: e.unpack(x, [(2,), (2, 2)], "b * t"),
    ):
        assert_same(call(through_the_api, Matrix(array, device=device)), call(einops, array), device)
