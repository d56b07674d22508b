"""Reads and writes that finish. A stream's own may stop anywhere."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

_PIECE = 1 << 24


def check_binary(stream: object, argument: str) -> None:
    if isinstance(stream, io.TextIOBase):
        raise TypeError(f"{argument}: got a text stream, expected a binary one; open the file with 'rb' or 'wb'")


def read_pieces(stream: Any, count: int, argument: str) -> Iterator[bytes]:
    """Fewer bytes in all only where the stream ends. So memory follows what it holds, and not what was asked for."""
    while count > 0:
        piece = stream.read(min(count, _PIECE))
        if piece is None:
            raise OSError(f"{argument}: got a non-blocking stream with no data ready, expected one that waits")
        if isinstance(piece, str):
            raise TypeError(f"{argument}: got a stream of text, expected a binary one; open the file with 'rb'")
        if not piece:
            return
        count -= len(piece)
        yield piece


def read_up_to(stream: Any, count: int) -> bytes:
    return b"".join(read_pieces(stream, count, "file"))


def read_into_memory(stream: Any, count: int, argument: str) -> bytearray:
    """As `read_up_to`, for much data: the pieces are not held beside the whole."""
    data = bytearray()
    for piece in read_pieces(stream, count, argument):
        data += piece
    return data


def write_all(stream: Any, data: bytes | memoryview, argument: str) -> None:
    while data:
        written = stream.write(data)
        if written == 0 or (written is None and isinstance(stream, io.RawIOBase)):
            raise OSError(f"{argument}: the stream takes no more bytes, with {len(data):,} bytes still to write")
        data = b"" if written is None else data[written:]
