"""Turns another library's description of an array into a `Layout`."""

from __future__ import annotations

from collections.abc import Sequence

from ...kernels.dtypes import DType
from ...kernels.layout import Layout


def layout_of(dtype: DType, shape: Sequence[int], byte_strides: Sequence[int] | None, address: int) -> Layout:
    if byte_strides is None or 0 in shape:
        return Layout.dense(dtype, tuple(shape))
    size = dtype.itemsize or 1
    if not dtype.isnative:
        raise TypeError(f"got the byte order of {dtype.str}, expected this machine's; convert with astype")
    if address % dtype.alignment or any(stride % size for stride, length in zip(byte_strides, shape) if length > 1):
        raise ValueError(f"got {dtype} elements that are not aligned to their size, expected aligned ones; copy them")
    return Layout(dtype, tuple(shape), tuple([stride // size for stride in byte_strides]))
