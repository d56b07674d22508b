"""Which extra a machine needs, what is said when it has the other, and products with only what the extras bring."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import tercet
from tercet import DeviceError, Matrix
from tercet.kernels.layout import Layout
from tercet.matrix.ops import products
from tests import emulation
from tests.backends import emulated_gpu
from tests.emulation import driver
from tests.kernels.catalogue import same_bits, values

SCRIPT = Path(__file__).parents[2] / "scripts" / "cuda_extra.py"
NO_SUCH_QUERY = 'Field "compute_cap" is not a valid field to query.'
BUILDS_FOR = {12: (50, 60, 61, 70, 75, 90, 120), 13: (75, 90, 120)}


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(
    ("banner", "capabilities", "extra"),
    [
        ("CUDA Version: 13.0", "9.0", "cuda13"),
        ("CUDA UMD Version: 13.3", "7.5\n12.0", "cuda13"),
        ("CUDA Version: 14.0", "10.0", "cuda13"),
        ("CUDA Version: 13.0", "7.0", "cuda12"),
        ("CUDA Version: 13.0", "8.6\n6.1\n8.6", "cuda12"),
        ("CUDA Version: 13.0", "9.0\n[N/A]", "cuda12"),
        ("CUDA Version: 13.0", NO_SUCH_QUERY, "cuda12"),
        ("CUDA Version: 13.0", "", "cuda12"),
        ("CUDA Version: 12.4", "9.0", "cuda12"),
        ("CUDA Version: 11.4", NO_SUCH_QUERY, ""),
        ("CUDA Version: N/A", "9.0", ""),
        ("NVIDIA-SMI has failed because it could not reach the driver.", "", ""),
        (None, None, ""),
    ],
)
def test_the_script_picks_the_extra_that_suits_the_driver_and_every_gpu(tmp_path, banner, capabilities, extra):
    if banner is not None:
        (tool := tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\ncase $1 in\n"
            f"'') echo '| NVIDIA-SMI 580.65  Driver Version: 580.65  {banner} |' ;;\n"
            f"--query-gpu=compute_cap) echo '{capabilities}'; exit {2 * (capabilities == NO_SUCH_QUERY)} ;;\nesac\n"
        )
        tool.chmod(0o755)
    environment = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-S", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, extra, "")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up the emulation's GPU 0 and what is installed, and gives the back end's openers."""
    emulated_gpu()
    from tercet.devices.backends import cuda

    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path))

    def set_up(capability=90, supports=13000, cupy=13, nvrtc=None, builds=None):
        def version(name):
            if name not in (builds or [f"cupy-cuda{cupy}x"]):
                raise metadata.PackageNotFoundError(name)
            return "14.0"

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(driver.GPUS[0], "capability", capability)
        monkeypatch.setattr(driver, "driver_version", supports)
        monkeypatch.setattr(driver, "runtime_version", 1000 * cupy)
        monkeypatch.setattr(emulation.cupy.cuda.nvrtc, "getVersion", lambda: (nvrtc or cupy, 9))
        monkeypatch.setattr(emulation.cupy.cuda.nvrtc, "getSupportedArchs", lambda: BUILDS_FOR[nvrtc or cupy])
        return cuda.devices()

    return set_up


def refusal(opener):
    with pytest.raises(DeviceError) as caught:
        opener()
    message = str(caught.value)
    assert "\n" not in message and len(message) < 450
    return message


SWAP = "run `pip uninstall cupy-cuda13x`, then install Tercet's 'cuda12' extra"


@pytest.mark.parametrize(
    ("setting", "phrases"),
    [
        ({"capability": 70}, ["capability 7.0", "NVRTC 13.9 needs 7.5", SWAP]),
        ({"capability": 61}, ["capability 6.1", SWAP]),
        ({"supports": 12040}, ["supports CUDA 12.4", "needs 13", SWAP]),
        ({"supports": 11080, "cupy": 12}, ["supports CUDA 11.8", "a driver for CUDA 12 or later"]),
        ({"capability": 37, "supports": 12000, "cupy": 12}, ["capability 3.7", "5.0 or more"]),
        ({"supports": 12040, "cupy": 12, "nvrtc": 13}, ["NVRTC 13.9 is too new", "'cuda12'", "before importing"]),
        ({"capability": 70, "cupy": 12, "nvrtc": 13}, ["; install Tercet's 'cuda12'", "before importing"]),
        ({"capability": 70, "builds": ["cupy-cuda12x", "cupy-cuda13x"]}, ["uninstall cupy-cuda12x cupy-cuda13x`"]),
    ],
)
def test_a_gpu_that_the_install_does_not_suit_is_listed_and_says_what_to_do(machine, setting, phrases):
    message = refusal(machine(**setting)[0])
    assert [phrase for phrase in phrases if phrase not in message] == []
    assert "'cuda13'" not in message


@pytest.mark.parametrize("capability", [70, 90])
def test_old_and_new_gpus_work_with_cuda_12_under_a_driver_for_13(machine, capability):
    assert machine(capability, cupy=12)[0]().info.exact


def test_without_a_driver_no_gpu_is_listed(machine):
    with pytest.raises(DeviceError, match="finds no GPU"):
        machine(supports=0)


@pytest.mark.parametrize(("capability", "extra"), [(90, "cuda13"), (70, "cuda12")])
def test_a_missing_nvrtc_names_the_extra_that_suits_the_gpu(machine, monkeypatch, capability, extra):
    def fail():
        raise RuntimeError("no libnvrtc.so" + "\n  in this folder" * 100)

    opener = machine(capability)[0]
    monkeypatch.setattr(emulation.cupy.cuda.nvrtc, "getVersion", fail)
    message = refusal(opener)
    assert "no libnvrtc.so" in message and f"'{extra}' extra" in message


@pytest.mark.parametrize("builds", [["cupy-cuda13x"], ["cupy-cuda12x", "cupy-cuda13x"]])
def test_any_other_failure_is_short_and_blames_the_install_only_if_it_has_two_builds(machine, monkeypatch, builds):
    def fail(source):
        raise emulation.compiler.CompileError("the built-ins are missing")

    monkeypatch.setattr(emulation.compiler, "build_kernel", fail)
    message = refusal(machine(builds=builds)[0])
    assert "the built-ins are missing" in message and "NVRTC 13.9" in message
    assert ("pip uninstall" in message) == (len(builds) == 2)


@pytest.fixture
def lacking(monkeypatch):
    """Gives a fresh device on a machine that lacks some things. Every product there counts as large."""
    emulated_gpu()
    from tercet.devices.backends.cuda import CudaDevice

    def open_without(*things):
        monkeypatch.setattr(driver, "absent", frozenset(things))
        return CudaDevice(0)

    monkeypatch.setattr(products, "_VENDOR_PRODUCTS", 1)
    return open_without


def whole_numbers(shape, dtype, seed):
    """Their products are exact in any order of summing."""
    return np.rint(values(shape, "float32", seed)).astype(dtype)


@pytest.mark.parametrize(
    ("absent", "dtype", "left", "right"),
    [
        ("cublas", "float32", (37, 50), (50, 21)),
        ("cublas", "float32", (3, 37, 50), (3, 50, 21)),
        ("bfloat16", "bfloat16", (37, 50), (50, 21)),
        ("headers", "float32", (1, 50), (50, 1)),
    ],
)
def test_the_generated_kernel_serves_where_cupy_cannot_multiply(lacking, absent, dtype, left, right):
    gpu, a, b = lacking(absent), whole_numbers(left, dtype, 1), whole_numbers(right, dtype, 2)
    x, y = Matrix(a, device=gpu), Matrix(b, device=gpu)
    # A recording runs later, so the choice must have been made by the time that it is complete.
    recorded = tercet.jit(lambda: x @ y)()
    expected = (a.astype("float32") @ b.astype("float32")).astype(dtype)
    assert np.array_equal(recorded.numpy(), expected) and np.array_equal((x @ y).numpy(), expected)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_cublas_is_still_used_for_what_it_can_do(lacking, batch):
    gpu = lacking("headers", "bfloat16")
    a, b = values((*batch, 37, 50), "float32", 1), values((*batch, 50, 21), "float32", 2)
    Matrix(a, "bfloat16", gpu) @ Matrix(b, "bfloat16", gpu)
    result = Matrix.empty((*batch, 37, 21), "float32", gpu)
    gpu.gemm(*(x._view[1:3] for x in (result, Matrix(a, device=gpu), Matrix(b, device=gpu))))()
    assert same_bits([result.numpy()], [a @ b])


def test_sizes_past_32_bits_do_not_go_to_cublas():
    gpu = emulated_gpu()
    buffer, dtype = gpu.allocate(8), np.dtype("float16")

    def command(k):
        return gpu.gemm(*((buffer, Layout.dense(dtype, shape)) for shape in [(2, 2), (2, k), (k, 2)]))

    assert command(2**31 - 1) is not None
    assert command(2**31) is None
