"""Two emulated GPUs behind a stand-in for CuPy, so that the CUDA back end and its kernels run without a GPU.

The host's C++ compiler builds the real CUDA source. Whatever CUDA leaves open is settled in the least helpful way:
memory starts as NaN and ends at a guard page, a device pointer is useless on the host and on the other GPU, a thread
runs as far as it can before the next one starts, and a stream does nothing until something waits for it.
Unlike on a GPU, a fault spoils only the launch that it happens in.
"""

import sys

from . import cupy
from .compiler import obstacle
from .driver import finish_all, reversed_threads

__all__ = ["finish_all", "install", "is_installed", "obstacle", "reversed_threads"]


def install():
    """Make `import cupy` give the stand-in, in this process only."""
    if "cupy" in sys.modules and not is_installed():
        raise RuntimeError("the real CuPy has been imported already")
    for name, module in list(sys.modules.items()):
        if name.startswith(cupy.__name__):
            sys.modules[name.removeprefix(f"{__name__}.")] = module


def is_installed():
    return sys.modules.get("cupy") is cupy
