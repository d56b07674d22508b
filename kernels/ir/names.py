"""Which of Tercet's operations a function of NumPy or SciPy stands for."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_SCIPY = {"erf": "erf", "exp2": "exp2", "expit": "sigmoid", "expm1": "expm1", "gammaln": "lgamma", "log1p": "log1p"}
_PREFIXES = {"numpy": "", "numpy.linalg": "linalg."}


def numpy_name(function: Any) -> str | None:
    """Its name in `tercet.numpy`. `np.emath.sqrt`, or a user's ufunc called sqrt, is another function and has none."""
    name: str = function.__name__
    if not isinstance(function, np.ufunc):
        return _PREFIXES[function.__module__] + name if function.__module__ in _PREFIXES else None
    # The ufunc behind `np.clip` has no public name.
    if getattr(np, name, None) is function or (name == "clip" and function.nin == 3):
        return name
    return _SCIPY.get(name) if getattr(sys.modules.get("scipy.special"), name, None) is function else None
