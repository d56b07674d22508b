"""Checkpoints: a run from the numpy device is loaded into the device, and saved from it as the same bytes."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..formats.calls import load, save
from ..matrix.matrix import Matrix
from ..optim import AdamW
from .case import Case
from .samples import LONG, ordinary
from .trial import Trial

_SHAPES = {"long": (LONG,), "scalar": (), "empty": (0, 3), "table": (13, 67)}


def _there_and_back(trial: Trial, dtype: str, **options: Any) -> None:
    def arrays() -> dict[str, Matrix]:
        return {name: Matrix(ordinary(trial, dtype, shape), device="numpy") for name, shape in _SHAPES.items()}

    source = AdamW(weights := arrays(), **options)
    source.step(arrays())
    save(there := io.BytesIO(), weights, source)

    model = {name: trial.blank(shape[::-1], dtype, 1).T for name, shape in _SHAPES.items()}
    load(io.BytesIO(there.getvalue()), model, optimizer := AdamW(model, **options))
    for name, weight in weights.items():
        trial.equal(f"{name}, loaded", model[name], weight.numpy())
    save(back := io.BytesIO(), model, optimizer)
    trial.require(back.getvalue() == there.getvalue(), "a checkpoint that was loaded and saved again has changed")


def cases() -> Iterator[Case]:
    yield Case("checkpoint", "float32", partial(_there_and_back, dtype="float32"))
    for dtype, state in (("float64", None), ("float16", "bfloat16"), ("bfloat16", None), ("float32", "int8")):
        check = partial(_there_and_back, dtype=dtype, state_dtype=state)
        yield Case("checkpoint", f"{dtype}-{state or 'wide'}-state", check, quick=False, float64=dtype == "float64")
