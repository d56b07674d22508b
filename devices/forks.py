"""GPU drivers do not survive `fork`; this turns the hang that would follow into an error."""

from __future__ import annotations

import os

from .protocol import DeviceError


class ForkGuard:
    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._used = False
        self.is_broken = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.is_broken = self._used

    def check(self) -> None:
        """Call before each use of the driver."""
        self._used = True
        if self.is_broken:
            raise DeviceError(
                f"{self._driver} was in use before this process was forked and cannot work in the child; "
                f"start processes with multiprocessing.get_context('spawn')"
            )
