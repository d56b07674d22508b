"""`@tercet.kernel`."""

import math

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.kernels.skeletons.reduce import CHUNK
from tests.arrays import SIZE, assert_close, assert_same_bits, normal
from tests.backends import on
from tests.matrix.comparing import DTYPES, assert_equals, assert_is, pair, small


@tercet.kernel
def blend(x, y, share=0.25):
    """Between x and y."""
    return x + share * (y - x)


@tercet.kernel
def butterfly(x, y):
    return x + y, x - y, x > y


@tercet.kernel(reduce="sum")
def squared_distance(x, y, scale):
    return scale * (x - y) ** 2


def test_arguments_broadcast_on_every_device(device):
    x, y = normal(0, (3, 1, 1501)), normal(1, (2, 1))
    found = blend(Matrix(x, device=device), share=0.1, y=Matrix(y, device=device))
    assert_is(found, x + np.float32(0.1) * (y - x))


@on("numpy", "cpu", "pocl-gpu")
def test_several_outputs_may_be_the_inputs(device):
    (a, x), (b, y) = (pair(device, SIZE, seed=seed) for seed in range(2))
    expected = x + y, x - y, x > y
    for found, wanted in zip(butterfly(a, b), expected, strict=True):
        assert_is(found, wanted)
    outs = b, a, Matrix.empty(SIZE, "bool", device)
    for found, out, wanted in zip(butterfly(a, b, out=outs), outs, expected, strict=True):
        assert found is out
        assert_is(found, wanted)


@on("numpy", "cpu")
def test_out_may_overlap_the_inputs(device):
    a, x = pair(device, SIZE)
    blend(a[:-2], a[2:], out=a[1:-1])
    x[1:-1] = x[:-2] + 0.25 * (x[2:] - x[:-2])
    assert_is(a, x)


def test_new_numbers_and_shapes_neither_trace_nor_compile(monkeypatch):
    device, traces, compiled = tercet.get_device("numpy"), [], []
    Matrix.ones(3, device=device)  # The fill kernel is not the one that is counted.
    monkeypatch.setitem(vars(device), "compile", lambda kernel: (compiled.append(kernel), kernel)[1])
    scaled = tercet.kernel(lambda x, factor: (traces.append(x), x * factor)[1])
    for size, factor in [(3, 0.5), (3, 1e-3), (5000, -math.inf)]:
        assert_is(scaled(Matrix.ones(size, device=device), factor), np.full(size, factor, "float32"))
    assert len(traces) == len(compiled) == 1


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        *((lambda x, y: tercet.maximum(x, y), (dtype, dtype), dtype) for dtype in DTYPES),
        (lambda x, y: x * y, ("float16", "float32"), "float32"),
        (lambda x, y: x * y, ("float16", "bfloat16"), "float32"),
        (lambda x, y: x * y, ("bfloat16", 0.5), "bfloat16"),
        (lambda x, y: x * y, ("float32", np.float64(0.5)), "float32"),
        (lambda x, y: x * y, ("float32", "int64"), "float32"),
        (lambda x, y: x * y, ("int8", "uint8"), "int32"),
        (lambda x, y: x * y, ("int8", 2), "int8"),
        (lambda x, y: x * y, ("uint8", 0.5), "float64"),
        (lambda x, y: x * y, ("uint8", np.float32(0.5)), "float32"),
        (lambda x, y: x / y, ("int32", "int32"), "float64"),
        (lambda x, y: x + y, ("bool", "bool"), "int32"),
        (lambda x: x.astype("float32") / 255, ("uint8",), "float32"),
        (lambda x: (x * 3).astype("int8"), ("float32",), "int8"),
        (lambda x: tercet.where(x > 0, 0.1, 0.2), ("float16",), "float16"),
        (lambda x: tercet.where(x > 0, 1, 2), ("float16",), "int32"),
        (lambda x: 1.0, ("float32",), "float32"),
    ],
)
def test_result_dtypes(function, arguments, expected):
    operands = [Matrix.ones(2, item, "numpy") if isinstance(item, str) else item for item in arguments]
    assert tercet.kernel(function)(*operands).dtype == np.dtype(expected)


def test_narrow_values_are_rounded_once_at_the_end():
    assert tercet.kernel(lambda x: x * x / x)(Matrix([1000], "float16", "numpy")).item() == 1000
    assert tercet.kernel(lambda x: (x + x) // 2)(Matrix([200], "uint8", "numpy")).item() == 200


@on("cpu", "pocl")
def test_functions_loops_and_other_kernels_inside_one(device):
    @tercet.kernel
    def mixture(x):
        for _ in range(2):
            x = tercet.tanh(x) + tercet.log(1 + tercet.exp(-abs(x)))
        return tercet.where(x > 0.9, tercet.sqrt(abs(x)), blend(tercet.clip(x, 0, 0.5), tercet.exp(np.float32(1))))

    array = normal(0)
    found, x = mixture(Matrix(array, device=device)).numpy(), array.astype("float64")
    for _ in range(2):
        x = np.tanh(x) + np.log1p(np.exp(-abs(x)))
    assert_close(found, np.where(x > 0.9, np.sqrt(abs(x)), 0.75 * np.clip(x, 0, 0.5) + 0.25 * math.e), atol=5e-7)
    assert_same_bits(found, mixture(Matrix(array, device="numpy")).numpy())


@on("numpy", "cpu", "pocl-gpu")
def test_map_and_reduce(device):
    (a, x), (b, y) = pair(device, (3, CHUNK + 5)), pair(device, CHUNK + 5, seed=1)
    assert_is(squared_distance(a, b, 0.5), (0.5 * (x - y) ** 2).sum())
    assert_is(squared_distance(a, b, scale=2.0, axis=-1, keepdims=True), (2 * (x - y) ** 2).sum(-1, keepdims=True))


@pytest.mark.parametrize("axis", [None, 0, (0, 2), ()])
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
def test_each_reduction_equals_reducing_the_stored_values(dtype, reduce, axis):
    (a, x), (b, y) = pair("numpy", (4, 3, 2), dtype), pair("numpy", (3, 1), dtype, 1)
    found = tercet.kernel(lambda p, q: tercet.minimum(p, q), reduce=reduce)(a, b, axis=axis)
    assert_equals(found, getattr(np.minimum(x, y), reduce)(axis))


def test_the_largest_of_bytes_that_wrap_is_one_of_the_stored_values():
    x = Matrix([100, 130], "uint8", "numpy")
    assert tercet.kernel(lambda a: a + a, reduce="max")(x).item() == (x + x).max().item() == 200


@on("cpu", "pocl", "cuda")
@pytest.mark.parametrize("reduce", [None, "sum"])
def test_the_source_is_in_the_devices_language_and_holds_none_of_the_users_names(device, reduce):
    def secret_function(secret_argument, secret_number):
        secret_local = secret_argument * secret_number
        return secret_local + 1234.5

    secret_function.__name__ = "secret */ #error"
    source = tercet.kernel(secret_function, reduce=reduce).source(Matrix.empty(3, device=device), 2.0)
    assert {"c": "void tercet_kernel", "opencl": "__kernel", "cuda": "__global__"}[device.info.dialect] in source
    assert "secret" not in source


@on("cpu")
def test_the_source_is_what_gets_compiled(device, monkeypatch):
    compiled, compile = [], device.compile
    monkeypatch.setitem(vars(device), "compile", lambda kernel: (compiled.append(kernel), compile(kernel))[1])
    cube, x = tercet.kernel(lambda int: int * int * int), Matrix(small(4), device=device)
    source = cube.source(x)
    assert_is(cube(x), small(4) ** 3)
    assert [kernel.source("c", "cpu") for kernel in compiled] == [source]


def test_it_keeps_the_functions_name_and_text():
    assert (blend.__name__, blend.__doc__, repr(blend)) == ("blend", "Between x and y.", "<kernel 'blend'>")


OUTSIDE = Matrix([1.0], device="numpy")


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x > 0 else 0, r"tercet\.where\(condition, a, b\)"),
        (lambda x: x > 0 and x < 1, "join conditions with &"),
        (lambda x: max(x, 0), r"tercet\.maximum"),
        (lambda x: x > 0 & x, "parentheses"),
        (lambda x: math.exp(x), r"tercet\.exp"),
        (lambda x: int(x), "astype"),
        (lambda x: np.cbrt(x), r"numpy\.cbrt cannot be traced"),
        (lambda x: x[0], "slice the Matrix in the call"),
        (lambda x: sum(x), "one element of each argument"),
        (lambda x: x.sum(), "reduce='sum'"),
        (lambda x: x << 2, "expected integers"),
        (lambda x: x + OUTSIDE, "pass arrays to the kernel as arguments"),
        (lambda x: OUTSIDE * x, "pass arrays to the kernel as arguments"),
        (lambda x: np.ones(2) * x, "pass arrays to the kernel as arguments"),
        (lambda x: OUTSIDE, "pass arrays to the kernel as arguments"),
        (lambda x: None, "returned None, expected a value"),
        (lambda x: tercet.exp(x, out=x), "return the value"),
        (lambda x: tercet.softmax(x), "one element of each argument"),
        (lambda x: x @ x, "one element of each argument"),
        (lambda x: squared_distance(x, x, 1), "call it outside"),
        (lambda x: [x] * 16, "16 arrays in all"),
        (lambda x, out=None: x, "parameter 'out'"),
        (lambda x, *, y=1: x, "parameter 'y'"),
    ],
)
def test_a_tracing_mistake_says_what_to_write(function, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        tercet.kernel(function)(Matrix([1.0], device="numpy"))
    # The failed trace has ended.
    with pytest.raises(TypeError, match="only numbers"):
        tercet.exp(1.0)


def test_a_traced_value_cannot_be_carried_into_another_kernel():
    kept, x = [], Matrix([1.0], device="numpy")
    tercet.kernel(lambda a: (kept.append(a), a)[1])(x)
    with pytest.raises(TypeError, match="another call"):
        tercet.kernel(lambda a: a + kept[0])(x + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: blend(m), TypeError, "kernel 'blend': missing a required argument: 'y'"),
        (lambda m: blend(m, m, axis=0), TypeError, "unexpected keyword argument 'axis'"),
        (lambda m: blend(m, "m"), TypeError, "operand 2 of kernel 'blend': got str"),
        (lambda m: blend(1, 2), TypeError, "only numbers"),
        (lambda m: blend(m, m.T), ValueError, "do not broadcast"),
        (lambda m: blend(m, m, out=m.astype("int32")), TypeError, "cannot hold a float32"),
        (lambda m: blend(m, m, out=()), ValueError, "got 0 array"),
        (lambda m: butterfly(m, m, out=m), ValueError, r"got 1 array\(s\), expected 3"),
        (lambda m: butterfly(m, m, out=(m, m, m > 0)), ValueError, "share memory"),
        (lambda m: blend(m.astype("int8"), 2**31), OverflowError, "does not fit in int32"),
        (lambda m: tercet.kernel("sum"), TypeError, "reduce='sum'"),
        (lambda m: tercet.kernel(reduce="product"), ValueError, "reduce: got 'product'"),
        (lambda m: tercet.kernel(lambda x: (x, x), reduce="sum")(m), TypeError, "expected one value to reduce"),
        (lambda m: tercet.kernel(lambda x: x, reduce="max")(m[:0]), ValueError, "at least one element"),
    ],
)
def test_a_mistake_in_a_call_is_named(call, error, message):
    matrix, array = pair("numpy", (2, 3))
    with pytest.raises(error, match=message):
        call(matrix)
    assert_is(matrix, array)
