"""What a file holds, whatever its format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...matrix.io.names import shown
from ..io.refusal import Refusal
from .tensor import Tensor

#: The section with an optimizer's state dict.
OPTIMIZER = "optimizer"
#: The section with the kind of each entry of a gocunets file.
GOCUNETS = "gocunets"
#: The section that makes a checkpoint a training session's archive.
SESSION = "session"
#: How the origin of a checkpoint starts.
CHECKPOINT = "Tercet checkpoint"


@dataclass(frozen=True)
class Contents:
    #: In the model's order.
    weights: dict[str, Tensor]
    metadata: dict[str, Any] = field(default_factory=dict)
    #: Plain data and tensors, by name. A section that this release does not know is carried along unread.
    sections: dict[str, Any] = field(default_factory=dict)
    #: The format that it was read from, for people.
    origin: str = ""
    #: Reads the whole file once, and raises if it is damaged. Later reads raise before giving a piece that differs.
    verify: Callable[[], None] = lambda: None

    @property
    def session(self) -> dict[str, Any]:
        """Empty where there is none."""
        if not isinstance(section := self.sections.get(SESSION, {}), dict):
            raise Refusal(f"its section {SESSION!r}: got {shown(section)}, expected an object")
        return section
