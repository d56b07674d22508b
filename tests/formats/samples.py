"""Files and streams for the tests, built without the code under test where that matters."""

import io
import json
import zipfile
import zlib

import numpy as np
import pytest

import tercet

GOCUNETS = """{"test_loss":0.25,"Layers":[{"layer":"CNN",
  "weight":{"format":"NCHW","datatype":"Float","dims":[1,2,1,1],"data":"AACAPwAAAEA="},
  "bias":{"format":"NCHW","datatype":"Float","dims":[1,1,1,1],"data":"AAAAPw=="},"xtra":{}}]}"""


class Trickle:
    """A stream that cannot seek, and moves a few bytes a call."""

    def __init__(self, data=b"", most=7):
        self.inner, self.most = io.BytesIO(data), most

    def read(self, count):
        return self.inner.read(min(count, self.most))

    def write(self, data):
        return self.inner.write(data[: self.most])


def saved(model, optimizer=None, **options):
    tercet.save(stream := io.BytesIO(), model, optimizer, **options)
    return stream.getvalue()


def read(data):
    return tercet.read_weights(io.BytesIO(data.encode() if isinstance(data, str) else data))


def assert_refused(data, cause):
    with pytest.raises(ValueError, match=f"^the stream: .*{cause}"):
        read(data)


def assert_same_weights(actual, expected):
    """The names in order, and every bit, those of NaNs too."""
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name


def any_bits(seed, shape, dtype):
    dtype, generator = np.dtype(dtype), np.random.default_rng(seed)
    data = generator.integers(2 if dtype.kind == "b" else 256, size=int(np.prod(shape)) * dtype.itemsize, dtype="u1")
    return data.view(dtype).reshape(shape)


def container(header, data=b""):
    """A safetensors file."""
    text = header if isinstance(header, bytes) else json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + data


def taken_apart(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def resealed(data, change):
    """A checkpoint whose metadata `change` has edited, with the header's checksum as the manual defines it."""
    header, body = taken_apart(data)
    change(header["__metadata__"])
    raw = container(header)
    return raw[:42] + b"%08x" % zlib.crc32(raw[:42] + raw[50:]) + raw[50:] + body


def with_record(data, change):
    """The same for its record of contents."""

    def edit(metadata):
        change(record := json.loads(metadata["tercet.contents"]))
        metadata["tercet.contents"] = json.dumps(record)

    return resealed(data, edit)


def npy(shape="(2,)", descr="'<f4'", data=bytes(8)):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + data


def archive(members, method=zipfile.ZIP_DEFLATED, **declared):
    """`declared` overrides what the directory says of each member."""
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as out:
        for name, data in members.items():
            out.writestr(name, data)
            for field, value in declared.items():
                setattr(out.getinfo(name), field, value)
    return stream.getvalue()
