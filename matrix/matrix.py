"""Matrix: an N-dimensional array in a device's memory, which behaves as NumPy's does."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ..devices.interop.foreign import is_device_array, view_of
from ..devices.protocol import Device
from ..devices.registry import get_device, pickled_by_name
from ..devices.runtime import listening, recording
from ..devices.runtime.checks import check_flag, check_same_device, check_shape, check_writeable
from ..devices.runtime.memory import as_host_array, dense_copy, download, fill, read_number
from ..devices.runtime.view import View, ViewOwner, allocate
from ..kernels.dtypes import FLOATS, INTEGERS, SUPPORTED, Array, DType, as_dtype
from ..kernels.ir.names import numpy_name
from ..kernels.layout import Layout, Shape
from . import dispatch
from .io import exchange, transfer
from .io.display import describe
from .ops import arithmetic, indexing, mathematics, products, reductions, sampling, selection
from .ops.elementwise import Operation
from .ops.operands import NUMBERS, check_dtype, from_values, gather_operands
from .ops.reductions import Stats, as_axes
from .ops.values import as_shape, bits_of_number, is_whole
from .rows import RowGradient

Self = TypeVar("Self", bound="Matrix")
Axis = int | Sequence[int] | None
DeviceName = str | Device | None

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


def apply(operation: Operation, items: Sequence[Any], out: Any = None) -> Any:
    """One result of an elementwise operation, in `out` if that is given."""
    items = [dispatch.stacked(item) if type(item) in (list, tuple) else item for item in items]
    if out is None:
        return wrap(operation(gather_operands(operation.name, items))[0])
    *operands, target = gather_operands(operation.name, items, [out])
    operation(operands, [target])
    return out


def into(result: Matrix, out: Any) -> Matrix:
    """The result or, if one is given, `out` with the result's values."""
    if out is None:
        return result
    check_shape(view_of(out, "out", result.device), "out", result.shape)
    return apply(arithmetic.POSITIVE, [result], out)  # type: ignore[no-any-return]


def _with_arrays(index: Any) -> Any:
    return tuple(map(dispatch.stacked, index)) if type(index) is tuple else dispatch.stacked(index)


def _binary(operation: Operation, *, reflected: bool = False) -> Callable[[Matrix, Any], Matrix]:
    def method(self: Matrix, other: Any) -> Matrix:
        view = self._view
        if isinstance(other, Matrix) and other._view.device is view.device:
            other = other._view
        elif type(other) not in NUMBERS:
            if not isinstance(other, (*NUMBERS, list, tuple, range)) and not hasattr(other, "shape"):
                return NotImplemented  # type: ignore[no-any-return]
            if operation is arithmetic.MULTIPLY and isinstance(other, list | tuple) and is_whole(self):
                raise TypeError(
                    f"got a {type(other).__name__} times one integer in a Matrix, which could mean to repeat it or to "
                    f"scale it; write int(m), or tercet.numpy.multiply"
                )
            return apply(operation, (other, self) if reflected else (self, other))  # type: ignore[no-any-return]
        result = _new(Matrix)
        result._view = operation((other, view) if reflected else (view, other))[0]
        return result

    return method


def _operator(operation: Operation) -> tuple[Callable[[Matrix, Any], Matrix], ...]:
    """An operator's plain, reflected and in-place methods."""

    def in_place(self: Matrix, other: Any) -> Matrix:
        view = self._view
        if isinstance(other, Matrix) and other._view.device is view.device:
            operation((view, other._view), (view,))
        elif type(other) in NUMBERS:
            operation((view, other), (view,))
        else:
            apply(operation, (self, other), self)
        return self

    return _binary(operation), _binary(operation, reflected=True), in_place


class Matrix(ViewOwner):
    """A copy of `data` (numbers, nested sequences, or any library's array) on a device.

    The dtype is the data's unless one is given. The device is that of a Matrix or a GPU array, and otherwise "auto".
    """

    __slots__ = ()
    _DTYPES = SUPPORTED

    def __init__(self, data: Any, dtype: object = None, device: DeviceName = None) -> None:
        wanted = None if dtype is None else as_dtype(dtype, self._DTYPES)
        data = data if listening.current.device is None else dispatch.stacked(data)
        if not is_device_array(data):
            self._view = from_values(get_device(device), data, wanted)
            return
        target = None if device is None else get_device(device)
        source = view_of(data, "data", target)
        if target is None:
            # Another library's host memory belongs to no device in particular.
            is_placed = isinstance(data, Matrix) or source.device.info.memory != "host"
            target = source.device if is_placed else get_device()
        self._view = transfer.from_view(target, source, wanted)

    @classmethod
    def empty(cls: type[Self], shape: Any, dtype: object = "float32", device: DeviceName = None) -> Self:
        """Uninitialised memory."""
        target, layout = get_device(device), Layout.dense(as_dtype(dtype, cls._DTYPES), as_shape(shape))
        check_dtype(target, layout.dtype, "dtype")
        return cls._of(allocate(target, layout))

    @classmethod
    def _of(cls: type[Self], view: View) -> Self:
        result = _new(cls)
        result._view = view
        return result

    @classmethod
    def full(cls: type[Self], shape: Any, value: float, dtype: object = "float32", device: DeviceName = None) -> Self:
        result = cls.empty(shape, dtype, device)
        result[...] = value
        return result

    @classmethod
    def zeros(cls: type[Self], shape: Any, dtype: object = "float32", device: DeviceName = None) -> Self:
        return cls.full(shape, 0, dtype, device)

    @classmethod
    def ones(cls: type[Self], shape: Any, dtype: object = "float32", device: DeviceName = None) -> Self:
        return cls.full(shape, 1, dtype, device)

    @classmethod
    def uniform(
        cls: type[Self],
        shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        *,
        seed: int | None = None,
        dtype: object = "float32",
        device: DeviceName = None,
    ) -> Self:
        """Values in [low, high) that depend on the seed and each element's index alone."""
        result = cls.empty(shape, as_dtype(dtype, FLOATS), device)
        sampling.fill_uniform(result._view, low, high, seed)
        return result

    @classmethod
    def normal(
        cls: type[Self],
        shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        *,
        seed: int | None = None,
        dtype: object = "float32",
        device: DeviceName = None,
    ) -> Self:
        """Normal values that depend on the seed and each element's index alone."""
        result = cls.empty(shape, as_dtype(dtype, FLOATS), device)
        sampling.fill_normal(result._view, mean, std, seed)
        return result

    @property
    def shape(self) -> Shape:
        return self._view.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.layout.size

    @property
    def nbytes(self) -> int:
        return self._view.layout.nbytes

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def dtype(self) -> DType:
        return self._view.layout.dtype

    @property
    def device(self) -> Device:
        return self._view.device

    # Copies

    def numpy(self) -> Array:
        """A copy on the host, always."""
        return download(self._view)

    def item(self) -> Any:
        """The only element, as a Python number. This waits for the device."""
        if self._view.layout.shape and self.size != 1:
            raise ValueError(
                f"got a Matrix of shape {self.shape}, expected one element; reduce it first, as with .max()"
            )
        value = read_number(self._view)
        return listening.listener.number(self._view, value) if listening.tapes else value

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def copy(self) -> Matrix:
        return wrap(dense_copy(self._view))

    def astype(self, dtype: object, *, copy: bool = True) -> Matrix:
        """A converted copy. Floats round to nearest even; as integers they truncate and saturate, and NaN gives 0."""
        check_dtype(self.device, wanted := as_dtype(dtype), "dtype")
        return self if not copy and wanted == self.dtype else wrap(dense_copy(self._view, wanted))

    def to(self, device: str | Device) -> Matrix:
        """A copy on another device, or this very Matrix if it is there already."""
        return self if get_device(device) is self.device else Matrix(self, device=device)

    def to_device(self, device: str | Device, /, *, stream: None = None) -> Matrix:
        """The array API's name for `to`."""
        if stream is not None:
            raise ValueError(f"stream: got {stream!r}, expected None; work goes to the device's current stream")
        return self.to(device)

    def flatten(self) -> Matrix:
        return self.copy().reshape(-1)

    def fill(self, value: Any) -> None:
        self[...] = value

    def copy_from(self, source: Any, *, more: bool = False) -> None:
        """Load exactly as many values as fit, from a sequence, an array on any device, a buffer or a binary stream.

        With `more`, a stream may go on after them. If this raises, nothing has changed.
        """
        check_writeable(self._view, "the Matrix")
        transfer.copy_from(self._view, source, check_flag(more, "more"))

    def copy_to(self, target: Any) -> None:
        """Copy all values into a list, an array or a buffer of exactly their length, or to a binary stream."""
        transfer.copy_to(self._view, target)

    # Views

    def reshape(self, *shape: Any) -> Matrix:
        """A view where the strides allow one, and otherwise a copy. One length may be -1."""
        return wrap(indexing.reshape(self._view, shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Any) -> Matrix:
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else as_axes(given, self.ndim, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"axes: got {given!r}, expected each of the {self.ndim} axes once")
        return wrap(self._view.reshaped(self._view.layout.permuted(order)))

    @property
    def T(self) -> Matrix:
        dtype, shape, strides = self._view.layout
        return wrap(self._view.reshaped(Layout(dtype, shape[::-1], strides[::-1])))

    @property
    def mT(self) -> Matrix:
        """The last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT: got shape {self.shape}, expected at least two axes")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def broadcast_to(self, shape: Any) -> Matrix:
        """A read-only view."""
        return wrap(indexing.broadcast_to(self._view, as_shape(shape), "broadcast_to")._replace(writeable=False))

    def __getitem__(self, index: Any) -> Matrix:
        """A view for integers, slices, None and `...`. A single element, or what arrays and masks name, is copied."""
        if not indexing.is_basic(index):
            return wrap(selection.gather(selection.select(self._view, _with_arrays(index))))
        view = indexing.sliced(self._view, index)
        # NumPy gives a scalar here, which later writes to the array leave alone.
        is_element = not view.layout.shape and ... not in (index if isinstance(index, tuple) else (index,))
        return wrap(dense_copy(view) if is_element else view)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not indexing.is_basic(index):
            check_writeable(self._view, "the Matrix")
            selection.assign(self._view, _with_arrays(index), transfer.as_values(dispatch.stacked(value), self._view))
            return
        target = indexing.sliced(self._view, index)
        check_writeable(target, "the Matrix")
        if type(value) in NUMBERS:
            fill(target, bits_of_number(value, target.layout.dtype, "value"))
        elif isinstance(value, Matrix) and value.device is target.device and value.dtype in SUPPORTED:
            transfer.assign(target, value._view)
        else:
            transfer.assign(target, transfer.as_values(dispatch.stacked(value), target))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Matrix with no axes has no length")
        return self.shape[0]

    def __contains__(self, value: Any) -> bool:
        return isinstance(equal := self == value, Matrix) and bool(equal.any())

    def __iter__(self) -> Iterator[Matrix]:
        return (self[row] for row in range(len(self)))

    # Arithmetic

    __add__, __radd__, __iadd__ = _operator(arithmetic.ADD)
    __sub__, __rsub__, __isub__ = _operator(arithmetic.SUBTRACT)
    __mul__, __rmul__, __imul__ = _operator(arithmetic.MULTIPLY)
    __truediv__, __rtruediv__, __itruediv__ = _operator(arithmetic.DIVIDE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator(arithmetic.FLOOR_DIVIDE)
    __mod__, __rmod__, __imod__ = _operator(arithmetic.REMAINDER)
    __pow__, __rpow__, __ipow__ = _operator(arithmetic.POWER)
    __and__, __rand__, __iand__ = _operator(arithmetic.AND)
    __or__, __ror__, __ior__ = _operator(arithmetic.OR)
    __xor__, __rxor__, __ixor__ = _operator(arithmetic.XOR)
    __lshift__, __rlshift__, __ilshift__ = _operator(mathematics.OPERATIONS["left_shift"])
    __rshift__, __rrshift__, __irshift__ = _operator(mathematics.OPERATIONS["right_shift"])
    __lt__ = _binary(arithmetic.LESS)
    __le__ = _binary(arithmetic.LESS_EQUAL)
    __gt__ = _binary(arithmetic.GREATER)
    __ge__ = _binary(arithmetic.GREATER_EQUAL)
    __eq__ = _binary(arithmetic.EQUAL)  # type: ignore[assignment]
    __ne__ = _binary(arithmetic.NOT_EQUAL)  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Matrix:
        return wrap(arithmetic.NEGATIVE([self._view])[0])

    def __pos__(self) -> Matrix:
        return self.copy()

    def __abs__(self) -> Matrix:
        return wrap(arithmetic.ABSOLUTE([self._view])[0])

    def __invert__(self) -> Matrix:
        return wrap(arithmetic.INVERT([self._view])[0])

    def __matmul__(self, other: Any) -> Matrix:
        if isinstance(other, Matrix):
            return wrap(products.matmul(self._view, other._view))
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Matrix:
        return matmul(other, self)

    def __imatmul__(self, other: Any) -> Matrix:
        return matmul(self, other, out=self)

    # Reductions

    def _reduced(self, reduction: Any, axis: Axis, keepdims: bool, out: Any, needs_elements: str = "") -> Matrix:
        axes = as_axes(axis, self.ndim)
        if needs_elements:
            reductions.check_not_empty(needs_elements, self.shape, axes)
        return into(wrap(reductions.reduce(reduction, [self._view], axes, check_flag(keepdims, "keepdims"))[0]), out)

    def sum(self, axis: Axis = None, dtype: object = None, out: Any = None, keepdims: bool = False) -> Matrix:
        """Integers sum as int64. 16-bit floats accumulate in float32."""
        result = reductions.summed_dtype(self.dtype) if dtype is None else as_dtype(dtype)
        return self._reduced(reductions.plain("sum", self.dtype, result), axis, keepdims, out)

    def mean(self, axis: Axis = None, dtype: object = None, out: Any = None, keepdims: bool = False) -> Matrix:
        """The mean of integers is float64, unless `dtype` says otherwise."""
        result = reductions.averaged_dtype(self.dtype) if dtype is None else as_dtype(dtype, FLOATS)
        return self._reduced(reductions.plain("mean", self.dtype, result), axis, keepdims, out)

    def min(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Matrix:
        return self._reduced(reductions.plain("min", self.dtype, self.dtype), axis, keepdims, out, "min")

    def max(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Matrix:
        return self._reduced(reductions.plain("max", self.dtype, self.dtype), axis, keepdims, out, "max")

    def argmin(self, axis: Axis = None, out: Any = None, *, keepdims: bool = False) -> Matrix:
        return self._reduced(reductions.place_of(self.dtype, False), axis, keepdims, out, "argmin")

    def argmax(self, axis: Axis = None, out: Any = None, *, keepdims: bool = False) -> Matrix:
        """The first place of the largest value; over several axes, its flat index within them."""
        return self._reduced(reductions.place_of(self.dtype, True), axis, keepdims, out, "argmax")

    def norm(self, ord: float = 2, axis: Axis = None, keepdims: bool = False) -> Matrix:
        """The L1, L2 or maximum norm of the elements along the axes. Squaring never overflows or underflows."""
        if ord not in (1, 2, math.inf):
            raise ValueError(f"ord: got {ord!r}, expected 1, 2 or math.inf")
        return self._reduced(reductions.norm(self.dtype, ord), axis, keepdims, None)

    def stats(self) -> Stats:
        """The minimum, maximum, mean, L1 norm and L2 norm, from one pass. This waits for the device."""
        stats = reductions.stats(self._view)
        return Stats(*(listening.listener.number(self._view, x) for x in stats)) if listening.tapes else stats

    # NumPy's other methods

    all, any, prod, std, trace, var = map(dispatch.method, ("all", "any", "prod", "std", "trace", "var"))
    clip, cumprod, cumsum, dot, round = map(dispatch.method, ("clip", "cumprod", "cumsum", "dot", "round"))
    diagonal, ravel, squeeze, swapaxes = map(dispatch.method, ("diagonal", "ravel", "squeeze", "swapaxes"))
    argsort, nonzero, repeat, take = map(dispatch.method, ("argsort", "nonzero", "repeat", "take"))

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """In place."""
        self[...] = dispatch.namespace.sort(self, operator.index(axis), kind)

    # Other libraries

    def native(self) -> Any:
        """A NumPy, CuPy or PyOpenCL array, whichever suits the device, that shares this memory."""
        return exchange.native(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        (listening.before_leaving if copy else listening.before_sharing)(self._view, "turning it into a NumPy array")
        if self.device.info.memory != "host":
            raise dispatch.HostMemoryError(
                f"a Matrix on device {self.device} shares no memory with NumPy; copy it with .numpy(), "
                f"or stay on the device with tercet.numpy.asarray, or with np.stack for a list of them"
            )
        return np.array(as_host_array(self._view), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and options.keys() <= {"out"}:
            name, out = numpy_name(ufunc), options.get("out", (None,))[0]
            if name == "matmul":
                return matmul(*inputs, out=out)
            if name in arithmetic.UFUNCS:
                return apply(arithmetic.UFUNCS[name], inputs, out)
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Sequence[type], args: Any, kwargs: dict[str, Any]) -> Any:
        return dispatch.call_function(self, function, types, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *_API_VERSIONS):
            raise ValueError(f"api_version: got {api_version!r}, expected one of {', '.join(_API_VERSIONS)}")
        return dispatch.namespace

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return exchange.to_dlpack(self._view, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.dlpack_device(self._view)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exchange.cuda_interface(self._view)

    # Python

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype not in INTEGERS:
            raise TypeError(f"got a {self.dtype} Matrix of shape {self.shape} as an index, expected one integer")
        recording.forbid("using an array as a Python integer (for a size or an index into a list, pass int(n))")
        return int(self)

    def __float__(self) -> float:
        # The math module and NumPy's assignments come this way too, and would lose the gradient without a word.
        listening.before_leaving(self._view, "turning it into a float (to branch on it or to print it, call .item())")
        return float(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return describe(type(self).__name__, self._view)

    def __deepcopy__(self, _: object = None) -> Matrix:
        return type(self)(self)

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """Its values and its device's name. As in NumPy, a view comes back with memory of its own."""
        pickled_by_name(self.device)
        return _unpickle, (type(self), self.numpy(), self.device), getattr(self, "__dict__", None)


class Parameter(Matrix):
    """A Matrix of floats with a gradient, which `optimizer.step()` uses."""

    __slots__ = ("_grad",)
    __hash__ = object.__hash__  # type: ignore[assignment]
    _DTYPES = FLOATS

    def __init__(self, data: Any, dtype: object = None, device: DeviceName = None) -> None:
        super().__init__(data, dtype, device)
        as_dtype(self.dtype, FLOATS, "the dtype of a Parameter")
        self.requires_grad = data.requires_grad if isinstance(data, Parameter) else True

    @classmethod
    def _of(cls: type[Self], view: View) -> Self:
        view.storage.is_trained = True  # type: ignore[union-attr]
        return super()._of(view)

    @property
    def requires_grad(self) -> bool:
        """Set it to False to freeze the Parameter. It then has no gradient, so optimizers leave it alone."""
        return self._view.storage.is_trained  # type: ignore[union-attr]

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._view.storage.is_trained = check_flag(value, "requires_grad")  # type: ignore[union-attr]

    @property
    def grad(self) -> Any:
        """None at first. Assign a `RowGradient`, or a float array of the same shape and device, which is shared."""
        try:
            return self._grad if self._view.storage.is_trained else None  # type: ignore[union-attr]
        except AttributeError:
            return None

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None and type(gradient) is not RowGradient:
            view = view_of(gradient, "grad", self.device)
            check_same_device(view, "grad", self._view, "the Parameter")
            check_shape(view, "grad", self.shape)
            as_dtype(view.layout.dtype, FLOATS, "grad")
            gradient = gradient if isinstance(gradient, Matrix) else wrap(view)
        self._grad: Matrix | RowGradient | None = gradient

    def __deepcopy__(self, _: object = None) -> Matrix:
        twin = type(self)(self)
        twin.grad = copy.deepcopy(self.grad)
        return twin

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments, attributes = super().__reduce__()
        return make, arguments, (attributes, {"_grad": self.grad, "requires_grad": self.requires_grad})


_new = object.__new__


def wrap(view: View) -> Matrix:
    matrix = _new(Matrix)
    matrix._view = view
    return matrix


def _unpickle(kind: type[Matrix], values: Array, device: Device) -> Matrix:
    return kind._of(from_values(device, values, None))


def asmatrix(array: Any) -> Matrix:
    """A Matrix that shares the memory of another library's array, and keeps it alive. It never copies.

    PyTorch's autograd does not see writes through it, and a tensor must not be resized while it is shared.
    """
    if isinstance(array, Matrix):
        return array
    view = view_of(array, "array")
    check_dtype(view.device, as_dtype(view.layout.dtype, argument="array"), "array")
    return wrap(view)


def matmul(a: Any, b: Any, *, out: Any = None) -> Matrix:
    """`a @ b`, with NumPy's rules for vectors and batches. No operand is copied."""
    views = gather_operands("matmul", [a, b], [] if out is None else [out])
    if not all(type(view) is View for view in views):
        raise ValueError("matmul: got a number, expected operands with at least one axis; use * to scale")
    result = products.matmul(*views)
    return wrap(result) if out is None else out
