"""Paths and binary streams, made uniform, with errors that name the file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...matrix.io.streams import check_binary, read_up_to, write_all

_CHUNK = 1 << 20


def is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


def label_of(file: Any, method: str) -> str:
    """What errors call a path, or a stream that must have this method."""
    check_binary(file, "file")
    if not is_path(file) and not hasattr(file, method):
        hint = "; wrap bytes in io.BytesIO" if isinstance(file, bytes | bytearray | memoryview) else ""
        raise TypeError(f"file: got {type(file).__name__}, expected a path or a binary stream to {method}{hint}")
    name = file if is_path(file) else getattr(file, "name", None)
    text = os.fsdecode(name) if name is not None and is_path(name) else "the stream"
    return text if text and text.isprintable() else repr(text)


@contextmanager
def os_errors_naming(label: str, *, always: bool = False) -> Iterator[None]:
    """The system names no file when a read or a write fails."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename is not None and not always):
            raise
        raise OSError(error.errno, error.strerror, label) from None


def chunks(stream: Any) -> Iterator[bytes]:
    return iter(lambda: read_up_to(stream, _CHUNK), b"")


class Sink:
    """A stream that is written strictly in order."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, data: bytes | memoryview) -> int:
        write_all(self._stream, bytes(data), "file")
        return len(data)

    def flush(self) -> None:
        if hasattr(self._stream, "flush"):
            self._stream.flush()
