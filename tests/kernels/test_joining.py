"""A joined build that fails is only slow, since each kernel is then built alone, so no other test would notice."""

import shutil
import subprocess

import pytest

from tercet.devices.backends.cpu import CpuDevice
from tercet.devices.backends.cpu.routines import split
from tercet.kernels.codegen.joining import joined
from tests.backends import missing, open_backend
from tests.kernels.catalogue import WORKLOADS


@pytest.fixture(scope="module")
def sources():
    open_backend("cpu")
    device, found = CpuDevice(), set()

    def compile(kernel):
        found.add(split(kernel.source("c", "cpu"))[0])
        return CpuDevice.compile(device, kernel)

    device.compile = compile
    for workload in WORKLOADS.values():
        workload.run(device)
    return sorted(found)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("processor", ["x86-64", "haswell", "haswell -DVECTOR_BYTES=64", "skylake-avx512"])
def test_every_kind_of_kernel_can_share_a_file_with_every_other_and_its_like(sources, compiler, processor):
    if not shutil.which(compiler):
        missing(compiler, "it is not on the PATH")
    if not subprocess.check_output([compiler, "-dumpmachine"], text=True).startswith("x86_64"):
        pytest.skip("it builds for another processor")
    text = joined({f"_{k}": source for k, source in enumerate(2 * sources)})
    command = [compiler, *f"-march={processor}".split(), "-std=gnu11", "-w", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert len(sources) > 100 and done.returncode == 0, done.stderr[:2000]
