"""What a trained file records of its data, so that other data can be read alike. See docs/files.md."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...kernels.dtypes import Array
from ...matrix.io.names import listed, shown
from ..io.refusal import Refusal
from .choices import check_decimal
from .encoding import Encoding, Number
from .features import is_checksum
from .samples import Report
from .seen import Scale, Split

TABLE = "table_encoding"
#: Keys and their fields. They serve warnings and files without a header, and may be left out where space is short.
DISPENSABLE = {"csv_layout": "layout", "data_scale": "scale", "data_split": "split"}


@dataclass(frozen=True)
class Layout:
    """Where a CSV file had its columns, counted from 0, and how it was read."""

    width: int
    label: int
    label_name: str | None
    left_out: tuple[int, ...]
    separator: str
    #: As a cell or the user settled it.
    decimal: str | None
    #: As the user chose them.
    dropped: tuple[str, ...]
    header: int | None

    def __post_init__(self) -> None:
        check_decimal(self.decimal, "decimal")
        others = {self.label, *self.left_out}
        if len(others) != len(self.left_out) + 1 or min(others) < 0 or max(others) >= self.width:
            raise ValueError(f"got the columns {shown([self.label, *self.left_out])}, expected ones below {self.width}")

    @property
    def feature_count(self) -> int:
        return self.width - 1 - len(self.left_out)


@dataclass(frozen=True)
class Record:
    """Empty for a model that is yet to be trained."""

    labels: list[str] | None = None
    #: As `features.recorded` gives them.
    features: list[str] | None = None
    label_column: str | int | None = None
    divisor: float | None = None
    table: Encoding | None = None
    layout: Layout | None = None
    scale: Scale | None = None
    split: Split | None = None
    #: The number of values in a sample, where the network tells.
    inputs: int | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, Any], labels: Any) -> Record:
        try:
            found = {"table": _built(Encoding | None, metadata.get(TABLE))}
        except ValueError as error:
            raise Refusal(f"its metadata's {TABLE!r} is damaged: {error}") from None
        for (key, field), kind in zip(DISPENSABLE.items(), (Layout, Scale, Split)):
            # A user's own archive may have something else under these keys.
            with suppress(ValueError):
                found[field] = _built(kind, metadata.get(key))
        choice, divisor = metadata.get("label_column"), metadata.get("divisor")
        return cls(
            _names(labels or metadata.get("labels")),
            _names(metadata.get("features")),
            choice if isinstance(choice, str) else None,
            divisor if isinstance(divisor, float) and divisor > 0 else None,
            **found,
        )

    @property
    def names(self) -> list[str]:
        """Those of the feature columns, if the training file had a header and they are recorded in full."""
        if self.table is None:
            return self.features if self.features and not is_checksum(self.features) else []
        names = [column.name for column in self.table.columns]
        return names if any(names) else []

    @property
    def feature_count(self) -> int:
        """0 where neither a layout, an encoding nor the names tell."""
        return self.layout.feature_count if self.layout else len(self.table.columns if self.table else self.names)

    @property
    def quantity(self) -> Number | None:
        """The label, if the model is a table's regression."""
        return self.table.quantity if self.table else None

    def scale_of(self, x: Array, divisor: float) -> Scale:
        return Scale.of(x, divisor, self.table.numbers if self.table else None)

    def check_scale(self, x: Array, divisor: float, owner: str, data: str, report: Report) -> None:
        if self.scale is None or not (misfits := self.scale.misfits(self.scale_of(x, divisor))):
            return
        names = self.names if self.table is None else [self.table.columns[k].name for k in self.table.numbers]
        where = (
            f", in {listed(names[k] for k in misfits)}" if len(names) == len(self.scale.means) and all(names) else ""
        )
        report(
            f"warning: the values of {data} lie far from those that {owner} was trained on{where}; "
            "check that both are on one scale"
        )

    def metadata(self) -> dict[str, Any]:
        parts = {TABLE: self.table} | {key: getattr(self, field) for key, field in DISPENSABLE.items()}
        stored = {key: dataclasses.asdict(part) for key, part in parts.items() if part is not None}
        return ({"features": self.features} if self.features else {}) | stored


def _names(value: Any) -> list[str] | None:
    return list(map(str, value)) if isinstance(value, list) else None


_types_of_fields: Any = cache(typing.get_type_hints)


def _built(kind: Any, value: Any) -> Any:
    """Plain data as the type that an annotation gives: the reverse of `dataclasses.asdict`, with checks."""
    options = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    for option in options:
        if dataclasses.is_dataclass(option):
            if isinstance(value, dict) and value.keys() == (fields := _types_of_fields(option)).keys():
                return typing.cast(Any, option)(**{name: _built(fields[name], value[name]) for name in fields})
        elif typing.get_origin(option) is tuple:
            if isinstance(value, list):
                return tuple(_built(typing.get_args(option)[0], item) for item in value)
        elif type(value) is option:
            return value
    raise ValueError(f"got {shown(value)}, expected {listed((option.__name__ for option in options), str)}")
