"""Integer inputs that a session has converted for a model of floats."""

from __future__ import annotations

from ..kernels.dtypes import INTEGERS, as_dtype
from ..matrix.matrix import Matrix


class Converted(Matrix):
    """Converting them back, as a layer that takes ids does, loses no digits."""

    __slots__ = ("whole",)
    whole: Matrix

    def astype(self, dtype: object, *, copy: bool = True) -> Matrix:
        return self.whole.astype(dtype) if as_dtype(dtype) in INTEGERS else super().astype(dtype, copy=copy)
