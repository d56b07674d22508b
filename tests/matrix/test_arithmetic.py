"""Elementwise operations: NumPy's dtypes and values, `out=`, and the special values of the functions."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
from tercet import Matrix
from tests.arrays import BFLOAT16
from tests.backends import on, open_backend
from tests.matrix.comparing import NUMPY_DTYPES, assert_equals, assert_is, pair, small, ulps
from tests.matrix.strategies import shapes, some_view

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "or_", "xor"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
NUMBERS = [True, 3, -2, 0.1, np.float32(0.1), np.float64(0.1), np.int64(3), np.int8(-2), np.True_, np.array(2.5)]


def edges(dtype):
    """Nine values, so that a column and a row of them meet in every pair."""
    if np.dtype(dtype).kind == "f":
        limits = np.finfo(dtype)
        return np.array([0, -0.0, 1, -2.5, 0.1, limits.max, limits.smallest_subnormal, -np.inf, np.nan], dtype)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([0, 1, -1, 2, 7, -7, 100, low, high]).astype(dtype)


def lifted(x):
    return Matrix(x, device="numpy") if isinstance(x, np.ndarray) and x.ndim else x


def assert_does_as_numpy(theirs, *operands, ours=None):
    """It raises what NumPy raises, or gives what NumPy gives, but for the differences that the manual lists."""
    matrices = [lifted(x) for x in operands]
    try:
        with np.errstate(all="ignore"):
            expected = theirs(*(x.copy() if isinstance(x, np.ndarray) else x for x in operands))
            if expected.dtype == "int16":
                expected = theirs(*(np.asarray(x, "int32") for x in operands))
    except (TypeError, OverflowError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else (OverflowError, TypeError)):
            (ours or theirs)(*matrices)
        return
    assert_is((ours or theirs)(*matrices), expected)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_every_pair_of_dtypes(name):
    for first, second in itertools.product(NUMPY_DTYPES, repeat=2):
        assert_does_as_numpy(getattr(operator, name), edges(first)[:, None], edges(second))


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_numbers_on_either_side(name):
    for dtype, number in itertools.product(NUMPY_DTYPES, NUMBERS):
        assert_does_as_numpy(getattr(operator, name), edges(dtype), number)
        assert_does_as_numpy(getattr(operator, name), number, edges(dtype))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_in_place_forms_keep_the_dtype_or_refuse(name):
    for dtype, other in itertools.product(NUMPY_DTYPES, [*(edges(d)[::-1] for d in NUMPY_DTYPES), 3, 0.1]):
        assert_does_as_numpy(getattr(operator, f"i{name.rstrip('_')}"), edges(dtype), other)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_one_operand_and_three(dtype):
    x = edges(dtype)
    for function in (operator.neg, operator.abs, operator.invert):
        assert_does_as_numpy(function, x)
    assert_does_as_numpy(np.sqrt, x, ours=tercet.sqrt)
    for other in (1, 0.5, edges("int32"), edges("float32")):
        assert_does_as_numpy(np.where, edges("float32")[:, None], x, other, ours=tercet.where)
    for low, high in [(1, 5), (0.5, 2), (5, 1), (None, 5), (1, None), (np.full(9, 1, "float32"), math.nan)]:
        assert_does_as_numpy(np.clip, x, low, high, ours=tercet.clip)
    assert all(f(lifted(x)).dtype == np.sqrt(x[:0]).dtype for f in (tercet.exp, tercet.log, tercet.tanh))


def test_an_integer_need_not_fit_to_be_compared():
    assert_does_as_numpy(operator.lt, edges("uint8"), -1)
    assert_does_as_numpy(operator.eq, edges("int8"), 256 + 7)
    assert_does_as_numpy(operator.gt, edges("int64"), 2**63 - 2)


@pytest.mark.parametrize(
    ("other", "dtype"),
    [(1.5, BFLOAT16), ("int8", BFLOAT16), ("bfloat16", BFLOAT16), ("float16", "float32"), ("int32", "float64")],
)
def test_bfloat16_ranks_as_float16_does(other, dtype):
    other = Matrix.ones(2, other, "numpy") if isinstance(other, str) else other
    assert (Matrix.ones(2, "bfloat16", "numpy") * other).dtype == dtype


@on("numpy", "cpu")
@settings(max_examples=150)
@given(shapes, st.data())
def test_a_chain_of_views_and_operations(device, shape, data):
    # The numpy device compiles nothing, so it can afford every dtype and operation.
    is_free = device.info.name == "numpy"
    dtypes = st.sampled_from([d for d in NUMPY_DTYPES if d not in ("uint8", "bool")] if is_free else ["float32"])
    names = st.sampled_from(["add", "sub", "mul", "truediv"] if is_free else ["sub"])
    base, model = pair(device, shape, data.draw(dtypes))
    matrix, array = base, model
    for seed in range(3):
        matrix, array = some_view(data, matrix, array)
        rank = data.draw(st.integers(0, array.ndim))
        lengths = [data.draw(st.sampled_from([n, 1])) for n in array.shape[rank:]]
        other, other_array = (x.T for x in pair(device, lengths[::-1], data.draw(dtypes), seed))
        name = data.draw(names)
        with np.errstate(all="ignore"):
            result = np.array(getattr(operator, name)(array, other_array), order="C")
            if array.flags.writeable and result.dtype == array.dtype and data.draw(st.booleans()):
                assert getattr(operator, f"i{name}")(matrix, other) is matrix
                array[...] = result
            else:
                matrix, array = getattr(operator, name)(matrix, other), result
        assert_is(matrix, array)
    assert_is(base, model)


@on("numpy", "cpu")
def test_out_is_filled_and_returned(device):
    (a, x), (out, model) = pair(device, 4), pair(device, (3, 8), "float64")
    view = out[:, ::2]
    assert tercet.multiply(a, 0.1, out=view) is view
    np.multiply(x, 0.1, out=model[:, ::2])
    assert_is(out, model)


@on("numpy", "cpu")
def test_numpy_arrays_are_operands_and_outputs_where_memory_is_shared(device):
    a, x = pair(device, 4)
    assert_is(x - a * 2, -x + 0)
    assert (x - a).device is device
    total = before = x.copy()
    total -= a
    assert total is before and not total.any()
    single = np.zeros((), "float32")
    assert a.sum(out=single) is single and single == x.sum()


def test_other_ufuncs_are_left_to_numpy():
    a, x = pair("numpy", 4)
    assert np.sin(a).tolist() == np.sin(x).tolist()
    assert np.add(x, 1, out=np.zeros(4), where=a > 0).tolist() == np.where(x > 0, x + 1, 0).tolist()
    np.divmod(x, 2, out=(None, a))
    assert_is(a, x % 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m + m.T, ValueError, r"add: got shapes \(2, 3\) and \(3, 2\), which do not broadcast"),
        (lambda m: m + 2**31, OverflowError, "got 2147483648, which does not fit in int32"),
        (lambda m: operator.add(m, ["1", "2", "3"]), TypeError, "operand 2 of add"),
        (lambda m: m + 1j, TypeError, "unsupported operand"),
        (lambda m: m + np.ones(3, "complex64"), TypeError, "operand 2 of add: got complex64"),
        (lambda m: m + np.ma.masked_array(1), TypeError, "masked"),
        (lambda m: m**-1, ValueError, "exponent -1 for integers"),
        (lambda m: m * 0.5 << 2, TypeError, "left_shift: got float64"),
        (lambda m: (m > 0) - (m > 1), TypeError, "only bool operands"),
        (lambda m: tercet.exp(1.0), TypeError, "only numbers"),
        (lambda m: tercet.add(1, 2, out=m), TypeError, "only numbers"),
        (lambda m: tercet.add(m, 1, out=3), TypeError, "the output of add: got int"),
        (lambda m: tercet.add(m, 1, out=m[0]), ValueError, r"got shape \(3,\), expected \(2, 3\)"),
        (lambda m: tercet.add(m, 1, out=m[0].broadcast_to((2, 3))), ValueError, "read-only"),
        (lambda m: operator.itruediv(m, 2), TypeError, "int32, which cannot hold a float64 result"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, error, message):
    matrix, array = pair("numpy", (2, 3), "int32")
    with pytest.raises(error, match=message):
        call(matrix)
    assert_is(matrix, array)


@on("numpy", "pocl", "cuda")
@pytest.mark.parametrize(
    "call",
    [
        operator.add,
        operator.iadd,
        operator.eq,
        operator.matmul,
        operator.getitem,
        lambda a, b: operator.setitem(a, ..., b),
        lambda a, b: tercet.where(a, 1, b),
        lambda a, b: tercet.add(a, 1, out=b),
        lambda a, b: tercet.concatenate([a, b]),
        lambda a, b: tercet.kernel(lambda x, y: x + y)(a, b),
    ],
)
def test_operands_on_two_devices_are_refused_with_both_names(device, call):
    here, there = (Matrix([0, 1], device=place) for place in (open_backend("cpu"), device))
    for operands in ((here, there), (there, here)):
        with pytest.raises(ValueError, match="never moves implicitly") as caught:
            call(*operands)
        assert "device cpu" in str(caught.value) and f"device {device}" in str(caught.value)


@on("numpy", "cpu")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
class TestFunctions:
    def test_special_values(self, device, dtype):
        def check(function, *cases):
            given, expected = (np.array(column, dtype) for column in zip(*cases))
            assert_is(function(Matrix(given, device=device)), expected)

        inf, nan, tiny, huge = math.inf, math.nan, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
        check(tercet.exp, (0, 1), (-0.0, 1), (tiny, 1), (inf, inf), (-inf, 0), (huge, inf), (-huge, 0), (nan, nan))
        check(tercet.log, (1, 0), (0, -inf), (-0.0, -inf), (inf, inf), (-tiny, nan), (-inf, nan), (nan, nan))
        check(tercet.tanh, (0, 0), (-0.0, -0.0), (tiny, tiny), (inf, 1), (-huge, -1), (30, 1), (nan, nan))

    def test_the_ends_of_the_range(self, device, dtype):
        if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
            pytest.skip("NumPy has no wider float here")
        low, high = np.log([np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max], dtype=np.longdouble)
        x = np.concatenate([np.linspace(low, low + 40, 2000), np.linspace(high - 2, high - 1e-4, 2000)]).astype(dtype)
        y = tercet.exp(Matrix(x, device=device))
        assert (ulps(y.numpy(), np.exp(x.astype(np.longdouble))) <= 1).all()
        assert (ulps(tercet.log(y).numpy(), np.log(y.numpy().astype(np.longdouble))) <= 1).all()

    def test_power_has_cs_special_cases(self, device, dtype):
        sizes = np.array([0, 0.25, 1, 4, math.inf], dtype)
        exponents = np.array([0, 0.5, 1, 1.5, 2, 3, 2**23 + 1, 2**30, np.finfo(dtype).max, math.inf], dtype)
        x, y = (np.concatenate([v, -v, [math.nan]], dtype=dtype) for v in (sizes, exponents))
        x, y = (v.copy() for v in np.broadcast_arrays(x[:, None], y))
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.longdouble), y).astype(dtype)
        assert_is(Matrix(x, device=device) ** Matrix(y, device=device), expected)

    def test_a_representable_power_is_exact(self, device, dtype):
        limits = np.finfo(dtype)
        cases = [(b, e, b**e) for b in range(-300, 300) for e in range(54) if abs(b**e) <= 2 ** (limits.nmant + 1)]
        cases += [(b * b, 1.5, b**3) for b in range(256)] + [(b**4, 0.25, b) for b in range(64)]
        cases += [(2, e, 2.0**e) for e in range(limits.minexp - limits.nmant, limits.maxexp)]
        x, y, expected = (np.array(column, dtype) for column in zip(*cases))
        assert_is(Matrix(x, device=device) ** Matrix(y, device=device), expected)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 2.0, 0.5, -1.0, np.float32(2), np.int64(2)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64"])
def test_a_number_as_the_exponent(dtype, exponent):
    assert_does_as_numpy(operator.pow, np.array([0, 1, 4, 16, 64], dtype), exponent)


def test_integer_powers_wrap_and_negative_ones_truncate():
    bases, exponents = small(40, "int32", reach=99), abs(small(40, "int32", 1, reach=99))
    assert_does_as_numpy(operator.pow, bases, exponents)
    assert_equals(lifted(np.array([2, 1, -1, -1])) ** lifted(np.array([-1, -5, -3, -2])), [0, 1, -1, 1])


def test_minimum_and_maximum_order_zeros_and_keep_nan():
    a, b = lifted(np.array([0.0, -0.0, math.nan, 1])), lifted(np.array([-0.0, 0.0, 1, math.nan]))
    assert_is(tercet.minimum(a, b), [-0.0, -0.0, math.nan, math.nan])
    assert_is(tercet.maximum(a, b), [0.0, 0.0, math.nan, math.nan])
