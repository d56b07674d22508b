"""The values in a NumPy array that a function closes over. NumPy computes with them unseen while it is traced."""

from __future__ import annotations

import numpy as np

from ...kernels.dtypes import UINT8, Array

#: An array up to this size is compared whole at each call. So is one up to so many times the size of the constants in
#: the trace, which may have been made from it. Of a larger one, such as a data set, so many elements are.
WHOLE_BYTES, _TIMES_THE_CONSTANTS, _SAMPLE = 1 << 20, 16, 1021


class Contents:
    def __init__(self, name: str, array: Array, constant_bytes: int) -> None:
        # A subclass, such as a masked array, would take part in the reshaping below.
        array = np.asarray(array)
        self.name, self._array, self._shape = name, array, array.shape
        is_whole = array.nbytes <= max(WHOLE_BYTES, _TIMES_THE_CONSTANTS * constant_bytes)
        self._step = 1 if is_whole else array.size // _SAMPLE | 1
        # Plain bytes are compared where they lie, with no copy.
        is_plain = is_whole and array.flags.c_contiguous and not array.dtype.hasobject
        self._memory = array.reshape(-1).view(UINT8).data if is_plain and array.size else None
        self._bytes = self._read()

    def _read(self) -> bytes:
        return (self._array if self._step == 1 else self._array.flat[:: self._step]).tobytes()

    def is_current(self) -> bool:
        if self._array.shape != self._shape:
            return False
        return self._read() == self._bytes if self._memory is None else self._bytes.startswith(self._memory)

    def restore(self) -> None:
        """Where it has all the values."""
        array = self._array
        if self._step == 1 and array.shape == self._shape and not (self.is_current() or array.dtype.hasobject):
            array[...] = np.frombuffer(self._bytes, array.dtype).reshape(array.shape)
