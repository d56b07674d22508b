"""The weight JSON of gocunets, a Go library. Its tensors are named by position: 0.weight, 0.bias, 1.xtra."""

from __future__ import annotations

import base64
import json
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ....kernels.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, Array, DType
from ....kernels.layout import Shape
from ....matrix.io.names import listed, shown
from ...io.refusal import Refusal
from .. import layouts, plain
from ..contents import GOCUNETS, Contents
from ..source import Source
from ..tensor import Tensor, checked_shape, from_bytes, of_array
from .positions import KINDS, ROLES, SINGLE, inferred_layers, recorded_layers

_DTYPES = {"Double": FLOAT64, "Float": FLOAT32, "Int32": INT32, "Int8": INT8, "UInt8": UINT8}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_LOSS = "test_loss"
_TENSOR_KEYS = ("format", "datatype", "dims", "data", "values")


def text_of(data: bytes) -> str:
    """UTF-8, 16 or 32. Other encodings differ from UTF-8 only in text that is ignored."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _fields(value: Any, keys: Iterable[str], what: str) -> dict[str, Any]:
    """The known keys, in any letter case. Go reads null as an absent field."""
    if value is not None and not isinstance(value, dict):
        raise Refusal(f"{what}: got {shown(value)}, expected an object")
    pairs = [(key.lower(), item) for key, item in (value or {}).items() if key.lower() in keys and item is not None]
    if len(fields := dict(pairs)) < len(pairs):
        raise Refusal(
            f"{what}: got the keys {listed(key for key, _ in pairs)}, expected none that differ only in letter case"
        )
    return fields


def _choice(value: Any, names: Iterable[str], what: str) -> str:
    for name in names:
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return name
    raise Refusal(f"{what}: got {'nothing' if value is None else shown(value)}, expected one of {', '.join(names)}")


def _from_base64(text: Any, dtype: DType, shape: Shape, what: str) -> Array:
    if not isinstance(text, str):
        raise Refusal(f"{what}: got {shown(text)}, expected base64 text")
    try:
        data = base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError as error:
        raise Refusal(f"{what} is not standard base64: {error}") from None
    if len(data) != (nbytes := math.prod(shape) * dtype.itemsize):
        raise Refusal(f"{what}: got {len(data):,} bytes, expected {nbytes:,} for {dtype} with dims {list(shape)}")
    return from_bytes(data, dtype)


def _from_values(values: Any, dtype: DType, shape: Shape, what: str) -> Array:
    if not isinstance(values, list):
        raise Refusal(f"{what}: got {shown(values)}, expected a list of numbers")
    for place, value in enumerate(values):
        if type(value) is not float:
            raise Refusal(f"{what}[{place}]: got {shown(value)}, expected a number")
    if len(values) != math.prod(shape):
        raise Refusal(f"{what}: got {len(values):,} numbers, expected {math.prod(shape):,} for dims {list(shape)}")
    wide = np.array(values, FLOAT64)
    with np.errstate(all="ignore"):
        array = wide.astype(dtype)
    if (is_lost := np.isinf(array) & np.isfinite(wide) if dtype.kind == "f" else array != wide).any():
        place = int(is_lost.argmax())
        raise Refusal(f"{what}[{place}]: got {values[place]!r}, expected a number that {dtype} holds")
    return array


def _read_tensor(value: Any, what: str) -> Tensor | None:
    fields = {key: item for key, item in _fields(value, _TENSOR_KEYS, what).items() if item not in ("", [])}
    if not fields.keys() & {"dims", "data", "values"}:
        return None
    dtype = _DTYPES[_choice(fields.get("datatype"), _DTYPES, f"{what}.datatype")]
    if isinstance(dims := fields.get("dims"), list):
        dims = [int(length) if type(length) is float and length.is_integer() else length for length in dims]
    shape = checked_shape(dims, f"{what}.dims")
    if "values" not in fields:
        array = _from_base64(fields.get("data", ""), dtype, shape, f"{what}.data")
    else:
        array = _from_values(fields["values"], dtype, shape, f"{what}.values")
        if "data" in fields and _from_base64(fields["data"], dtype, shape, f"{what}.data").tobytes() != array.tobytes():
            raise Refusal(f"{what}: got data and values that differ, expected one of the two")
    layout = _choice(fields.get("format", layouts.NCHW), layouts.NAMES, f"{what}.format")
    return layouts.marked(of_array(array.reshape(shape)), layout, what)


def document_in(source: Source) -> dict[str, Any]:
    # Every number is read as a float, which keeps the sign of Go's -0.
    return plain.parse(text_of(source.read_at(0, source.size)), "it", parse_int=float)


def read(document: dict[str, Any]) -> Contents:
    fields = _fields(document, ("layers", _LOSS), "the top level")
    metadata = {_LOSS: fields[_LOSS]} if _LOSS in fields else {}
    if type(fields.get(_LOSS, 0.0)) is not float:
        raise Refusal(f"{_LOSS}: got {shown(fields[_LOSS])}, expected a number")
    if "layers" not in fields and (single := _read_tensor(document, SINGLE)):
        return Contents({SINGLE: single}, metadata, origin=GOCUNETS)
    # Go leaves an empty list out.
    if "layers" not in fields and not (document and {key.lower() for key in document} <= {"layers", _LOSS}):
        raise Refusal(
            f"got JSON with the keys {listed(document)}, expected gocunets weights: Layers, or one tensor; "
            f"or the weight_map of a sharded model"
        )
    if not isinstance(entries := fields.get("layers", []), list):
        raise Refusal(f"Layers: got {shown(entries)}, expected a list")
    weights, kinds = {}, []
    for number, entry in enumerate(entries):
        layer = _fields(entry, ("layer", *ROLES), what := f"Layers[{number}]")
        kinds.append(_choice(layer.get("layer"), KINDS, f"{what}.layer"))
        for role in ROLES:
            if tensor := _read_tensor(layer.get(role), f"{what}.{role}"):
                weights[f"{number}.{role}"] = tensor
    return Contents(weights, metadata, {GOCUNETS: kinds}, GOCUNETS)


def _check_fit(contents: Contents) -> None:
    loss = contents.metadata.get(_LOSS, 0)
    faults = [f"the section {shown(name)}" for name in contents.sections if name != GOCUNETS]
    faults += [f"the metadata {shown(key)}" for key in contents.metadata if key != _LOSS]
    if type(loss) not in (int, float) or not abs(loss) <= sys.float_info.max:
        faults.append(f"a {_LOSS} of {shown(loss)}")
    faults += [f"{shown(name)} ({x.dtype})" for name, x in contents.weights.items() if x.dtype not in _DATATYPES]
    if faults:
        dtypes = ", ".join(map(str, _DATATYPES))
        raise Refusal(
            f"gocunets JSON cannot hold {listed(faults, str)}; it takes a finite {_LOSS}, and weights in {dtypes}"
        )


def _write_tensor(out: Any, tensor: Tensor, dims: Shape) -> None:
    """All but the braces."""
    fields = {"format": tensor.layout or layouts.NCHW, "datatype": _DATATYPES[tensor.dtype], "dims": dims or [1]}
    out.write(plain.dump(fields)[1:-1].encode())
    if tensor.size:
        out.write(b',"data":"')
        left = b""
        for piece in tensor.pieces():
            # Padding may come only at the end, so each piece is cut at a multiple of three bytes.
            data = left + piece.tobytes()
            end = len(data) - len(data) % 3
            out.write(base64.b64encode(data[:end]))
            left = data[end:]
        out.write(base64.b64encode(left) + b'"')


def write(out: Any, contents: Contents) -> None:
    _check_fit(contents)
    weights, recorded = contents.weights, recorded_layers(contents)
    is_single = recorded is None and len(weights) == 1 and next(iter(weights)).rpartition(".")[2] not in ROLES
    layers = [] if is_single else inferred_layers(weights) if recorded is None else recorded
    out.write(b"{" + (f'"{_LOSS}":{plain.dump(contents.metadata[_LOSS])},'.encode() if contents.metadata else b""))
    if is_single:
        [tensor] = weights.values()
        _write_tensor(out, tensor, tensor.shape)
        out.write(b"}\n")
        return
    out.write(b'"Layers":[')
    for number, (kind, names, *_) in enumerate(layers):
        out.write(f'{"," if number else ""}{{"layer":"{kind}"'.encode())
        for role in ROLES:
            out.write(f',"{role}":{{'.encode())
            if role in names:
                tensor = weights[names[role]]
                _write_tensor(out, tensor, tensor.shape if recorded else layouts.with_four_axes(tensor))
            out.write(b"}")
        out.write(b"}")
    out.write(b"]}\n")
