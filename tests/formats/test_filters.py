import io
import struct
import zlib

import numpy as np
import pytest

import tercet
from tercet import nn
from tests.backends import on


def picture(filters, **options):
    tercet.save_filters(filters, file := io.BytesIO(), **options)
    data, chunks = file.getvalue(), {}
    assert data[:8] == b"\x89PNG\r\n\x1a\n"
    while data[8:]:
        size, kind = struct.unpack(">I4s", data[8:16])
        assert data[16 + size : 20 + size] == struct.pack(">I", zlib.crc32(data[12 : 16 + size]))
        chunks[kind], data = data[16 : 16 + size], data[12 + size :]
    width, height, *rest = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    assert list(chunks) == [b"IHDR", b"IDAT", b"IEND"] and rest == [8, 2, 0, 0, 0]
    rows = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, 1 + 3 * width)
    assert not rows[:, 0].any()
    return rows[:, 1:].reshape(height, width, 3)


def test_one_channel_gives_a_grid_of_grey_tiles():
    pixels = picture(np.array([[-2, 0], [2, 1], [np.nan, 0]], "f4").reshape(3, 1, 1, 2), scale=2)
    assert pixels.shape == (7, 11, 3)
    assert pixels[2, [1, 2, 3, 4, 6, 8]].tolist() == [[level] * 3 for level in (0, 0, 128, 128, 255, 191)]
    assert pixels[4, 1].tolist() == [255, 0, 255] and (pixels[4:, 6:] == pixels[0, 0]).all()


def test_three_channels_are_colours():
    assert picture(np.array([1.0, -1, 0]).reshape(1, 3, 1, 1), scale=1)[1, 1].tolist() == [255, 0, 128]


def test_other_channels_are_columns():
    weight = np.zeros((3, 2, 1, 1))
    assert (picture(weight, scale=1)[1::2, 1::2] == 128).all()
    weight[2, 1] = 1
    assert picture(weight, scale=1)[1::2, 1::2, 0].tolist() == [[128, 128], [128, 128], [128, 255]]


@on("numpy", "cuda")
def test_a_layer_is_saved_to_a_path(device, tmp_path):
    layer = nn.Conv2d(1, 4, 3, device="numpy").to(device)
    tercet.save_filters(layer, tmp_path / "filters.png")
    tercet.save_filters(layer.weight.numpy(), file := io.BytesIO())
    assert (tmp_path / "filters.png").read_bytes() == file.getvalue()


@pytest.mark.parametrize(
    ("filters", "scale", "message"),
    [
        (np.ones((2, 3)), 8, r"filters: got shape \(2, 3\)"),
        (np.ones((1, 1, 1, 1), complex), 8, "filters: got dtype complex128"),
        (nn.ReLU(), 8, "filters: got ReLU"),
        (np.ones((1, 1, 1, 1)), 0, "scale: got 0"),
        (np.ones((1, 1, 1, 1)), 10**6, "pixels, expected at most"),
    ],
)
def test_a_refusal_writes_nothing(filters, scale, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        tercet.save_filters(filters, tmp_path / "filters.png", scale=scale)
    assert not list(tmp_path.iterdir())
