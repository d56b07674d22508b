"""The safetensors container. Its library cannot work in pieces or on streams, so Tercet reads and writes it itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...kernels.dtypes import Array, DType
from ...kernels.layout import Shape
from ...matrix.io.names import shown
from ..io.refusal import Refusal
from . import plain
from .source import Source
from .tensor import Tensor, blocks, checked_shape, from_bytes

METADATA = "__metadata__"
_MAX_HEADER = 100_000_000
_NUMPY = {
    **{f"F{bits}": f"float{bits}" for bits in (64, 32, 16)},
    **{f"I{bits}": f"int{bits}" for bits in (64, 32, 16, 8)},
    **{f"U{bits}": f"uint{bits}" for bits in (64, 32, 16, 8)},
    "BOOL": "bool",
    "C64": "complex64",
}
_ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
#: The format's name for each of NumPy's.
CODES = {name: code for code, name in (_NUMPY | _ML_DTYPES).items()}


class Header(NamedTuple):
    #: The file up to its data, with the length.
    raw: bytes
    metadata: dict[str, str]
    descriptions: dict[str, Any]


class Entry(NamedTuple):
    dtype: DType
    shape: Shape
    #: From the start of the file.
    start: int
    end: int

    def pieces(self, source: Source) -> Iterator[Array]:
        offset = self.start
        for _, size in blocks(self.shape):
            yield from_bytes(source.read_at(offset, size * self.dtype.itemsize), self.dtype)
            offset += size * self.dtype.itemsize


def read_header(source: Source) -> Header:
    prefix = source.read_at(0, 8)
    if (length := int.from_bytes(prefix, "little")) > _MAX_HEADER:
        raise Refusal(f"it declares a header of {length:,} bytes, expected at most {_MAX_HEADER:,}")
    text = source.read_at(8, length)
    descriptions = plain.parse(text, "its header")
    metadata = descriptions.pop(METADATA, None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Refusal(f"{METADATA}: got {shown(metadata)}, expected an object of strings")
    return Header(prefix + text, metadata, descriptions)


def _dtype(code: Any, what: str) -> DType:
    if not isinstance(code, str) or code not in CODES.values():
        raise Refusal(f"the dtype of {what}: got {shown(code)}, expected one of {', '.join(CODES.values())}")
    if code in _NUMPY:
        return np.dtype(_NUMPY[code])
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, _ML_DTYPES[code]))
    return dtype


def _entry(name: str, description: Any, base: int) -> Entry:
    what = shown(name)
    if not isinstance(description, dict):
        raise Refusal(f"tensor {what}: got {shown(description)}, expected an object")
    dtype = _dtype(description.get("dtype"), what)
    shape = checked_shape(description.get("shape"), f"the shape of {what}")
    offsets, nbytes = description.get("data_offsets"), math.prod(shape) * dtype.itemsize
    if (
        not isinstance(offsets, list)
        or len(offsets) != 2
        or not all(type(x) is int and 0 <= x < 2**63 for x in offsets)
    ):
        raise Refusal(f"the data_offsets of {what}: got {shown(offsets)}, expected a start and an end")
    if (length := offsets[1] - offsets[0]) != nbytes:
        raise Refusal(f"{what} has {length:,} bytes of data, expected {nbytes:,} for {dtype} of shape {shape}")
    return Entry(dtype, shape, base + offsets[0], base + offsets[1])


def read_entries(source: Source, header: Header) -> dict[str, Entry]:
    """In the order of their data, which must fill the rest of the file."""
    end = len(header.raw)
    entries = {name: _entry(name, description, end) for name, description in header.descriptions.items()}
    entries = dict(sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)))
    for name, entry in entries.items():
        if entry.start != end:
            raise Refusal(f"{shown(name)} starts at byte {entry.start:,}, expected {end:,}, with no gap or overlap")
        end = entry.end
    if source.size != end:
        fault = "it is truncated" if source.size < end else "it goes on after its last tensor"
        raise Refusal(f"{fault}: got {source.size:,} bytes, expected {end:,}")
    return entries


def in_data_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest elements first, which keeps every tensor aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def header_bytes(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> bytes:
    """For tensors in the order of their data. The metadata comes first, in its own order."""
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        shape = checked_shape(list(tensor.shape), f"the shape of {shown(name)}")
        header[name] = {"dtype": CODES[tensor.dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = plain.dump(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise Refusal(f"its names and metadata take {len(text):,} bytes, and safetensors allows {_MAX_HEADER:,}")
    return len(text).to_bytes(8, "little") + text
