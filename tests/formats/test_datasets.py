"""What all formats share, through .npz files: shapes, classes and the held-out rows."""

import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.formats import read_dataset
from tercet.formats.datasets import samples

X = np.random.default_rng(0).integers(0, 256, (12, 6, 5), np.uint8)
Y = np.arange(12) % 3


@pytest.fixture
def read(tmp_path):
    def read(arrays, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        return read_dataset(tmp_path / "data.npz", **{"holdout": 0, **options})

    return read


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "training_data training_targets validation_data validation_targets",
    ],
)
def test_the_usual_names_are_known(keys, read):
    data = read(dict(zip(keys.split(), (X, Y, X[:4], Y[:4]))), holdout=0.5)
    np.testing.assert_array_equal(data.train_x, X[:, None], strict=True)
    np.testing.assert_array_equal(data.test_x, X[:4, None], strict=True)
    assert (data.train_y.tolist(), data.test_y.tolist(), data.held_out) == (Y.tolist(), [0, 1, 2, 0], 0)


@pytest.mark.parametrize("keys", ["x y", "images labels", "data target", "arr_0 arr_1", "x_train y_train"])
def test_without_a_test_set_a_stated_share_is_held_out(keys, read):
    notes = []
    data = read(dict(zip(keys.split(), (X, Y))), holdout=0.25, report=notes.append)
    assert (len(data.train_x), len(data.test_x), data.held_out) == (9, 3, 0.25)
    assert notes == ["no test set: holding out 25% of the data, 3 of 12 samples"]


def test_a_neighbouring_archive_is_the_test_set(tmp_path):
    np.savez_compressed(tmp_path / "train.npz", x=X, y=Y)
    np.savez_compressed(tmp_path / "test.npz", x=X[:2], y=Y[:2])
    np.testing.assert_array_equal(read_dataset(tmp_path).test_x, X[:2, None])


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "bool"])
def test_zeros_and_ones_are_not_taken_for_dark_pixels(dtype, read):
    data = read({"x": (X > 127).astype(dtype), "y": Y})
    np.testing.assert_array_equal(data.train_x[:, 0] / data.divisor, X > 127)


def splitmix64(index):
    z = (index + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@given(st.integers(2, 300), st.floats(0.001, 0.999))
def test_the_held_out_rows_depend_on_their_number_alone(tmp_path_factory, total, share):
    path = tmp_path_factory.mktemp("held") / "data.npz"
    np.savez(path, x=np.arange(total)[:, None], y=np.arange(total) % 2)
    data = read_dataset(path, holdout=share)
    train, test = data.train_x[:, 0].tolist(), data.test_x[:, 0].tolist()
    assert train and test and abs(len(test) - share * total) < 1
    assert test == sorted(sorted(range(total), key=splitmix64)[: len(test)])
    assert sorted(train + test) == list(range(total))
    assert [*data.train_y, *data.test_y] == [row % 2 for row in train + test]


@pytest.mark.parametrize("share", [-0.1, 1, 20, float("nan")])
def test_a_share_out_of_range_is_refused(share, read):
    with pytest.raises(ValueError, match="holdout: got"):
        read({"x": X, "y": Y}, holdout=share)


@pytest.mark.parametrize("y", [Y[:, None], np.eye(3)[Y], np.eye(3, dtype=bool)[Y], Y.astype(">f4"), Y.astype("u1")])
def test_every_form_of_labels_gives_indices(y, read):
    np.testing.assert_array_equal(read({"x": X, "y": y}).train_y, Y.astype(np.int64), strict=True)


@pytest.mark.parametrize(
    ("values", "labels", "indices"),
    [
        ([1, 3, 2], ("0", "1", "2", "3"), [1, 3, 2]),
        ([1, -1, 1], ("-1", "1"), [1, 0, 1]),
        ([2024, 999, 10_000], ("999", "2024", "10000"), [1, 0, 2]),
    ],
)
def test_only_small_numbers_are_their_own_class(values, labels, indices, read):
    data = read({"x": X, "y": np.array(values * 4)})
    assert (data.labels, data.train_y.tolist()) == (labels, indices * 4)


def test_a_models_classes_keep_their_order(read):
    data = read({"x": X, "y": Y}, labels=["2", "7", "0", "1"])
    assert (data.labels, data.train_y[:3].tolist()) == (("2", "7", "0", "1"), [2, 3, 0])
    with pytest.raises(ValueError, match="y, index 2: got the label '2', expected one of the model's classes: '0'"):
        read({"x": X, "y": Y}, labels=["0", "1"])


def test_a_class_that_training_lacks_is_pointed_out(read):
    notes = []
    read({"x_train": X, "y_train": Y, "x_test": X[:2], "y_test": [0, 3]}, report=notes.append)
    [note] = notes
    assert note.endswith("y_test, index 1: the label '3' is not in the training set")


PIXELS = np.random.default_rng(1).integers(0, 256, (12, 3, 8, 8), np.uint8)
SHAPES = {
    "NCHW": (PIXELS, PIXELS, 255),
    "NHWC": (PIXELS.transpose(0, 2, 3, 1), PIXELS, 255),
    "flat square": (PIXELS[:, 0].reshape(12, 64), PIXELS[:, :1], 255),
    "flat colour": (PIXELS.reshape(12, -1), PIXELS.reshape(12, -1), 255),
    "bytes as floats": (PIXELS.astype("f8"), PIXELS, 255),
    "scaled": (PIXELS / 255, PIXELS / 255, 1),
    "features": (PIXELS[:, 0, 0, :4], PIXELS[:, 0, 0, :4], 1),
}


@pytest.mark.parametrize("case", SHAPES)
def test_images_come_channels_first_with_their_divisor(case, read):
    stored, expected, divisor = SHAPES[case]
    data = read({"x": stored, "y": Y})
    np.testing.assert_array_equal(data.train_x, expected, strict=True)
    assert data.divisor == divisor


BAD = {
    "weights": ({"fc1.weight": X}, "got 'fc1.weight', expected x_train and y_train"),
    "no labels": ({"x_train": X}, "expected labels to go with 'x_train'"),
    "other size": ({"x_train": X, "y_train": Y, "x_test": X[:, :2], "y_test": Y}, "x_test: got samples of shape"),
    "twice": ({"x": X, "data": X, "y": Y}, "got 'x', 'data', expected only one"),
    "pickle": ({"x": X, "y": Y.astype(object)}, "need pickle"),
    "complex": ({"x": X * 1j, "y": Y}, "x: got complex128"),
    "infinity": ({"x": np.where(Y == 2, np.inf, 0)[:, None], "y": Y}, r"x, index \[2, 0\]: got inf"),
    "half": ({"x": np.where(Y == 2, np.inf, 0)[:, None].astype("f2"), "y": Y}, r"x, index \[2, 0\]: got inf"),
    "too large": ({"x": Y[:, None] * 1e300, "y": Y}, r"x, index \[1, 0\]: .* fits float32"),
    "soft labels": ({"x": X, "y": np.eye(3)[Y] * 0.9}, "y, index 0: .* one-hot"),
    "stray": ({"x": X, "y": [*Y[:11], 255]}, "y, index 11: got the label '255', expected a whole number from 0 to 2"),
    "negative": ({"x": X, "y": [*Y[:11], -1]}, "y, index 11: got the label '-1'"),
    "no classes": ({"x": np.ones((200, 2)), "y": np.arange(200)}, "200 different labels for 200 samples"),
    "axes": ({"x": np.ones((12, 3, 3, 3)), "y": Y}, "could be NCHW or NHWC"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused_with_the_place(case, read):
    with pytest.raises(ValueError, match=f"data.npz: .*{BAD[case][1]}"):
        read(BAD[case][0])


def test_an_array_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(samples, "MAX_BYTES", X.nbytes - 1)
    with pytest.raises(ValueError, match="'x' takes 360 bytes, expected at most 359"):
        read({"x": X, "y": Y})


def test_a_workbook_is_told_apart_from_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(ValueError, match=r"book\.xlsx: got a spreadsheet's own format, expected CSV"):
        read_dataset(tmp_path / "book.xlsx")
