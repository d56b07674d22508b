"""The changes that a user can ask for on the way from one file to another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from ...kernels.dtypes import FLOAT32, Array, DType
from ...matrix.io.names import listed, shown
from ...matrix.ops.values import convert_on_host
from ..io.refusal import Refusal
from . import layouts
from .contents import OPTIMIZER, Contents
from .tensor import Tensor


def dropped(contents: Contents, pattern: str) -> Contents:
    """Without the section of this name, or the metadata, or else the weights and the metadata keys that match."""
    if pattern in contents.sections or pattern == OPTIMIZER:
        return replace(contents, sections={name: x for name, x in contents.sections.items() if name != pattern})
    if pattern == "metadata":
        return replace(contents, metadata={})
    names = {name for name in (*contents.weights, *contents.metadata) if name == pattern or fnmatchcase(name, pattern)}
    if not names:
        raise Refusal(f"it has no weight, metadata key or section like {shown(pattern)} to drop")
    weights = {name: tensor for name, tensor in contents.weights.items() if name not in names}
    return replace(contents, weights=weights, metadata={k: v for k, v in contents.metadata.items() if k not in names})


def _family(dtype: DType) -> str:
    return {"b": "integer", "i": "integer", "u": "integer", "c": "complex"}.get(dtype.kind, "float")


def _converted(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    def pieces() -> Iterator[Array]:
        for piece in tensor.pieces():
            with np.errstate(all="ignore"):
                is_float = _family(dtype) == "float"
                values = piece.astype(FLOAT32) if is_float and piece.itemsize < 4 else piece
                result = convert_on_host(values, dtype)
                is_lost = np.isinf(result) & np.isfinite(values) if is_float else result != values
            if is_lost.any():
                raise Refusal(f"{shown(name)} has the value {values[is_lost.argmax()]}, which {dtype} cannot hold")
            yield result

    return layouts.marked(Tensor(dtype, tensor.shape, pieces), tensor.layout, shown(name))


def with_dtype(contents: Contents, dtype: DType) -> Contents:
    """A float dtype converts the floats, and an integer one the integers and booleans."""
    changed = {
        name: _converted(name, tensor, dtype)
        for name, tensor in contents.weights.items()
        if tensor.dtype != dtype and _family(tensor.dtype) == _family(dtype)
    }
    if changed and _family(dtype) == "float" and OPTIMIZER in contents.sections:
        raise Refusal(f"its optimizer state would not fit weights in {dtype}; drop the section {OPTIMIZER!r}")
    if not any(_family(tensor.dtype) == _family(dtype) for tensor in contents.weights.values()):
        raise Refusal(f"it has no {_family(dtype)} weights to convert to {dtype}")
    return replace(contents, weights=contents.weights | changed)


def flattened_weights(contents: Contents) -> list[str]:
    """The dense weights that follow a convolution, and whose inputs therefore keep the order of one layout."""
    found, channels = [], 0
    for name, tensor in contents.weights.items():
        if name.rpartition(".")[2] == "weight" and len(shape := tensor.shape) > 1:
            if layouts.hides_order(tensor, channels):
                found.append(name)
            # A weight with one row is a normalisation's vector.
            if shape[0] > 1:
                channels = shape[0] if len(shape) > 2 else 0
    return found


def with_layout(contents: Contents, layout: str, width: int) -> Contents:
    """`width` is the length of NCHWvectC's vectors. Tensors that this layout is not for become NCHW."""
    change = layouts.channels_last if layout == layouts.NHWC else layouts.standard
    weights = {name: change(tensor) for name, tensor in contents.weights.items()}
    if layout == layouts.VECTORED:
        if not (names := [name for name, x in weights.items() if layouts.is_8_bit(x) and len(x.shape) == 4]):
            raise Refusal(f"{layout} is for 8-bit integers with four axes, which none of {listed(weights)} is")
        weights |= {name: layouts.vectored(weights[name], width, shown(name)) for name in names}
    return replace(contents, weights=weights)
