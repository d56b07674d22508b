"""The gradient of a table of which only some rows were used."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class RowGradient:
    """Zero, except that `values[i]` is added to row `rows[i]`. Rows may repeat. Optimizers update only those."""

    #: Integers, of any shape.
    rows: Any
    #: A row for each of them.
    values: Any
