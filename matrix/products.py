"""Matrix products."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

from ..devices import recording
from ..devices.checks import check_same_device
from ..devices.overlap import overlaps
from ..devices.protocol import Device
from ..devices.view import Call, View, allocate, copy
from ..kernels.contract import Contract, Factor, split_depth
from ..kernels.dtypes import DType, promote
from ..kernels.layout import Layout
from . import reductions
from .operands import broadcast_shapes, check_dtype, check_out, result_device

#: Below this many multiply-adds a vendor's library does not make up for the cost of calling it.
_VENDOR_PRODUCTS = 1 << 28
_new = tuple.__new__


@cache
def product(a: DType, b: DType, compute: DType, stored: DType) -> Contract:
    return Contract(a, b, compute, lambda trace, total: trace.stream(stored).store(total))


class _Plan(NamedTuple):
    result: Layout
    #: The partial products, where k is cut into parts.
    partials: Layout | None
    call: Call | None
    is_large: bool
    nbytes: int


def _with_axis(layout: Layout, at: int) -> Layout:
    shape, strides = list(layout.shape), list(layout.strides)
    shape.insert(at, 1)
    strides.insert(at, 0)
    return Layout(layout.dtype, tuple(shape), tuple(strides))


@lru_cache(maxsize=4096)
def _plan(a: Layout, b: Layout, device: Device) -> _Plan:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(len(b.shape) - 2, 0)]:
        raise ValueError(f"matmul: got shapes {a.shape} and {b.shape}, expected (..., m, k) and (..., k, n)")
    dtype = promote(a.dtype, b.dtype)
    check_dtype(device, dtype, "matmul")
    compute = reductions.accumulator(dtype)
    batch = broadcast_shapes("matmul's batch axes", [a.shape[:-2], b.shape[:-2]])
    result = Layout.dense(dtype, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ())))
    if result.size == 0:
        return _Plan(result, None, None, False, 1)
    a, b = _with_axis(a, 0) if len(a.shape) == 1 else a, _with_axis(b, 1) if len(b.shape) == 1 else b
    if len(b.shape) == 2:
        # One B for the whole batch: the batch is just more rows.
        factors = [Factor.of(a, outer=len(a.shape) - 1), Factor.of(b)]
    else:
        factors = [Factor.of(layout.broadcast((*batch, *layout.shape[-2:]))) for layout in (a, b)]
    parts, depth = split_depth(result.size, a.shape[-1])
    stored = compute if parts > 1 else dtype
    sums = Layout.dense(stored, (parts * factors[0].batch.size, factors[0].outer.size, b.shape[-1]))
    part = product(a.dtype, b.dtype, compute, stored).plan([*factors, Factor.of(sums)], device.info.schedule, depth)
    partials = Layout.dense(compute, (parts, *result.shape)) if parts > 1 else None
    call, is_large = Call(device, part.kernel, part.launch), result.size * a.shape[-1] >= _VENDOR_PRODUCTS
    return _Plan(result, partials, call, is_large, result.nbytes)


def matmul(a: View, b: View, out: View | None = None) -> View:
    device = a.device
    if device is not b.device:
        check_same_device(b, "operand 2 of matmul", a, "operand 1")
        device = result_device([a, b])
    layout, partials, call, is_large, nbytes = _plan(a[2], b[2], device)
    if out is not None:
        check_out("matmul", out, layout.shape, layout.dtype)
    elif call and partials is None and not is_large and nbytes <= device.info.max_buffer:
        # For a small product the rest of this function would be a tenth of the time.
        buffer = device.allocate(nbytes)
        command = call.commands.get((a[1][1], b[1][1], buffer[1], b""))
        if command and recording.current.commands is None:
            command()
        else:
            call.run((a[1], b[1], buffer))
        return _new(View, (device, buffer, layout, True))
    if out is not None and out.layout == layout and not overlaps(out, a) and not overlaps(out, b):
        result = out
    else:
        result = allocate(device, layout)
    if is_large and (vendor := device.gemm(result[1:3], a[1:3], b[1:3])):
        recording.submit(device, vendor)
    elif call is not None:
        sums = result if partials is None else allocate(device, partials)
        call.run((a.buffer, b.buffer, sums.buffer))
        if partials is not None:
            (result,) = reductions.reduce(reductions.partial_products(partials.dtype, layout.dtype), [sums], (0,))
    if out is not None and result is not out:
        copy(out, result)
    return result
