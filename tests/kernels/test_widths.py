"""The CPU's schedules give the same bits for vectors of any width, whichever the processor has."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
from tercet import Matrix
from tercet.conformance.chains import chained_product
from tercet.conformance.runs import RUNS
from tercet.devices.backends.cpu import CpuDevice
from tercet.devices.backends.cpu.compiler import Compiler
from tercet.devices.backends.cpu.routines import SYMBOL
from tercet.kernels.skeletons import tiles
from tests.arrays import assert_same_bits, normal
from tests.backends import missing, open_backend
from tests.kernels.test_simd import operations, pairs, traced

#: Around the sizes of strips, vectors, panels, tiles and passes.
LENGTHS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 48, 50, 64, 65, 100, 129, 256, 333, 530])
STORAGE = st.sampled_from(["rows", "columns", "gaps", "reversed", "far"])


@pytest.fixture(scope="module", params=["128", "256", "512", "pocl"])
def target(request):
    if request.param == "pocl":
        return open_backend("pocl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCET_VECTOR_BITS", request.param)
        built = CpuDevice()
    assert built.info.exact and request.param in built.info.description
    return built


def stored(array, how, device):
    """The same values, among NaNs that show if anything else is read."""
    if how == "columns":
        return stored(array.T, "rows", device).T
    (rows, columns), step = array.shape, 2 if how == "gaps" else 1
    whole = Matrix.full((rows, 1024 if how == "far" else step * columns + (how != "rows")), np.nan, array.dtype, device)
    part = whole[:, : step * columns : step]
    part = part[::-1] if how == "reversed" else part
    part[...] = Matrix(array, device=device)
    return part


@settings(max_examples=60)
@given(
    LENGTHS, LENGTHS, LENGTHS, STORAGE, STORAGE, st.booleans(), st.sampled_from(["float32", "float64"]), st.booleans()
)
def test_a_product_is_one_chain_however_it_is_cut(target, m, k, n, of_a, of_b, is_turned, dtype, has_many_cores):
    k = min(k, 2_000_000 // (m * n))
    a, b = normal(m, (m, k)).astype(dtype), normal(n, (k, n)).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_CORES", 64 if has_many_cores else 1)
        found = (stored(a.T, of_a, target).T if is_turned else stored(a, of_a, target)) @ stored(b, of_b, target)
    assert_same_bits(found.numpy(), chained_product(a, b))


@pytest.mark.parametrize("depth", [5, 330])
def test_every_remainder_of_rows_and_columns_in_one_pass_and_in_several(target, depth, monkeypatch):
    monkeypatch.setattr(tiles, "_CORES", 1)
    a, b = normal(0, (14, depth)), normal(1, (depth, 69))
    expected = chained_product(a, b)
    for of_a, of_b in (("rows", "rows"), ("rows", "columns"), ("far", "rows")):
        left, right = stored(a.T, of_a, target).T if of_a == "far" else stored(a, of_a, target), stored(b, of_b, target)
        for m, n in itertools.product(range(1, 15), range(1, 70, 4)):
            assert_same_bits((left[:m] @ right[:, :n]).numpy(), expected[:m, :n])


@settings(max_examples=40)
@given(LENGTHS, LENGTHS | st.sampled_from([8191, 8200]), st.sampled_from(["rows", "columns", "gaps"]))
def test_reductions_keep_their_order(target, rows, length, how):
    values = normal(rows, (min(rows, 100_000 // length), length))
    for name in ("sum", "argmax"):
        expected = getattr(Matrix(values, device="numpy"), name)(1).numpy()
        assert_same_bits(getattr(stored(values, how, target), name)(1).numpy(), expected)


@pytest.mark.slow
def test_whole_runs_have_the_pinned_checksums(target):
    assert [run.train(target)[2] for run in RUNS] == [run.checksum for run in RUNS]


def test_another_width_is_refused(monkeypatch):
    monkeypatch.setenv("TERCET_VECTOR_BITS", "64")
    with pytest.raises(ValueError, match="TERCET_VECTOR_BITS: got '64', expected 128, 256 or 512"):
        CpuDevice()


def product_source():
    (function := tercet.jit(lambda a: a @ a))(Matrix.ones((8, 8), device="cpu"))
    return function.report().sources[0]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_avx512s_own_instructions_assemble_on_any_x86_machine(compiler):
    if not shutil.which(compiler):
        missing(compiler, "it is not on the PATH")
    if not subprocess.check_output([compiler, "-dumpmachine"], text=True).startswith("x86_64"):
        pytest.skip("it builds for another processor")
    sources = [product_source(), *(traced(body).kernel().source("c", "cpu") for body in (operations, pairs))]
    command = [compiler, "-O2", "-march=skylake-avx512", "-w", "-xc", "-", "-o"]
    for source, instruction in zip(sources, ("vfmadd231ps", "vpmovdb", "vcvtph2ps")):
        assembly = subprocess.check_output([*command, "-", "-S"], input=source, text=True)
        assert any(instruction in line and "zmm" in line for line in assembly.splitlines())
        subprocess.run(
            [*command[:-3], "-xassembler", "-", "-c", "-o", "/dev/null"], input=assembly, text=True, check=True
        )


@pytest.mark.parametrize(("compiler", "bits"), [("gcc", ""), ("gcc", "128"), ("clang", "512")])
def test_kernels_that_are_built_in_one_file_give_the_same_bits_also_from_the_cache(
    compiler, bits, monkeypatch, tmp_path
):
    if not shutil.which(compiler):
        missing(compiler, "it is not on the PATH")
    for name, value in {"CC": compiler, "TERCET_VECTOR_BITS": bits, "TERCET_CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)

    def function(a, b):
        half, wide = a.astype("bfloat16"), b.astype("float64")
        return a @ b, wide.T @ wide, half * half, np.sqrt(abs(b)), a.T.sum(0), wide.max(0), a[::2, ::3] + 1, b * b

    def results(device):
        arrays = Matrix(normal(0, (40, 50)), device=device), Matrix(normal(1, (50, 70)), device=device)
        return [x.numpy() for x in tercet.jit(function)(*arrays)]

    expected, built, build = results(open_backend("cpu")), [], Compiler._build
    cold, warm = CpuDevice(), CpuDevice()
    monkeypatch.setattr("tercet.devices.backends.cpu.processor.usable_cores", lambda: 1)
    monkeypatch.setattr(Compiler, "_build", lambda *arguments: built.append(arguments[1]) or build(*arguments))
    for device in (cold, warm):
        for found, wanted in zip(results(device), expected, strict=True):
            assert_same_bits(found, wanted)
        assert sum("tercet_kernel_" in source for source in built) == 2
        assert all("tercet_kernel_" in source or SYMBOL in source for source in built)
