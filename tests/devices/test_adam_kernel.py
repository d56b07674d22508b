"""The bare kernel, `device.adam_kernel(dtype)`, which also shows the moments."""

import ml_dtypes
import numpy as np
import pytest

from tercet import Matrix
from tests.arrays import (
    FLOATS,
    HALVES,
    SIZE,
    assert_close,
    assert_same_bits,
    gradients,
    normal,
    skip_without,
    train,
    window,
)
from tests.backends import need, on, open_backend
from tests.reference import ReferenceAdam, reference_adam

OPTIONS = [
    {},
    {"eps": 1e-7, "betas": (0.5, 0.9)},
    {"betas": (0.0, 0.99), "maximize": True},
    {"weight_decay": 0.1, "eps": 1e-2},
    {"weight_decay": 0.1, "decoupled_weight_decay": True},
]


def run(device, start, grads, with_master=False, **options):
    """The parameter, the two moments and the master, after one call for each gradient."""
    wide = np.float64 if start.dtype == np.float64 else np.float32
    p = Matrix(start, device=device)
    m, v, master = (Matrix(np.zeros(start.shape, wide), device=device) for _ in range(3))
    kernel = device.adam_kernel(start.dtype)
    for step, g in enumerate(grads, 1):
        kernel(p, Matrix(g, device=device), m, v, step=step, master=master if with_master else None, **options)
    return [array.numpy() for array in (p, m, v, master)]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_parameter_and_moments_follow_the_reference(device, dtype, options):
    skip_without(device, dtype)
    start, grads, unit = normal(0, dtype=dtype), gradients(10, dtype=dtype), np.finfo(dtype).eps
    p, m, v, _ = run(device, start, grads, lr=0.05, **options)
    reference = reference_adam(start, grads, lr=0.05, **options)
    assert_close(p, reference.p, atol=20 * unit)
    assert_close(m, reference.m, atol=4 * unit)
    assert_close(v, reference.v, rtol=10 * unit)
    assert_same_bits(p, train(device, start, grads, lr=0.05, **options))


@on("cpu")
@pytest.mark.parametrize("options", OPTIONS)
def test_moments_follow_pytorch(device, options):
    torch = need("torch")
    start, grads = normal(0, dtype="float64"), gradients(10, dtype="float64")
    theirs = torch.tensor(start)
    opt = torch.optim.Adam([theirs], foreach=False, **options)
    for g in grads:
        theirs.grad = torch.tensor(g)
        opt.step()
    _, m, v, _ = run(device, start, grads, **options)
    assert_close(m, opt.state[theirs]["exp_avg"], atol=1e-15)
    assert_close(v, opt.state[theirs]["exp_avg_sq"], rtol=3e-15)


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_weights_are_rounded_once_a_step(device, dtype):
    start, g = normal(0, dtype=dtype), normal(1, dtype=dtype)
    p, m, v, _ = run(device, start, [g], lr=0.05)
    single = run(device, start.astype(np.float32), [g.astype(np.float32)], lr=0.05)
    for result, expected in zip((p, m, v), (single[0].astype(dtype), *single[1:])):
        assert_same_bits(result, expected)
    assert_close(p, ReferenceAdam(start, lr=0.05).step(g), rtol=float(ml_dtypes.finfo(dtype).eps) / 2, atol=1e-7)


@on("cpu", "numpy", "pocl", "cuda")
@pytest.mark.parametrize("dtype", HALVES)
def test_a_master_makes_it_the_float32_trajectory(device, dtype):
    start, grads = normal(0, dtype=dtype), gradients(10, dtype=dtype)
    p, m, v, master = run(device, start, grads, with_master=True, weight_decay=0.1)
    single = run(device, start.astype(np.float32), [g.astype(np.float32) for g in grads], weight_decay=0.1)
    for result, expected in zip((master, m, v, p), (*single[:3], single[0].astype(dtype))):
        assert_same_bits(result, expected)


@on("pocl", "pocl-gpu", "opencl-gpu", "cuda")
@pytest.mark.parametrize("dtype", FLOATS)
def test_moments_have_the_same_bits_as_on_the_cpu(device, dtype):
    skip_without(device, dtype)
    if not device.info.exact:
        pytest.skip(f"{device} does not claim to be exact")
    start, grads = normal(0, dtype=dtype), gradients(10, dtype=dtype)
    for ours, theirs in zip(*(run(place, start, grads) for place in (device, open_backend("cpu")))):
        assert_same_bits(ours, theirs)


def test_a_late_step_has_no_bias_correction(device):
    p, g, m, v = (Matrix(np.full(3, value, np.float32), device=device) for value in (0, 1, 0, 0))
    device.adam_kernel("float32")(p, g, m, v, step=2**40, lr=1.0)
    assert_close(p.numpy(), -0.1 / (0.001**0.5 + 1e-8), rtol=5e-7)


def test_decaying_moments_reach_zero_without_turning_subnormal(device):
    tiny = np.finfo(np.float32).smallest_normal
    values = np.linspace(1, 4, 100, dtype=np.float32) * tiny
    p, g, m, v = (Matrix(array, device=device) for array in (0 * values, 0 * values, -values, values))
    for step in range(1, 4):
        device.adam_kernel("float32")(p, g, m, v, step=step, betas=(0.5, 0.5))
        for moment in (m.numpy(), v.numpy()):
            assert ((moment == 0) | (np.abs(moment) >= tiny)).all()
    assert not v.numpy().any()


@on("cpu", "numpy", "pocl-gpu")
def test_each_array_has_strides_of_its_own(device):
    start, g = normal(0, (70, 90)), normal(1, (70, 90))
    views = [lambda a: a[:, ::2], lambda a: a[::-1, 90:], lambda a: a.reshape(180, 70)[:90].T, lambda a: a[:, 1:91]]
    hosts = [np.zeros((70, 180), np.float32) for _ in views]
    views[0](hosts[0])[...], views[1](hosts[1])[...] = start, g
    bases = [Matrix(host, device=device) for host in hosts]
    device.adam_kernel("float32")(*map(window, bases, views), step=1)
    p, m, v, _ = run(device, start, [g])
    for base, host, view, expected in zip(bases, hosts, views, (p, g, m, v)):
        view(host)[...] = expected
        assert_same_bits(base.numpy(), host)


@on("cpu", "numpy")
def test_host_devices_take_numpy_arrays_and_tensors(device):
    torch = need("torch")
    p, m, v = torch.from_numpy(normal(0)), np.zeros(SIZE, np.float32), torch.zeros(SIZE)
    version = p._version
    device.adam_kernel("float32")(p, normal(1), m, v, step=1)
    for result, expected in zip((p, m, v), run(device, normal(0), [normal(1)])):
        assert_same_bits(result, expected)
    assert p._version > version


def test_empty_arrays_do_nothing(device):
    empty = np.zeros((2, 0), np.float32)
    assert [array.shape for array in run(device, empty, [empty])] == [(2, 0)] * 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_source_is_in_the_devices_language(device, dtype):
    skip_without(device, dtype)
    source = device.adam_kernel(dtype).source
    assert "tercet_kernel" in source
    assert "sqrt" in source
    assert ("__kernel" in source) == (device.info.dialect == "opencl")
    assert ("__global__" in source) == (device.info.dialect == "cuda")
    assert (f"#define FLOAT64 {int(dtype == 'float64')}") in source


@on("numpy")
@pytest.mark.parametrize("dtype", ["int32", "complex64", "float8", None, 32])
def test_other_dtypes_are_refused(device, dtype):
    with pytest.raises(TypeError, match=r"dtype: got .* expected one of float64, float32, float16, bfloat16"):
        device.adam_kernel(dtype)


def elsewhere(matrix):
    return Matrix(matrix.numpy(), device="cpu" if matrix.device.info.name == "numpy" else "numpy")


def retyped(matrix, dtype):
    return Matrix(matrix.numpy().astype(dtype), device=matrix.device)


REFUSED = {
    "step 0": (lambda a: {"step": 0}, ValueError, "step: got 0"),
    "fractional step": (lambda a: {"step": 1.5}, TypeError, "step: got 1.5"),
    "lr": (lambda a: {"lr": np.nan}, ValueError, "lr: got nan"),
    "betas": (lambda a: {"betas": (0.9, 1.0)}, ValueError, r"betas\[1\]"),
    "eps": (lambda a: {"eps": -1}, ValueError, "eps: got -1"),
    "flag": (lambda a: {"maximize": "no"}, TypeError, "maximize"),
    "shape of g": (lambda a: {"g": window(a["g"], lambda x: x[1:])}, ValueError, "g: got shape"),
    "shape of v": (lambda a: {"v": window(a["v"], lambda x: x.reshape(2, 4))}, ValueError, "v: got shape"),
    "dtype of p": (lambda a: {"p": retyped(a["p"], "float16")}, TypeError, "p: got dtype float16"),
    "dtype of g": (lambda a: {"g": retyped(a["g"], "int32")}, TypeError, "g: got dtype int32"),
    "dtype of v": (lambda a: {"v": retyped(a["v"], "float16")}, TypeError, "v: got dtype float16"),
    "a list": (lambda a: {"m": [0.0] * 8}, TypeError, "m: got list"),
    "another device": (lambda a: {"v": elsewhere(a["v"])}, ValueError, "v: got an array on device"),
    "m is v": (lambda a: {"v": a["m"]}, ValueError, "m and v share memory"),
    "g is m": (lambda a: {"g": a["m"]}, ValueError, "g and m share memory"),
    "g is p reversed": (lambda a: {"g": window(a["p"], lambda x: x[::-1])}, ValueError, "g and p share memory"),
    "broadcast v": (lambda a: {"v": window(a["v"], lambda x: np.broadcast_to(x[:1], 8))}, ValueError, "v: .*overlap"),
    "needless master": (lambda a: {"master": a["g"]}, ValueError, "master: .*16-bit"),
}


@on("cpu", "pocl", "cuda")
@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_call_names_its_argument_and_changes_nothing(device, case):
    values = np.arange(1, 9, dtype=np.float32)
    arrays = {name: Matrix(values, device=device) for name in "pgmv"}
    changes, error, message = REFUSED[case]
    with pytest.raises(error, match=message):
        device.adam_kernel("float32")(**{"step": 1, **arrays, **changes(arrays)})
    for array in arrays.values():
        assert_same_bits(array.numpy(), values)


@on("cpu")
@pytest.mark.parametrize("name", ["m", "master"])
def test_16_bit_moments_and_masters_are_refused(device, name):
    arrays = {key: np.ones(3, np.float16 if key in ("p", "g", name) else np.float32) for key in (*"pgmv", "master")}
    with pytest.raises(TypeError, match=f"{name}: got dtype float16, expected float32"):
        device.adam_kernel("float16")(**arrays, step=1)
