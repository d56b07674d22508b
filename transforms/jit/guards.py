"""Finds out whether Python reads a NumPy array that the function also changes. A replay would go by its old values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from ...devices.interop.foreign import NUMPY_TYPES
from ...kernels.dtypes import Array
from ...matrix.matrix import Matrix
from ..programs.slots import Slot

_NEED_NO_VALUES = frozenset(
    {np.shape, np.ndim, np.size, np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.squeeze}
    | {np.expand_dims, np.broadcast_to, np.split, np.result_type}
)


class ArrayRead(BaseException):
    """Ends a trace under guard, whatever the function catches. Its argument is the array's name."""


class _Guarded(np.ndarray[Any, Any]):
    """A view that can be sliced, and can be used together with a Matrix, and nothing else."""

    name: str | None = None

    def _read(self, *_: object, **__: object) -> NoReturn:
        raise ArrayRead(self.name)

    item = tolist = dot = nonzero = argmax = argmin = __bool__ = __int__ = __float__ = __index__ = _read

    def __array_finalize__(self, parent: Any) -> None:
        self.name = getattr(parent, "name", None)

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return part if isinstance(part, _Guarded) else self._read()

    def __setitem__(self, key: Any, value: Any) -> None:
        # `a[key] += b` ends by assigning the slice to itself.
        if getattr(value, "__array_interface__", None) != self[key].__array_interface__:
            self._read()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        is_ours = any(isinstance(item, Matrix) for item in (*inputs, *options.get("out", ())))
        return NotImplemented if is_ours else self._read()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _NEED_NO_VALUES or any(issubclass(kind, Matrix) for kind in types):
            return super().__array_function__(function, types, args, kwargs)
        self._read()


NUMPY_TYPES.add(_Guarded)


@contextmanager
def guarding(arrays: Sequence[tuple[str, Array]], slots: Sequence[Slot]) -> Iterator[None]:
    """Puts a guarded view of each array in the slots that hold it."""
    names, originals = {id(array): name for name, array in arrays}, []

    def guarded(item: Any) -> Any:
        if isinstance(item, tuple) and any(id(member) in names for member in item):
            return getattr(item, "_make", type(item))(map(guarded, item))
        if id(item) not in names:
            return item
        (view := item.view(_Guarded)).name = names[id(item)]
        return view

    try:
        for slot in slots:
            if (new := guarded(old := slot.get())) is not old:
                originals.append((slot, old, new))
                slot.set(new)
        yield
    finally:
        for slot, old, new in originals:
            if slot.get() is new:
                slot.set(old)
