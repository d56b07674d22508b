"""Finds out whether a device's float32 arithmetic is IEEE 754's, bit for bit."""

from __future__ import annotations

from functools import cache

import numpy as np

from ...kernels.dtypes import FLOAT32
from ...kernels.ir.graph import fma, sqrt
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout
from ...kernels.skeletons.map import Map
from ..protocol import LISTING, Device, DeviceError
from ..runtime.launch import launch
from ..runtime.memory import download, from_host
from ..runtime.view import allocate

_SAMPLES = 1024
_RESULTS = 6


@cache
def _probe() -> Map:
    trace = Trace()
    a, b, c = (trace.stream(FLOAT32).load() for _ in range(3))
    fused = fma(a, b, c), fma(a, b, a * 2.0**-23)
    for result in (a / b, sqrt(a), *fused, a * b + c, a * 2.0**-100 * 2.0**-35 * 2.0**100):
        trace.stream(FLOAT32).store(result)
    return Map(trace)


def _gist(message: str) -> str:
    """A compiler's first complaint. The fault is the device's, so the probe's long source would help nobody."""
    first, *rest = message.partition(LISTING)[0].splitlines()
    complaints = [line for line in rest if "error:" in line.lower()] or rest
    return " ".join([first, *(line.strip()[:300] for line in complaints[:1])])


def is_exact(device: Device) -> bool:
    """Try divide, square root, `fma` with and without rounding, a product that must not be fused, and subnormals.

    It is the first kernel of every device, so it also raises `DeviceError` for one that cannot run any.
    """
    spread = np.arange(1, 2 * _SAMPLES + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    a, b = ((spread >> 9) | 0x3F800000).view(FLOAT32).reshape(2, -1)
    a[::2] *= 2
    c = -(a * b)
    wide = a.astype(np.float64)
    # Computed in float64, so that a host which flushes float32 subnormals still expects the right thing.
    fused = wide * b + c, (wide * b + wide * 2.0**-23).astype(FLOAT32)
    expected = [a / b, np.sqrt(a), *fused, np.zeros_like(a), np.rint(wide * 2.0**14) * 2.0**-49]
    outputs = [allocate(device, Layout.dense(FLOAT32, (_SAMPLES,))) for _ in range(_RESULTS)]
    try:
        launch(_probe(), [*(from_host(device, operand) for operand in (a, b, c)), *outputs])
    except DeviceError as error:
        raise DeviceError(_gist(str(error))) from None
    return all(np.array_equal(download(output), value) for output, value in zip(outputs, expected))
