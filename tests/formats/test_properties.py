"""Seeded round trips, and seeded fuzzing of the readers."""

import contextlib
import io
import json
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tercet
from tercet.formats.weights import tensor
from tests.arrays import BFLOAT16
from tests.formats.runs import Run
from tests.formats.samples import (
    GOCUNETS,
    any_bits,
    archive,
    assert_same_weights,
    npy,
    read,
    saved,
    with_record,
)

NUMPY_DTYPES = ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
KEYS = st.text(max_size=5) | st.sampled_from(["$", "$$", "$float", "$tensor"])
DATA = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)
ANY_SHAPE = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


@st.composite
def arrays(draw, dtypes, shapes=ANY_SHAPE):
    """Any bits, with the axes stored in any order and direction."""
    shape = draw(shapes)
    order = draw(st.permutations(range(len(shape))))
    stored = any_bits(draw(st.integers(0, 99)), [shape[axis] for axis in order], draw(st.sampled_from(dtypes)))
    steps = [slice(None, None, draw(st.sampled_from([1, -1]))) for _ in shape]
    return stored.transpose(np.argsort(order).tolist())[(*steps, ...)]


def check_round_trip(format, weights, metadata, piece):
    model = {name: np.zeros_like(array) for name, array in weights.items()}
    with mock.patch.object(tensor, "PIECE", piece):
        data = saved(weights, metadata=metadata, format=format)
        assert repr(tercet.load(io.BytesIO(data), model)) == repr(metadata)
    assert_same_weights(model, weights)
    assert_same_weights(read(data), weights)


@pytest.mark.parametrize(("format", "dtypes"), [("safetensors", [*NUMPY_DTYPES, BFLOAT16]), ("npz", NUMPY_DTYPES)])
@given(data=st.data(), metadata=st.dictionaries(KEYS, DATA, max_size=3), piece=st.integers(1, 40))
def test_named_formats_round_trip(format, dtypes, data, metadata, piece):
    names = st.text(st.characters(codec="utf-8", exclude_characters="\0\\"), max_size=6)
    check_round_trip(format, data.draw(st.dictionaries(names, arrays(dtypes), min_size=1, max_size=4)), metadata, piece)


@given(
    tensors=st.lists(
        arrays(["f8", "f4", "i4", "i1", "u1"], st.tuples(*[st.integers(0, 3)] * 4)), min_size=1, max_size=7
    ),
    metadata=st.dictionaries(st.just("test_loss"), st.floats(allow_nan=False, allow_infinity=False)),
    piece=st.integers(1, 40),
)
def test_gocunets_round_trips(tensors, metadata, piece):
    weights = {f"{n // 3}.{('weight', 'bias', 'xtra')[n % 3]}": array for n, array in enumerate(tensors)}
    check_round_trip("gocunets", weights, metadata, piece)


SEEDS = {
    "safetensors": saved({"a": np.ones((2, 2), "f4"), "b": np.ones(3, "i1")}).replace(b"tercet.", b"others."),
    "npz": saved({"a": np.ones((2, 2), "f4")}, metadata={"a": 1}, format="npz"),
    "npy": npy(),
    "gocunets": GOCUNETS.encode(),
}
WORDS = [b"", b"-1", b"0", b"9" * 30, b"1e999", b"null", b"true", b"[]", b"{}", b'"', b"\xff\xff\xff\xff", b"\x1b"]


@pytest.mark.parametrize("name", SEEDS)
def test_a_mangled_file_is_read_or_refused_by_name(name):
    generator, refused = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(SEEDS[name])
        for _ in range(generator.randint(1, 3)):
            start, word = generator.randrange(len(data)), generator.choice([*WORDS, generator.randbytes(1)])
            data[start : start + generator.choice([len(word), len(word), 1])] = word
        try:
            read(archive({"w.npy": data}) if name == "npy" else data)
        except ValueError as error:
            assert str(error).startswith("the stream: ") and str(error).isprintable()
            refused += 1
    assert refused > 500


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


def test_any_wrong_value_in_a_record_loads_whole_or_changes_nothing():
    source, target, generator = Run("float32").train(1), Run("float32", blank=True), random.Random(0)
    data, blank = saved(source.params, source.optimizer), saved(target.params, target.optimizer)
    wrong = [None, True, -1, 0.5, 10**400, "x", [], [[]], {}, {"$float": "nan"}, {"$tensor": "scale"}]

    def spoil(record):
        parent, key = generator.choice(list(places(record)))
        parent[key] = json.loads(json.dumps(generator.choice(wrong)))

    for _ in range(300):
        with contextlib.suppress(ValueError):
            tercet.load(io.BytesIO(with_record(data, spoil)), target.params, target.optimizer)
            assert saved(target.params) == saved(source.params)
            tercet.load(io.BytesIO(blank), target.params, target.optimizer)
        assert saved(target.params, target.optimizer) == blank
