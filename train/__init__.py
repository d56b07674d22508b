"""Training: the session, its callbacks, and ready-made recipes."""

from .state import State

__all__ = ["State"]
