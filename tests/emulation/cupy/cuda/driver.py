from ...driver import CUDADriverError

__all__ = ["CUDADriverError"]
