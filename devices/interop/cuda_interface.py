"""Views of GPU arrays that offer only `__cuda_array_interface__`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from cupy.cuda import driver, runtime

from ..backends.cuda import CudaDevice
from ..backends.cuda.streams import fork
from ..protocol import Buffer
from ..registry import open_device, opened_devices
from ..runtime.view import View, layout_of


def adopt_interface(array: Any) -> View:
    fork.check()
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("got a masked array, whose mask would be ignored; expected a plain one")
    address, is_read_only = interface["data"]
    layout = layout_of(np.dtype(interface["typestr"]), interface["shape"], interface.get("strides"), address)
    with _any_context():
        index = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    if index < 0:
        raise ValueError(f"got the address {address:#x}, which no GPU knows; expected one in a GPU's memory")
    device = open_device("cuda", index)
    if interface.get("stream") is not None:
        # The handles of the default streams mean those of the current GPU.
        with device.guard.context.current():  # type: ignore[attr-defined]
            runtime.streamSynchronize(interface["stream"])
    return View(device, Buffer(array, address), layout, not is_read_only)


def _any_context() -> AbstractContextManager[None]:
    """Lends an open GPU's context to a thread that has none, for which CUDA would make one on GPU 0."""
    gpus = [device for device in opened_devices() if isinstance(device, CudaDevice)]
    return gpus[0].guard.context.current() if gpus and not driver.ctxGetCurrent() else nullcontext()
