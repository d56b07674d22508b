"""Keeps callers out of a GPU driver where it would hang or abort: after `fork`, and while Python exits."""

from __future__ import annotations

import os
import threading

from ..protocol import DeviceError


class ForkGuard:
    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._used = False
        self.is_broken = False
        self._only_thread: int | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.is_broken = self._used

    def close_to_other_threads(self) -> None:
        """At exit, when only daemon threads are left. Each ends quietly at its next use of the driver."""
        self._only_thread = threading.get_ident()

    def check(self) -> None:
        """Call before each use of the driver."""
        self._used = True
        if self._only_thread is not None and self._only_thread != threading.get_ident():
            raise SystemExit
        if self.is_broken:
            raise DeviceError(
                f"{self._driver} was in use before this process was forked and cannot work in the child; "
                f"start processes with multiprocessing.get_context('spawn')"
            )
