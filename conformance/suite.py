"""The table of cases. An area joins it with a module whose `cases()` yields them."""

from __future__ import annotations

from ..devices.protocol import Device
from ..devices.registry import get_device
from . import (
    adam,
    casts,
    checkpoints,
    composed_layers,
    elementwise,
    fused,
    gradients,
    layers,
    namespace,
    optimizers,
    products,
    programs,
    protocol,
    reductions,
    runs,
    sampling,
    selection,
    views,
)
from .case import Case, Result

_AREAS = (
    protocol,
    adam,
    casts,
    elementwise,
    views,
    selection,
    reductions,
    products,
    namespace,
    fused,
    sampling,
    gradients,
    programs,
    optimizers,
    checkpoints,
    layers,
    composed_layers,
    runs,
)


def cases(*, full: bool = False) -> list[Case]:
    """The quick cases touch every operation and every dtype; the full ones cover each operation in each dtype."""
    return [case for area in _AREAS for case in area.cases() if full or case.quick]


def run(device: str | Device = "auto", *, full: bool = False) -> list[Result]:
    """A result for each case. A fault in the device fails a case, and does not raise."""
    opened = get_device(device)
    return [case.run(opened) for case in cases(full=full)]
