"""Checkpoints: safetensors files with a version, checksums and a record of their contents. See docs/files.md."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOAT64
from ...matrix.io.names import listed, shown
from ..io.refusal import Refusal
from ..io.streams import Sink
from . import layouts, plain, safetensors
from .contents import CHECKPOINT, Contents
from .safetensors import Entry, Header
from .source import Source
from .tensor import Tensor, bytes_of

#: Raised only for a file that an earlier release would misread. A new section or key needs no new version.
VERSION = 1

# Any one of these marks a checkpoint, so that no damaged byte can make it pass for a plain file.
_SEAL, _VERSION, _CHECKSUMS, _CONTENTS = _KEYS = (
    "tercet.header",
    "tercet.version",
    "tercet.checksums",
    "tercet.contents",
)
_DIGITS_AT = 8 + len(f'{{"{safetensors.METADATA}":{{"{_SEAL}":"')
_COMPLEX128 = np.dtype(np.complex128)


def check_version(version: Any) -> None:
    if not isinstance(version, str) or not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise Refusal(f"it is damaged: its format version is {shown(version)}, expected a whole number in a string")
    if int(version) > VERSION:
        raise Refusal(f"got format version {version}, which is newer than this release's {VERSION}; upgrade Tercet")


def _sealed(header: bytes) -> bytes:
    """The header with the checksum of all its other bytes in place."""
    before, after = header[:_DIGITS_AT], header[_DIGITS_AT + 8 :]
    return before + b"%08x" % zlib.crc32(after, zlib.crc32(before)) + after


def in_natural_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The library sorts tensors, so the model's order is lost. This at least puts layer 2 before layer 10."""

    def key(name: str) -> list[tuple[int, str]]:
        return [(len(part) if n % 2 else 0, part) for n, part in enumerate(re.split("([0-9]+)", name))]

    return {name: tensors[name] for name in sorted(tensors, key=key)}


def _tensor(source: Source, name: str, entry: Entry, checksum: int | None = None) -> Tensor:
    return Tensor(entry.dtype, entry.shape, source.watch(name, partial(entry.pieces, source), checksum))


def read(source: Source) -> Contents:
    header = safetensors.read_header(source)
    if any(key in header.metadata for key in _KEYS):
        return _read_checkpoint(source, header)
    tensors = {name: _tensor(source, name, entry) for name, entry in safetensors.read_entries(source, header).items()}
    return Contents(in_natural_order(tensors), dict(header.metadata), origin="safetensors")


def _read_checkpoint(source: Source, header: Header) -> Contents:
    check_version(version := header.metadata.get(_VERSION))
    if _sealed(header.raw) != header.raw:
        raise Refusal(
            "it is damaged, or another program has rewritten it: the checksum of its header does not match; "
            "a program that changes a checkpoint must leave out the tercet.* keys of its metadata"
        )
    entries = safetensors.read_entries(source, header)
    record, checksums = (plain.parse(header.metadata.get(key, ""), key) for key in (_CONTENTS, _CHECKSUMS))
    if wrong := [name for name in entries if not re.fullmatch('"[0-9a-f]{8}"', json.dumps(checksums.get(name)))]:
        raise Refusal(f"{_CHECKSUMS} has no checksum for {listed(wrong)}")
    notes = _weight_notes(record.get("weights"), entries)
    entries |= {
        name: _as_complex(name, entries[name], note["dtype"]) for name, note in notes.items() if "dtype" in note
    }
    tensors = {name: _tensor(source, name, entry, int(checksums[name], 16)) for name, entry in entries.items()}
    weights = {name: layouts.marked(tensors.pop(name), note.get("layout"), shown(name)) for name, note in notes.items()}
    return Contents(weights, *plain.metadata_and_sections(record, tensors), f"{CHECKPOINT}, version {version}")


def _weight_notes(notes: Any, entries: Mapping[str, Entry]) -> dict[str, dict[str, Any]]:
    if not isinstance(notes, list):
        raise Refusal(f"its weights: got {shown(notes)}, expected a list")
    for note in notes:
        if not isinstance(note, dict) or not isinstance(note.get("name"), str) or note["name"] not in entries:
            raise Refusal(f"its weights: got {shown(note)}, expected an object with the name of a tensor in the file")
    return {note["name"]: note for note in notes}


def _as_complex(name: str, entry: Entry, dtype: Any) -> Entry:
    if dtype != _COMPLEX128.name or entry.dtype != FLOAT64 or entry.shape[-1:] != (2,):
        raise Refusal(f"{shown(name)} is marked as {shown(dtype)}, expected complex128, held as pairs of float64")
    return entry._replace(dtype=_COMPLEX128, shape=entry.shape[:-1])


def _stored(contents: Contents) -> tuple[dict[str, Tensor], str]:
    """Every tensor under its name in the file, and the record of what they are."""
    if safetensors.METADATA in contents.weights:
        raise Refusal(f"safetensors reserves the name {safetensors.METADATA!r}; rename that weight")
    tensors, notes = dict(contents.weights), []
    for name, weight in contents.weights.items():
        notes.append({"name": name} | ({"layout": weight.layout} if weight.layout else {}))
        if weight.dtype == _COMPLEX128:
            # Only the header sees this shape: the pieces are written as bytes.
            tensors[name] = replace(weight, dtype=FLOAT64, shape=(*weight.shape, 2))
            notes[-1]["dtype"] = _COMPLEX128.name

    def store(tensor: Tensor, path: plain.Path) -> str:
        name = "/".join(map(str, path)).encode(errors="replace").decode()
        while name in tensors or name == safetensors.METADATA:
            name = f"_{name}"
        tensors[name] = tensor
        return name

    record = {"metadata": plain.tagged(contents.metadata, store), "sections": plain.tagged(contents.sections, store)}
    return safetensors.in_data_order(tensors), plain.dump({"weights": notes, **record})


def _pass_over(tensors: Mapping[str, Tensor], write: Callable[[memoryview], object]) -> dict[str, int]:
    checksums = dict.fromkeys(tensors, 0)
    for name, tensor in tensors.items():
        for piece in map(bytes_of, tensor.pieces()):
            checksums[name] = zlib.crc32(piece, checksums[name])
            write(piece)
    return checksums


def write(out: Any, contents: Contents) -> None:
    tensors, record = _stored(contents)

    def header(checksums: Mapping[str, int]) -> bytes:
        digits = plain.dump({name: f"{checksum:08x}" for name, checksum in checksums.items()})
        # Hugging Face's loaders refuse metadata that names no format.
        metadata = {_SEAL: "0" * 8, _VERSION: str(VERSION), "format": "pt", _CONTENTS: record, _CHECKSUMS: digits}
        return _sealed(safetensors.header_bytes(metadata, tensors))

    if not isinstance(out, Sink):
        out.write(header(dict.fromkeys(tensors, 0)))
        checksums = _pass_over(tensors, out.write)
        out.seek(0)
        out.write(header(checksums))
        return
    # A stream cannot go back to its header, so the checksums take a pass of their own.
    out.write(header(promised := _pass_over(tensors, len)))
    if changed := [name for name, checksum in _pass_over(tensors, out.write).items() if checksum != promised[name]]:
        raise Refusal(f"{listed(changed)} changed during the save, so what was written will not load")
