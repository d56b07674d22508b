"""Devices: the protocol that a back end implements, and the built-in back ends."""

from ..kernels.kernel import Kernel, Launch
from .protocol import Buffer, Command, Device, DeviceError, DeviceInfo

__all__ = ["Buffer", "Command", "Device", "DeviceError", "DeviceInfo", "Kernel", "Launch"]
