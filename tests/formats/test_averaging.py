import io
import os
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tercet
from tercet import cli, nn
from tercet.formats.weights import files
from tercet.formats.weights.tensor import PIECE
from tercet.optim import SGD, Adam
from tests.arrays import BFLOAT16, FLOATS, assert_same_bits, normal
from tests.formats.samples import GOCUNETS, Trickle, assert_same_weights, container, read, saved, with_record

LARGEST = np.finfo("f8").max


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, w=(1.0, 2.0), **metadata):
    tercet.save(path, w if isinstance(w, dict) else {"w": np.asarray(w)}, metadata=metadata)
    return path


def mean_of(arrays, counts=None, **options):
    counts = counts or [None] * len(arrays)
    streams = [io.BytesIO(saved({"w": x}, metadata={"examples": n})) for x, n in zip(arrays, counts)]
    tercet.average(streams, out := io.BytesIO(), **options)
    return read(out.getvalue())["w"]


def exact_mean(column, counts):
    return sum(Fraction(float(x)) * n for x, n in zip(column, counts)) / sum(counts)


def refusal(paths, **options):
    """The message of a call that must leave the folder as it was."""
    write("out.npz", [7.0])
    before = sorted(os.listdir())
    with pytest.raises(ValueError) as caught:
        tercet.average(paths, "out.npz", **options)
    assert sorted(os.listdir()) == before and tercet.read_weights("out.npz")["w"] == 7
    return str(caught.value)


def archive(path, *layers, seed=0, loss=None, **options):
    model = nn.Sequential(nn.Linear(3, 2, device="numpy"), *layers).initialize(seed)
    with tercet.TrainingSession(model, loss or nn.CrossEntropyLoss(), SGD(model.parameters()), **options) as session:
        session.save(path)
    return path


@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data(), counts=st.lists(st.integers(0, 2**53) | st.integers(0, 9), min_size=1, max_size=5).filter(any))
def test_any_finite_values_give_the_exact_mean_but_for_rounding(dtype, data, counts):
    info = ml_dtypes.finfo(dtype)
    values = st.floats(-float(info.max), float(info.max))
    arrays = [np.array(data.draw(st.lists(values, min_size=3, max_size=3))).astype(dtype) for _ in counts]
    result = mean_of(arrays, counts)
    assert result.dtype == dtype
    for got, *column in zip(result, *arrays):
        exact, size = exact_mean(column, counts), exact_mean(map(abs, column), counts)
        last_place = max(abs(exact) * Fraction(float(info.eps)), Fraction(float(info.smallest_subnormal)))
        # The sum itself is rounded in float64 a few times for each file.
        slack = len(counts) * (size / 2**51 + Fraction(4, 2**1074))
        assert abs(Fraction(float(got)) - exact) <= last_place / 2 + slack


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_tensors_of_many_pieces_match_numpy_when_only_some_pieces_differ(suffix):
    arrays, counts = [normal(seed, (3, PIECE + 5)) for seed in range(3)], [5, 1000, 70]
    arrays[1][0] = arrays[2][0] = arrays[0][0]
    arrays[1][1] = arrays[0][1]
    paths = [write(f"{n}.{suffix}", x, examples=n) for x, n in zip(arrays, counts)]
    tercet.average(paths, out := f"out.{suffix}")
    expected = np.average(np.array(arrays, "f8"), axis=0, weights=counts).astype("f4")
    assert_same_bits(tercet.read_weights(out)["w"], expected)
    assert tercet.load(out) == {"examples": 1075}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mean_just_past_a_tie_is_rounded_once(dtype):
    low, high = (np.array([x]).astype(dtype) for x in (1, 1 + float(ml_dtypes.finfo(dtype).eps)))
    assert_same_bits(mean_of([low, high], [2**30, 2**30 + 1]), high)
    assert_same_bits(mean_of([low, high], [2**30, 2**30]), low)


def test_the_sum_is_in_float64():
    assert mean_of([np.float32([x]) for x in (2**24, 1, 1, -(2**24))]) == 0.5


def test_the_largest_values_and_weights_do_not_overflow():
    arrays = [np.array([LARGEST, -LARGEST, x]) for x in (LARGEST, -LARGEST, 0)]
    with np.errstate(all="raise"):
        for weights in ([1e308] * 3, [5e-324] * 3, [0.1] * 3):
            np.testing.assert_allclose(mean_of(arrays, weights=weights) / LARGEST, [1, -1, 0], atol=1e-15)


def test_what_all_files_agree_on_keeps_its_bits():
    model = {
        "double": np.append(normal(0, 99, "f8"), [-0.0, 5e-324]),
        "seed": np.array(2**64 - 1, "u8"),
        "mask": np.array([True, False]),
        "codes": np.array([1.5]).astype(ml_dtypes.float8_e4m3fn),
        "empty": np.zeros((0, 3), BFLOAT16),
    }
    paths = [write(f"{n}", model, examples=n) for n in (3, 7, 11)]
    for chosen in (paths[:1], paths):
        tercet.average(chosen, "out")
        assert_same_weights(tercet.read_weights("out"), model)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_integers_round_to_nearest_even(dtype):
    arrays = np.array([[127, 0, 1, 10], [125, 1, 2, 13]], dtype)
    assert_same_bits(mean_of(arrays), np.array([126, 0, 2, 12], dtype))
    assert_same_bits(mean_of([np.array(x, dtype) for x in (10, 13)], [3, 1]), np.array(11, dtype))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_values_keep_both_parts(dtype):
    result = mean_of(np.array([[1 + 2j, 4j], [5 - 2j, 8]], dtype), [3, 1])
    assert result.dtype == dtype and result.tolist() == [2 + 1j, 2 + 3j]


@pytest.mark.parametrize(("dtype", "value"), [(bool, 1), (ml_dtypes.float8_e5m2, 1), ("i8", -(2**63)), ("u8", 2**60)])
def test_values_that_cannot_be_averaged_must_agree(dtype, value):
    paths = [write("a", np.zeros(1, dtype)), write("b", np.array([value]).astype(dtype))]
    assert refusal(paths).startswith("b: 'w' differs between the files")


def test_without_counts_the_mean_is_plain_and_records_none():
    np.savez("a.npz", w=[1.0, 2.0])
    tercet.average(["a.npz", write("b", [2.0, 6.0])], "out.npz")
    with np.load("out.npz") as out:
        assert out["w"].tolist() == [1.5, 4]
    assert tercet.load("out.npz") == {}


def test_averages_nest():
    a, b, c = (write(f"{n}.npz", [x], examples=n) for x, n in ((8.0, 1), (4.0, 3), (1.0, 4)))
    tercet.average([a, b], "ab")
    tercet.average(["ab", c], "abc")
    assert tercet.read_weights("abc")["w"] == 3 and tercet.load("abc") == {"examples": 8}


def test_counts_in_some_files_only_are_refused_unless_weights_are_given():
    a, b = write("a", [0.0], examples=1200), write("b", [4.0])
    assert refusal([a, b]).startswith("b: its count of examples: got none, but a has 1,200")
    assert refusal([b, a]).startswith("a: its count of examples: got 1,200, but b has none")
    tercet.average([a, b], "out", weights=np.float32([0.5, 1.5]))
    assert tercet.read_weights("out")["w"] == 3 and tercet.load("out") == {}


@pytest.mark.parametrize("count", [-1, 1.5, True, "many", "-3", [3], float("nan"), float("inf"), 2**53 + 1, 10**400])
def test_a_bad_count_is_refused(count):
    paths = [write("a", examples=1), write("b", examples=count)]
    assert refusal(paths).startswith("b: its count of examples: got ")


def test_a_count_may_be_zero_a_whole_float_or_a_string_of_plain_safetensors():
    header = {"__metadata__": {"examples": "3"}, "w": {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}}
    paths = [write("a", [1e300], examples=0), io.BytesIO(container(header, bytes(8))), write("c", [4.0], examples=1.0)]
    tercet.average(paths, "out")
    assert tercet.read_weights("out")["w"] == 1 and tercet.load("out") == {"examples": 4}
    assert refusal(["a", "a"]).startswith("a, a: got counts of 0 examples only")


@pytest.mark.parametrize("weights", [[1], [1, 1, 1], [1, -1], [0, 0], [1, float("nan")], [1, 10**400]])
def test_bad_weights_are_refused(weights):
    assert refusal([write("a"), write("b")], weights=weights).startswith("weights: got ")


@pytest.mark.parametrize("weights", [2, "11", ["1", "1"], {"a": 1, "b": 2}, [True, True], [1, None]])
def test_weights_must_be_numbers(weights):
    with pytest.raises(TypeError, match=r"^weights: got "):
        tercet.average([write("a"), write("b")], "out", weights=weights)


def test_files_must_be_a_list_of_some():
    for paths in (write("a"), io.BytesIO(b"a\n"), None):
        with pytest.raises(TypeError, match=r"^files: got .* expected a list"):
            tercet.average(paths, "out")
    assert refusal([]) == "files: got none, expected at least one"


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused_by_name_even_with_no_weight(dtype, value):
    good, bad = np.ones((2, 2, PIECE), dtype)
    bad[1, 5] = value
    a, b = write("a", good), write("b", bad)
    for paths, weights in (([a, b], None), ([b, a], None), ([a, b], [1, 0])):
        message = refusal(paths, weights=weights)
        assert message.startswith("b: 'w' has ") and message.endswith(" at [1, 5], expected finite values")


def test_every_mismatch_is_named():
    a = write("a", {"gone": np.ones(1), "shape": np.ones((2, 3)), "dtype": np.ones(1, "f4")})
    b = write("b", {"new": np.ones(1), "shape": np.ones((3, 2)), "dtype": np.ones(1, "f2")})
    assert refusal([a, a, b]) == (
        "b: it does not match a; missing: 'gone'; unexpected: 'new'; mismatched: "
        "'shape' (got float64 (3, 2), expected float64 (2, 3)), 'dtype' (got float16 (1,), expected float32 (1,))"
    )


def test_a_damaged_file_and_one_without_weights_are_refused(tmp_path):
    data = bytearray(saved({"w": np.ones(2)}))
    data[-3] ^= 1
    (tmp_path / "b").write_bytes(data)
    assert refusal([write("a"), "b"]).startswith("b: it is damaged")
    assert refusal(["a", Trickle(data)]).startswith("files[1]: it is damaged")
    tercet.save("c", optimizer=Adam([np.ones(2)]))
    assert refusal(["c"]) == "c: it holds no weights, expected a model"


def test_an_npz_cannot_hold_bfloat16():
    assert refusal([write("a", np.ones(1, BFLOAT16))]).startswith("out.npz: an .npz file cannot hold 'w' (bfloat16)")


def test_key_order_byte_order_and_axis_order_do_not_matter():
    x, y = np.arange(24.0).reshape(2, 3, 4), np.arange(2.0)
    np.savez_compressed("b.npz", y=(3 * y).astype(">f8"), x=np.asfortranarray(3 * x))
    tercet.average([write("a", {"x": x, "y": y}), "b.npz"], "out")
    assert_same_weights(tercet.read_weights("out"), {"x": 2 * x, "y": 2 * y})


@pytest.mark.parametrize("layout", ["NHWC", "NCHWvectC"])
def test_layouts_are_matched_and_the_first_is_kept_where_it_can_be(layout):
    x = np.random.default_rng(0).integers(40, size=(4, 4, 4, 4), dtype="i1")
    assert cli.main(["convert", write("a", x), "a.safetensors", "--layout", layout]) == 0
    for out, kept in (("out", layout), ("out.npz", None)):
        tercet.average(["a.safetensors", write("b", 3 * x)], out)
        assert_same_bits(tercet.read_weights(out)["w"], 2 * x)
        with files.opened(out) as contents:
            assert contents.weights["w"].layout == kept


def test_gocunets_files_keep_their_kinds():
    def stream(kind):
        return io.BytesIO(GOCUNETS.replace("CNN", kind).encode())

    tercet.average([stream("CNNTRANSPOSE"), stream("CNNTRANSPOSE")], "out.json")
    with files.opened("out.json") as contents:
        assert (contents.metadata, contents.sections) == ({}, {"gocunets": ["CNNTRANSPOSE"]})
    message = refusal([stream("CNN"), stream("BATCH")])
    assert message == "files[1]: its gocunets[0]: got 'BATCH', expected 'CNN' as in files[0]"


def test_only_metadata_that_is_true_of_the_average_is_kept():
    same = {"round": 3, "test_loss": 0.5, "test_acc": 0.5, "run": {"seed": 0}}
    a = write("a", client="a", own=1, label_column=None, holdout=0.3, labels=[0, 1], **same)
    b = write("b", client="b", label_column="kind", holdout=0.1, labels=["0", "1"], **same)
    tercet.average([a, b, write("c", **same)], "out")
    assert tercet.load("out") == {"round": 3, "labels": [0, 1], "label_column": "kind", "holdout": 0.1}


def test_labels_must_agree_wherever_they_are_recorded():
    tercet.average([archive("a", labels=["cat", "dog"]), archive("b")], "ab.npz")
    assert tercet.load("ab.npz") == {"labels": ["cat", "dog"]}
    message = refusal(["b", "ab.npz", archive("c", labels=["dog", "cat"])])
    assert message == "c: its labels[0]: got 'dog', expected 'cat' as in ab.npz"


def test_described_networks_and_losses_must_agree():
    a = archive("a", nn.ReLU())
    message = refusal([a, archive("b", nn.Tanh())])
    assert message == "b: its network['layers'][1][1]['type']: got 'Tanh', expected 'ReLU' as in a"
    assert refusal([a, archive("c")]) == "c: its network['layers']: got 1 entries, expected 2 as in a"
    assert refusal([a, archive("d", nn.ReLU(), loss=nn.MSELoss())]).startswith("d: its loss")


@pytest.mark.parametrize("session", [[1], {"network": {"$tensor": "x"}}])
def test_a_malformed_description_is_refused(session):
    def change(record):
        record["weights"].pop()
        record["sections"]["session"] = session

    data = with_record(saved({"w": np.ones(1), "x": np.ones(1)}), change)
    assert refusal([io.BytesIO(data)]).startswith(("files[0]: its section 'session'", "files[0]: its network"))


def test_an_average_of_archives_has_the_network_and_no_optimizer():
    tercet.average([archive("a", seed=1), archive("b", seed=2)], "out")
    with files.opened("a") as first, files.opened("out") as contents:
        assert list(contents.sections) == ["session"]
        assert contents.sections["session"]["network"] == first.sections["session"]["network"]
    with pytest.raises(ValueError, match="holds no optimizer state"):
        tercet.TrainingSession.open("out", device="numpy")


def test_out_may_be_an_input_and_a_repeated_file_counts_again(tmp_path):
    write("a.npz", [0.0], examples=1), write("b.npz", [3.0], examples=1)
    tercet.average((tmp_path / name for name in ("a.npz", "b.npz", "b.npz")), "a.npz")
    assert tercet.read_weights("a.npz")["w"] == 2 and tercet.load("a.npz") == {"examples": 3}


def test_hundreds_of_files_are_opened_one_at_a_time(tmp_path):
    resource = pytest.importorskip("resource")
    for n in range(300):
        (tmp_path / f"{n}").write_bytes(saved({"w": np.float64([n])}, metadata={"examples": n}))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        tercet.average(map(str, range(300)), "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert tercet.read_weights("out")["w"] == 599 / 3


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_it_takes_one_float64_model_and_a_few_pieces(suffix):
    size = 16 * PIECE
    paths = [write(f"{n}.{suffix}", np.full(size, n, "f4")) for n in range(3)]
    tracemalloc.start()
    try:
        tercet.average(paths, f"out.{suffix}")
        assert tracemalloc.get_traced_memory()[1] < 8 * (size + 6 * PIECE)
    finally:
        tracemalloc.stop()
