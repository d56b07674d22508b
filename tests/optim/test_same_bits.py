"""Every exact device gives the same bits, with any thread count and any C compiler."""

import shutil

import numpy as np
import pytest

import tercet
from tercet.devices.backends.cpu import CpuDevice
from tercet.kernels.skeletons.map import CHUNK
from tercet.optim import Adam, AdamW
from tests.arrays import FLOATS, assert_same_bits, gradients, normal, train
from tests.backends import OPENERS, missing, on, open_backend

CASES = [(dtype, Adam, {"weight_decay": 0.01}) for dtype in FLOATS] + [
    ("float32", AdamW, {"amsgrad": True, "maximize": True, "betas": (0.4, 0.8)})
]


def trajectory(device, dtype, optimizer, options):
    """Elements span so many octaves that weights, gradients and their squares include subnormals."""
    lowest = {"float64": -1070, "float16": -24}.get(dtype, -145)
    scale = 2.0 ** np.random.default_rng(5).integers(lowest, 8, normal(0).shape)
    start, *grads = ((array * scale).astype(dtype) for array in gradients(41, dtype="float64"))
    return train(device, start, grads, optimizer, lr=0.01, **options)


@on(*(name for name in OPENERS if name not in ("cpu", "numpy")))
@pytest.mark.parametrize(("dtype", "optimizer", "options"), CASES)
def test_exact_devices_agree(device, dtype, optimizer, options):
    if not device.info.exact:
        pytest.skip(f"{device} does not claim to be exact")
    assert_same_bits(*(trajectory(d, dtype, optimizer, options) for d in (device, open_backend("cpu"))))


@on("numpy")
@pytest.mark.parametrize(("dtype", "optimizer", "options"), CASES)
def test_the_evaluator_agrees_with_compiled_code(device, dtype, optimizer, options):
    """Adam has no `fma`, so NumPy's plain IEEE arithmetic shows any liberty that a compiler takes."""
    assert_same_bits(*(trajectory(d, dtype, optimizer, options) for d in (device, open_backend("cpu"))))


@on("cpu", "pocl", "pocl-gpu", "cuda")
def test_these_devices_are_exact(device):
    assert device.info.exact


@pytest.fixture
def threads():
    before = tercet.get_num_threads()
    yield tercet.set_num_threads
    tercet.set_num_threads(before)


@on("cpu")
@pytest.mark.parametrize("count", [2, 3, 7])
def test_thread_counts_agree(device, threads, count):
    size = 67 * CHUNK + 5
    start, grads = normal(0, size), gradients(4, size)
    threads(1)
    expected = train(device, start, grads)
    threads(count)
    assert_same_bits(train(device, start, grads), expected)


@on("numpy")
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("compiler", ["gcc", "clang", "gcc -Ofast -ffp-contract=fast"])
def test_compilers_agree(device, compiler, monkeypatch):
    if shutil.which(name := compiler.split()[0]) is None:
        missing(name, "it is not on the PATH")
    monkeypatch.setenv("CC", compiler)
    built = CpuDevice()
    assert built.info.exact
    assert compiler in built.info.description
    for case in CASES if compiler == name else CASES[1:2]:
        assert_same_bits(trajectory(built, *case), trajectory(device, *case))
