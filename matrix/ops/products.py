"""Products of matrices, and of arrays over several axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ...devices.protocol import Buffer, Command, Device, DeviceError
from ...devices.runtime import recording
from ...devices.runtime.checks import check_same_device
from ...devices.runtime.launch import LaunchPlan, prepare
from ...devices.runtime.listening import primitive
from ...devices.runtime.memory import copy
from ...devices.runtime.overlap import overlaps
from ...devices.runtime.view import View, allocate, new_view
from ...kernels.dtypes import DType, promote
from ...kernels.ir.graph import Value
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout, Shape
from ...kernels.skeletons.base import READS, WRITES
from ...kernels.skeletons.contract import Contract, split_depth
from . import arithmetic, reductions
from .operands import broadcast_shapes, check_dtype, check_out, result_device

#: Below this many multiply-adds a vendor's library does not make up for the cost of calling it.
_VENDOR_PRODUCTS = 1 << 28


class _VendorProduct(recording.Task):
    access = WRITES, READS, READS

    def commands(self, device: Device, arrays: Sequence[tuple[Buffer, Layout]], values: Sequence[Any]) -> list[Command]:
        if (command := device.gemm(*arrays)) is None:
            raise DeviceError(f"device {device} has declined a product that it had accepted for the same layouts")
        return [command]

    def __str__(self) -> str:
        return "the vendor's product"


_VENDOR = _VendorProduct()


@cache
def _product(a: DType, b: DType, compute: DType, stored: DType, bias: DType | None) -> Contract:
    def epilogue(trace: Trace, total: Value) -> None:
        trace.stream(stored).store(total if bias is None else total + trace.stream(bias).load())

    return Contract(a, b, compute, epilogue)


class _Product(NamedTuple):
    """How a product runs for operands of certain layouts. It is worked out once and cached."""

    result: Layout
    #: The partial products, where k is cut into parts. A bias is then added to their sum, and else by the kernel.
    partials: Layout | None
    #: None for an empty result.
    plan: LaunchPlan | None
    is_large: bool
    nbytes: int


def _plan_product(
    device: Device, a: Layout, b: Layout, shape: Shape, row_axes: int, k_axes: int, bias: Layout | None = None
) -> _Product:
    """A's axes are the batch, the rows and k. B's are the same batch, k, and one of columns."""
    result = Layout.dense(promote(a.dtype, b.dtype), shape)
    check_dtype(device, result.dtype, "matmul")
    if result.size == 0:
        return _Product(result, None, None, False, 1)
    compute, depth = reductions.accumulator(result.dtype), math.prod(a.shape[-k_axes:])
    parts, part_depth = split_depth(result.size, depth)
    partials = Layout.dense(compute, (parts, *shape)) if parts > 1 else None
    matrices, columns = math.prod(b.shape[: -k_axes - 1]), b.shape[-1]
    sums = Layout.dense((partials or result).dtype, (parts * matrices, result.size // matrices // columns, columns))
    streams = [sums] if bias is None or partials else [sums, bias.broadcast(sums.shape)]
    definition = _product(a.dtype, b.dtype, compute, sums.dtype, streams[1].dtype if streams[1:] else None)
    plan = prepare(definition, device, (a, b, *streams), (row_axes, k_axes, part_depth))
    return _Product(result, partials, plan, result.size * depth >= _VENDOR_PRODUCTS, result.nbytes)


def _multiply(product: _Product, a: View, b: View, out: View, bias: View | None = None) -> View:
    """With the generated kernel. The result is `out`, unless it is a sum of partial products."""
    device, (_, partials, plan, _, _) = out.device, product
    if plan is None:
        return out
    if partials is None:
        plan.submit(device, [view for view in (a, b, out, bias) if view is not None])
        return out
    sums = allocate(device, partials)
    plan.submit(device, (a, b, sums))
    # A bias joins the sum before that is rounded to the result's dtype.
    stored = out.layout.dtype if bias is None else partials.dtype
    (total,) = reductions.reduce(reductions.partial_products(partials.dtype, stored), [sums], (0,))
    return total if bias is None else arithmetic.ADD((total, bias), (out,))[0]


@lru_cache(maxsize=1024)
def _plan_tensordot(a: Layout, b: Layout, bias: Layout | None, device: Device) -> _Product:
    k_axes = len(b.shape) - 1
    return _plan_product(device, a, b, (*a.shape[:-k_axes], b.shape[-1]), len(a.shape) - k_axes, k_axes, bias)


@primitive
def tensordot(a: View, b: View, bias: View | None = None) -> View:
    """Sums over all of `b`'s axes but the last, which are `a`'s last ones. `bias` has one value for each column.

    The operands may have any strides, so a window view of an image needs no unfolded copy.
    """
    if bias is not None:
        check_same_device(bias, "the bias", a, "the input")
        if bias.layout.shape not in (b.layout.shape[-1:], (1,), ()):
            raise ValueError(f"the bias: got shape {bias.layout.shape}, expected {b.layout.shape[-1:]}")
    product = _plan_tensordot(a.layout, b.layout, bias and bias.layout, a.device)
    return _multiply(product, a, b, allocate(a.device, product.result), bias)


def _with_axis(layout: Layout, at: int) -> Layout:
    shape, strides = list(layout.shape), list(layout.strides)
    shape.insert(at, 1)
    strides.insert(at, 0)
    return Layout(layout.dtype, tuple(shape), tuple(strides))


@lru_cache(maxsize=4096)
def _plan_matmul(a: Layout, b: Layout, device: Device) -> _Product:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(len(b.shape) - 2, 0)]:
        raise ValueError(f"matmul: got shapes {a.shape} and {b.shape}, expected (..., m, k) and (..., k, n)")
    batch = broadcast_shapes("matmul's batch axes", [a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))
    a, b = _with_axis(a, 0) if len(a.shape) == 1 else a, _with_axis(b, 1) if len(b.shape) == 1 else b
    if len(b.shape) == 2:
        # One B for the whole batch: the batch is just more rows.
        return _plan_product(device, a, b, shape, len(a.shape) - 1, 1)
    a, b = (layout.broadcast((*batch, *layout.shape[-2:])) for layout in (a, b))
    return _plan_product(device, a, b, shape, 1, 1)


@primitive
def matmul(a: View, b: View, out: View | None = None) -> View:
    device = a.device
    if device is not b.device:
        check_same_device(b, "operand 2 of matmul", a, "operand 1")
        device = result_device([a, b])
    layout, partials, plan, is_large, nbytes = product = _plan_matmul(a.layout, b.layout, device)
    if out is not None:
        check_out("matmul", out, layout.shape, layout.dtype)
    elif plan and partials is None and not is_large and nbytes <= device.info.max_buffer:
        # For a small product the rest of this function would be a tenth of the time.
        result = new_view(device, device.allocate(nbytes), layout)
        if not plan.run_again((a.buffer.address, b.buffer.address, result.buffer.address, b"")):
            plan.submit(device, (a, b, result))
        return result
    if out is not None and out.layout == layout and not overlaps(out, a) and not overlaps(out, b):
        result = out
    else:
        result = allocate(device, layout)
    if is_large and (vendor := device.gemm(*[(x.buffer, x.layout) for x in (result, a, b)])):
        if recording.current.recorder is None:
            vendor()
        else:
            recording.current.recorder.add(_VENDOR, device, (result, a, b))
    else:
        result = _multiply(product, a, b, result)
    if out is not None and result is not out:
        copy(out, result)
    return result
