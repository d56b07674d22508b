"""Fused optimizers from one kernel definition, with the same bits on CPU, CUDA and OpenCL."""

from . import optim
from .devices import Device, DeviceError
from .devices.registry import get_device, get_num_threads, list_devices, set_num_threads
from .matrix.matrix import Matrix, Parameter, asmatrix

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DeviceError",
    "Matrix",
    "Parameter",
    "asmatrix",
    "get_device",
    "get_num_threads",
    "list_devices",
    "optim",
    "set_num_threads",
]
