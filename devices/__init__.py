"""What a back end needs: the protocol that it implements, and the types that it is handed."""

from ..kernels.kernel import Kernel, Launch
from ..kernels.layout import Layout
from . import adam as adam  # Registers the Adam kernel.
from .protocol import Buffer, Command, Device, DeviceError, DeviceInfo

__all__ = ["Buffer", "Command", "Device", "DeviceError", "DeviceInfo", "Kernel", "Launch", "Layout"]
