"""Replacing a file so that a kill, a power cut or a full disk leaves the old one or the new one, whole."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from . import temporaries
from .sharing import when_free
from .streams import Sink, is_path, os_errors_naming

if sys.platform != "win32":
    import fcntl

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
    if sys.platform != "win32":
        # Only root may give a file away, and some file systems have no owners or modes.
        for owners in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.fchown(file.fileno(), *owners)
        with suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))


def _sync_descriptor(descriptor: int) -> None:
    # On macOS fsync leaves the data in the drive's cache, where a power cut loses it.
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # File systems refuse the call with various codes. These mean lost data, which fsync may not report again.
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise
    os.fsync(descriptor)


def _sync(file: BinaryIO) -> None:
    file.flush()
    _sync_descriptor(file.fileno())


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        # Windows cannot open a folder, and a drop box cannot be read.
        return
    try:
        _sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _check_name(path: str) -> None:
    # Windows takes a colon for the start of a hidden stream within another file, and would make that file.
    if sys.platform == "win32" and (found := re.search(r'[<>:"|?*\x00-\x1f]', os.path.basename(path))):
        raise OSError(errno.EINVAL, f"Got {found[0]!r} in the name, expected only characters that Windows allows")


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
    # `reservation` ends last, because Windows removes the temporary file only once it is closed.
    with os_errors_naming(path), ExitStack() as reservation, ExitStack() as stack:
        with os_errors_naming(path, always=True):
            _check_name(path)
            target, old = os.path.realpath(path), _existing(path)
            folder, mode = os.path.dirname(target), 0o666 if old is None else 0o600
            # Leftovers of killed saves go first, because this save may need the room.
            temporaries.remove_abandoned(target)
            if (unnamed := _open_unnamed(folder, mode)) is None:
                temporary = reservation.enter_context(temporaries.reserved(target))
            file = stack.enter_context(unnamed or _open_named(temporary, mode))
        yield file
        with os_errors_naming(path, always=True):
            if unnamed is not None:
                # The slow sync comes before the file has a name, so that a kill during it leaves nothing behind.
                _sync(unnamed)
                temporary = reservation.enter_context(temporaries.reserved(target))
                if not _give_name(unnamed, temporary):
                    file = stack.enter_context(_open_named(temporary, mode))
                    unnamed.seek(0)
                    shutil.copyfileobj(unnamed, file)
            if old is not None:
                _take_over_access(file, old)
            _sync(file)
            stack.close()
            when_free(os.replace, temporary, target)
            reservation.close()
            _sync_folder(folder)


@contextmanager
def writing(file: Any) -> Iterator[BinaryIO | Sink]:
    """A plain file is replaced atomically. A stream, a pipe or a device is written in order."""
    if not is_path(file):
        yield (sink := Sink(file))
        sink.flush()
    elif is_special(path := os.fsdecode(file)):
        with os_errors_naming(path), when_free(partial(open, mode="wb"), path) as stream:
            yield Sink(stream)
    else:
        with replacing(path) as out:
            yield out


def write_bytes(file: Any, data: bytes) -> None:
    with writing(file) as out:
        out.write(data)
