"""Making a Matrix or a Parameter, printing one, and what it asks of its device."""

import copy
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import tercet
from tercet import Matrix, Parameter
from tercet.devices.backends.evaluator import NumpyDevice
from tercet.optim import Adam
from tests.backends import on, open_backend
from tests.matrix.comparing import DTYPES, assert_is, pair, small


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (1.5, None, np.float64(1.5)),
        ([[1, 2]], None, np.array([[1, 2]], "int64")),
        ([], None, np.empty(0)),
        (range(3), "float16", np.array([0, 1, 2], "float16")),
        ([2**63 - 1, -(2**63)], "int64", np.array([2**63 - 1, -(2**63)])),
        ([2.9, -2.9], int, np.array([2, -2])),
        (np.array([1, 2], ">f4"), None, np.array([1, 2], "float32")),
        (np.array([65535], "uint16"), "int32", np.array([65535], "int32")),
        (np.array([1e9, -1e9, np.nan]), "int8", np.array([127, -128, 0], "int8")),
        # Through float32 it would be a tie, and go down.
        ([1 + 2**-8 + 2**-40], "bfloat16", np.array([1 + 2**-7], "bfloat16")),
    ],
)
def test_data_and_dtype(data, dtype, expected):
    assert_is(Matrix(data, dtype, "numpy"), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_filled(dtype):
    for found, value in [(Matrix.zeros((2, 3), dtype, "numpy"), 0), (Matrix.full([2, 3], 2, dtype, "numpy"), 2)]:
        assert_is(found, np.full((2, 3), value, dtype))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Matrix([[1], [2, 3]]), ValueError, "data: cannot be read as an array"),
        (lambda: Matrix("12"), TypeError, "data: got str"),
        (lambda: Matrix(None), TypeError, "data: got NoneType"),
        (lambda: Matrix(np.ones(2, "complex64"), "float32"), TypeError, "got dtype complex64"),
        (lambda: Matrix(np.ones(2, "int16")), TypeError, "pass dtype="),
        (lambda: Matrix(np.ma.masked_array([1.0])), TypeError, "masked"),
        (lambda: Matrix([256], "uint8"), OverflowError, "0 to 255"),
        (lambda: Matrix([1], "float128x"), TypeError, "dtype: got 'float128x'"),
        (lambda: Matrix([1], device="gpu"), ValueError, "device: got 'gpu'"),
        (lambda: Matrix.zeros((2, -1)), ValueError, r"shape: got \(2, -1\)"),
        (lambda: Matrix.zeros(2, 3), TypeError, "dtype: got 3"),
        (lambda: Matrix.zeros((2**40, 2**40)), MemoryError, "cannot allocate"),
        (lambda: Parameter([1, 2]), TypeError, "the dtype of a Parameter: got int64"),
        (lambda: Parameter.zeros(2, "int32"), TypeError, "dtype: got int32"),
        (lambda: hash(Matrix(1)), TypeError, "unhashable"),
    ],
)
def test_a_mistake_is_named(call, error, message, monkeypatch):
    monkeypatch.setenv("TERCET_DEVICE", "numpy")
    with pytest.raises(error, match=message):
        call()


@on("numpy", "pocl", "cuda")
def test_copies_stay_on_the_device_and_share_nothing(device):
    matrix, array = pair(device, (3, 4))
    for make in (Matrix, Matrix.copy, copy.copy, copy.deepcopy, lambda x: +x, lambda x: x.astype("float32")):
        twin = make(matrix)
        assert twin.device is device
        assert_is(twin, array)
        twin[...] = 9
    matrix.numpy()[...] = 9
    moved = matrix.T.to(open_backend("cpu"))
    assert_is(moved, array.T)
    moved[...] = 9
    assert moved.device is open_backend("cpu") and matrix.to(device) is matrix
    assert_is(matrix, array)


@on("cuda")
def test_what_comes_of_a_reproducible_operand_is_reproducible(device):
    twin = tercet.get_device(device, reproducible=True)
    plain, kept = pair(device, (2, 2))[0], pair(twin, (2, 2))[0]
    results = [plain - kept, plain @ kept, kept.T.copy(), kept.sum(), kept[[0]], tercet.concatenate([plain, kept])]
    assert all(result.device is twin for result in results)


@pytest.mark.parametrize(
    "array",
    [
        np.float32(1.5),
        small((2, 2, 3), "int8"),
        small(3, "bool"),
        np.arange(3000, dtype="float32").reshape(30, 100).T / 7,
        np.arange(7 * 8 * 9 * 3).reshape(7, 8, 9, 3)[::-1],
    ],
)
@on("numpy", "cuda")
def test_it_prints_numpys_text(device, array):
    text = np.array2string(array, separator=", ", prefix="Matrix(")
    shape = f", shape={array.shape}" if array.size > 1000 else ""
    assert repr(Matrix(array, device=device)) == f"Matrix({text}{shape}, dtype='{array.dtype}', device='{device}')"


def test_it_prints_kinds_that_numpy_does_not():
    assert str(Parameter([1.5], "bfloat16", "numpy")) == "Parameter([1.5], dtype='bfloat16', device='numpy')"
    assert repr(Matrix.empty((0, 2), device="numpy")) == "Matrix([], shape=(0, 2), dtype='float32', device='numpy')"


class Distant(NumpyDevice):
    """Host memory that passes for a GPU's, and notes the bytes of each transfer."""

    def __init__(self, float64=True):
        super().__init__()
        self.info = replace(self.info, name="distant", memory="device", float64=float64)
        self.transfers = []

    def write(self, buffer, data):
        self.transfers.append(len(data))
        super().write(buffer, data)

    def read(self, buffer, out):
        self.transfers.append(len(out))
        super().read(buffer, out)


@pytest.mark.parametrize(
    ("call", "crossed"),
    [
        (lambda x, i: tercet.where(x > 0, tercet.tanh(x) ** 3, tercet.clip(x.T, 0, 1)), 0),
        (lambda x, i: tercet.softmax(x @ x.T).norm(axis=0).argmax(), 0),
        (lambda x, i: tercet.concatenate([x.T.reshape(-1), i.astype("float16")]).mean(), 0),
        (
            lambda x, i: [
                x.__setitem__(0, 1.5),
                x.__setitem__(slice(1, None), x[:-1]),
                x[0, 0],
                Parameter(i, "float32"),
            ],
            0,
        ),
        (lambda x, i: [x[0].copy_from(i), x.copy_from(x.T.reshape(-1)), x.copy_to(x.T.reshape(-1))], 0),
        (lambda x, i: [make(9, device=x.device) for make in (Matrix.normal, Matrix.uniform, Matrix.ones)], 0),
        (lambda x, i: tercet.kernel(lambda a, b: a * b, reduce="sum")(x, 2.0), 0),
        # The least and the greatest index, to check them.
        (lambda x, i: x[i], 16),
        (lambda x, i: tercet.one_hot(i, 100), 16),
        (lambda x, i: x.stats(), 48),
        (lambda x, i: repr(x), 8 * 8 * 4),
    ],
)
def test_no_array_goes_through_the_host_or_needs_float64(call, crossed):
    device = Distant(float64=False)
    operands = pair(device, (100, 100))[0], Matrix(range(100), "int32", device)
    device.transfers.clear()
    call(*operands)
    assert device.transfers == ([crossed] if crossed else [])


@pytest.mark.parametrize(
    "call", [lambda i: i / 2, Matrix.mean, tercet.softmax, lambda i: Matrix([1.0], None, i.device)]
)
def test_a_device_without_float64_says_so(call):
    with pytest.raises(TypeError, match="needs float64, which device distant"):
        call(Matrix([1, 2], device=Distant(float64=False)))


@on("numpy", "cpu", "cuda")
def test_freed_memory_is_reused_but_not_while_a_view_lives(device):
    def address(matrix):
        return matrix._view.buffer.address

    device.release_memory()
    matrix = Matrix.empty(100_000, device=device)
    first, view = address(matrix), matrix[5:].native()
    del matrix
    assert address(other := Matrix.empty(100_000, device=device)) != first
    device.synchronize()
    del view
    assert address(Matrix.empty(100_000, device=device)) == first != address(other)


@on("cpu")
def test_temporaries_take_no_new_memory_and_the_pool_gives_it_back(device):
    def work(x):
        return (x - x - x).sum().item()

    work(Matrix.ones(1 << 20, device=device))
    device.release_memory()
    tracemalloc.start()
    try:
        x = Matrix.ones(1 << 20, device=device)
        assert [work(x) for _ in range(20)] == [-(1 << 20)] * 20
        assert tracemalloc.get_traced_memory()[1] < 3.5 * x.nbytes
        del x
        device.release_memory()
        assert tracemalloc.get_traced_memory()[0] < 1 << 18
    finally:
        tracemalloc.stop()


def test_remembered_operations_do_not_keep_their_operands():
    array = small((4, 4))
    matrix, alive = tercet.asmatrix(array), weakref.ref(array)
    matrix -= (matrix @ matrix).sum(0)
    del array, matrix
    assert alive() is None


def test_a_parameter_is_trained_through_its_grad():
    weight = same = Parameter.ones(3, device="numpy")
    assert weight.grad is None and type(weight) is Parameter and type(weight + 1) is Matrix
    weight *= 2
    weight.grad = gradient = np.zeros(3, "float32")
    gradient[:] = [1, -1, 0]
    Adam([weight], lr=0.5, eps=1e-20).step()
    assert weight is same and weight in {weight}
    assert weight.tolist() == pytest.approx([1.5, 2.5, 2])


def test_a_copied_parameter_has_its_own_gradient():
    weight = Parameter([1.0], device="numpy")
    weight.grad = Matrix([2.0], device="numpy")
    twin = copy.deepcopy(weight)
    twin.grad += 1
    assert (type(twin), twin.grad.item(), weight.grad.item()) == (Parameter, 3, 2)


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (np.ones(2), ValueError, r"grad: got shape \(2,\), expected \(1,\)"),
        (np.ones(1, "int32"), TypeError, "grad: got int32"),
        ([1.0], TypeError, "grad: got list"),
        (Matrix([1.0], device=Distant()), ValueError, "grad is on device distant but the Parameter is on device numpy"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused(gradient, error, message):
    weight = Parameter([1.0], device="numpy")
    with pytest.raises(error, match=message):
        weight.grad = gradient
    assert weight.grad is None


@on("numpy", "cpu")
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_integers_round_once_to_bfloat16(device, dtype):
    cases = [
        (sign * ((tie << shift) + step), sign * (nearest << shift))
        for shift in range(2, np.iinfo(dtype).max.bit_length() - 8)
        for sign in ((1,) if dtype[0] == "u" else (1, -1))
        for tie, even in ((257, 256), (259, 260), (511, 512))
        for step, nearest in ((-1, tie - 1), (0, even), (1, tie + 1))
    ]
    values, expected = np.array([value for value, _ in cases], dtype), [nearest for _, nearest in cases]
    assert Matrix(values, "bfloat16", device).numpy().astype("f8").tolist() == expected
    if dtype[0] != "u":
        assert Matrix(values, device=device).astype("bfloat16").numpy().astype("f8").tolist() == expected


@pytest.mark.parametrize(("number", "nearest"), [(2**30 + 2**22 + 1, 2**30 + 2**23), (257 + 2**-30, 258), (257.0, 256)])
def test_a_number_beside_bfloat16_rounds_once(number, nearest):
    assert float(Matrix.ones((), "bfloat16", "numpy") * number) == nearest
