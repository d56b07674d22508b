"""How a Matrix prints."""

from __future__ import annotations

import numpy as np

from ...devices.runtime.listening import unheard
from ...devices.runtime.memory import download
from ...devices.runtime.view import View
from ...kernels.dtypes import FLOAT32, is_bfloat16
from ...kernels.layout import Layout


def describe(kind: str, view: View) -> str:
    """As NumPy prints. Of a large array only the edges that are shown leave the device."""
    dtype, shape, strides = view.layout
    options = np.get_printoptions()
    edge, is_cut = max(options["edgeitems"], 1), view.layout.size > options["threshold"]
    axes: list[tuple[int, int]] = []
    shown = []
    for length, stride in zip(shape, strides):
        # One more than is shown at each end, so that NumPy sees a gap to mark.
        is_long = is_cut and length > 2 * edge + 2
        axes += [(2, (length - edge - 1) * stride), (edge + 1, stride)] if is_long else [(length, stride)]
        shown.append(2 * edge + 2 if is_long else length)
    layout = Layout(dtype, tuple(length for length, _ in axes), tuple(stride for _, stride in axes))
    values = unheard(download, view.reshaped(layout)).reshape(shown)
    text = np.array2string(
        values.astype(FLOAT32) if is_bfloat16(dtype) else values,
        separator=", ",
        prefix=f"{kind}(",
        threshold=0 if is_cut else values.size,
    )
    size = f", shape={shape}" if is_cut or (0 in shape and len(shape) > 1) else ""
    return f"{kind}({text}{size}, dtype='{dtype}', device='{view.device}')"
