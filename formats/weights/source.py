"""A file that is being read, and the watch that is kept on its tensors."""

from __future__ import annotations

import io
import os
import stat
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ...kernels.dtypes import BOOL, UINT8, Array
from ...matrix.io.names import shown
from ...matrix.io.streams import read_up_to
from ..io.refusal import Refusal, naming
from ..io.sharing import open_to_read
from ..io.streams import chunks, is_path, os_errors_naming
from .tensor import bytes_of

Pieces = Callable[[], Iterator[Array]]

#: The bytes by which a format is told.
HEAD = 512
_MOST_OPEN = 32
_SPOOL_IN_MEMORY = 1 << 22
# These can seek, but go back by unpacking again from the start.
_UNPACKERS = ("gzip", "bz2", "lzma", "zipfile", "compression")


class OpenFiles:
    """Streams for any number of paths, which take only a few file descriptors between them."""

    def __init__(self) -> None:
        self._files: dict[str, io.FileIO] = {}

    def stream(self, path: str) -> _Reopening:
        return _Reopening(self, path)

    def file(self, path: str) -> io.FileIO:
        if path not in self._files:
            if len(self._files) == _MOST_OPEN:
                # Closing the newest keeps the others open throughout, which lets them outlast being replaced.
                self._files.popitem()[1].close()
            self._files[path] = open_to_read(path, buffering=0)
        return self._files[path]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class _Reopening:
    """A file that may be closed between uses. That loses its position, but a `Source` seeks before each read."""

    def __init__(self, files: OpenFiles, path: str) -> None:
        self._files, self._path = files, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files.file(self._path), name)


class Source:
    """A seekable stream from `start` to its end, whose reads are never short."""

    def __init__(self, stream: Any, start: int, label: str) -> None:
        self._stream, self._start, self.label = stream, start, label
        self._watched: list[Pieces] = []
        self._stamp = self._take_stamp()
        stream.seek(0, os.SEEK_END)
        self.size: int = stream.tell() - start
        self._position = 0

    def _take_stamp(self) -> tuple[int, int] | None:
        if isinstance(self._stream, io.FileIO | io.BufferedReader | _Reopening):
            with suppress(OSError, AttributeError):
                status = os.fstat(self._stream.fileno())
                return status.st_size, status.st_mtime_ns
        return None

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def read(self, count: int = -1) -> bytes:
        left = self.size - self._position
        if left <= 0:
            return b""
        with os_errors_naming(self.label):
            self._stream.seek(self._start + self._position)
            data = read_up_to(self._stream, left if count < 0 else min(count, left))
        self._position += len(data)
        return data

    def read_at(self, offset: int, count: int) -> bytes:
        self.seek(offset)
        if len(data := self.read(count)) < count:
            raise Refusal(f"it is truncated: it ends after {offset + len(data):,} bytes, expected {offset + count:,}")
        return data

    def watch(self, name: str, pieces: Pieces, checksum: int | None = None) -> Pieces:
        """The first full read is held to the checksum, and each later one, piece by piece, to the first."""
        first: list[int] | None = None

        def watched() -> Iterator[Array]:
            nonlocal first
            marks = [0]
            with naming(self.label):
                try:
                    for piece in pieces():
                        marks.append(zlib.crc32(bytes_of(piece), marks[-1]))
                        if first is not None and first[len(marks) - 1] != marks[-1]:
                            raise self._changed()
                        # Kernels expect booleans to be 0 or 1.
                        yield piece.view(UINT8) != 0 if piece.dtype == BOOL else piece
                except Refusal:
                    if first is None:
                        raise
                    raise self._changed() from None
                if checksum not in (None, marks[-1]):
                    raise Refusal(f"it is damaged: the checksum of {shown(name)} does not match its data")
            first = marks

        self._watched.append(watched)
        return watched

    def verify(self) -> None:
        for pieces in self._watched:
            deque(pieces(), maxlen=0)
        if self._take_stamp() != self._stamp:
            raise self._changed()

    def _changed(self) -> OSError:
        return OSError(f"{self.label}: it changed while it was being read")


def _is_pipe(stream: Any) -> bool:
    """On Windows a pipe claims that it can seek."""
    if isinstance(stream, io.FileIO | io.BufferedReader):
        with suppress(OSError, AttributeError):
            return stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    return False


def _position(stream: Any) -> int | None:
    """None for a stream that has to be spooled."""
    if type(stream).__module__.partition(".")[0] not in _UNPACKERS and not _is_pipe(stream):
        with suppress(AttributeError, OSError):
            return int(stream.tell()) if stream.seekable() else None
    return None


@contextmanager
def source_of(file: Any, label: str, detect: Callable[[bytes], str]) -> Iterator[tuple[Source, str]]:
    """The file, and what `detect` makes of its first bytes. That comes first, so junk is never spooled."""
    with ExitStack() as stack:
        stream = stack.enter_context(open_to_read(file, buffering=0)) if is_path(file) else file
        with os_errors_naming(label):
            start, head = _position(stream), read_up_to(stream, HEAD)
            kind = detect(head)
            if start is None:
                spool = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY))
                spool.write(head)
                for chunk in chunks(stream):
                    spool.write(chunk)
                stream, start = spool, 0
            source = Source(stream, start, label)
        yield source, kind
