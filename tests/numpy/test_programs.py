"""Random programs, run by NumPy and by Tercet."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet.numpy as tnp
from tercet import Matrix
from tests.arrays import assert_same_bits_or_both_nan
from tests.backends import open_backend
from tests.numpy.comparing import assert_same, far_device

#: Each takes a library, two earlier results, an axis and a small number. On small integers all of them are exact.
EXACT = """
    x + y; x - k; x * y; k - x; x // (abs(y) + 1); x % (k + 3); -x; abs(x); np.maximum(x, y); np.sign(x); x > y
    np.where(x > k, x, y); np.clip(x, -2, k); np.floor(x / 2); np.round(x / 2); np.logical_xor(x, y); x.astype("int32")
    x.T; x.ravel(); x[..., None]; x[::-2]; np.squeeze(x); np.expand_dims(x, axis); np.swapaxes(x, axis, -1)
    np.moveaxis(x, axis, 0); np.flip(x, axis); np.roll(x, k, axis); np.roll(x, k); np.tile(x, (2, 1)); x.repeat(k, axis)
    np.stack([x, x], axis); np.concatenate([x, y], axis); np.array_split(x, 2, axis)[0]; np.pad(x, (k, 1))
    np.pad(x, (1, k), "reflect"); np.pad(x, k, "wrap"); np.pad(x, k, "edge"); np.tril(x, k); np.triu(x, k)
    x.sum(axis); x.max(axis); x.argmin(axis); x.any(axis); x.all(); np.sign(x).prod(axis); x.cumsum(axis); x.cumsum()
    np.diff(x, 1, axis); np.trace(x, k); np.sort(x, axis); np.argsort(x, axis, "stable"); np.count_nonzero(x, axis)
    np.dot(x, y); x @ x.T; np.outer(x, y); np.tensordot(x, x, (axis, axis)); np.einsum("...i,...i", x, y)
    np.einsum("ij,kj,k->i", x, x, x[:, 0]); np.einsum("ii->i", x); np.unique(x); np.diagonal(x, k); np.diag(x, k)
    x[x > k]; x[[0, -1, 0]]; np.take(x, [k, 0], axis); np.take_along_axis(x, np.argsort(x, axis, "stable"), axis)
    np.nonzero(x)[0]; np.zeros_like(x); np.full_like(x, k); np.meshgrid(x, y)[1]; np.hstack([x, x]); np.vstack([x, y])
"""
ROUNDED = """
    np.sin(x); np.tanh(x / 9); np.arctan2(x, y); np.log1p(abs(x)); np.hypot(x, y); np.logaddexp(x, y); x.mean(axis)
    x.std(axis); x.var(ddof=1); np.linalg.norm(x, axis=axis); np.linalg.norm(x); x / (y * y + 1)
"""


def steps(text):
    return st.sampled_from([part.strip() for line in text.strip().splitlines() for part in line.split(";")])


@pytest.mark.parametrize("library", [tnp, np], ids=["tercet.numpy", "numpy"])
@settings(max_examples=150)
@given(data=st.data(), length=st.integers(1, 8), seed=st.integers(0, 999))
def test_a_program_gives_numpys_results_or_fails_where_that_does(library, data, length, seed):
    run_beside_numpy(library, far_device(), data, length, seed)


@pytest.mark.slow
@settings(max_examples=100)
@given(data=st.data(), length=st.integers(1, 8), seed=st.integers(0, 999))
def test_a_program_gives_the_same_bits_compiled(data, length, seed):
    run_beside_numpy(tnp, open_backend("cpu"), data, length, seed, twin=far_device())


def run_beside_numpy(library, device, data, length, seed, twin=None):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 5, random.integers(1, 4)))
    dtypes = random.choice(["float32", "float64", "int32", "int64"], 2)
    theirs = [random.integers(-4, 5, own).astype(dtype) for own, dtype in zip((shape, shape[-1:]), dtypes)]
    ours = [Matrix(array, device=device) for array in theirs]
    for step in [*(data.draw(steps(EXACT)) for _ in range(length)), data.draw(steps(ROUNDED))]:
        first, second = len(theirs) - 1 - random.integers(2), random.integers(len(theirs))
        given = {"axis": int(random.integers(-1, max(theirs[first].ndim, 1))), "k": int(random.integers(3))}
        if not theirs[first].ndim and "axis" in step:
            continue

        def run(xp, arrays, step=step, first=first, second=second, given=given):
            return eval(step, {"np": xp, "x": arrays[first], "y": arrays[second], **given})

        try:
            with np.errstate(all="ignore"):
                expected = np.asarray(run(np, theirs))
        except RuntimeWarning:
            continue
        except (ValueError, IndexError, TypeError):
            with pytest.raises((ValueError, IndexError, TypeError)):
                run(library, ours)
            continue
        result = run(library, ours)
        assert_same(result, expected, device, 2e-5 if step in ROUNDED else 0)
        if twin:
            elsewhere = run(library, [array.to(twin) for array in ours])
            assert_same_bits_or_both_nan(result.numpy() + 0, elsewhere.numpy() + 0)
        if expected.size < 300 and expected.ndim < 5 and np.all(abs(expected * 1.0) < 200):
            theirs.append(expected)
            ours.append(result)
