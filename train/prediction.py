"""`tercet.predict`: the answers of a trained file for new rows or images."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..devices.protocol import Device
from ..devices.registry import get_device
from ..kernels.dtypes import Array


@dataclass(frozen=True, eq=False)
class Predictions:
    """One answer for each row of the data, in its order, as NumPy arrays."""

    #: The class: int64 if all classes are whole numbers, and else its name. For a regression, the value, as float64.
    prediction: Array
    #: That class's, as float32. None for a regression.
    probability: Array | None


def predict(
    file: str | os.PathLike[str],
    data: Any,
    *,
    model: str | os.PathLike[str] | None = None,
    device: str | Device | None = None,
    label_column: str | int | None = None,
    header: int | Literal["none"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    report: Callable[[str], object] | None = None,
) -> Predictions:
    """Run a trained file on new rows or images, with dropout off. The options are those of `tercet predict`.

    `data` is a path, an array, a dict of columns, a list of dicts or a data frame. Labels may be there or not.
    `report` gets notes for people. Without it, those that could change a result, as an unseen category does, are
    Python warnings.
    """
    # The readers are imported when first used, which keeps `import tercet` quick.
    from ..formats.datasets.choices import Choices, check_decimal, check_header
    from ..formats.datasets.samples import warn
    from .recipes import predictions

    for argument, value in (("file", file), ("model", "" if model is None else model)):
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{argument}: got {type(value).__name__}, expected a path")
    choices = Choices(label_column, header=check_header(header, "header"), decimal=check_decimal(decimal, "decimal"))
    named = None if model is None else os.fspath(model)
    return Predictions(*predictions.run(os.fspath(file), data, named, choices, get_device(device), report or warn))
