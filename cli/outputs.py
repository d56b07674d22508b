"""Where a training run writes its result, and the checkpoint that it can be resumed from."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..formats.calls import save
from ..formats.datasets.record import DISPENSABLE
from ..formats.io import atomic
from ..formats.io.sharing import when_free
from ..formats.weights import files, npz, plain
from ..train.session import TrainingSession

#: The bytes of an .npz file's metadata that are kept for the score and the format's own keys.
_ROOM = 256


class _Abandoned(Exception):
    """Ends a trial write."""


class Output:
    """An archive is its own checkpoint. A format that holds only weights has one beside it until the run ends."""

    def __init__(self, path: str, keeps_checkpoint: bool = False) -> None:
        self.path, self._keeps_checkpoint = path, keeps_checkpoint
        self._format: Any = files.format_by_suffix(path)
        self.checkpoint = path if self._format in (None, "safetensors") else f"{path}.resume.safetensors"

    def check_writable(self, data: str) -> None:
        files.check_is_no_index(self.path)
        for path in (self.path, self.checkpoint):
            if not path or atomic.is_special(path):
                raise ValueError(f"OUT: got {path!r}, expected the path of a file, not a folder, a pipe or a device")
            if os.path.exists(path) and os.path.exists(data) and os.path.samefile(path, data):
                raise ValueError(f"OUT: got {path!r}, which is the data, expected another file")
            try:
                with suppress(_Abandoned), atomic.replacing(path):
                    raise _Abandoned
            except OSError as error:
                raise OSError(f"OUT: cannot write {path!r}: {error.strerror or error}") from None

    def check_holds_a_table(self) -> None:
        if self._format == "gocunets":
            raise ValueError(
                f"OUT: {self.path!r} could not hold how the table's columns become inputs; use .safetensors"
            )

    def check_holds(self, session: TrainingSession, metadata: Mapping[str, Any]) -> None:
        if self.checkpoint != self.path:
            try:
                self._save_weights(io.BytesIO(), session, metadata)
            except ValueError as error:
                raise ValueError(f"OUT: {self.path!r} could not hold this model; use .safetensors ({error})") from None

    def _save_weights(self, file: Any, session: TrainingSession, metadata: Mapping[str, Any]) -> None:
        # The record of the run has local paths, and such files travel.
        kept = {name: value for name, value in metadata.items() if name != "run"}
        if self._format == "gocunets":
            kept = {name: value for name, value in kept.items() if name == "test_loss"}
        elif len(plain.dump(plain.simplified(kept, ()))) > npz.MAX_TEXT - _ROOM:
            kept = {name: value for name, value in kept.items() if name not in DISPENSABLE}
        save(file, session.model, metadata=kept, format=self._format)

    def finish(self, session: TrainingSession, metadata: Mapping[str, Any], has_trained: bool) -> None:
        if self._keeps_checkpoint and not has_trained and self.checkpoint != self.path:
            # A restart after the end. OUT may have been replaced since, and is written only if the run never got to it.
            is_written = os.path.exists(self.path) and os.path.getmtime(self.path) >= os.path.getmtime(self.checkpoint)
            if session.rank == 0 and not is_written:
                self._save_weights(self.path, session, metadata)
            return
        if self.checkpoint == self.path or self._keeps_checkpoint:
            session.save(self.checkpoint, metadata)
        if self.checkpoint != self.path and session.rank == 0:
            self._save_weights(self.path, session, metadata)
            if not self._keeps_checkpoint:
                with suppress(FileNotFoundError):
                    when_free(os.unlink, self.checkpoint)
