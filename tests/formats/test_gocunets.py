import base64
import io
import json
import math

import numpy as np
import pytest

import tercet
from tests.arrays import normal
from tests.formats.samples import GOCUNETS, any_bits, assert_refused, assert_same_weights, read, saved

EXAMPLE = {"0.weight": np.array([1, 2], "f4").reshape(1, 2, 1, 1), "0.bias": np.full((1, 1, 1, 1), 0.5, "f4")}
DATATYPES = {"Double": "f8", "Float": "f4", "Int32": "i4", "Int8": "i1", "UInt8": "u1"}
INDENTED = json.dumps(json.loads(GOCUNETS), indent="\t")


def entry(array, format="NCHW"):
    datatype = next(name for name, dtype in DATATYPES.items() if array.dtype == dtype)
    data = base64.b64encode(array.tobytes()).decode()
    return {"format": format, "datatype": datatype, "dims": list(array.shape), "data": data}


def layers(*entries):
    return io.BytesIO(json.dumps({"Layers": entries}).encode())


def test_the_example_is_read_and_written_back():
    assert_same_weights(read(GOCUNETS), EXAMPLE)
    dense = {"fc.weight": np.array([[1, 2]], "f4"), "fc.bias": np.array([0.5], "f4")}
    assert saved(dense, metadata={"test_loss": 0.25}, format="gocunets").split() == ["".join(GOCUNETS.split()).encode()]


VARIANTS = {
    "byte-order mark": GOCUNETS.encode("utf-8-sig"),
    "utf-16": GOCUNETS.encode("utf-16"),
    "utf-16 without a mark": GOCUNETS.encode("utf-16-be"),
    "utf-32": GOCUNETS.encode("utf-32"),
    "crlf": INDENTED.replace("\n", "\r\n").encode(),
    "cr": INDENTED.replace("\n", "\r").encode(),
    "blank lines first": b"\n" * 600 + GOCUNETS.encode(),
    "letter case": GOCUNETS.upper().replace("AACAPW", "AACAPw").replace("AAAAPW", "AAAAPw").encode(),
    "lower case": GOCUNETS.replace("Layers", "layers").replace("NCHW", "nchw").replace("CNN", "cnn").encode(),
    "unknown keys": GOCUNETS.replace('"dims"', '"stride":[0],"née":{"a":["]"]},"dims"').encode("cp1252"),
    "null": GOCUNETS.replace("{}", "null").encode(),
    "wrapped base64": GOCUNETS.replace("AACA", "AACA\\r\\n").encode(),
    "values": GOCUNETS.replace('"data":"AACAPwAAAEA="', '"values":[1,2e0]').encode(),
    "both forms": GOCUNETS.replace('"data":"AACA', '"values":[1,2],"data":"AACA').encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_spellings_read_the_same(name):
    assert_same_weights(read(VARIANTS[name]), EXAMPLE)
    assert tercet.load(io.BytesIO(VARIANTS[name])) == {"test_loss": 0.25}


@pytest.mark.parametrize(("datatype", "dtype"), DATATYPES.items())
def test_each_datatype_in_a_file_of_one_tensor(datatype, dtype):
    array = any_bits(0, (2, 3, 1, 2), dtype)
    assert json.loads(saved({"w": array}, format="gocunets")) == entry(array) | {"datatype": datatype}
    assert_same_weights(read(json.dumps(entry(array))), {"tensor": array})
    tercet.load(io.BytesIO(json.dumps(entry(array)).encode()), [target := np.zeros(12, dtype)])
    assert target.tobytes() == array.tobytes()
    old = {"datatype": datatype, "dims": [3], "values": [0, 1, 127]}
    assert_same_weights(read(json.dumps(old)), {"tensor": np.array([0, 1, 127], dtype)})


def test_values_keep_the_sign_of_zero():
    assert np.signbit(read('{"datatype":"Float","dims":[2],"values":[-0,0]}')["tensor"]).tolist() == [True, False]


@pytest.mark.parametrize("metadata", [{}, {"test_loss": 0.0}])
def test_an_absent_test_loss_is_not_zero(metadata):
    data = saved(EXAMPLE, metadata=metadata, format="gocunets")
    assert tercet.load(io.BytesIO(data)) == metadata
    assert (b"test_loss" in data) == bool(metadata)


def test_layouts_are_converted_by_index():
    filters = any_bits(0, (2, 8, 3, 5), "i1")
    last, vectored = np.zeros((2, 3, 5, 8), "i1"), np.zeros((2, 2, 3, 5, 4), "i1")
    for k, c, r, s in np.ndindex(filters.shape):
        last[k, r, s, c] = vectored[k, c // 4, r, s, c % 4] = filters[k, c, r, s]
    for array, format in [(last, "NHWC"), (vectored, "NCHWvectC")]:
        assert_same_weights(read(json.dumps(entry(array, format))), {"tensor": filters})


def test_layers_load_by_position_in_the_models_order_and_shapes():
    filters, dense, bias = normal(0, (4, 2, 3, 3)), normal(1, (5, 4, 2, 2)), normal(2, 4)
    file = layers(
        {"layer": "CNN", "weight": entry(filters.transpose(0, 2, 3, 1), "NHWC"), "bias": entry(bias[None, None, None])},
        {"layer": "ACTIVATION", "weight": {}, "bias": {}, "xtra": {}},
        {"layer": "CNN", "weight": entry(dense.transpose(0, 2, 3, 1), "NHWC")},
    )
    expected = {"z.bias": bias, "z.weight": filters, "a.weight": dense.reshape(5, 16)}
    tercet.load(file, model := {name: np.zeros_like(array) for name, array in expected.items()})
    assert_same_weights(model, expected)


def test_batch_layers_warn_that_running_statistics_are_missing():
    weights = {"bn.weight": normal(0, 3), "bn.bias": normal(1, 3)}
    data = saved(weights, format="gocunets")
    assert json.loads(data)["Layers"][0]["layer"] == "BATCH"
    model = {name: np.ones(3, "f4") for name in (*weights, "bn.running_var")}
    with pytest.warns(UserWarning, match="no running statistics") as caught:
        tercet.load(io.BytesIO(data), model)
    assert caught[0].filename == __file__
    assert_same_weights(model, weights | {"bn.running_var": np.ones(3, "f4")})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([{"layer": "CNNTRANSPOSE", "weight": entry(normal(0, 6))}], "CNNTRANSPOSE layer where the model has 'a.w"),
        ([{"layer": "CNN", "weight": entry(normal(0, 6))}] * 2, r"2 layer\(s\) with weights"),
        ([{"layer": "CNN", "weight": entry(normal(0, 7))}], "mismatched: 'a.weight'"),
        ([{"layer": "CNN", "weight": entry(normal(0, 6, "f8"))}], "got float64"),
        ([{"layer": "CNN", "xtra": entry(normal(0, 6))}], "missing: 'a.weight'; unexpected: 'a.xtra'"),
    ],
)
def test_layers_that_do_not_fit_the_model_are_refused(entries, cause):
    with pytest.raises(ValueError, match=cause):
        tercet.load(layers(*entries), model := {"a.weight": np.zeros((2, 3), "f4")})
    assert not model["a.weight"].any()


@pytest.mark.parametrize(
    ("more", "metadata", "cause"),
    [
        ({"1.weight": np.zeros(2, "f2")}, {}, r"'1.weight' \(float16\)"),
        ({"0.running_mean": np.zeros(2, "f4")}, {}, "no place for '0.running_mean'"),
        ({}, {"epoch": 3}, "the metadata 'epoch'"),
        ({}, {"test_loss": math.nan}, "a test_loss of nan"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_a_byte_is_written(more, metadata, cause):
    with pytest.raises(ValueError, match=cause):
        tercet.save(stream := io.BytesIO(), EXAMPLE | more, metadata=metadata, format="gocunets")
    assert not stream.getvalue()


DATA = '"data":"AACAPwAAAEA="'


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("AACAPwAAAEA=", "AACAPw_AAEA=", r"Layers\[0\].weight.data is not standard base64"),
        ("AACAPwAAAEA=", "AACAPwAAAEA", "not standard base64"),
        ("AACAPwAAAEA=", "AACAPwAAAEé=", "not standard base64"),
        ("[1,2,1,1]", "[1,3,1,1]", "got 8 bytes, expected 12"),
        ("[1,2,1,1]", "[1,-2,-1,1]", "none negative"),
        ("[1,2,1,1]", "[2.5]", "whole numbers"),
        ("[1,2,1,1]", "[1e999]", "whole numbers"),
        ("[1,2,1,1]", "[1000000,1000000]", "expected 4,000,000,000,000"),
        ("[1,2,1,1]", "[1e18,1e18]", "too large"),
        ('"dims":[1,2,1,1],', "", "weight.dims"),
        ("," + DATA, "", "got 0 bytes"),
        (DATA, '"values":[1]', "got 1 numbers, expected 2"),
        (DATA, '"values":[1,"2"]', r"values\[1\]: got '2'"),
        (DATA, '"values":[1,1e39]', "a number that float32 holds"),
        (DATA, '"values":[1,3],' + DATA, "data and values that differ"),
        ('"Float","dims":[1,2,1,1],' + DATA, '"Int8","dims":[1],"values":[128]', "a number that int8 holds"),
        ('"Float","dims":[1,2,1,1],' + DATA, '"Int32","dims":[1],"values":[0.5]', "a number that int32 holds"),
        ("Float", "Half", "datatype: got 'Half'"),
        ("NCHW", "CHWN", "format: got 'CHWN'"),
        ("NCHW", "NCHWvectC", "expected 8-bit"),
        ("CNN", "LSTM", "layer: got 'LSTM'"),
        ("0.25", '"low"', "test_loss: got 'low'"),
        ('"xtra"', '"Bias"', "differ only in letter case"),
        ("Layers", "Levels", "expected gocunets weights"),
        pytest.param("{}", "[" * 1_000_000 + "]" * 1_000_000, "nested too deeply", id="deep"),
        pytest.param("{}}]}", '"' + '\\"' * 200_000, "truncated", id="quotes"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(old, new, cause):
    assert_refused(GOCUNETS.replace(old, new, 1), cause)


def test_a_file_that_is_cut_anywhere_says_so():
    for length in range(1, len(GOCUNETS)):
        assert_refused(GOCUNETS[:length], "truncated")
