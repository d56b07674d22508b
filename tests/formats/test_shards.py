"""Hugging Face's sharded checkpoints, with shards that the safetensors library writes."""

import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
from tercet import cli
from tercet.formats.weights import files, shards, source
from tests.backends import need
from tests.formats.samples import GOCUNETS, any_bits, archive, assert_same_weights, read, saved
from tests.formats.test_memory import SHAPE, little_memory

try:
    plain_bytes = need("safetensors.numpy").save
except pytest.skip.Exception as reason:
    pytest.skip(str(reason), allow_module_level=True)

INDEX, A, B = "model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
MODEL = {name: any_bits(seed, (3, 5), "i2") for seed, name in enumerate(["2.bias", "2.weight", "10.weight"])}
PLACES = {"10.weight": B, "2.bias": A, "2.weight": A}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_index(places, path=INDEX):
    Path(path).write_text(json.dumps({"metadata": {"total_size": 90, "examples": "7"}, "weight_map": places}, indent=2))
    return path


def write_shards(model=MODEL, places=PLACES, path=INDEX):
    for shard in set(places.values()):
        part = {name: model[name] for name in places if places[name] == shard}
        Path(shard).write_bytes(plain_bytes(part, {"format": "pt", "shard": shard}))
    return write_index(places, path)


def blank():
    return {name: np.zeros_like(array) for name, array in MODEL.items()}


@settings(max_examples=25)
@given(
    st.dictionaries(
        st.text("ab.é0129", max_size=4),
        st.tuples(
            st.sampled_from(["f2", "f8", "u1", "i8", "?"]), st.lists(st.integers(0, 4), max_size=3), st.integers(0, 3)
        ),
        min_size=1,
        max_size=8,
    )
)
def test_any_division_reads_as_the_one_file_would(tensors):
    model = {name: any_bits(n, shape, dtype) for n, (name, (dtype, shape, _)) in enumerate(tensors.items())}
    write_shards(model, {name: f"{shard}.safetensors" for name, (*_, shard) in tensors.items()})
    assert_same_weights(tercet.read_weights(INDEX), read(plain_bytes(model)))


def test_a_load_gives_the_metadata_on_which_the_shards_agree_and_the_strings_of_the_index():
    model = blank()
    assert tercet.load(write_shards(), model) == {"format": "pt", "examples": "7"}
    assert_same_weights(model, MODEL)


def test_links_into_the_folder_of_blobs_are_followed():
    write_shards()
    os.makedirs("snapshots/main")
    os.mkdir("blobs")
    for number, name in enumerate((INDEX, A, B)):
        os.rename(name, f"blobs/{number}")
        os.symlink(f"../../blobs/{number}", f"snapshots/main/{name}")
    assert_same_weights(tercet.read_weights(Path("snapshots/main", INDEX)), MODEL)


def test_a_shard_may_be_a_checkpoint_in_a_subfolder_and_its_checksums_count():
    os.mkdir("parts")
    tercet.save("parts/all", MODEL)
    assert_same_weights(tercet.read_weights(write_index(dict.fromkeys(MODEL, "parts/all"))), MODEL)
    data = Path("parts/all").read_bytes()
    Path("parts/all").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ValueError, match=f"^{INDEX}: shard 'parts/all': it is damaged"):
        tercet.load(INDEX)


def test_every_command_takes_an_index(capsys):
    def run(words):
        assert cli.main(words.split()) == 0
        return capsys.readouterr().out

    x = np.random.default_rng(0).normal(size=(40, 3)).astype("f4")
    np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int))
    data = "--data data.npz --device numpy"
    run(f"train start.npz {data} --epochs 1")
    model = tercet.read_weights("start.npz")
    Path("one").write_bytes(plain_bytes(model))
    write_shards(model, {name: (A, B)[number % 2] for number, name in enumerate(model)})
    assert run(f"evaluate {INDEX} {data}") == run(f"evaluate one {data}")
    assert json.loads(run(f"inspect {INDEX} --json"))["weights"] == json.loads(run("inspect one --json"))["weights"]
    for words in ("convert {} out.npz", "average {0} {0} -o out.npz", f"train {{}} out.npz {data} --epochs 1"):
        results = [(run(words.format(file)), tercet.read_weights("out.npz"))[1] for file in (INDEX, "one")]
        assert_same_weights(*results)

    before = Path(INDEX).read_bytes()
    for words in ("convert {0} {0} --drop metadata", "average {0} -o {0}", f"train {{0}} {{0}} {data}"):
        assert cli.main(words.format(INDEX).split()) == 1
        assert "reads but does not write" in capsys.readouterr().err and Path(INDEX).read_bytes() == before


def test_hundreds_of_shards_take_few_descriptors():
    resource = pytest.importorskip("resource")
    model = {f"w{n}": np.full(2, n) for n in range(300)}
    write_shards(model, {name: f"{name}.safetensors" for name in model})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        weights = tercet.read_weights(INDEX)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same_weights(weights, model)


def test_shards_are_loaded_in_pieces():
    model = {name: np.ones((SHAPE[0] // 2, SHAPE[1]), "f4") for name in "ab"}
    write_shards(model, {"a": A, "b": B})
    target = {name: np.zeros_like(array) for name, array in model.items()}
    with little_memory():
        tercet.load(INDEX, target)
    assert all(array.all() for array in target.values())


def test_a_shard_that_is_replaced_while_it_is_closed_is_noticed(monkeypatch):
    monkeypatch.setattr(source, "_MOST_OPEN", 1)
    with files.opened(write_shards()) as contents:
        Path(B).write_bytes(Path(B).read_bytes()[:-2] + b"xy")
        os.utime(B, (0, 0))
        with pytest.raises(OSError, match=f"shard '{B}': it changed while it was being read"):
            contents.verify()


def with_b(*names):
    return plain_bytes(dict.fromkeys(names, MODEL["2.bias"]))


SECOND_SHARDS = {
    "truncated": (with_b("10.weight")[:-1], r"it is truncated: got \d+ bytes, expected \d+"),
    "empty": (b"", "it is empty"),
    "not fetched": (b"version https://git-lfs.github.com/spec/v1\n", ".*a Git LFS pointer"),
    "lacking": (with_b("other"), "it lacks '10.weight', expected every tensor"),
    "duplicate": (with_b("10.weight", "2.bias"), f"it holds '2.bias', expected that only in '{A}'"),
    "unlisted": (with_b("10.weight", "other"), "it holds 'other', which the index does not list"),
    "an index": (json.dumps({"weight_map": PLACES}).encode(), "got JSON, such as an index, expected a safetensors"),
    "a pickle": (pickle.dumps(list(range(9))), ".*pickle, which can run code"),
    "PyTorch's": (archive({"model/data.pkl": b""}), "got a zip archive, such as a PyTorch"),
}


@pytest.mark.parametrize("fault", SECOND_SHARDS)
def test_a_bad_shard_is_named_and_changes_nothing(fault):
    write_shards(places=dict(reversed(PLACES.items())))
    Path(B).write_bytes(SECOND_SHARDS[fault][0])
    with pytest.raises(ValueError, match=f"^{INDEX}: shard '{B}': {SECOND_SHARDS[fault][1]}"):
        tercet.load(INDEX, model := blank())
    assert_same_weights(model, blank())


OUTSIDE = ["/x", "../x", "a/../../x", "..\\x", "C:\\x", "C:x", "\\x", "\\\\host\\share\\x"]


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        *((PLACES | {"2.bias": name}, "expected a relative name that stays in the index's folder") for name in OUTSIDE),
        ({"2.bias": B, "2.weight": A, "10.weight": A}, f"shard '{B}': it lacks '2.bias'"),
        ({"2.bias": INDEX}, f"shard '{INDEX}': got JSON, such as an index"),
        ({"2.bias": "pytorch_model-00001-of-00002.bin"}, "is a pickle.*use the model's model.safetensors.index.json"),
        *(({"2.bias": name}, "the shard of '2.bias': got .*expected a file name") for name in ("", None, [A])),
        *((places, "its weight_map: got .*expected an object") for places in ({}, [A], None)),
    ],
)
def test_a_bad_index_is_refused(places, cause):
    write_shards()
    with pytest.raises(ValueError, match=f"^{INDEX}: .*{cause}"):
        tercet.read_weights(write_index(places))


@pytest.mark.parametrize("name", ["absent", ".", "a\0b", "\ud800", "n" * 5000], ids=range(5))
def test_missing_shards_are_listed(name):
    write_shards()
    with pytest.raises(FileNotFoundError, match=rf"no file for the shard\(s\) '.*', 'gone', expected.*{INDEX}"):
        tercet.read_weights(write_index(PLACES | {"x": name, "y": "gone"}))


def test_an_index_needs_its_path():
    with open(write_shards(), "rb") as file:
        for stream in (io.BytesIO(Path(INDEX).read_bytes()), file):
            with pytest.raises(ValueError, match="got the index of a sharded model as a stream, expected its path"):
                tercet.read_weights(stream)


def test_an_index_has_a_largest_size(monkeypatch):
    monkeypatch.setattr(shards, "_MAX_INDEX", 100)
    with pytest.raises(ValueError, match=r"got an index of \d+ bytes, expected at most 100"):
        tercet.read_weights(write_shards())


@pytest.mark.parametrize("text", [GOCUNETS, saved({"x": np.ones(2)}, format="gocunets").decode()], ids=range(2))
def test_gocunets_json_with_a_key_named_weight_map_loads_as_ever(text):
    assert_same_weights(read(json.dumps({"weight_map": PLACES} | json.loads(text))), read(text))
