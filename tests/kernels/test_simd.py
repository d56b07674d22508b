"""The explicit vectors of the CPU schedule, against the NumPy evaluator: every operation and stage."""

import platform
import shutil
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import tercet
from tercet.devices.backends.cpu import CpuDevice
from tercet.devices.interop.foreign import view_of
from tercet.devices.runtime.launch import launch
from tercet.kernels.dtypes import BOOL, FLOAT32, INT32, UINT32
from tercet.kernels.ir.graph import bits_of, cast, sqrt, where
from tercet.kernels.ir.trace import Trace
from tercet.kernels.math.functions import maximum, minimum
from tercet.kernels.skeletons.map import CHUNK, Map
from tests.arrays import assert_same_bits_or_both_nan

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
#: Too few lanes for a vector, for a full pipeline and for its tight loop, with each remainder; then several runs.
SIZES = [*range(1, 80, 3), 257, CHUNK + 300]


def operations(trace, x, half, byte, tiny, short, truth):
    a, b, n, small = x.load(), half.load(), byte.load(), tiny.load()
    unsigned, is_less = cast(bits_of(a), UINT32), a < b
    mixed = (unsigned >> cast(n, UINT32)) ^ cast(short.load() << small, UINT32) ^ trace.counter[0] * 40503
    either = where(is_less, truth.load(), (a != b) ^ (n <= small))
    x.store(where(either, -sqrt(abs(a)) / b, cast(mixed, FLOAT32)) + cast(is_less, FLOAT32))
    half.store(where(a == a, a, 0) * cast(small, FLOAT32))
    byte.store_raw(maximum(n, small) - minimum(n, short.load()) + cast(unsigned < mixed, INT32))
    tiny.store_raw(cast(mixed, INT32) >> 16)
    short.store(b * 100)
    truth.store(either == is_less)


def pairs(trace, brain, half, short):
    a, b, n = brain.load(), half.load(), short.load()
    brain.store(a / sqrt(abs(b)))
    half.store(a + cast(n, FLOAT32))
    short.store_raw((n >> 3) + cast(trace.counter[0], INT32))


def old_values(trace, x, state, same_as_state, result):
    """The last stage needs what the first has overwritten, and there are more slow operations than stages."""
    a, scale = x.load(), trace.scalar(FLOAT32)
    state.store(a * 3)
    slow = sqrt(1 / sqrt(abs(a) / 3 + 1) + 2) / 7
    chosen = where(scale < 0.5, slow * scale, slow - scale)
    result.store(chosen * chosen + state.load() - 2 * same_as_state.load())


DTYPES = {
    operations: [FLOAT32, "float16", "uint8", "int8", "int16", BOOL],
    pairs: [BFLOAT16, "float16", "int16"],
    old_values: [FLOAT32] * 4,
}


@cache
def traced(function):
    trace = Trace()
    function(trace, *(trace.stream(np.dtype(dtype)) for dtype in DTYPES[function]))
    return Map(trace)


@pytest.fixture(
    scope="module", params=["gcc", "clang", "gcc -march=x86-64", "gcc -DVECTOR_BYTES=64", "clang -DVECTOR_BYTES=64"]
)
def compiled_by(request):
    if not shutil.which(request.param.split()[0]) or ("x86" in request.param and platform.machine() != "x86_64"):
        pytest.skip(f"{request.param} does not run here")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", request.param)
        return CpuDevice()


def results(device, function, size, scalars):
    """The arrays, with the elements on either side of the ones that the kernel is given."""
    random = np.random.default_rng(size)
    arrays = [
        random.integers(0, 2 if dtype == BOOL else 256, (size + 40) * dtype.itemsize, np.uint8).view(dtype)
        for dtype in map(np.dtype, DTYPES[function])
    ]
    if function is old_values:
        arrays = [random.standard_normal(size + 40, np.float32) for _ in range(3)]
        arrays.insert(2, arrays[1])
    views = [view_of(array[3 : 3 + size], "array")._replace(device=device) for array in arrays]
    launch(traced(function), views, scalars)
    return arrays


@pytest.mark.parametrize(
    ("function", "scalars"), [(operations, ()), (pairs, ()), (old_values, (0.25,)), (old_values, (0.75,))]
)
def test_vectors_give_the_evaluators_bits_at_any_length(compiled_by, function, scalars):
    assert "HAS_VECTORS 1" in traced(function).kernel().source("c", "cpu")
    for size in SIZES:
        expected = results(tercet.get_device("numpy"), function, size, scalars)
        for found, wanted in zip(results(compiled_by, function, size, scalars), expected):
            assert_same_bits_or_both_nan(found, wanted)
