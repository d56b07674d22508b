"""No call holds a second copy of a model, even of one that is a single tensor."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import tercet
from tercet import Matrix, cli
from tercet.optim import Adam
from tests.backends import on
from tests.formats.samples import Trickle, archive, assert_refused, container, npy, saved

SHAPE = (2048, 4096)
NBYTES = 4 * SHAPE[0] * SHAPE[1]


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < NBYTES / 4
    finally:
        tracemalloc.stop()


@on("numpy", "pocl")
def test_a_checkpoint_is_saved_and_loaded_in_pieces(device, tmp_path):
    model = {"w": Matrix(np.ones(SHAPE, "f4"), device=device)}
    optimizer = Adam(model)
    with little_memory():
        tercet.save(tmp_path / "run", model, optimizer)
        tercet.load(tmp_path / "run", model, optimizer)


@pytest.mark.parametrize("format", ["safetensors", "npz"])
def test_a_strided_array_is_loaded_from_a_spooled_stream_in_pieces(format):
    stream, target = Trickle(saved([np.ones(SHAPE, "f4")], format=format), most=1 << 20), np.zeros(SHAPE[::-1], "f4").T
    with little_memory():
        tercet.load(stream, [target])
    assert target.all()


def test_the_commands_work_in_pieces(tmp_path):
    tercet.save(path := tmp_path / "w.npz", [np.ones(SHAPE, "f4")])
    with little_memory():
        assert cli.main(["convert", str(path), str(tmp_path / "w.json")]) == 0
        assert cli.main(["inspect", str(path)]) == 0


def test_what_a_bad_file_declares_or_hides_is_never_allocated():
    bombs = [
        archive({"w.npy": npy(data=bytes(NBYTES))}, file_size=len(npy())),
        archive(
            {"w.npy": npy(f"({NBYTES // 4},)", data=np.random.default_rng(0).bytes(50_000))}, file_size=NBYTES + 76
        ),
        container({"w": {"dtype": "U8", "shape": [NBYTES], "data_offsets": [0, NBYTES]}}),
        (99_000_000).to_bytes(8, "little") + b"{}",
        f'{{"datatype":"Float","dims":[{NBYTES}],"values":[1]}}',
    ]
    with little_memory():
        for data in bombs:
            assert_refused(data, "unpacks|truncated|expected")
