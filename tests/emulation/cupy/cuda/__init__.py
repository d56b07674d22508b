from . import driver, memory, nvrtc, runtime
from .device import Device
from .function import Function, Module
from .memory import MemoryPointer, MemoryPool, UnownedMemory
from .stream import Event, Graph, Stream, get_current_stream

__all__ = [
    "Device", "Event", "Function", "Graph", "MemoryPointer", "MemoryPool", "Module", "Stream", "UnownedMemory",
    "driver", "get_current_stream", "is_available", "memory", "nvrtc", "runtime",
]  # fmt: skip


def is_available():
    return True
