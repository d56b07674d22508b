from ... import driver
from ...driver import CUDADriverError

__all__ = ["CUDADriverError", "ctxGetCurrent", "ctxSetCurrent"]


def ctxGetCurrent():
    """A context's handle is its GPU's base address."""
    return 0 if driver.current.context is None else driver.current.context.base


def ctxSetCurrent(ctx):
    contexts = {0: None} | {device.base: device for device in driver.GPUS if device.has_context}
    if ctx not in contexts:
        raise CUDADriverError(f"CUDA_ERROR_INVALID_CONTEXT: {ctx:#x}")
    driver.current.context = contexts[ctx]
