"""The suite that every `Device` must pass."""

from .case import Case, Result
from .suite import cases, run

__all__ = ["Case", "Result", "cases", "run"]
