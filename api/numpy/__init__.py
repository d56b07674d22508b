"""NumPy's functions for Matrix, on every device. This is also the namespace of the array API."""

# ruff: noqa: F401, F403

import sys as _sys
from math import e, inf, nan, pi
from typing import Any as _Any

from numpy import (
    bool,
    bool_,
    dtype,
    errstate,
    float16,
    float32,
    float64,
    floating,
    int8,
    int32,
    int64,
    integer,
    intp,
    issubdtype,
    newaxis,
    uint8,
)

from ..kernels.dtypes import bfloat16 as _bfloat16
from ..matrix import dispatch as _dispatch
from ..matrix.matrix import Matrix as ndarray
from ..matrix.namespace.arguments import *
from ..matrix.namespace.dtypes import *
from ..matrix.namespace.einsum import *
from ..matrix.namespace.joining import *
from ..matrix.namespace.making import *
from ..matrix.namespace.products import *
from ..matrix.namespace.reductions import *
from ..matrix.namespace.rounding import *
from ..matrix.namespace.selecting import *
from ..matrix.namespace.shapes import *
from ..matrix.namespace.sorting import *
from ..matrix.namespace.ufuncs import *
from . import linalg

__array_api_version__ = "2024.12"
__all__ = [name for name in dir() if not name.startswith("_")]

_dispatch.namespace = _sys.modules[__name__]


def __getattr__(name: str) -> _Any:
    if name == "bfloat16":
        return _bfloat16().type
    raise AttributeError(_dispatch.instead_of(name))
