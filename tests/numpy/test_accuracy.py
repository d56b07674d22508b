"""The elementary functions against mpmath at 200 bits. These are the bounds that docs/numpy.md states."""

import re

import numpy as np
import pytest

import tercet.numpy as tnp
from tercet import Matrix
from tests.arrays import assert_same_bits_or_both_nan
from tests.backends import need, on
from tests.project.checkout import ROOT

COUNT = 400
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])

#: The bound in ulp, and the function in mpmath's words.
FUNCTIONS = {
    "sin": (3, "sin(x)"),
    "cos": (3, "cos(x)"),
    "tan": (4, "tan(x)"),
    "arcsin": (3, "asin(x)"),
    "arccos": (2, "acos(x)"),
    "arctan": (2, "atan(x)"),
    "arctan2": (2, "atan2(x, y)"),
    "sinh": (3, "sinh(x)"),
    "cosh": (2, "cosh(x)"),
    "tanh": (3, "tanh(x)"),
    "arcsinh": (2, "asinh(x)"),
    "arccosh": (3, "acosh(x)"),
    "arctanh": (2, "atanh(x)"),
    "hypot": (2, "hypot(x, y)"),
    "exp": (1, "exp(x)"),
    "exp2": (1, "2**x"),
    "expm1": (2, "expm1(x)"),
    "log": (1, "log(x)"),
    "log2": (1, "log(x, 2)"),
    "log10": (1, "log10(x)"),
    "log1p": (1, "log1p(x)"),
    "sigmoid": (3, "1 / (1 + exp(-x))"),
    "erf": (2, "erf(x)"),
    "logaddexp": (3, "max(x, y) + log1p(exp(-abs(x - y)))"),
    "lgamma": (8, "loggamma(x).real"),
}
#: Where a result is the difference of two terms, its units are those of the larger of it and this.
SCALES = {"logaddexp": "abs(max(x, y))", "lgamma": "(x < 0) * (4 + abs(loggamma(1 + abs(x))) + abs(log(abs(x))))"}
#: mpmath would take for ever beyond this, where these have long overflowed or settled.
LIMITED = ("sinh", "cosh", "tanh", "exp", "exp2", "expm1", "sigmoid", "erf", "logaddexp")


def arguments(dtype, seed):
    """Every binade, the everyday range, and the neighbourhoods in which formulas cancel."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    anywhere = random.integers(0, 2**info.bits, COUNT, f"u{info.bits // 8}").view(dtype)
    near = np.ldexp(random.uniform(-1, 1, COUNT), random.integers(-info.nmant, 0, COUNT))
    quarter_turns = np.pi / 2 * np.floor(2 ** random.uniform(0, 50, COUNT))
    # The floats that lie closest of all to a multiple of pi / 2.
    hardest = [16367173 * 2.0**72] if dtype == "float32" else [6381956970095103 * 2.0**797]
    parts = [
        *(random.uniform(-reach, reach, COUNT) for reach in (1, 10, 1.05 * np.log(info.max))),
        random.choice([-1, 0, 1, 2], COUNT) + near,
        quarter_turns,
        [*hardest, info.max, info.tiny, info.smallest_subnormal],
    ]
    return np.concatenate([anywhere[np.isfinite(anywhere)], *(np.asarray(part, dtype) for part in parts)])[
        -6 * COUNT + 20 :
    ]


@on("cpu")
@DTYPES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_its_bound(device, name, dtype):
    mp, (bound, formula), info = need("mpmath"), FUNCTIONS[name], np.finfo(dtype)
    operands = [arguments(dtype, 0), np.random.default_rng(1).permutation(arguments(dtype, 1))]
    operands = [np.clip(x, -2000, 2000) for x in operands] if name in LIMITED else operands
    function = getattr(tnp, name)
    results = function(*(Matrix(x, device=device) for x in operands[: function.nin])).tolist()
    exact_value, scale = (eval(f"lambda x, y: {text}", vars(mp)) for text in (formula, SCALES.get(name, "0")))
    errors = []
    with mp.workprec(200):
        for x, y, got in zip(*(map(mp.mpf, values.tolist()) for values in operands), results):
            if name == "lgamma" and x <= 0 and mp.isint(x):
                assert got == np.inf
            elif isinstance(exact := exact_value(x, y), mp.mpc):
                assert np.isnan(got), x
            elif np.isinf(got):
                assert exact * np.sign(got) >= float(info.max), x
            else:
                size = max(abs(exact), scale(x, y), float(info.tiny))
                errors.append((float(abs(got - exact) / mp.ldexp(1, mp.frexp(size)[1] - 1 - info.nmant)), float(x)))
    assert len(errors) > COUNT and all(error <= bound for error, _ in errors), max(errors)


def test_the_manual_states_these_bounds():
    page, stated = (ROOT / "docs" / "numpy.md").read_text(encoding="utf-8"), {}
    for bound, names in re.findall(r"^\| (\d) \| (.*) \|$", page, re.MULTILINE):
        stated |= dict.fromkeys(re.findall(r"`(\w+)`", names), int(bound))
    assert stated.items() >= {name: bound for name, (bound, _) in FUNCTIONS.items()}.items()


@on("cpu", "numpy")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "rint", "remainder", "floor_divide", "nextafter", "sign"])
def test_rounding_has_numpys_very_bits(device, name, dtype):
    edges = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, 1, -1, 3, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        x, y = (arguments("float32" if dtype == "float16" else dtype, seed).astype(dtype) for seed in range(2))
        operands = np.append(x, edges.repeat(12)), np.append(y[::-1], np.tile(edges, 12))
        expected = getattr(np, name)(*operands[: (function := getattr(tnp, name)).nin])
    # Of two equal zeros, NumPy's float16 gives the first and C gives the second.
    expected = np.where(operands[0] == operands[1], operands[1], expected) if name == "nextafter" else expected
    result = function(*(Matrix(operand, device=device) for operand in operands[: function.nin]))
    assert_same_bits_or_both_nan(result.numpy(), expected)


@on("cpu")
@DTYPES
def test_a_huge_argument_changes_nothing_for_its_neighbours(device, dtype):
    """A run of lanes without one takes a shorter way."""
    x = Matrix.uniform(9001, -50, 50, seed=0, dtype=dtype, device=device)
    usual = tnp.sin(x).numpy()
    x[::300] = 1e30
    usual[::300] = tnp.sin(x[:1]).numpy()
    assert_same_bits_or_both_nan(tnp.sin(x, out=x).numpy(), usual)


@on("cpu")
@DTYPES
def test_logsumexp_and_softmax_neither_overflow_nor_hide_a_nan(device, dtype):
    mp, inf = need("mpmath"), np.inf
    rows = (np.random.default_rng(0).normal(size=(3, 300)) * 5 + [[0], [1e4], [-1e4]]).astype(dtype)
    expected = [float(mp.log(mp.fsum(map(mp.exp, row)))) for row in rows.tolist()]
    np.testing.assert_allclose(tnp.logsumexp(Matrix(rows, device=device), 1).numpy(), expected, 2 * np.finfo(dtype).eps)
    odd = Matrix([[-inf, -inf, -inf], [-inf, 0, -inf], [inf, 0, 1], [np.nan, 0, 1], [1, 0, np.nan]], dtype, device)
    np.testing.assert_array_equal(tnp.logsumexp(odd, 1).numpy(), [-inf, 0, inf, np.nan, np.nan])
    np.testing.assert_array_equal(
        tnp.softmax(odd).numpy()[[0, 1, 3, 4]], [[np.nan] * 3, [0, 1, 0], *[[np.nan] * 3] * 2]
    )
    assert tnp.logsumexp(odd[:, :0], 1).tolist() == [-inf] * 5
