"""Opening a file by its content, and writing one in a chosen format."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ...matrix.io.names import listed
from ..io import atomic
from ..io.refusal import Refusal, naming
from ..io.streams import is_path, label_of
from . import checkpoint, gocunets, npz, shards
from .contents import Contents
from .source import source_of

_FORMATS = {"safetensors": checkpoint, "npz": npz, "gocunets": gocunets}
_SUFFIXES = {".safetensors": "safetensors", ".npz": "npz", ".json": "gocunets"}
_MISTAKEN = {
    b"\x93NUMPY": "a single .npy array; give it a name with numpy.savez",
    b"\x1f\x8b": "gzipped; unpack it, or pass gzip.open(path)",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with git lfs pull",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"<": "a web page or other markup, perhaps from a failed download",
}


def _detect(head: bytes) -> str:
    # This comes first, because the length with which safetensors starts can look like anything.
    if re.match(rb"....\0\0\0\0\s*\{", head, re.DOTALL):
        return "safetensors"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "npz"
    if len(head) >= 9 and re.match(r"\s*([\[{]|$)", gocunets.text_of(head)):
        return "gocunets"
    # Binary bytes here are a safetensors length too large to be real, which its reader reports as damage.
    if head[8:9] == b"{" and not re.match(rb"[\s -~]{8}", head):
        return "safetensors"
    if len(head) < 9:
        raise Refusal(f"it is truncated: got {len(head)} bytes, too few for any weight file" if head else "it is empty")
    if re.match(b"\x80[\2-\5]", head):
        raise Refusal(npz.PICKLE)
    known = (f"it is {what}" for start, what in _MISTAKEN.items() if head.startswith(start))
    raise Refusal(f"expected safetensors, .npz or gocunets JSON, but {next(known, f'it starts with {head[:12]!r}')}")


@contextmanager
def opened(file: Any) -> Iterator[Contents]:
    """What a path or a stream holds. Its tensors can be read within the block, which should call `verify` first."""
    label = label_of(file, "read")
    with naming(label), source_of(file, label, _detect) as (source, name):
        if name != "gocunets":
            yield replace(_FORMATS[name].read(source), verify=source.verify)
        elif shards.is_index(document := gocunets.document_in(source)):
            with shards.opened(document, source.size, file, label, _detect) as contents:
                yield contents
        else:
            contents = replace(gocunets.read(document), verify=source.verify)
            # The parsed text is larger than the weights.
            del document
            yield contents


def check_is_no_index(out: Any) -> None:
    """Where OUT may be IN, an index would be replaced by gocunets JSON, since both end in .json."""
    is_index = False
    if format_by_suffix(out) == "gocunets" and os.path.isfile(out):
        with suppress(OSError, Refusal), source_of(out, "", _detect) as (source, name):
            is_index = name == "gocunets" and shards.is_index(gocunets.document_in(source))
    if is_index:
        raise ValueError(
            f"{label_of(out, 'write')}: it is the index of a sharded model, which Tercet reads but does not write; "
            f"expected another path, such as model.safetensors"
        )


def format_by_suffix(file: Any) -> str | None:
    return _SUFFIXES.get(os.path.splitext(os.fsdecode(file))[1].lower()) if is_path(file) else None


def write(
    file: Any, contents: Contents, format: str | None = None, close_input: Callable[[], None] = lambda: None
) -> None:
    """A path is replaced atomically. Without a format or a known suffix, this writes a checkpoint.

    `close_input` is called before the rename, because Windows cannot replace the file that `contents` is read from.
    """
    label = label_of(file, "write")
    if format not in (None, *_FORMATS):
        raise ValueError(f"format: got {format!r}, expected one of {', '.join(map(repr, _FORMATS))}")
    writer = _FORMATS[format or format_by_suffix(file) or "safetensors"].write
    with naming(label):
        if wrong := [name for name in contents.weights if re.search("[\ud800-\udfff]", name)]:
            raise Refusal(f"got the names {listed(wrong)}, expected valid Unicode")
        with atomic.writing(file) as out:
            writer(out, contents)
            close_input()
