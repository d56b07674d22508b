"""Fill, copy, cast and count."""

from __future__ import annotations

from functools import cache

from ..dtypes import INT64, RAW, UINT64, DType
from ..ir.trace import Trace
from .map import Map


@cache
def fill(itemsize: int) -> Map:
    """Streams: the target. Scalar: the element's bits."""
    trace = Trace()
    trace.stream(RAW[itemsize]).store(trace.scalar(UINT64))
    return Map(trace)


@cache
def copy(target: DType, source: DType) -> Map:
    """Streams: the target and the source. Between equal dtypes every bit is kept."""
    return _copy(RAW[target.itemsize], RAW[target.itemsize]) if target == source else _copy(target, source)


@cache
def _copy(target: DType, source: DType) -> Map:
    trace = Trace()
    trace.stream(target).store(trace.stream(source).load())
    return Map(trace)


@cache
def multiples() -> Map:
    """Streams: the int64 target. Scalar: the step."""
    trace = Trace()
    trace.stream(INT64).store(trace.index * trace.scalar(INT64))
    return Map(trace)
