"""A short name for a model's bits, by which two runs can be compared."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..devices.interop.foreign import is_device_array, view_of
from ..kernels.dtypes import Array
from ..matrix.matrix import wrap
from ..nn import Layer
from ..transforms.trees import check_depth


def checksum(params: Any) -> str:
    """16 digits that stand for the bits of a layer, an array, or lists, tuples and dicts of them.

    They begin the SHA-256 of the arrays' bytes. Those of a layer or a dict come in the order of their sorted names.
    """
    digest = hashlib.sha256()
    for array in _arrays(params, "params", 0):
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _arrays(tree: Any, name: str, depth: int) -> Iterator[Array]:
    check_depth(depth)
    tree = tree.state_dict() if isinstance(tree, Layer) else tree
    if isinstance(tree, Mapping | list | tuple):
        for key in sorted(tree, key=str) if isinstance(tree, Mapping) else range(len(tree)):
            yield from _arrays(tree[key], f"{name}[{key!r}]", depth + 1)
    elif isinstance(tree, np.ndarray | np.generic | float):
        if (array := np.asarray(tree)).dtype.kind in "OSU":
            raise TypeError(f"{name}: got dtype {array.dtype}, expected numbers")
        yield array
    elif is_device_array(tree):
        yield wrap(view_of(tree, name)).numpy()
    elif tree is not None:
        raise TypeError(f"{name}: got {type(tree).__name__}, expected a Layer, an array, or a list or dict of those")
