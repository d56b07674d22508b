"""Seeded random values."""

import math

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.kernels.dtypes import INT64, UINT32
from tercet.kernels.ir.graph import cast
from tercet.kernels.math import random
from tests.arrays import FLOATS, assert_same_bits
from tests.backends import on

COUNT = 200_000
#: Kolmogorov and Smirnov's distance that a true sample exceeds once in 1,000 times.
DISTANCE = 1.95 / math.sqrt(COUNT)


@tercet.kernel
def threefry(*words):
    counter_low, counter_high, key_low, key_high = (cast(word, UINT32) for word in words)
    return [cast(word, INT64) for word in random.threefry((key_low, key_high), (counter_low, counter_high))]


@on("numpy", "cpu")
def test_threefry_gives_the_published_answers(device):
    # Random123's kat_vectors for threefry2x32 with 20 rounds: the counter, the key and the answer.
    vectors = [
        (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
        (0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC, 0xBB002BE7),
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xC4923A9C, 0x483DF7A0),
    ]
    columns = [list(column) for column in zip(*vectors)]
    answers = threefry(*(Matrix(column, device=device) for column in columns[:4]))
    assert [answer.tolist() for answer in answers] == columns[4:]


def sample(kind, *parameters, dtype="float32", seed=1):
    return getattr(Matrix, kind)(COUNT, *parameters, seed=seed, dtype=dtype, device="numpy").numpy().astype("float64")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 5), (-2, 0), (100, 101)])
def test_uniform_values_fall_below_each_point_as_often_as_they_should(dtype, low, high):
    values = np.sort(sample("uniform", low, high, dtype=dtype))
    assert low <= values[0] and values[-1] < high
    shares = np.searchsorted(values, values) / COUNT
    assert np.abs(shares - (values - low) / (high - low)).max() < DISTANCE


def test_narrow_uniform_values_do_not_pile_up_at_zero():
    assert (sample("uniform", dtype="bfloat16") < 1e-4).sum() < 2 * 1e-4 * COUNT


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_values_have_the_normal_distribution(dtype):
    z = np.sort((sample("normal", 3, 0.5, dtype=dtype) - 3) / 0.5)
    shares = np.array([0.5 * math.erfc(-value / math.sqrt(2)) for value in z])
    assert np.abs(shares - np.arange(COUNT) / COUNT).max() < DISTANCE
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(z**power) - moment) < 4 * math.sqrt(variance / COUNT)
    assert z[0] < -4 and z[-1] > 4


def test_neighbours_seeds_and_kinds_are_uncorrelated():
    first = sample("uniform", seed=0)
    others = [np.roll(first, 1), np.roll(first, 4096), sample("uniform", seed=1), sample("uniform", seed=2**32)]
    correlations = np.corrcoef([first, *others, abs(sample("normal", seed=0))])[0, 1:]
    assert (np.abs(correlations) < 4 / math.sqrt(COUNT)).all()


@on("cpu", "pocl-gpu")
@pytest.mark.parametrize("make", [Matrix.uniform, Matrix.normal])
def test_values_depend_on_the_seed_and_the_flat_index_alone(device, make):
    longer = make(10_000, seed=7, device="numpy").numpy()
    assert_same_bits(make((3, 7, 401), seed=7, device=device).numpy().ravel(), longer[: 3 * 7 * 401])


def test_no_seed_gives_new_values_and_no_spread_gives_one():
    assert Matrix.uniform(8, device="numpy").tolist() != Matrix.uniform(8, device="numpy").tolist()
    assert Matrix.uniform(2, 3, 3, device="numpy").tolist() == Matrix.normal(2, 3, 0, device="numpy").tolist() == [3, 3]


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (Matrix.uniform, {"low": 2}, ValueError, "high: got 1.0"),
        (Matrix.uniform, {"low": -3e38, "high": 3e38}, ValueError, "high - low"),
        (Matrix.uniform, {"high": 1e5, "dtype": "float16"}, ValueError, "float16 cannot hold"),
        (Matrix.uniform, {"dtype": "int32"}, TypeError, "dtype: got int32"),
        (Matrix.normal, {"std": -1}, ValueError, "std: got -1"),
        (Matrix.normal, {"mean": math.nan}, ValueError, "mean: got nan"),
        (Matrix.normal, {"seed": -1}, ValueError, "seed: got -1"),
        (Matrix.normal, {"seed": 1.5}, TypeError, "seed: got 1.5"),
    ],
)
def test_a_mistake_is_named(make, options, error, message):
    with pytest.raises(error, match=message):
        make(3, device="numpy", **options)
