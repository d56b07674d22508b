"""The bytes of a checkpoint: against the safetensors library, against the manual, and damaged."""

import io
import json
import os
import pickle
import zlib

import ml_dtypes
import numpy as np
import pytest

import tercet
from tercet.formats.weights import checkpoint, source
from tercet.optim import SGD
from tests.arrays import normal
from tests.backends import need
from tests.formats.runs import Run
from tests.formats.samples import (
    any_bits,
    assert_refused,
    assert_same_weights,
    container,
    read,
    resealed,
    saved,
    taken_apart,
    with_record,
)

DTYPES = ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8"]
WEIGHTS = {f"w{n}": any_bits(n, [(3,), (), (2, 0), (3, 1, 5)][n % 4], dtype) for n, dtype in enumerate(DTYPES)}
SMALL = saved({"w": np.ones(2, "f4")})


def test_the_library_reads_what_tercet_writes(tmp_path):
    tercet.save(tmp_path / "w", WEIGHTS)
    theirs = need("safetensors.numpy").load_file(tmp_path / "w")
    assert theirs.keys() == WEIGHTS.keys()
    assert_same_weights({name: theirs[name] for name in WEIGHTS}, WEIGHTS)


def test_tercet_reads_what_the_library_writes(tmp_path):
    need("safetensors.numpy").save_file(WEIGHTS, tmp_path / "w", metadata={"note": "é"})
    assert_same_weights(tercet.read_weights(tmp_path / "w"), WEIGHTS)
    assert tercet.load(tmp_path / "w") == {"note": "é"}


def test_eight_bit_floats_from_pytorch_keep_their_values():
    torch, library = need("torch"), need("safetensors.torch")
    names = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
    weights = read(library.save({name: torch.tensor([0.5, -3.0]).to(getattr(torch, name)) for name in names}))
    assert {name: (x.dtype.name, x.tolist()) for name, x in weights.items()} == {n: (n, [0.5, -3]) for n in names}


def test_a_checkpoint_is_what_the_manual_says(tmp_path):
    run = Run("bfloat16-master").train(1).save(path := tmp_path / "run")
    header, body = taken_apart(data := path.read_bytes())
    metadata = header.pop("__metadata__")
    assert metadata["tercet.version"] == "1"
    assert data[8:50] == b'{"__metadata__":{"tercet.header":"%08x' % zlib.crc32(data[:42] + data[50 : -len(body)])
    checksums = {name: f"{zlib.crc32(body[slice(*entry['data_offsets'])]):08x}" for name, entry in header.items()}
    assert json.loads(metadata["tercet.checksums"]) == checksums
    record = json.loads(metadata["tercet.contents"], parse_constant=pytest.fail)
    assert record["weights"] == [{"name": name} for name in run.params]
    assert record["metadata"]["best"] == {"$float": "inf"}
    name = record["sections"]["optimizer"]["state"]["fc.bias"]["residual"]["$tensor"]
    expected = run.optimizer.state_dict()["state"]["fc.bias"]["residual"]
    assert_same_weights({name: need("safetensors.numpy").load_file(path)[name]}, {name: expected})


def test_every_tensor_is_aligned():
    header, body = taken_apart(data := saved(WEIGHTS))
    assert (len(data) - len(body)) % 8 == 0
    assert all(header[name]["data_offsets"][0] % array.itemsize == 0 for name, array in WEIGHTS.items())


@pytest.mark.parametrize("mask", [0x01, 0x02, 0x20, 0x29, 0x80, 0xFF])
def test_a_flipped_byte_is_caught_wherever_it_is(mask):
    params = {"w": normal(0, 2)}
    data = saved(params | {"mask": np.ones(2, bool)}, SGD(params, momentum=0.5), metadata={"loss": 0.5})
    for place in range(len(data)):
        assert_refused(data[:place] + bytes([data[place] ^ mask]) + data[place + 1 :], "")


def test_a_file_that_is_cut_anywhere_says_so():
    for length in range(1, len(SMALL)):
        assert_refused(SMALL[:length], "truncated")


def test_any_nonzero_byte_is_true():
    assert read(saved([np.array([0, 1, 7], "u1").view(bool)]))["0"].tobytes() == b"\0\1\1"


def test_a_checkpoint_that_another_program_rewrote_says_what_to_do():
    metadata = taken_apart(SMALL)[0]["__metadata__"]
    assert_refused(need("safetensors.numpy").save({"w": np.ones(2)}, metadata), "another program.*leave out")


def test_a_newer_version_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 2)
        data = saved([np.ones(2)])
    assert_refused(data, "format version 2, which is newer")


def test_keys_and_sections_that_a_later_release_adds_are_passed_over():
    def add(record):
        record["sections"]["network"] = {"kind": "mlp", "mean": {"$tensor": "extra"}}
        record["weights"] = [{"name": "w", "frozen": True}]
        record["signature"] = 1

    assert list(read(with_record(saved({"w": np.ones(2), "extra": np.ones(1)}), add))) == ["w"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": None}, "its weights"),
        ({"weights": [{"name": "v"}]}, "the name of a tensor in the file"),
        ({"weights": [{"name": "w", "layout": "CHWN"}]}, "the layout of 'w'"),
        ({"weights": [{"name": "w", "layout": "NCHWvectC"}]}, "expected 8-bit"),
        ({"weights": [{"name": "w", "dtype": "complex128"}]}, "pairs of float64"),
        ({"metadata": [1]}, "its metadata"),
        ({"metadata": {"a": {"$tensor": "w"}}}, "the tag"),
        ({"sections": {"a": {"$tensor": "w"}}}, "an unused tensor"),
        ({"weights": [], "sections": {"a": [{"$tensor": "w"}] * 2}}, "an unused tensor"),
        ({"sections": {"a": {"$code": "x"}}}, "the tag"),
    ],
)
def test_a_wrong_record_is_refused_although_its_checksum_matches(change, cause):
    assert_refused(with_record(SMALL, lambda record: record.update(change)), cause)


@pytest.mark.parametrize("checksums", ["{}", '{"w":12345678}'])
def test_a_tensor_without_a_checksum_is_refused(checksums):
    assert_refused(
        resealed(SMALL, lambda metadata: metadata.update({"tercet.checksums": checksums})), "no checksum for 'w'"
    )


def plain(data=bytes(8), **changes):
    return container({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}, data)


BAD = {
    "it is empty": b"",
    "none negative": plain(shape=[-2]),
    "whole numbers": plain(shape=[2.0]),
    "too large": plain(shape=[0, 2**62, 2**62]),
    "65 axes": plain(shape=[1] * 65),
    "8 bytes of data, expected 12": plain(shape=[3]),
    "truncated: got .* expected 4,398,046,511": plain(shape=[2**40], data_offsets=[0, 2**42]),
    "goes on after its last tensor": plain(bytes(9)),
    "no gap or overlap": plain(bytes(12), data_offsets=[4, 12]),
    "a start and an end": plain(data_offsets=[8]),
    "the dtype of 'w': got 'F4'": plain(dtype="F4"),
    "declares a header of 9,223,372,036,854,775,808": (2**63).to_bytes(8, "little") + b"{}",
    "nested too deeply": container(b'{"w":' + b"[" * 1_000_000),
    "not valid JSON": container(b'{"\xff":1}'),
    "the key 'w' twice": container(b'{"w":1,"w":2}'),
    "an object of strings": container({"__metadata__": {"loss": 1}}),
    "another pickle": pickle.dumps({"w": [1.0]}),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "starts with b'```json": b"```json\n{}\n```",
    "web page": b"<!DOCTYPE html>",
    r"starts with b'\\x1b": b"\x1b[2J and some more",
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause):
    assert_refused(BAD[cause], cause)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_file_is_refused_with_how_to_convert_it(is_zip):
    torch = need("torch")
    torch.save({"w": torch.ones(2)}, stream := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    assert_refused(stream.getvalue(), r"tercet\.save.*torch\.jit\.load")


@pytest.mark.parametrize("length", [ord("{"), ord("["), 0x0280, 0x4B50, 0x8B1F])
def test_a_header_length_that_looks_like_another_format_is_read(length):
    assert read(container(b"{}".ljust(length))) == {}


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"else")


def after_verifying(monkeypatch, action):
    verify = source.Source.verify
    monkeypatch.setattr(source.Source, "verify", lambda self: (verify(self), action()))


@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 100)])
def test_bytes_that_change_after_verification_never_reach_the_model(change, tmp_path, monkeypatch):
    tercet.save(path := tmp_path / "w", [np.ones(2), np.ones(2)])
    after_verifying(monkeypatch, lambda: change(path))
    with pytest.raises(OSError, match=r"changed while it was being read.*partly loaded"):
        tercet.load(path, model := [np.zeros(2), np.zeros(2)])
    assert not model[1].any()


def test_a_file_that_is_touched_before_verification_ends_changes_nothing(tmp_path, monkeypatch):
    tercet.save(path := tmp_path / "w", [np.ones(2)])
    verify = source.Source.verify
    monkeypatch.setattr(source.Source, "verify", lambda self: (os.utime(path, (1, 1)), verify(self)))
    with pytest.raises(OSError, match=r"changed while it was being read$"):
        tercet.load(path, model := [np.zeros(2)])
    assert not model[0].any()


@pytest.mark.skipif(os.name != "posix", reason="an open file cannot be replaced")
def test_a_save_during_a_load_does_not_disturb_it(tmp_path, monkeypatch):
    tercet.save(path := tmp_path / "w", [np.ones(2)])
    after_verifying(monkeypatch, lambda: tercet.save(path, [np.full(2, 2.0)]))
    tercet.load(path, model := [np.zeros(2)])
    assert model[0].tolist() == [1, 1]
