"""An update of some rows of a table, where they lie. It is the dense update's arithmetic in a loop over rows."""

from __future__ import annotations

from functools import cache

from ..dtypes import INT32, INT64, DType
from ..ir.evaluate import raw_dtype
from ..ir.graph import Value, cast
from ..ir.trace import BLOCK, Stream, Table, Trace
from ..math.functions import minimum
from ..skeletons import folds
from ..skeletons.loop import Loop, LoopTrace
from ..skeletons.reduce import Reduce, keep
from .fused import Update, remembered, trace_update

#: A long table's rows are seldom in a cache, so those of so many tasks further on are fetched meanwhile.
_ROWS_AHEAD = 6


class _Element(Stream):
    """One element of a table, which the update loads and stores as if it were a stream's."""

    def __init__(self, dtype: DType, table: Table, offset: Value) -> None:
        super().__init__(table.index, dtype)
        self.table, self.offset, self.raw = table, offset, table.load(offset)


class _RowTrace(LoopTrace):
    """A task is one index of a row gradient. It gives `trace_update` that row's elements in place of streams."""

    def __init__(self, has_columns: bool, is_dense: bool) -> None:
        super().__init__(has_columns=has_columns)
        rows, leaders = self.table(INT64), self.table(INT64)
        self._strides = None if is_dense else self.table(INT64)
        length, self._columns = self.scalar(INT64), self.scalar(INT64)
        number = rows.load(self.task)
        self._row = number + (number >> 63 & length)
        #: A replay cannot check its indices beforehand, and a bad one must touch no memory.
        self.is_idle = (leaders.load(self.task) != self.task) | (number < -length) | (number >= length)
        self.elements: list[_Element] = []
        last = Value("variable", INT64, detail="tasks") - 1
        self._coming = rows.load(minimum(self.task + _ROWS_AHEAD, last)) * self._columns

    # Rounding noise goes by an element's index in the whole table, as in a dense step.
    @property
    def index(self) -> Value:
        return self._row * self._columns + self.column

    @property
    def block(self) -> Value:
        return self.index >> BLOCK.bit_length() - 1

    @property
    def place_in_block(self) -> Value:
        return cast(self.index & BLOCK - 1, INT32)

    def setting(self) -> Value:
        return self.scalar(INT64)

    def stream(self, dtype: DType) -> Stream:
        # The second stream is the gradient, which has a row for each task.
        if len(self.elements) == 1:
            offset = self.task * self._columns + self.column
        elif self._strides is None:
            offset = self.index
        else:
            first = max(len(self.elements) - 1, 0) * (1 + self._columns)
            offset = self._row * self._strides.load(first) + self._strides.load(first + 1 + self.column)
        self.elements.append(element := _Element(dtype, self.table(raw_dtype(dtype)), offset))
        if len(self.elements) != 2 and self._strides is None:
            self.prefetch.append((element.table, self._coming))
        return element


@remembered
def update_loop(spec: Update, has_columns: bool, is_dense: bool) -> Loop:
    """Arrays: the indices, their leaders, the strides unless all `is_dense`, and then those of `Update`.

    Only an index that is its own leader updates its row, with the row of the gradient at its own position. The strides
    hold, for the weight and each array of state, the stride between rows and then each column's offset in a row.
    Scalars: the table's rows and columns, and the settings of `Update`. The state cannot be int8.
    """
    trace = _RowTrace(has_columns, is_dense)
    trace_update(trace, spec)
    trace.skip = trace.is_idle if trace.skip is None else trace.is_idle | trace.skip
    trace.writes = [(x.table, x.offset, x.stored) for x in trace.elements if x.stored is not None]
    return Loop(trace)


@cache
def joined_squares(real: DType) -> Reduce:
    """Arrays: the three sums that `norm.partial_squares` leaves for each chunk, and the total of each."""
    trace = Trace()
    loaded = [trace.stream(real).load() for _ in range(3)]
    return Reduce(trace, loaded, folds.sums(real, 3), lambda totals: keep(trace, totals), whole_rows=True)
