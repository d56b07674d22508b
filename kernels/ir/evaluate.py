"""The NumPy evaluator: runs a graph on whole arrays. It needs no compiler."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import BOOL, HALVES, RAW, Array, DType
from ..layout import Layout
from .graph import Value, ordered

_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "select": np.where,
}  # fmt: skip


def raw_dtype(stored: DType) -> DType:
    """The dtype in which a kernel sees an array's elements before it widens them."""
    return RAW[stored.itemsize] if stored in HALVES or stored == BOOL else stored


def host_array(address: int, layout: Layout, owner: object = None) -> Array:
    """A NumPy array over host memory; it keeps `owner` alive."""
    if layout.size == 0:
        return np.empty(layout.shape, layout.dtype)
    low, high = layout.extent
    memory: Any = (ctypes.c_char * (high - low)).from_address(address + low)
    memory.owner = owner
    strides = [stride * layout.dtype.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, memory, -low, strides)


def raw_array(address: int, layout: Layout) -> Array:
    return host_array(address, layout._replace(dtype=raw_dtype(layout.dtype)))


def gather(address: int, stored: DType, index: Any) -> Any:
    """The elements at element offsets `index` from an address."""
    low, high = int(np.min(index)), int(np.max(index))
    return raw_array(address + low * stored.itemsize, Layout.dense(stored, (high - low + 1,)))[index - low]


class Evaluator:
    """Computes some roots of a graph, dropping each temporary after its last use."""

    def __init__(self, roots: Sequence[Value]) -> None:
        self._roots = roots
        self._nodes = ordered(roots)
        self._uses = Counter([*roots, *(arg for node in self._nodes for arg in node.args)])

    def __call__(self, leaf: Callable[..., Any]) -> list[Any]:
        """`leaf(node, *arguments)` supplies the nodes that belong to the skeleton: loads, indices and scalars."""
        values: dict[Value, Any] = {}
        uses = dict(self._uses)
        with np.errstate(all="ignore"):
            for node in self._nodes:
                values[node] = np.asarray(_apply(node, [values[arg] for arg in node.args], leaf), node.dtype)
                for arg in node.args:
                    uses[arg] -= 1
                    if not uses[arg]:
                        del values[arg]
        return [values[root] for root in self._roots]


def _apply(node: Value, args: list[Any], leaf: Callable[..., Any]) -> Any:
    if node.op in _UFUNCS:
        return _UFUNCS[node.op](*args)
    match node.op:
        case "const":
            return node.detail
        case "cast" | "label" | "shortcut":
            return args[0].astype(node.dtype)
        case "bitcast":
            return args[0].view(node.dtype)
        case "fma":
            return args[0].astype(np.float64) * args[1] + args[2]
        case "div":
            return np.divide(*args) if node.is_float else (args[0] - np.fmod(*args)) // args[1]
    return leaf(node, *args)
