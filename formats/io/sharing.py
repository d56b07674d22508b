"""Waiting for a file that another program is using. Windows lets nobody replace or remove an open file."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

_PATIENCE_SECONDS = 5.0
# Windows' codes for "access denied", which is its answer for an open target, and for sharing and lock violations.
_IN_USE = (5, 32, 33)


def _may_be_in_use(error: PermissionError) -> bool:
    # Python's `open` gives no Windows error code, so there any refusal may mean that the file is in use.
    return getattr(error, "winerror", None) in _IN_USE or sys.platform == "win32"


def when_free(call: Callable[..., _T], *paths: str) -> _T:
    """Rename, remove or open a file. Readers, saves and virus scanners usually let go of it within moments."""
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
    while True:
        try:
            return call(*paths)
        except PermissionError as error:
            if not _may_be_in_use(error):
                raise
            # Windows refuses a folder in the same words.
            if os.path.isdir(paths[-1]):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), paths[-1]) from None
            if time.monotonic() >= deadline:
                reason = f"Still open in a program after {_PATIENCE_SECONDS:g} s, or protected; the file is unchanged"
                raise PermissionError(errno.EACCES, reason, paths[-1]) from None
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def open_to_read(path: str | os.PathLike[str], buffering: int = -1) -> Any:
    """Windows refuses a reader in the moment in which a save renames the file."""
    return when_free(lambda name: open(name, "rb", buffering), os.fspath(path))
