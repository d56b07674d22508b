"""Paths and binary streams, made uniform: reads and writes that finish, and errors that name the file."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_CHUNK = 1 << 20


def is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


def label_of(file: Any, method: str) -> str:
    """What errors call a path, or a stream that must have this method."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("file: got a text stream, expected a binary one; open the file with 'rb' or 'wb'")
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


def read_up_to(stream: Any, count: int) -> bytes:
    """Fewer bytes only where the stream ends."""
    parts = []
    while count > 0:
        part = stream.read(min(count, 16 * _CHUNK))
        if part is None:
            raise OSError("file: got a non-blocking stream with no data ready, expected one that waits")
        if isinstance(part, str):
            raise TypeError("file: got a stream of text, expected a binary one; open the file with 'rb'")
        if not part:
            break
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def chunks(stream: Any) -> Iterator[bytes]:
    return iter(lambda: read_up_to(stream, _CHUNK), b"")


class Sink:
    """A stream that is written strictly in order."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, data: bytes | memoryview) -> int:
        left = bytes(data)
        while left:
            written = self._stream.write(left)
            if written == 0 or (written is None and isinstance(self._stream, io.RawIOBase)):
                raise OSError("file: the stream takes no more bytes, so what it has is incomplete")
            left = b"" if written is None else left[written:]
        return len(data)

    def flush(self) -> None:
        if hasattr(self._stream, "flush"):
            self._stream.flush()
