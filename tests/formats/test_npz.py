import io
import math
import zipfile
import zlib

import numpy as np
import pytest

import tercet
from tercet.optim import SGD
from tests.arrays import BFLOAT16, normal
from tests.formats.samples import Trickle, any_bits, archive, assert_refused, assert_same_weights, npy, read, saved

WEIGHTS = {
    "fc1.weight": any_bits(0, (4, 3), "f4").T,
    "fc1.bias": any_bits(1, (), "f2"),
    "file": any_bits(2, (0, 3), "i8"),
    "a/é": any_bits(3, (2, 3, 4), "c16"),
    "mask": any_bits(4, (5,), bool),
}


def test_numpy_reads_what_tercet_writes_and_sees_only_the_weights(tmp_path):
    metadata = {"examples": 600, "loss": math.inf}
    tercet.save(path := tmp_path / "w.NPZ", WEIGHTS, metadata=metadata)
    for file in (path, io.BytesIO(saved(WEIGHTS, format="npz"))):
        with np.load(file, allow_pickle=False) as theirs:
            assert_same_weights(theirs, WEIGHTS)
    assert tercet.load(path) == metadata


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_tercet_reads_what_numpy_writes_in_any_order_of_bytes_and_axes(write):
    weights = {name: array for name, array in WEIGHTS.items() if name != "file"}
    write(stream := io.BytesIO(), **weights, big=np.asfortranarray(normal(0, (2, 3, 4)).astype(">f4")))
    model = {name: np.zeros_like(array) for name, array in weights.items()} | {"big": np.zeros((2, 3, 4), "f4")}
    assert tercet.load(io.BytesIO(stream.getvalue()), model) == {}
    assert_same_weights(model, weights | {"big": normal(0, (2, 3, 4))})


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_array_formats_are_read(version):
    np.lib.format.write_array(member := io.BytesIO(), np.arange(3), version)
    assert read(archive({"w.npy": member.getvalue()}))["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": {"w": np.zeros(2, BFLOAT16)}}, r"'w' \(bfloat16\)"),
        ({"model": {"a\0b": np.zeros(2)}}, "its name"),
        ({"optimizer": SGD([tercet.Matrix([1.0], device="numpy")])}, "the section 'optimizer'"),
        ({"metadata": {"log": "x" * 70_000}}, "at most 65,535"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_a_byte_is_written(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tercet.save(stream := io.BytesIO(), **{"model": [np.zeros(2)], "format": "npz"} | arguments)
    assert not stream.getvalue()


def test_a_save_that_fails_halfway_leaves_no_valid_archive():
    class Failing(Trickle):
        def write(self, data):
            if data == b"\1\2\3":
                raise OSError("failed")
            return self.inner.write(data)

    with pytest.raises(OSError, match="failed"):
        tercet.save(out := Failing(), [np.ones(2), np.array([1, 2, 3], "u1")], format="npz")
    assert not zipfile.is_zipfile(out.inner)


PADDED = npy(data=bytes(1 << 22))
BAD = {
    "need pickle": archive({"w.npy": npy(descr="'|O'")}),
    "the dtype '<U1'": archive({"w.npy": npy(descr="'<U1'")}),
    "a plain dtype": archive({"w.npy": npy(descr="[('a', '<f4')]")}),
    "none negative": archive({"w.npy": npy("(-2,)")}),
    "too large": archive({"w.npy": npy(f"({2**70},)")}),
    "does not match its shape": archive({"w.npy": npy(f"({2**40},)")}),
    "an order and a shape": archive({"w.npy": npy("(" * 4000 + ")" * 4000)}),
    "a header of 4,294,967,295 bytes": archive({"w.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}),
    "expected a NumPy array": archive({"w.npy": b"something else"}),
    "unpacks to more than it declares": archive({"w.npy": PADDED}),
    "unpacks to more than the": archive({"w.npy": PADDED}, file_size=len(npy()), CRC=zlib.crc32(npy())),
    "unpacks to less": archive({"w.npy": npy("(100,)")}, file_size=len(npy("(100,)", data=bytes(400)))),
    "more than its .* can unpack to": archive({"w.npy": npy(f"({2**40},)")}, file_size=2**42),
    "members overlap": archive({"v.npy": npy(), "w.npy": npy()}, compress_size=300),
    "stored or deflated": archive({"w.npy": npy()}, compress_type=zipfile.ZIP_BZIP2),
    "encrypted": archive({"w.npy": npy()}, flag_bits=1),
    "Bad CRC": archive({"w.npy": npy()}, CRC=1),
    "'notes.txt', expected only": archive({"w.npy": npy(), "notes.txt": b""}),
    "got 'w' twice": archive({"v.npy": npy(), "w.npy": npy()}).replace(b"v.npy", b"w.npy"),
    "truncated": archive({"w.npy": npy()})[:-30],
    "newer": saved([np.ones(1)], format="npz", metadata={"a": 1}).replace(b'version":"1"', b'version":"9"'),
    "a single .npy array": npy(),
    "TorchScript": archive({"model/data.pkl": b"", "model/constants.pkl": b""}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_archive_is_refused_with_its_cause(cause):
    assert_refused(BAD[cause], cause)


def test_an_archive_that_is_cut_anywhere_is_refused():
    data = saved({"a": np.ones(2), "b": np.ones(1)}, format="npz", metadata={"examples": 600})
    for length in range(1, len(data)):
        assert_refused(data[:length], "truncated")


def test_a_flipped_byte_is_caught_or_harmless():
    weights = {"a": normal(0, 2), "b": normal(1, 3)}
    data = saved(weights, format="npz")
    for place in range(len(data)):
        try:
            found = read(data[:place] + bytes([data[place] ^ 0x40]) + data[place + 1 :])
        except ValueError:
            continue
        assert_same_weights(found, weights)
