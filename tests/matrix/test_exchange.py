"""Sharing memory with NumPy, PyTorch, CuPy and PyOpenCL."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import Matrix, asmatrix
from tests import emulation
from tests.backends import need, on, open_backend, real_gpu
from tests.matrix.comparing import DTYPES, NUMPY_DTYPES, assert_is, pair, small

HAS_VERSIONED_DLPACK = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
HAS_READ_ONLY_DLPACK = np.lib.NumpyVersion(np.__version__) >= "2.2.5"


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


def only_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


def part(x):
    return x[1:, ::2].T


def churn(device, shape):
    """Write over any memory of this size that has gone back to the pool."""
    gc.collect()
    return [Matrix.full(shape, 99, device=device) for _ in range(3)]


@pytest.fixture(autouse=True)
def _compile_nothing_for_host_arrays(monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", "numpy")


@pytest.fixture
def torch():
    return need("torch")


@pytest.fixture
def cupy():
    open_backend("cuda")
    return need("cupy")


@pytest.fixture
def cuda_torch():
    real_gpu()
    if not need("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return need("torch")


@pytest.fixture(scope="module")
def queue():
    cl = need("pyopencl")
    return cl.CommandQueue(cl.Context([open_backend("pocl").queue.device]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_both_ways(dtype):
    array, model = small((4, 6), dtype), small((4, 6), dtype)
    matrix = asmatrix(array[::-1])
    part(matrix)[...] = part(model[::-1])[...] = 1
    assert_is(Matrix(array), model)
    for shared in (np.asarray(part(matrix)), part(matrix).native()):
        assert shared.__array_interface__ == part(array[::-1]).__array_interface__
    assert not np.shares_memory(np.array(matrix), array)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(matrix, "complex64", copy=False)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_dlpack_with_numpy(dtype):
    array = small((4, 6), dtype)
    matrix = asmatrix(OnlyDLPack(part(array)))
    assert_is(matrix, part(array))
    if not HAS_VERSIONED_DLPACK:
        # What came in the older capsule is read-only, which that capsule cannot pass on.
        with pytest.raises(BufferError, match="readonly"):
            np.from_dlpack(matrix)
        matrix = asmatrix(part(array))
    assert np.from_dlpack(matrix).ctypes.data == part(array).ctypes.data
    assert np.from_dlpack(matrix).strides == part(array).strides


def test_a_buffer_is_shared():
    memory = bytearray(3)
    asmatrix(memory)[1] = 7
    assert memory == b"\0\7\0"


@pytest.mark.skipif(not HAS_READ_ONLY_DLPACK, reason="this NumPy's DLPack cannot say what is read-only")
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.frombuffer(bytes(4), "uint8"),
        lambda: bytes(4),
        lambda: OnlyDLPack(np.frombuffer(bytes(4), "uint8")),
        lambda: OldDLPack(np.zeros(4, "uint8")),
        lambda: Matrix.zeros(4, "uint8").broadcast_to(4),
    ],
)
def test_read_only_stays_read_only(make):
    matrix = asmatrix(make()).reshape(2, 2).T[:]
    for write in (
        lambda: matrix.__setitem__(0, 1),
        lambda: matrix.__iadd__(1),
        lambda: matrix.__imatmul__(matrix),
        lambda: matrix.copy_from([1] * 4),
        lambda: tercet.kernel(lambda x: x + 1)(matrix, out=matrix),
        lambda: np.asarray(matrix).fill(1),
        lambda: np.from_dlpack(matrix).fill(1),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(BufferError):
        matrix.__dlpack__()
    assert (matrix + 1).tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("offer", [lambda array: array, OnlyDLPack, OldDLPack, memoryview])
def test_an_owner_lives_as_long_as_any_view_and_no_longer(offer):
    array = small((4, 6))
    alive, shared = weakref.ref(array), np.asarray(part(asmatrix(offer(array))))
    del array
    gc.collect()
    assert alive() is not None and shared.tolist() == part(small((4, 6))).tolist()
    del shared
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("take", [np.asarray, np.from_dlpack, lambda x: need("torch").from_dlpack(x)])
def test_shared_memory_does_not_return_to_the_pool(take):
    shared = take(Matrix.ones(10_000))
    churn("numpy", 10_000)
    assert (shared == 1).all()


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        ([1.0], TypeError, "array: got list"),
        (np.ones(2, "int16"), TypeError, "array: got int16"),
        (np.ones(2, ">f4"), TypeError, "byte order"),
        (np.zeros(9, "uint8")[1:].view("float32"), ValueError, "not aligned"),
    ],
)
def test_memory_that_cannot_be_shared_is_not_copied_instead(array, error, message):
    with pytest.raises(error, match=message):
        asmatrix(array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_both_ways(torch, dtype):
    model = small((4, 6), dtype)
    tensor = torch.tensor(model.astype("float64")).to(getattr(torch, dtype))
    for offered in (part(tensor), OnlyDLPack(part(tensor))):
        matrix = asmatrix(offered)
        assert_is(matrix, part(model))
        back = torch.from_dlpack(matrix)
        assert (back.dtype, back.data_ptr(), back.stride()) == (tensor.dtype, part(tensor).data_ptr(), (2, 6))
        matrix[0] = part(model)[0] = 1
    copied = Matrix(tensor)
    tensor.zero_()
    assert_is(copied, model)


def test_a_tensor_is_converted_or_refused_like_any_array(torch):
    shorts = torch.tensor([-300, 300], dtype=torch.int16)
    assert_is(Matrix(shorts, torch.float32), np.array([-300, 300], "float32"))
    with pytest.raises(TypeError, match="data: got int16"):
        Matrix(shorts)
    with pytest.raises(TypeError, match="data: got complex64"):
        Matrix(torch.ones(2, dtype=torch.complex64), "float32")
    with pytest.raises(ValueError, match="overlap each other"):
        asmatrix(torch.ones(1).expand(3))[...] = 2


@pytest.mark.parametrize("write", [lambda m, t: tercet.add(m, 1, out=t), Matrix.copy_to, lambda m, t: m.sum((), out=t)])
def test_autograd_sees_a_write_to_a_tensor_that_is_given_as_the_target(torch, write):
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    write(Matrix.full(3, 5), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_reversed_view_is_kept_from_torch(torch):
    matrix = Matrix([1, 2, 3])[::-1]
    with pytest.raises(BufferError, match="reversed"):
        torch.from_dlpack(matrix)
    assert torch.from_dlpack(matrix.__dlpack__(copy=True)).tolist() == [3, 2, 1]


@on("pocl", "cuda")
def test_device_memory_reaches_numpy_only_as_a_copy_that_was_asked_for(device):
    matrix, array = pair(device, (4, 6))
    for call in (np.asarray, np.array):
        with pytest.raises(TypeError, match=rf"device {device} shares no memory with NumPy.*\.numpy\(\)"):
            call(matrix)
    with pytest.raises(BufferError, match=r"\.numpy\(\)"):
        matrix.__dlpack__(dl_device=(1, 0))
    if HAS_READ_ONLY_DLPACK:
        assert np.from_dlpack(part(matrix), device="cpu", copy=True).tolist() == part(array).tolist()
    with pytest.raises(BufferError, match="read-only"):
        matrix.broadcast_to((4, 6)).native()
    assert hasattr(matrix, "__cuda_array_interface__") == str(device).startswith("cuda")


@pytest.mark.parametrize("offer", [lambda array: array, OnlyDLPack, only_interface])
def test_a_cupy_array_is_shared_and_kept_alive(cupy, offer):
    if offer is OnlyDLPack and emulation.is_installed() and not HAS_VERSIONED_DLPACK:
        pytest.skip("the emulation's capsules are NumPy's, and this one's count as read-only")
    model = small((4, 6))
    array = cupy.asarray(model)
    matrix = asmatrix(offer(part(array)))
    matrix[0] = part(model)[0] = 7
    assert matrix.device is open_backend("cuda") and array.get().tolist() == model.tolist()
    del array
    gc.collect()
    cupy.full((4, 6), 99, "float32")
    assert_is(matrix, part(model))


@pytest.mark.parametrize("take", ["native", "from_dlpack", "asarray"])
def test_cupy_shares_a_matrix_and_keeps_it_alive(cupy, take):
    matrix, model = pair(open_backend("cuda"), (4, 6))
    array = part(matrix).native() if take == "native" else getattr(cupy, take)(part(matrix))
    array[0].fill(7)
    part(model)[0] = 7
    assert_is(matrix, model)
    del matrix
    churn("cuda", (4, 6))
    assert array.get().tolist() == part(model).tolist()


def test_bfloat16_passes_through_dlpack_on_cuda(cupy):
    matrix, model = pair(open_backend("cuda"), (4, 6), "bfloat16")
    assert_is(asmatrix(OnlyDLPack(part(matrix))), part(model))


def test_a_cupy_array_is_copied_within_its_gpu(cupy, monkeypatch):
    gpu, model = open_backend("cuda"), small((4, 6), "int32")
    with monkeypatch.context() as patch:
        patch.setitem(vars(gpu), "read", None)
        copied = Matrix(cupy.asarray(model))
        copied[0].copy_from(cupy.asarray(model[1]))
    model[0] = model[1]
    assert copied.device is gpu
    assert_is(copied, model)


def test_read_only_gpu_memory_is_not_offered_to_libraries_that_would_write_it(cupy):
    offered = only_interface(cupy.zeros(3, "float32"))
    offered.__cuda_array_interface__["data"] = offered.__cuda_array_interface__["data"][0], True
    matrix = asmatrix(offered)
    with pytest.raises(ValueError, match="read-only"):
        matrix[0] = 1
    for take in (cupy.from_dlpack, only_interface):
        with pytest.raises(BufferError, match="read-only"):
            take(matrix)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_torch_on_cuda_both_ways(cuda_torch, dtype):
    torch, model = cuda_torch, small((4, 6), dtype)
    tensor = torch.tensor(model.astype("float64")).to("cuda", getattr(torch, dtype))
    for offered in (part(tensor), OnlyDLPack(part(tensor))):
        matrix = asmatrix(offered)
        assert_is(matrix, part(model))
        matrix[0] = part(model)[0] = 1
        back = torch.from_dlpack(matrix)
        assert (back.dtype, back.data_ptr(), back.stride()) == (tensor.dtype, part(tensor).data_ptr(), (2, 6))
    assert tensor.double().tolist() == model.astype("float64").tolist()


def test_torch_on_a_side_stream_waits_for_a_matrix(cuda_torch):
    torch = cuda_torch
    matrix = Matrix.zeros(1 << 20, device="cuda")
    for count, take in enumerate([torch.from_dlpack, lambda x: torch.as_tensor(x, device="cuda")], 1):
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)
        matrix += 1
        with torch.cuda.stream(torch.cuda.Stream()):
            assert take(matrix).min().item() == count


def test_pyopencl_in_the_users_own_context_and_queue(queue):
    model = small((4, 6))
    array = need("pyopencl.array").to_device(queue, model)
    matrix = asmatrix(part(array))
    assert matrix.device.queue == queue and Matrix(array).device is matrix.device
    matrix -= part(array)[:1]
    part(model)[...] -= part(model)[:1].copy()
    assert array.get().tolist() == model.tolist()
    del array
    result = matrix.copy().native()
    churn(matrix.device, (3, 3))
    assert result.queue == queue and result.get().tolist() == part(model).tolist()


def test_an_exported_pyopencl_array_is_the_same_memory(queue):
    matrix, model = pair(open_backend("pocl"), 8)
    matrix[2:4].native().set(np.full(2, 7, "float32"))
    asmatrix(matrix[1:].native())[...] = matrix[:-1]
    model[2:4] = 7
    model[1:] = model[:-1].copy()
    assert_is(matrix, model)
    with pytest.raises(ValueError, match=r"opencl \(queue"):
        matrix + need("pyopencl.array").to_device(queue, model)
    with pytest.raises(BufferError, match=r"\.native\(\)"):
        matrix.__dlpack__()
