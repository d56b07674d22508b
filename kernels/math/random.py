"""Counter-based random numbers: a pure function of a key and an element's logical index."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import FLOAT64, INT32, INT64, UINT32, Array, DType
from ..ir.graph import Value, cast, sqrt
from .functions import cos_of_turns, log

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_WORD = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def name_key(name: str) -> int:
    """63 bits that stand for a name in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little") >> 1


def _split_mix(key: Any) -> Any:
    """SplitMix64's finaliser, which is one-to-one, of an int or a uint64 array."""
    key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _WORD
    return key ^ key >> 31


def hashed_order(numbers: Array, key: int = 0) -> Array:
    """The indices that sort distinct numbers by a hash. NumPy's generators may change between its versions."""
    # No two hashes tie, so every sort gives the same order.
    return np.argsort(_split_mix(numbers.astype(np.uint64) * _GOLDEN + key))


def step_key(seed: int, step: int) -> int:
    """63 well-mixed bits for a seed and a step count."""
    key = 0
    for word in (seed, step):
        key = _split_mix((key + word + _GOLDEN) & _WORD)
    return key >> 1


def words(value: Value) -> tuple[Value, Value]:
    """The low and the high half of a 64-bit integer."""
    return cast(value, UINT32), cast(value >> 32, UINT32)


def threefry(key: tuple[Value, Value], counter: tuple[Value, Value]) -> tuple[Value, Value]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> 32 - rotation)) ^ a
        a, b = a + keys[injection % 3], b + keys[(injection + 1) % 3] + injection
    return a, b


def rounding_noise(key: Value, block: Value, place: Value) -> Iterator[Value]:
    """Any number of draws of 32 bits for stochastic rounding; the upper ones are the good ones.

    Each is `slope * place + offset`, with both hashed from the key and the block (Dietzfelbinger, 1996). So every draw
    is uniform and any two are independent, which is all that an unbiased sum needs, for one multiplication an element.
    """
    (low_key, high_key), (low_block, high_block) = words(key), words(block)
    seed = _mix(_mix(low_block ^ low_key) + high_key + high_block * 0x85EBCA77)
    product = seed * cast(place, UINT32)
    for draw in itertools.count(1):
        yield product + _mix((seed ^ low_key) + 0x9E3779B1 * draw % 2**32)


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


def unit_interval(bits: tuple[Value, Value], dtype: DType, precision: int) -> Value:
    """A uniform multiple of 2**-precision in [0, 1)."""
    if dtype == FLOAT64:
        whole = (cast(bits[0], INT64) << precision - 32) | cast(bits[1] >> 64 - precision, INT64)
    else:
        whole = cast(bits[0] >> 32 - precision, INT32)
    return cast(whole, dtype) * 2.0**-precision


def standard_normal(key: tuple[Value, Value], counter: tuple[Value, Value], dtype: DType) -> Value:
    """Box and Muller's transform."""
    first = threefry(key, counter)
    if dtype == FLOAT64:
        second = threefry(key, (counter[0], ~counter[1]))
        radius, turns = 1 - unit_interval(first, dtype, 53), unit_interval(second, dtype, 53)
    else:
        # 31 bits for the radius, so that the tails reach past six standard deviations.
        radius = (cast(cast(first[0] >> 1, INT32), dtype) + 0.5) * 2.0**-31
        turns = unit_interval((first[1], first[0]), dtype, 24)
    return sqrt(-2 * log(radius)) * cos_of_turns(turns)
