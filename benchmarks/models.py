"""The tensor shapes of the workloads, and values to fill them with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shapes: TypeAlias = Sequence[tuple[int, ...]]

MLP: Shapes = [(64, 784), (64,), (32, 64), (32,), (10, 32), (10,)]
MANY: Shapes = [(1000,)] * 1000
_GPT2_BLOCK: Shapes = [
    (768,), (768,), (768, 2304), (2304,), (768, 768), (768,),
    (768,), (768,), (768, 3072), (3072,), (3072, 768), (768,),
]  # fmt: skip
GPT2: Shapes = [(50257, 768), (1024, 768), *list(_GPT2_BLOCK) * 12, (768,), (768,)]

_POOL = 1_000_003


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def values(shapes: Shapes, seed: int) -> list[Array]:
    """Read-only normal float32 values. They are windows on one array, so even GPT-2's take little time and memory."""
    generator = np.random.default_rng(seed)
    pool = np.float32(0.02) * generator.standard_normal(_POOL, np.float32)
    pool = np.resize(pool, _POOL + max(map(math.prod, shapes)))
    pool.flags.writeable = False
    starts = generator.integers(_POOL, size=len(shapes))
    return [pool[start : start + math.prod(shape)].reshape(shape) for start, shape in zip(starts, shapes)]
