"""The suite's own references and comparisons, against exact arithmetic and known answers."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tercet
from tercet.conformance.chains import fma
from tercet.conformance.floats import rounded
from tercet.conformance.sampling import threefry
from tercet.conformance.trial import Bound, Failure, Trial


def judge(got, expected, dtype="float32", bound=1, strict=True):
    trial = Trial(tercet.get_device("numpy"), "test", strict=strict, float64=True)
    with np.errstate(all="ignore"):
        trial.close("x", np.array([got], dtype), np.array([expected]), dtype, Bound(bound, bound))
    return trial.worst


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (np.nan, 1),
        (1, np.nan),
        (np.inf, np.nan),
        (np.inf, 3e38),
        (3e38, np.inf),
        (-np.inf, np.inf),
        (0.0, -0.0),
        (1 + 2.0**-22, 1),
        (0, 2.0**-140),
    ],
)
def test_a_comparison_fails(got, expected):
    with pytest.raises(Failure):
        judge(got, expected)


def test_a_comparison_measures_in_units_in_the_last_place():
    assert judge(np.nan, np.nan) == judge(np.inf, np.inf) == judge(-np.inf, -1e39) == 0
    assert judge(1 + 2.0**-23, 1) == 1
    assert judge(3, 3 + 2.0**-24) == 0.25
    assert judge(2.0**-149, 0) == 1
    assert judge(0, 2.0**-140, strict=False) == 0


def test_a_16_bit_result_must_be_rounded_almost_correctly():
    assert judge(1, 1 + 2.0**-11, "float16") == 0.5
    with pytest.raises(Failure):
        judge(1, 1 + 2.0**-11 * 1.01, "float16", bound=3)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_rounding_agrees_with_the_libraries_and_rounds_once(dtype):
    singles = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    singles = singles[~np.isnan(singles)]
    with np.errstate(over="ignore"):
        assert rounded(singles, dtype.name).tobytes() == singles.astype(dtype).tobytes()
    step = float(ml_dtypes.finfo(dtype).eps)
    assert rounded([1 + step / 2, 1 + step / 2 + 2.0**-40], dtype.name).tolist() == [1, 1 + step]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_gives_the_nearest_number(dtype):
    a, b, c = np.random.default_rng(0).uniform(-2, 2, (3, 3000)).astype(dtype)
    c[:1000] = -(a * b)[:1000]
    c[1000:2000] *= 1000
    # Exactly half way but for the product's last bits, where rounding twice goes wrong.
    eps = np.finfo(dtype).eps
    a[-1], b[-1], c[-1] = 1 + eps, (1 - eps) * eps / 2, 1 + eps
    for x, y, z, got in zip(a.tolist(), b.tolist(), c.tolist(), fma(a, b, c)):
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        gaps = [abs(Fraction(float(np.nextafter(got, dtype(end)))) - exact) for end in (-np.inf, np.inf)]
        assert abs(Fraction(float(got)) - exact) <= min(gaps)


def test_threefry_gives_the_known_answer():
    words = threefry(0x0370734413198A2E, np.array([0x243F6A88], np.uint32), np.array([0x85A308D3], np.uint32))
    assert [word.item() for word in words] == [0xC4923A9C, 0x483DF7A0]
