"""A convolution's filters as a PNG picture."""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any

import numpy as np

from ...devices.interop.foreign import view_of
from ...devices.registry import open_device
from ...devices.runtime.checks import check_count
from ...devices.runtime.memory import download
from ...kernels.dtypes import FLOAT64, UINT8, Array
from ...matrix.ops.values import check_real

_BACKGROUND, _NOT_FINITE = (32, 48, 96), (255, 0, 255)
_MOST_PIXELS = 1 << 27


def encode(pixels: Array) -> bytes:
    """From uint8 [rows, columns, 3]."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    # Each row starts with its filter type, here none.
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows.tobytes())) + chunk(b"IEND", b"")


def _tiles(weight: Array) -> Array:
    """[tiles, rows, columns, 3], with zero as mid-grey and one scale for all."""
    is_finite = np.isfinite(weight)
    values = np.where(is_finite, weight, 0)
    levels = np.rint(127.5 + 127.5 * (values / (np.abs(values).max() or 1))).astype(UINT8)
    if weight.shape[1] == 3:
        tiles, is_finite = np.moveaxis(levels, 1, -1), np.asarray(is_finite.all(axis=1))
    else:
        tiles = np.repeat(levels.reshape(-1, *weight.shape[2:], 1), 3, axis=-1)
    tiles[~is_finite.reshape(tiles.shape[:3])] = _NOT_FINITE
    return tiles


def picture_of(filters: Any, scale: int) -> Array:
    scale = check_count(scale, "scale", 1)
    view = view_of(getattr(filters, "weight", filters), "filters", open_device("numpy"))
    check_real(view.layout.dtype, "filters")
    if len(shape := view.layout.shape) != 4 or 0 in shape:
        raise ValueError(f"filters: got shape {shape}, expected (out_channels, in_channels, rows, columns), none 0")
    count, channels, height, width = shape
    columns = math.isqrt(count - 1) + 1 if channels in (1, 3) else channels
    rows = -(-count // columns) if channels in (1, 3) else count
    down, across = height * scale + 1, width * scale + 1
    if (size := (rows * down + 1) * (columns * across + 1)) > _MOST_PIXELS:
        raise ValueError(f"filters: got {size:,} pixels, expected at most {_MOST_PIXELS:,}; pass fewer or lower scale")
    pixels = np.full((rows * down + 1, columns * across + 1, 3), _BACKGROUND, UINT8)
    for number, tile in enumerate(_tiles(download(view).astype(FLOAT64))):
        top, left = number // columns * down, number % columns * across
        pixels[top + 1 : top + down, left + 1 : left + across] = tile.repeat(scale, 0).repeat(scale, 1)
    return pixels
