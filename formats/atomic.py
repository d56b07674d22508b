"""Replacing a file so that a kill, a power cut or a full disk leaves the old one or the new one, whole."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from .streams import Sink, is_path, os_errors_naming

_DESCRIPTORS = "/proc/self/fd"


def is_special(path: str) -> bool:
    """A pipe or a device has to be written to, not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _open_unnamed(folder: str, mode: int) -> BinaryIO | None:
    """A file that vanishes if the process is killed, where the system has those."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, mode), "r+b")
    return None


def _open_named(path: str, mode: int) -> BinaryIO:
    return open(path, "xb", opener=partial(os.open, mode=mode))


def _give_name(file: BinaryIO, path: str) -> bool:
    descriptors = os.open(_DESCRIPTORS, os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    except OSError:
        return False
    finally:
        os.close(descriptors)
    return True


def _take_over_access(file: BinaryIO, old: os.stat_result) -> None:
    if os.name == "posix":
        # Only root may give a file away, and some file systems have no owners or modes.
        for owners in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.fchown(file.fileno(), *owners)
        with suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        # Windows cannot open a folder, and a drop box cannot be read.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _existing(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if os.path.basename(path):
            return None
        raise
    # A rename would get round a file's write protection.
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path`, or of what that links to, if the block ends without an error."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(8).hex()}.partial")
    try:
        with os_errors_naming(path), ExitStack() as stack:
            with os_errors_naming(path, always=True):
                old = _existing(path)
                mode = 0o666 if old is None else 0o600
                unnamed = _open_unnamed(folder, mode)
                file = stack.enter_context(unnamed or _open_named(temporary, mode))
            yield file
            with os_errors_naming(path, always=True):
                if unnamed is not None:
                    # The long wait comes while a kill still leaves nothing behind.
                    _sync(unnamed)
                    if not _give_name(unnamed, temporary):
                        file = stack.enter_context(_open_named(temporary, mode))
                        unnamed.seek(0)
                        shutil.copyfileobj(unnamed, file)
                if old is not None:
                    _take_over_access(file, old)
                _sync(file)
                stack.close()
                os.replace(temporary, target)
                _sync_folder(folder)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


@contextmanager
def writing(file: Any) -> Iterator[BinaryIO | Sink]:
    """A plain file is replaced atomically. A stream, a pipe or a device is written in order."""
    if not is_path(file):
        yield (sink := Sink(file))
        sink.flush()
    elif is_special(path := os.fsdecode(file)):
        with os_errors_naming(path), open(path, "wb") as stream:
            yield Sink(stream)
    else:
        with replacing(path) as out:
            yield out


def write_bytes(file: Any, data: bytes) -> None:
    with writing(file) as out:
        out.write(data)
