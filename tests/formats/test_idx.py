import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.formats import read_dataset

CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
IMAGES = np.arange(15, 256, 8, dtype=np.uint8)[1:].reshape(5, 2, 3)
LABELS = np.array([2, 0, 1, 1, 2], np.uint8)


def encode(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_set(folder, form="{}-{}-idx{}-ubyte", test="t10k", pack=bytes, images=IMAGES):
    for split, part in (("train", slice(None)), (test, slice(2))):
        for kind, array in (("images", images), ("labels", LABELS)):
            path = folder / form.format(split, kind, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(encode(array[part])))


def assert_is_the_set(data):
    np.testing.assert_array_equal(data.train_x, IMAGES[:, None], strict=True)
    np.testing.assert_array_equal(data.test_x, IMAGES[:2, None], strict=True)
    np.testing.assert_array_equal(data.train_y, LABELS.astype(np.int64), strict=True)
    assert (data.test_y.tolist(), data.labels, data.divisor, data.held_out) == ([2, 0], ("0", "1", "2"), 255, 0)


@pytest.mark.parametrize("dtype", CODES)
def test_every_type_is_read(dtype, tmp_path):
    images = (np.arange(30).reshape(5, 2, 3) - 9).astype(dtype)
    write_set(tmp_path, images=images)
    data = read_dataset(tmp_path)
    np.testing.assert_array_equal(data.train_x, images[:, None], strict=True)
    assert data.divisor == (255 if dtype == "u1" else 1)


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
        ("{0}-{1}-idx{2}-ubyte/{0}-{1}.idx{2}-ubyte", "t10k"),
    ],
)
def test_every_form_of_name_is_found_from_the_folder_or_any_file(form, test, pack, tmp_path):
    write_set(tmp_path, form, test, pack)
    for source in (tmp_path, tmp_path / form.format("train", "images", 3), tmp_path / form.format(test, "labels", 1)):
        assert_is_the_set(read_dataset(source))


def test_namesakes_do_not_confuse_it(tmp_path):
    write_set(tmp_path, "{}-{}.idx{}-ubyte")
    write_set(tmp_path, "{}-{}.idx{}-ubyte.gz", pack=gzip.compress)
    (tmp_path / "train-images-idx3-ubyte").mkdir()
    (tmp_path / "._train-images.idx3-ubyte").write_bytes(b"resource fork")
    assert_is_the_set(read_dataset(tmp_path))


BAD_FILES = {
    "empty": ("train-images-idx3", b"", "not an IDX file"),
    "web page": ("train-images-idx3", b"<!DOCTYPE html>", "not an IDX file"),
    "short header": ("train-images-idx3", encode(IMAGES)[:9], "ends inside its header"),
    "short": ("train-images-idx3", encode(IMAGES)[:-1], "got 29 bytes of values, expected 30"),
    "long": ("train-images-idx3", gzip.compress(encode(IMAGES) + bytes(1 << 20)), "more bytes of values, expected 30"),
    "short gzip": ("train-images-idx3", gzip.compress(encode(IMAGES))[:-9], "damaged or cut short"),
    "enormous": ("train-images-idx3", struct.pack(">HBB3I", 0, 8, 3, 1 << 31, 28, 28), "expected at most 4,294,967"),
    "labels for images": ("train-images-idx3", encode(LABELS), "one or more images"),
    "no images": ("train-images-idx3", encode(IMAGES[:0]), "one or more images"),
    "NaN": ("train-images-idx3", encode(np.where(IMAGES == 255, np.nan, 1)), r"index \[4, 1, 2\]: got nan"),
    "too few labels": ("train-labels-idx1", encode(LABELS[:4]), "a label for each of 5 samples"),
    "fraction": ("train-labels-idx1", encode(LABELS / 2), "index 2: got the label 0.5"),
    "other size": ("t10k-images-idx3", encode(IMAGES[:2, :1]), "as in the training set"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named(case, tmp_path):
    name, content, message = BAD_FILES[case]
    write_set(tmp_path)
    (tmp_path / f"{name}-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}-ubyte[:,] .*{message}"):
        read_dataset(tmp_path)


@given(st.integers(0, 15), st.integers(1, 255), st.sampled_from([bytes, gzip.compress]))
def test_any_damage_to_the_header_is_refused(tmp_path_factory, at, change, pack):
    folder, content = tmp_path_factory.mktemp("idx"), bytearray(encode(IMAGES))
    write_set(folder)
    # 08 to 09 would be a valid file of signed bytes.
    content[at] ^= 2 if (at, change) == (2, 1) else change
    (folder / "train-images-idx3-ubyte").write_bytes(pack(content))
    with pytest.raises(ValueError, match="train-images-idx3-ubyte: "):
        read_dataset(folder)


def test_a_folder_must_hold_exactly_one_whole_set(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"not one of mnist, fashion-mnist: .*absent"):
        read_dataset(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="found no data"):
        read_dataset(tmp_path)
    write_set(tmp_path / "MNIST/raw")
    (tmp_path / "MNIST/raw/t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="no IDX file for test-labels"):
        read_dataset(tmp_path)
    (tmp_path / "MNIST/raw/t10k-images-idx3-ubyte").unlink()
    assert read_dataset(tmp_path).held_out == 0.2
    write_set(tmp_path / "FashionMNIST/raw")
    with pytest.raises(ValueError, match="several data sets"):
        read_dataset(tmp_path)
    assert_is_the_set(read_dataset(tmp_path / "FashionMNIST/raw/train-images-idx3-ubyte"))
