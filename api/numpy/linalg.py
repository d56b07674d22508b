"""NumPy's norms for Matrix, on every device."""

from typing import NoReturn as _NoReturn

from ..matrix.dispatch import instead_of as _instead_of
from ..matrix.namespace.linalg import matrix_norm, norm, vector_norm

__all__ = ["matrix_norm", "norm", "vector_norm"]


def __getattr__(name: str) -> _NoReturn:
    raise AttributeError(_instead_of(f"linalg.{name}"))
