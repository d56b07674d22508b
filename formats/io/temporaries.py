"""The names of saves' temporary files, and the removal of those that killed saves have left.

A save to NAME holds the lock `.NAME.SLOT.partial.lock` for as long as its file `.NAME.SLOTRANDOM.partial` exists; SLOT
and RANDOM are 8 hex digits each. The system frees a killed process's locks, so a free lock marks an abandoned file.

Each machine has a few fixed slots for a path, so a save finds a lock that was left without listing the folder. A free
lock proves nothing in any other slot: some network file systems do not share locks between machines, and release 0.1.0
took none. Such a file must also have gone unchanged for a long time.
"""

from __future__ import annotations

import os
import re
import socket
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .sharing import when_free

_SLOTS = 8
_ABANDONED_SECONDS = 600
_LOCK = ".partial.lock"
_NAME = re.compile(r"(?P<slot>(?P<stem>\..+\.)[0-9a-f]{8})([0-9a-f]{8}\.partial|\.partial\.lock)", re.DOTALL)
# Listing more files than this takes longer than a small save.
_MANY_FILES = 1000

#: For each folder with many files: when it was last listed, and the temporary files and locks that it had.
_listings: dict[str, tuple[float, list[re.Match[str]]]] = {}

if sys.platform == "win32":

    @contextmanager
    def _locked(path: str) -> Iterator[None]:
        """Windows does not remove an open file, so having it open is the lock."""
        with suppress(OSError):
            os.unlink(path)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            raise BlockingIOError from None
        try:
            yield
        finally:
            os.close(descriptor)
            with suppress(OSError):
                os.unlink(path)

else:
    import fcntl

    @contextmanager
    def _locked(path: str) -> Iterator[None]:
        """Raises BlockingIOError if it is held. Unlike `lockf`, `flock` also keeps out this process's other threads."""
        descriptor, is_held_elsewhere = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), False
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have removed the file since it was opened here.
                is_held_elsewhere = not os.path.samestat(os.fstat(descriptor), os.stat(path))
            except (BlockingIOError, FileNotFoundError):
                is_held_elsewhere = True
            if is_held_elsewhere:
                raise BlockingIOError
            yield
        finally:
            if not is_held_elsewhere:
                with suppress(OSError):
                    os.unlink(path)
            os.close(descriptor)


def _stem(name: str) -> str:
    # A file's name may have 255 bytes, and a character takes up to four.
    return f".{name[:48]}."


def _own_slots(name: str) -> list[str]:
    owner = zlib.crc32(os.fsencode(f"{socket.gethostname()}/{name}"))
    return [f"{_stem(name)}{owner ^ number:08x}" for number in range(_SLOTS)]


@contextmanager
def reserved(target: str) -> Iterator[str]:
    """A path beside `target` that other saves leave alone. A file that is still there at the end is removed."""
    folder, name = os.path.split(target)
    with ExitStack() as stack:
        # Where no lock can be had, the save goes ahead without one, in the random slot.
        for slot in (*_own_slots(name), _stem(name) + os.urandom(4).hex()):
            # Taking over a killed save's lock would hide its file from the next save.
            if not os.path.lexists(lock := os.path.join(folder, slot + _LOCK)):
                with suppress(OSError):
                    stack.enter_context(_locked(lock))
                    break
        temporary = os.path.join(folder, f"{slot}{os.urandom(4).hex()}.partial")
        try:
            yield temporary
        finally:
            with suppress(OSError):
                when_free(os.unlink, temporary)


def _listing(folder: str, must_be_fresh: bool) -> list[re.Match[str]]:
    now = time.monotonic()
    if not must_be_fresh and (last := _listings.get(folder)) and now - last[0] < _ABANDONED_SECONDS:
        return last[1]
    names = os.listdir(folder)
    found = [match for name in names if name[0] == "." and (match := _NAME.fullmatch(name))]
    if len(names) > _MANY_FILES:
        _listings[folder] = now, found
    return found


def _remove_if_abandoned(path: str, lock: str, is_known_dead: bool) -> None:
    if not stat.S_ISREG((status := os.lstat(path)).st_mode):
        return
    with ExitStack() as stack:
        if not is_known_dead:
            if time.time() - status.st_mtime <= _ABANDONED_SECONDS:
                return
            try:
                stack.enter_context(_locked(lock))
            except BlockingIOError:
                return
            except OSError:
                # The file system has no locks, or this one belongs to another user, so the age decides.
                pass
        # A lock's own file goes when the lock is released.
        if path != lock:
            os.unlink(path)


def remove_abandoned(target: str) -> None:
    """Remove what killed saves to `target` have left. A file that cannot be removed does not stop this save."""
    folder, name = os.path.split(target)
    with suppress(OSError), ExitStack() as stack:
        # These locks are held until their files are gone, so that a kill now still leaves them to be found.
        dead = []
        for slot in _own_slots(name):
            if os.path.lexists(lock := os.path.join(folder, slot + _LOCK)):
                with suppress(OSError):
                    stack.enter_context(_locked(lock))
                    dead.append(slot)
        for found in _listing(folder, must_be_fresh=bool(dead)):
            if found["stem"] == _stem(name):
                path, lock = os.path.join(folder, found[0]), os.path.join(folder, found["slot"] + _LOCK)
                with suppress(OSError):
                    _remove_if_abandoned(path, lock, found["slot"] in dead)
