"""The operands of an operation: their common device, shape and dtype."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...devices.interop.foreign import NUMPY_TYPES, is_instance, mark_written, view_of
from ...devices.protocol import Device
from ...devices.reproducible import WithoutGemm
from ...devices.runtime import listening, recording
from ...devices.runtime.checks import check_same_device, check_writeable
from ...devices.runtime.memory import dense_copy, from_host
from ...devices.runtime.overlap import overlaps, same_elements
from ...devices.runtime.view import View, ViewOwner, no_float64, unwrap
from ...kernels.dtypes import BOOL, FLOAT64, FLOATS, HALVES, INT64, DType, as_dtype, is_bfloat16, promote
from ...kernels.layout import Shape
from .values import convert_on_host, host_values

#: An array's dtype, or the type of a number.
Kind: TypeAlias = DType | type

NUMBERS = (float, int, bool)


def check_dtype(device: Device, dtype: DType, argument: str) -> None:
    if dtype == FLOAT64 and not device.info.float64:
        raise no_float64(device, argument)


def from_values(device: Device, data: Any, dtype: DType | None, argument: str = "data") -> View:
    values = host_values(data, dtype, argument)
    check_dtype(device, values.dtype, argument if dtype is None else "dtype")
    return from_host(device, values)


def gather_operands(name: str, items: Sequence[Any], outs: Sequence[Any] = ()) -> list[Any]:
    """Each item as a `View` or a number, and then each output as a `View`.

    All views are on one device, which the first Matrix among them sets.
    """
    near = next((unwrap(item).device for item in (*items, *outs) if isinstance(item, ViewOwner)), None)
    operands: list[Any] = []
    first: tuple[View, str] | None = None
    for position, item in enumerate(items, 1):
        label = f"operand {position} of {name}"
        if type(item) is np.ndarray and item.ndim == 0:
            item = item[()]
        if isinstance(item, np.generic):
            as_dtype(item.dtype, argument=label)
            if recording.current.recorder is not None:
                recording.current.recorder.from_numpy()
        elif isinstance(item, numbers.Integral):
            item = item if isinstance(item, bool) else int(item)
        elif isinstance(item, numbers.Real):
            listening.before_using(item)
            item = float(item)
        else:
            if near is not None and isinstance(item, list | tuple | range):
                item = from_values(near, item, None, label)
            else:
                item = _array(near_enough(item, label, near), label, near, first)
            first = first or (item, label)
        operands.append(item)
    if first is None:
        raise TypeError(f"{name}: got only numbers, expected at least one Matrix")
    operands += [_array(out, f"the output of {name}", near, first) for out in outs]
    mark_written([out for out in outs if is_instance(out, "torch", "Tensor")])
    return operands


def near_enough(item: Any, label: str, near: Device | None) -> Any:
    """Inside `grad`, a NumPy array is an operand on every device, so it is copied there."""
    if listening.current.device is None or near is None or near.info.memory == "host" or type(item) not in NUMPY_TYPES:
        return item
    owner = ViewOwner()
    owner._view = from_values(near, item, None, label)
    return owner


def _array(item: Any, label: str, near: Device | None, first: tuple[View, str] | None) -> View:
    view = view_of(item, label, near)
    as_dtype(view.layout.dtype, argument=label)
    if first is not None:
        check_same_device(view, label, *first)
    return view


def result_device(views: Sequence[View]) -> Device:
    """Once an operand rules out vendor libraries, so does all that is computed from it."""
    return next((view.device for view in views if type(view.device) is WithoutGemm), views[0].device)


def broadcast_shapes(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}: got shapes {' and '.join(map(str, shapes))}, which do not broadcast") from None


def common_dtype(kinds: Sequence[Kind]) -> DType:
    """NumPy's result type, in which Python numbers take the arrays' dtype unless they need a wider kind."""
    weak = {kind for kind in kinds if isinstance(kind, type) and kind in NUMBERS}
    dtype = promote(BOOL, *(np.dtype(kind) for kind in kinds if not (isinstance(kind, type) and kind in NUMBERS)))
    if float in weak and dtype not in FLOATS:
        return FLOAT64
    return INT64 if int in weak and dtype == BOOL else dtype


def as_scalar(number: Any, dtype: DType, name: str) -> float:
    """A number as an element of `dtype` would hold it."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= int(number) <= limits.max:
            raise OverflowError(f"{name}: got {number}, which does not fit in {dtype} ({limits.min} to {limits.max})")
        return int(number)
    if dtype in HALVES and math.isfinite(number):
        with np.errstate(over="ignore"):
            # bfloat16 is reached by way of float32, which rounds twice if it lands on a tie.
            if is_bfloat16(dtype) and int(np.float32(number).view(np.uint32)) & 0xFFFF == 0x8000:
                return float(convert_on_host(np.array(number if abs(number) < 2**63 else float(number)), dtype))
            return float(dtype.type(float(number)))
    return bool(number) if dtype == BOOL else float(number)


def _kind_rank(dtype: DType) -> int:
    return 3 if dtype in FLOATS else "bui".index(dtype.kind)


def check_kind(argument: str, stored: DType, result: DType) -> None:
    """As in NumPy, a result may be narrowed on the way out, but not to a lower kind."""
    if _kind_rank(stored) < _kind_rank(result):
        raise TypeError(f"{argument}: got dtype {stored}, which cannot hold a {result} result")


def check_out(name: str, out: View, shape: Shape, dtype: DType) -> None:
    check_writeable(out, f"the output of {name}")
    if out.layout.shape != shape:
        raise ValueError(f"the output of {name}: got shape {out.layout.shape}, expected {shape}")
    check_kind(f"the output of {name}", out.layout.dtype, dtype)


def safe_from(source: View, outputs: Sequence[View]) -> View:
    """The source, or a copy if writing an output could change an element before it is read."""
    for out in outputs:
        if overlaps(source, out) and not same_elements(source, out):
            return dense_copy(source)
    return source
