"""What the tracer refuses, which types it gives, and what it prints."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

from tercet.kernels.codegen.dialects import DIALECTS, literal
from tercet.kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tercet.kernels.ir.graph import MAX_NODES, TraceError, sqrt, tracing, where
from tercet.kernels.ir.trace import Packer, Trace
from tercet.kernels.kernel import MAX_ARRAYS
from tercet.kernels.skeletons.map import Map
from tercet.kernels.update.fused import Update, coefficient_row, update_map
from tercet.kernels.update.rules import AdamRule
from tercet.optim import Adam

TARGETS = [("c", "cpu"), ("cuda", "gpu"), ("opencl", "cpu"), ("opencl", "gpu")]


def value(dtype=FLOAT32):
    return Trace().stream(dtype).load()


def traced(function, dtype=FLOAT32):
    trace = Trace()
    trace.stream(dtype).store(function(trace.stream(dtype).load()))
    return Map(trace).kernel()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: 1 if x > 0 else 0, "where"),
        (lambda x: x and x, "where"),
        (lambda x: not x, "where"),
        (lambda x: 0 < x < 1, "where"),
        (lambda x: max(x, 0), "maximum"),
        (lambda x: math.exp(x), "math module"),
        (lambda x: range(x), "fixed counts"),
        (lambda x: x[0], "one element"),
        (lambda x: np.cbrt(x), r"numpy\.cbrt"),
        (lambda x: np.cumsum(x), r"numpy\.cumsum"),
        (lambda x: x + np.ones(3), "pass arrays"),
        (lambda x: x + "1", "str"),
        (lambda x: x > 0 & x, "parentheses"),
        (lambda x: x << 2, "integers"),
        (lambda x: x.astype("int32") + 2**31, "does not fit"),
    ],
)
def test_untraceable_code_is_refused_with_advice(function, advice):
    with pytest.raises(TraceError, match=advice):
        function(value())


def test_an_array_method_is_refused():
    with pytest.raises(AttributeError, match=r"'sum'.*one element"):
        value().sum()


def test_limits_on_arrays_and_operations():
    trace = Trace()
    for _ in range(MAX_ARRAYS):
        trace.stream(FLOAT32)
    with pytest.raises(TraceError, match=f"{MAX_ARRAYS} arrays"):
        trace.stream(FLOAT32)
    with pytest.raises(TraceError, match="split it"):
        traced(lambda x: sum([x] * (MAX_NODES + 1)))


def test_a_long_chain_does_not_exhaust_the_stack_and_a_shared_node_prints_once():
    def squarings(x):
        for _ in range(3000):
            x = x * x
        return x

    assert len(re.findall(r"= (t\d+) \* \1;", traced(squarings).source("c", "cpu"))) == 3000


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda: value() * 0.1, FLOAT32),
        (lambda: np.float64(0.1) * value(), FLOAT32),
        (lambda: value() + value(FLOAT64), FLOAT64),
        (lambda: value(np.dtype("float16")) + 1, FLOAT32),
        (lambda: value(np.dtype("int8")) + 1, INT32),
        (lambda: value(INT32) + value(INT64), INT64),
        (lambda: value(INT32) / 2, FLOAT32),
        (lambda: sqrt(value(INT32)), FLOAT32),
        (lambda: np.float32(1) < value(), BOOL),
        (lambda: (value() > 0) + (value() > 0), INT32),
        (lambda: where(value() > 0, 0.1, 0.2), FLOAT32),
    ],
)
def test_result_types(function, dtype):
    assert function().dtype == dtype


def test_bare_numbers_take_the_default_float():
    with tracing(FLOAT64):
        assert where(value() > 0, 0.1, 0.2).dtype == FLOAT64
    assert where(value() > 0, 0.1, 0.2).dtype == FLOAT32


@pytest.mark.parametrize(
    ("number", "c", "opencl"),
    [
        (np.float32(1), "1.0f", "1.0f"),
        (np.float32(0.1), "0.10000000149011612f", "0.10000000149011612f"),
        (np.float32(-0.0), "(-0.0f)", "(-0.0f)"),
        (np.float64(0.1), "0.1", "0.1"),
        (np.float32(np.inf), "as_f32(2139095040u)", "as_f32(2139095040u)"),
        (np.uint32(7), "7u", "7u"),
        (np.int64(7), "7LL", "7L"),
        (np.int32(-(2**31)), "(-2147483647 - 1)", "(-2147483647 - 1)"),
    ],
)
def test_literals_carry_their_type(number, c, opencl):
    assert [literal(number, DIALECTS[name]) for name in ("c", "cuda", "opencl")] == [c, c, opencl]


def adam(dtype, master=None):
    signature, _ = coefficient_row(AdamRule, Adam([np.zeros(1, np.float32)], amsgrad=True).groups[0], 1)
    dtype = np.dtype(dtype)
    state = FLOAT64 if dtype == FLOAT64 else FLOAT32
    return update_map(Update(AdamRule, signature, dtype, dtype, state, master)).kernel()


def double_precision_in(source):
    """Types and unsuffixed literals, outside comments and what only a float64 kernel compiles."""
    code = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    if "#define FLOAT64 0" in code:
        code = re.sub(r"#if FLOAT64\n.*?#endif", "", code, flags=re.DOTALL)
    literals = re.findall(r"(?<![\w.])(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])", code)
    return re.findall(r"\bdouble\b|f64|fp64|\bhalf\b|fp16", code) + literals


@pytest.mark.parametrize(("dialect", "schedule"), TARGETS)
def test_only_float64_kernels_hold_doubles(dialect, schedule):
    mixed = traced(lambda x: np.float64(0.1) * sqrt(x) + where(x > 1e-5, 1e30, math.pi))
    for kernel in (mixed, adam("float32"), adam("float16", "master"), adam(ml_dtypes.bfloat16, "residual")):
        assert not kernel.needs_float64
        assert double_precision_in(kernel.source(dialect, schedule)) == []
    assert {"double", "0.5"} <= set(double_precision_in(adam("float64").source(dialect, schedule)))


@pytest.mark.parametrize(("dialect", "schedule"), TARGETS)
def test_equal_traces_print_equal_source(dialect, schedule):
    """The disk cache depends on it."""
    first, second = (traced(lambda x: where(x > 0, sqrt(x), x * x + 1)) for _ in range(2))
    assert first.source(dialect, schedule) == second.source(dialect, schedule)


def test_a_scalar_too_large_for_float32_is_packed_as_infinity():
    words = Packer([FLOAT32, FLOAT32, FLOAT32])([1e39, -1e39, 0.5])
    assert np.frombuffer(words, np.float32)[::2].tolist() == [math.inf, -math.inf, 0.5]
