"""The disk cache of compiled kernels.

An entry is a folder named after everything that went into the build, holding a file named after its own checksum.
Files appear by an atomic rename and are verified before use, so no lock is needed and no damage outlasts a run.
"""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# A younger partial file may belong to a process that is still writing it.
_ABANDONED_SECONDS = 3600
#: Past this the entries that have gone unused for longest are removed, until a quarter is free.
MOST_BYTES = 256 << 20
#: Measuring the cache takes a while, so it is done for one in so many new entries.
_PRUNING_INTERVAL = 32


def cache_folder() -> Path | None:
    """The folder, unless others could plant code in it."""
    try:
        if chosen := os.environ.get("TERCET_CACHE_DIR"):
            folder = Path(chosen).expanduser().absolute()
        elif base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
            folder = Path(base).absolute() / "tercet"
        else:
            folder = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "tercet"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    if sys.platform != "win32" and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o002):
        return None
    return folder


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class CacheEntry:
    def __init__(self, suffix: str, *ingredients: str) -> None:
        root = cache_folder()
        self._suffix = suffix
        self._folder = root and root / "kernels" / _digest("\0".join(ingredients).encode("utf-8", "surrogateescape"))

    def find(self) -> Path | None:
        """The stored file, if it is whole. What killed processes left beside it is removed."""
        try:
            paths = list(self._folder.iterdir()) if self._folder else []
        except OSError:
            return None
        found = None
        for path in paths:
            with suppress(OSError):
                if path.suffix == ".partial" and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
                elif not found and path.suffix == self._suffix and _digest(path.read_bytes()) == path.stem:
                    found = path
                    os.utime(path)
        return found

    def store(self, binary: bytes) -> Path | None:
        """The stored file, or None if the cache cannot be written."""
        if self._folder is None:
            return None
        path, partial = self._folder / (_digest(binary) + self._suffix), None
        try:
            self._folder.parent.mkdir(mode=0o755, exist_ok=True)
            self._folder.mkdir(mode=0o755, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".partial", dir=self._folder)
            with open(descriptor, "wb") as file:
                file.write(binary)
            os.replace(partial, path)
        except OSError:
            if partial is not None:
                with suppress(OSError):
                    os.unlink(partial)
            # Windows cannot replace a library that another process has stored and loaded in the meantime.
            return self.find()
        if int(self._folder.name, 16) % _PRUNING_INTERVAL == 0:
            prune(self._folder.parent)
        return path


def prune(folder: Path) -> None:
    files = []
    for path in folder.glob(f"{'[0-9a-f]' * 32}/*"):
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    if (total := sum(size for _, size, _ in files)) > MOST_BYTES:
        for _, size, path in sorted(files)[:-1]:
            if total <= MOST_BYTES * 3 // 4:
                break
            total -= size
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()
