import itertools
import json
import os

import numpy as np
import pytest

import tercet
from tercet import cli
from tests.arrays import BFLOAT16, normal
from tests.formats.runs import METADATA, Run
from tests.formats.samples import any_bits, assert_same_weights, saved, taken_apart, with_record

FILTERS = any_bits(0, (2, 32, 3, 5), "i1")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(words):
    assert cli.main(["convert", *words.split()]) == 0


def test_every_kind_and_role_survives_each_route_between_the_formats(tmp_path):
    tensor = {"format": "NCHW", "datatype": "Int8", "dims": [1, 3], "data": "AQID"}
    kinds = {"CNNTRANSPOSE": ["weight"], "BATCH": ["weight", "bias"], "ACTIVATION": ["xtra"], "CNN": []}
    layers = [
        {"layer": kind} | {role: tensor if role in roles else {} for role in ("weight", "bias", "xtra")}
        for kind, roles in kinds.items()
    ]
    (tmp_path / "start").write_text(json.dumps(document := {"test_loss": 0, "Layers": layers}))
    for first, second in itertools.product(["safetensors", "npz", "json"], repeat=2):
        for words in (f"start a.{first}", f"a.{first} b.{second}", f"b.{second} end --format gocunets"):
            convert(words)
        assert json.loads((tmp_path / "end").read_text()) == document


def test_a_checkpoint_still_resumes_after_its_layout_is_changed_in_place():
    run = Run("int8-state").train(3).save("run.safetensors")
    convert("run.safetensors run.safetensors --layout NHWC")
    assert Run("int8-state", blank=True).load("run.safetensors").digest() == run.digest()


def test_a_section_from_a_later_release_is_carried_along(tmp_path):
    def add(record):
        record["sections"]["network"] = {"mean": {"$tensor": record["weights"].pop()["name"]}}

    (tmp_path / "a").write_bytes(with_record(saved({"w": np.ones(2), "m": np.ones(1)}), add))
    convert("a b.safetensors")
    assert list(taken_apart((tmp_path / "b.safetensors").read_bytes())[0]) == ["__metadata__", "w", "network/mean"]


LAYOUTS = {
    "NCHW": FILTERS,
    "NHWC": np.einsum("kcrs->krsc", FILTERS),
    "NCHWvectC": np.einsum("kcvrs->kcrsv", FILTERS.reshape(2, 8, 4, 3, 5)),
    "NCHWvectC --vector 32": np.einsum("kcvrs->kcrsv", FILTERS.reshape(2, 1, 32, 3, 5)),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(LAYOUTS, repeat=2)))
def test_each_layout_converts_to_each(first, second, tmp_path):
    tercet.save("a.npz", {"weight": FILTERS})
    convert(f"a.npz b.json --layout {first}")
    convert(f"b.json c.safetensors --layout {second}")
    header, body = taken_apart((tmp_path / "c.safetensors").read_bytes())
    assert (header["0.weight"]["shape"], body) == (list(LAYOUTS[second].shape), LAYOUTS[second].tobytes())
    assert_same_weights(tercet.read_weights("c.safetensors"), {"0.weight": FILTERS})


def test_a_dense_layer_gets_four_axes_in_the_layout(tmp_path):
    tercet.save("a.npz", {"fc.weight": normal(0, (3, 4)), "fc.bias": normal(1, 3)})
    convert("a.npz b.json --layout NHWC")
    [layer] = json.loads((tmp_path / "b.json").read_text())["Layers"]
    assert (layer["weight"]["dims"], layer["bias"]["dims"]) == ([3, 1, 1, 4], [1, 1, 1, 3])


def test_floats_and_integers_convert_separately_and_round_once():
    tercet.save("a.npz", {"w": np.array([1 + 2**-8 + 2**-40, -np.inf]), "count": np.array(7), "mask": np.ones(1, bool)})
    convert("a.npz b.safetensors --dtype bfloat16 --dtype int32")
    expected = {"w": np.array([1 + 2**-7, -np.inf], BFLOAT16), "count": np.array(7, "i4"), "mask": np.ones(1, "i4")}
    assert_same_weights(tercet.read_weights("b.safetensors"), expected)


def test_what_is_dropped_or_converted_on_request_is_no_obstacle():
    run = Run("bfloat16-master").train(1).save("run")
    convert("run a.npz --drop optimizer --dtype float32 --drop s?ale --drop best")
    expected = {name: run.params[name].numpy().astype("f4") for name in ("fc.weight", "fc.bias")}
    assert_same_weights(tercet.read_weights("a.npz"), expected)
    assert tercet.load("a.npz") == {key: value for key, value in METADATA.items() if key != "best"}
    convert("a.npz b.json --drop metadata")
    assert tercet.load("b.json") == {}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run out.npz", "out.npz: an .npz file cannot hold the section 'optimizer'"),
        ("run out.npz --drop optimizer", "'fc.weight' (bfloat16)"),
        ("run out.json --drop optimizer --dtype float32", "the metadata 'epoch'"),
        ("run out.safetensors --dtype float32", "run: its optimizer state would not fit"),
        ("run out.safetensors --dtype int8", "no integer weights"),
        ("run out.safetensors --drop optimiser", "like 'optimiser'"),
        ("run out.safetensors --layout NCHWvectC", "8-bit integers"),
        ("run out.safetensors --vector 32", "no effect"),
        ("run out.pt", "expected the suffix"),
        ("run absent/out.safetensors", "absent/out.safetensors"),
        ("absent out.npz", "'absent'"),
        ("wide out.npz --dtype float16", "'w' has the value 1000000.0"),
        ("wide out.npz --dtype uint8", "'q' has the value -1"),
        ("wide out.npz --layout NHWC", "'q' (NHWC)"),
        ("wide out.safetensors --layout NCHWvectC", "'q' has 3 channels"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_no_file(words, cause, capsys):
    Run("bfloat16-master").save("run")
    tercet.save("wide", {"w": np.array([1, 1e6]), "q": np.full((1, 3, 2, 2), -1, "i1")})
    assert cli.main(["convert", *words.split()]) == 1
    error = capsys.readouterr().err
    assert error.startswith("tercet: error: ") and cause in error and error.count("\n") == 1
    assert sorted(os.listdir()) == ["run", "wide"]


@pytest.mark.parametrize(
    ("words", "inputs", "warns"),
    [
        ("out.json", 12, True),
        ("out.safetensors --layout NHWC", 12, True),
        ("out.npz", 12, False),
        ("out.json", 3, False),
    ],
)
def test_a_dense_weight_that_keeps_the_order_of_one_layout_is_pointed_out(words, inputs, warns, capsys):
    shapes = {"conv.weight": (3, 2, 2, 2), "fc.weight": (2, inputs), "last.weight": (2, 6)}
    tercet.save("in.npz", {name: np.ones(shape, "f4") for name, shape in shapes.items()})
    convert(f"in.npz {words}")
    assert capsys.readouterr().err.startswith("warning: the inputs of 'fc.weight' stay in the order") == warns
