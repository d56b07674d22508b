import gzip
import struct

import numpy as np
import pytest

from examples import idx

CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
IMAGES = np.arange(15, 256, 8, dtype=np.uint8)[1:].reshape(5, 2, 3)
LABELS = np.array([2, 0, 1, 1, 2], np.uint8)


def encode(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_set(folder, form="{}-{}-idx{}-ubyte", test="t10k", pack=bytes, labels=LABELS):
    for split, part in (("train", slice(None)), (test, slice(2))):
        for kind, array in (("images", IMAGES), ("labels", labels)):
            path = folder / form.format(split, kind, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(encode(array[part])))


@pytest.mark.parametrize("dtype", CODES)
def test_every_type_is_read(dtype, tmp_path):
    array = np.array([[1, -2, 3], [100, 5, -6]]).astype(dtype)
    (tmp_path / "file").write_bytes(encode(array))
    np.testing.assert_array_equal(idx.read_idx(tmp_path / "file"), array, strict=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
@pytest.mark.parametrize(
    ("form", "test"),
    [
        ("{}-{}-idx{}-ubyte", "t10k"),
        ("{}-{}-idx{}-ubyte.gz", "t10k"),
        ("{}-{}.idx{}-ubyte", "t10k"),
        ("emnist-digits-{}-{}-idx{}-ubyte.gz", "test"),
        ("MNIST/raw/{}-{}-idx{}-ubyte", "t10k"),
        ("raw/{}-{}.idx{}-ubyte.GZ", "test"),
    ],
)
def test_every_form_of_name_is_found(form, test, pack, tmp_path):
    write_set(tmp_path, form, test, pack)
    data = idx.load(tmp_path)
    np.testing.assert_array_equal(data.train.images, IMAGES.reshape(5, 6) / np.float32(255), strict=True)
    np.testing.assert_array_equal(data.test.images, data.train.images[:2])
    assert (data.train.labels.tolist(), data.test.labels.tolist(), data.classes) == (LABELS.tolist(), [2, 0], 3)


def test_namesakes_do_not_confuse_it(tmp_path):
    write_set(tmp_path, "{}-{}.idx{}-ubyte")
    write_set(tmp_path, "{}-{}.idx{}-ubyte.gz", pack=gzip.compress)
    (tmp_path / "train-images-idx3-ubyte").mkdir()
    (tmp_path / "._train-images.idx3-ubyte").write_bytes(b"resource fork")
    assert idx.load(tmp_path).train.labels.tolist() == LABELS.tolist()


def test_classes_count_from_zero(tmp_path):
    write_set(tmp_path, labels=LABELS + 1)
    data = idx.load(tmp_path)
    assert (data.train.labels.tolist(), data.classes) == (LABELS.tolist(), 3)


BAD_FILES = {
    "empty": ("train-images-idx3", b"", "not an IDX file"),
    "web page": ("train-images-idx3", b"<!DOCTYPE html>", "not an IDX file"),
    "short header": ("train-images-idx3", encode(IMAGES)[:9], "ends inside its header"),
    "short": ("train-images-idx3", encode(IMAGES)[:-1], "got 29 bytes of values, expected 30"),
    "long": ("train-images-idx3", encode(IMAGES) + b"\n", "got 31 bytes of values, expected 30"),
    "short gzip": ("train-images-idx3", gzip.compress(encode(IMAGES))[:-9], "damaged or cut short"),
    "labels for images": ("train-images-idx3", encode(LABELS), "expected one or more images"),
    "no images": ("train-images-idx3", encode(IMAGES[:0]), "expected one or more images"),
    "NaN": ("train-images-idx3", encode(np.where(IMAGES == 255, np.nan, 1)), "image 4 holds NaN"),
    "too few labels": ("train-labels-idx1", encode(LABELS[:4]), "a label for each of 5 images"),
    "fraction": ("train-labels-idx1", encode(LABELS / 2), "label 2 is 0.5"),
    "other size": ("t10k-images-idx3", encode(IMAGES[:2, :1]), "as in the training set"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named(case, tmp_path):
    name, content, message = BAD_FILES[case]
    write_set(tmp_path)
    (tmp_path / f"{name}-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}-ubyte: .*{message}"):
        idx.load(tmp_path)


def test_a_folder_must_hold_exactly_one_whole_set(tmp_path):
    with pytest.raises(ValueError, match="not a folder"):
        idx.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="found no IDX files"):
        idx.load(tmp_path)
    write_set(tmp_path / "MNIST/raw")
    (tmp_path / "MNIST/raw/t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(ValueError, match="no file for test-labels"):
        idx.load(tmp_path)
    write_set(tmp_path / "FashionMNIST/raw")
    with pytest.raises(ValueError, match="several data sets"):
        idx.load(tmp_path)
