"""Reverse-mode gradients. A tape notes each primitive that runs, and the backward pass is only more operations."""

from ...devices.runtime import listening
from .listener import TapeListener

listening.listener = TapeListener()
