"""`copy_from` and `copy_to`."""

import array
import ctypes
import gzip
import io

import numpy as np
import pytest

from tercet import Matrix
from tests.backends import on, open_backend
from tests.matrix.comparing import DTYPES, assert_is, pair, small

VALUES = np.arange(6, dtype="float32").reshape(2, 3)
BYTES = VALUES.tobytes()


class Trickle(io.RawIOBase):
    """Moves five bytes a call, as a pipe may, and can fail once `limit` bytes have moved."""

    def __init__(self, data=b"", limit=None):
        self.inner, self.limit = io.BytesIO(data), limit

    def readinto(self, buffer):
        if self.inner.tell() == self.limit:
            raise OSError("the line went dead")
        return self.inner.readinto(memoryview(buffer)[:5])

    def write(self, data):
        return None if self.inner.tell() == self.limit else self.inner.write(data[:5])


SOURCES = {
    "nested list": VALUES.tolist,
    "flat range": lambda: range(6),
    "array of another dtype": lambda: np.asfortranarray(VALUES, ">i2"),
    "array of bytes, as values": lambda: VALUES.astype("uint8"),
    "array.array": lambda: array.array("d", range(6)),
    "typed memoryview": lambda: memoryview(VALUES.astype("int32")),
    "bytes": lambda: BYTES,
    "ctypes string": lambda: ctypes.create_string_buffer(BYTES, len(BYTES)),
    "short reads": lambda: Trickle(BYTES),
    "gzip": lambda: gzip.open(io.BytesIO(gzip.compress(BYTES))),  # noqa: SIM115
    "Matrix on the host": lambda: Matrix(range(6), device="numpy"),
}


@on("numpy", "pocl", "cuda")
@pytest.mark.parametrize("source", SOURCES)
def test_loading_a_view_goes_by_index_and_spares_the_rest(device, source):
    base, model = pair(device, (3, 4))
    base.T[::2].copy_from(SOURCES[source]())
    model.T[::2] = VALUES
    assert_is(base, model)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([1] * 5, ValueError, r"got shape \(5,\), expected \(2, 3\) or 6 flat values"),
        (VALUES.T, ValueError, r"got shape \(3, 2\)"),
        (Matrix([1, 2, 3], device="numpy"), ValueError, r"source: got shape \(3,\)"),
        (1.0, ValueError, r"got shape \(\)"),
        ([1, 2, 3, 4, 5, None], TypeError, "expected real numbers"),
        ("path", TypeError, "got str"),
        (BYTES[:-1], ValueError, "got 23 bytes, expected 24"),
        (BYTES + b"\0", ValueError, "got 25 bytes"),
        (Trickle(BYTES[:-1]), ValueError, "a stream that ended after 23 bytes, expected 24"),
        (Trickle(BYTES + b"\0"), ValueError, "more than 24 bytes.*more=True"),
        (Trickle(BYTES, limit=20), OSError, "went dead"),
        (io.StringIO("x" * 24), TypeError, "text stream"),
    ],
)
def test_a_failed_load_changes_nothing(source, error, message):
    matrix, model = pair("numpy", (2, 3))
    with pytest.raises(error, match=message):
        matrix.copy_from(source)
    assert_is(matrix, model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_matrices_go_through_one_file(dtype, tmp_path):
    arrays = [small(shape, dtype) for shape in [(3, 4), (), (0, 2), 5]]
    with open(tmp_path / "file", "wb") as file:
        for values in arrays:
            Matrix(values.T, device="numpy").T.copy_to(file)
    assert (tmp_path / "file").read_bytes() == b"".join(values.tobytes() for values in arrays)
    with open(tmp_path / "file", "rb") as file:
        for values in arrays:
            matrix = Matrix.empty(values.shape, dtype, "numpy")
            matrix.copy_from(file, more=values is not arrays[-1])
            assert_is(matrix, values)


def test_any_byte_but_zero_loads_as_true():
    matrix = Matrix.empty(3, "bool", "numpy")
    matrix.copy_from(b"\0\2\xff")
    assert matrix.numpy().tobytes() == b"\0\1\1"


def test_a_source_may_overlap_the_matrix():
    matrix = Matrix(range(6), device="numpy")
    matrix[1:].copy_from(np.asarray(matrix)[:-1])
    matrix.copy_from(matrix[::-1])
    assert matrix.tolist() == [4, 3, 2, 1, 0, 0]


@on("numpy", "pocl", "cuda")
def test_copying_a_view_out(device):
    matrix = Matrix(VALUES.T, device=device).T
    typed = [[None] * 6, array.array("d", [9] * 6), (ctypes.c_float * 6)(), np.ones((3, 2), ">i2").T, np.ones(6, "u8")]
    for target in [*typed, Matrix.empty(6, "float32", device), Matrix.empty((2, 3), "int8", open_backend("cpu"))]:
        matrix.copy_to(target)
        assert np.ravel(target.numpy() if isinstance(target, Matrix) else target).tolist() == list(range(6))
    raw, string, stream = bytearray(24), ctypes.create_string_buffer(24), Trickle()
    for target in (raw, string, stream):
        matrix.copy_to(target)
    assert raw == string.raw == stream.inner.getvalue() == BYTES


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ([], ValueError, r"target: got shape \(0,\)"),
        (np.zeros((3, 2)), ValueError, r"target: got shape \(3, 2\)"),
        (Matrix.zeros((3, 2), device="numpy"), ValueError, r"target: got shape \(3, 2\)"),
        (Matrix.zeros(3, device="numpy").broadcast_to((2, 3)), ValueError, "target: got a read-only"),
        (np.broadcast_to(0.0, 6), ValueError, "read-only"),
        (np.zeros(6, "U1"), TypeError, "expected real numbers"),
        (bytes(24), ValueError, "read-only"),
        (bytearray(25), ValueError, "got 25 bytes, expected 24"),
        ((0,) * 6, TypeError, "target: got tuple"),
        (io.StringIO(), TypeError, "text stream"),
        (Trickle(limit=10), OSError, "14 bytes still to write"),
    ],
)
def test_a_target_that_cannot_take_the_values(target, error, message):
    with pytest.raises(error, match=message):
        Matrix(VALUES, device="numpy").copy_to(target)
