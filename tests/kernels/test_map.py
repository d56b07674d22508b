"""The map skeleton on both schedules: strides, many jobs, indices, tables and block maxima."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet import Matrix
from tercet.devices.interop.foreign import view_of
from tercet.devices.runtime.launch import program
from tercet.devices.runtime.memory import copy, download, fill, from_host
from tercet.kernels.dtypes import INT32, INT64
from tercet.kernels.ir.trace import BLOCK, Trace
from tercet.kernels.skeletons.map import CHUNK, Map, Operands
from tests.arrays import assert_same_bits, window
from tests.backends import on
from tests.kernels.strategies import embeddings, shapes


def check_copy(device, target_base, target_view, source_base, source_view, dtype=np.int32):
    source = np.arange(1, 1 + np.prod(source_base, dtype=int)).astype(dtype).reshape(source_base)
    expected = np.full(target_base, -1).astype(dtype)
    target = Matrix(expected, device=device)
    views = window(target, target_view), window(Matrix(source, device=device), source_view)
    copy(*(view_of(view, "view") for view in views))
    target_view(expected)[...] = source_view(source)
    assert_same_bits(target.numpy(), expected)


@settings(max_examples=40)
@given(st.data())
def test_strided_copies_match_numpy(device, data):
    shape = data.draw(shapes(7, 1))
    check_copy(device, *data.draw(embeddings(shape)), *data.draw(embeddings(shape)))


@pytest.mark.parametrize("shape", [(3, CHUNK + 5), (CHUNK + 5, 3), (37, BLOCK - 1), (2, 17, BLOCK), (5, 7, 11, 13)])
def test_strided_rows_cross_blocks_and_chunks(device, shape):
    padded = (*shape[:-1], shape[-1] + 1)
    check_copy(device, padded, lambda a: a[..., 1:], shape[::-1], lambda a: a[::-1].T)


@on("cpu", "numpy", "pocl-gpu")
@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_dense_copies_at_every_alignment(device, dtype):
    for first in range(4):
        for second in range(4):
            views = [lambda a, start=start: a[start : start + 1030] for start in (first, second)]
            check_copy(device, (1040,), views[0], (1040,), views[1], dtype)


@on("cpu", "numpy", "pocl-gpu")
def test_fill_touches_its_view_only(device):
    expected = np.arange(90 * 70, dtype=np.int32).reshape(90, 70)
    base = Matrix(expected, device=device)
    fill(view_of(window(base, lambda a: a[1::2, ::-3].T), "view"), 0xFFFFFFF9)
    expected[1::2, ::-3] = -7
    assert_same_bits(base.numpy(), expected)


@cache
def every_feature():
    trace = Trace()
    x, index, shifted, below_peak = (trace.stream(dtype) for dtype in (INT32, INT64, INT32, INT32))
    table, peaks = trace.table(INT32), trace.table(INT32)
    index.store(trace.index + trace.setting() + trace.scalar(INT64))
    shifted.store(table.load(trace.index - 1, mask=trace.index > 0))
    peak = trace.block_max(x.load())
    peaks.store(peak)
    below_peak.store(peak - x.load())
    trace.skip = trace.scalar(INT32) != 0
    return Map(trace)


@pytest.mark.parametrize("skip", [False, True])
def test_indices_settings_tables_and_block_maxima_over_many_jobs(device, skip):
    definition, random = every_feature(), np.random.default_rng(0)
    sizes = [1, BLOCK + 1, 0, CHUNK, 3, 9 * CHUNK + BLOCK + 2, BLOCK - 1]
    inputs = [random.integers(0, 2**31, size, np.int32) for size in sizes]
    jobs = []
    for x in inputs:
        blank = np.full(x.size, -1, np.int32)
        arrays = x, blank.astype(np.int64), blank, blank, x, np.full(-(-x.size // BLOCK) + 1, -1, np.int32)
        jobs.append([from_host(device, array) for array in arrays])
    operands = [Operands([view.layout for view in job[:4]], (-1000 * n,)) for n, job in enumerate(jobs)]
    ((kernel, launch, members),) = definition.plan(operands)
    buffers = [view.buffer for member in members for view in jobs[member]]
    device.bind(program(device, kernel), launch, buffers, definition.pack([2**40, skip]))()

    for n, (x, job) in enumerate(zip(inputs, jobs)):
        index, shifted, below_peak, _, peaks = map(download, job[1:])
        if skip:
            assert (np.concatenate([index, shifted, below_peak, peaks]) == -1).all()
            continue
        expected = [x[start : start + BLOCK].max() for start in range(0, x.size, BLOCK)]
        assert peaks.tolist() == [*expected, -1]
        assert below_peak.tolist() == (np.repeat(expected, BLOCK)[: x.size] - x).tolist()
        assert index.tolist() == [i - 1000 * n + 2**40 for i in range(x.size)]
        assert shifted.tolist() == [0, *x.tolist()][:-1]


@on("cpu", "numpy", "pocl-gpu")
def test_the_index_is_logical_whatever_the_strides(device):
    trace = Trace()
    trace.stream(INT32).store(trace.index)
    definition, base = Map(trace), Matrix(np.zeros((70, 90), np.int32), device=device)
    view = view_of(window(base, lambda a: a.T), "view")
    ((kernel, launch, _),) = definition.plan([Operands([view.layout])])
    device.bind(program(device, kernel), launch, [view.buffer], b"")()
    assert_same_bits(base.numpy().T, np.arange(70 * 90, dtype=np.int32).reshape(90, 70))
