"""The one launch path: what it caches, and what it must not keep or confuse."""

import gc
import weakref

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.devices.backends.evaluator import NumpyDevice
from tercet.devices.runtime.launch import launch, prepare
from tercet.kernels.dtypes import FLOAT32
from tercet.kernels.ir.trace import Trace
from tercet.kernels.layout import Layout
from tercet.kernels.skeletons.map import Map
from tests.arrays import assert_same_bits
from tests.backends import on


def adding():
    trace = Trace()
    x = trace.stream(FLOAT32)
    x.store(x.load() + trace.scalar(FLOAT32))
    return Map(trace)


ADD = adding()


def test_fills_and_copies_are_planned_and_bound_once():
    device, calls = NumpyDevice(), []
    device.bind = lambda *arguments: calls.append("bind") or NumpyDevice.bind(device, *arguments)
    a, b = (Matrix(np.ones((3, 5), np.float32), device=device) for _ in range(2))
    for turn in range(3):
        calls.clear()
        a[1:] = 2
        b[...] = a
        assert calls == ["bind"] * (0 if turn else 2)
    assert b.sum().item() == 25


@on("cpu", "numpy", "pocl", "cuda")
def test_a_kept_command_serves_only_its_own_addresses_layout_and_scalars(device):
    expected = np.zeros((4, 6), np.float32)
    matrix = Matrix(expected, device=device)
    for index, number in [(0, 1.0), (0, 2.0), (1, 2.0), (np.s_[:, 0], 2.0), (np.s_[:2], 2.0)] * 2:
        launch(ADD, [matrix[index]._view], [number])
        expected[index] += number
    assert_same_bits(matrix.numpy(), expected)


@on("cpu", "numpy")
def test_a_launch_that_has_run_before_is_still_recorded_and_not_run(device):
    matrix = Matrix.zeros(3, device=device)
    launch(ADD, [matrix._view], [1.0])
    replay = tercet.jit(lambda: launch(ADD, [matrix._view], [1.0]))
    for _ in range(4):
        replay()
    assert matrix.tolist() == [5] * 3 and replay.report().operations == 1


def test_the_cache_keeps_alive_neither_memory_nor_the_device_nor_the_definition():
    device, definition, memory = NumpyDevice(), adding(), np.zeros(3, np.float32)
    view = Matrix(memory, device=device)._view
    view = view._replace(buffer=view.buffer._replace(handle=memory, address=memory.ctypes.data))
    for each in (ADD, definition):
        launch(each, [view], [1.0])
    assert memory.tolist() == [2] * 3
    references = [weakref.ref(item) for item in (memory, definition, device.info)]
    del memory, view, definition, each, device
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("tercet.devices.runtime.launch._MOST_PLANS", 5)
    device = NumpyDevice()
    for size in range(20):
        assert (prepare(ADD, device, (Layout.dense(FLOAT32, (size,)),)) is None) == (size == 0)
        assert len(ADD.plans[device.info]) <= 5


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_fills_with_numbers_that_python_calls_equal_keep_their_own_bits(dtype):
    matrix = Matrix.empty(2, dtype, "numpy")
    for number in (0.0, -0.0, 0, False, 1, True, 1.0, -0.0):
        matrix[...] = number
        assert_same_bits(matrix.numpy(), np.full(2, number, dtype))
