"""How each target language spells the graph's operations. Types and qualifiers are in its header under c/."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..dtypes import BOOL, FLOAT32, HALVES, DType


class Dialect(NamedTuple):
    header: str
    #: Appended to the name of a math function for float32.
    float32_suffix: str
    #: Appended to a 64-bit integer literal.
    long_suffix: str


DIALECTS = {
    "c": Dialect("c.h", "f", "LL"),
    "cuda": Dialect("cuda.h", "f", "LL"),
    "opencl": Dialect("opencl.h", "", "L"),
}

SPELLINGS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "MATH(fabs{suffix})({0})",
    "sqrt": "MATH(sqrt{suffix})({0})",
    "fma": "MATH(fma{suffix})({0}, {1}, {2})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
    "label": "{0}",
    "shortcut": "{0}",
    "cast": "({type}){0}",
    "bitcast": "as_{type}({0})",
}
#: Signed overflow is undefined in C, so these are computed unsigned.
WRAPPING = frozenset({"add", "sub", "mul", "shl"})


def value_type(dtype: DType) -> str:
    return "flag" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def stored_type(dtype: DType) -> str:
    return "u8" if dtype == BOOL else "u16" if dtype in HALVES else value_type(dtype)


def literal(number: np.generic, dialect: Dialect) -> str:
    """A constant with its exact value and type."""
    dtype = number.dtype
    if dtype.kind == "f":
        if not np.isfinite(number):
            bits = np.abs(number) if np.isnan(number) else number
            return f"as_{value_type(dtype)}({literal(bits.view(f'u{dtype.itemsize}'), dialect)})"
        text = repr(number.item()) + ("f" if dtype == FLOAT32 else "")
    else:
        whole = int(number.item())
        suffix = ("u" if dtype.kind == "u" else "") + (dialect.long_suffix if dtype.itemsize == 8 else "")
        # The most negative integer has no literal.
        lowest = dtype.kind == "i" and whole == -(1 << 8 * dtype.itemsize - 1)
        text = f"{whole + 1}{suffix} - 1" if lowest else f"{whole}{suffix}"
    return f"({text})" if text.startswith("-") else text
