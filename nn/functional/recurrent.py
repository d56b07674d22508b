"""Gated recurrences. 16-bit operands are widened to float32, in which the state stays from step to step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...devices.runtime.checks import check_shape
from ...devices.runtime.view import unwrap
from ...kernels.layout import Shape
from ...matrix.matrix import Matrix
from ...matrix.namespace.ufuncs import sigmoid, tanh
from ...matrix.user_kernel import kernel
from ...transforms.scan.call import scan_with
from .arrays import as_input, as_operands, wide
from .linear import linear

#: The hidden state and, for an LSTM, the cell state.
State: TypeAlias = tuple[Matrix, ...]
#: From the state and one step's projected input to the next state and the step's output.
Step: TypeAlias = Callable[[State, Matrix], tuple[State, Matrix]]


WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Weights(NamedTuple):
    """Those of one layer in one direction, by PyTorch's names. The gates lie one below the other."""

    weight_ih: Matrix
    weight_hh: Matrix
    bias_ih: Matrix | None = None
    bias_hh: Matrix | None = None


class Cell(NamedTuple):
    gates: int
    #: What the parts of the state are called.
    states: tuple[str, ...]
    #: Gives the input's share in the gates, for all steps in one product, and the step.
    prepare: Callable[[Matrix, Weights], tuple[Matrix, Step]]


def _gates(x: Matrix, count: int) -> list[Matrix]:
    size = x.shape[-1] // count
    return [x[..., gate * size : (gate + 1) * size] for gate in range(count)]


@kernel
def _gru_gates(h: Any, x_reset: Any, x_update: Any, x_new: Any, h_reset: Any, h_update: Any, h_new: Any) -> Any:
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return new + sigmoid(x_update + h_update) * (h - new)


def _gru(x: Matrix, weights: Weights) -> tuple[Matrix, Step]:
    def step(state: State, projected: Matrix) -> tuple[State, Matrix]:
        recalled = linear(state[0], weights.weight_hh, weights.bias_hh)
        h = _gru_gates(state[0], *_gates(projected, 3), *_gates(recalled, 3))
        return (h,), h

    return linear(x, weights.weight_ih, weights.bias_ih), step


@kernel
def _lstm_gates(c: Any, admit: Any, keep: Any, new: Any, show: Any) -> Any:
    c = sigmoid(keep) * c + sigmoid(admit) * tanh(new)
    return sigmoid(show) * tanh(c), c


def _lstm(x: Matrix, weights: Weights) -> tuple[Matrix, Step]:
    def step(state: State, projected: Matrix) -> tuple[State, Matrix]:
        h, c = _lstm_gates(state[1], *_gates(projected + linear(state[0], weights.weight_hh), 4))
        return (h, c), h

    # Unlike a GRU's, both biases can be added before the loop.
    biases = [bias for bias in weights[2:] if bias is not None]
    return linear(x, weights.weight_ih, sum(biases[1:], biases[0]) if biases else None), step


GRU_CELL, LSTM_CELL = Cell(3, ("hx",), _gru), Cell(4, ("hx[0]", "hx[1]"), _lstm)


def _widened(weights: Weights) -> Weights:
    return Weights(wide(weights[0]), wide(weights[1]), *(None if bias is None else wide(bias) for bias in weights[2:]))


def as_state(cell: Cell, hx: Any, like: Matrix, shape: Shape) -> State:
    """Checked and widened. None stands for zeros."""
    if hx is None:
        return (wide(Matrix.zeros(shape, like.dtype, like.device)),) * len(cell.states)
    if len(cell.states) > 1 and not (isinstance(hx, tuple | list) and len(hx) == len(cell.states)):
        came = f"{len(hx)} arrays" if isinstance(hx, tuple | list) else type(hx).__name__
        raise TypeError(f"hx: got {came}, expected the pair (h, c)")
    parts = [as_input(part, name, like) for part, name in zip(hx if len(cell.states) > 1 else [hx], cell.states)]
    for part, name in zip(parts, cell.states):
        check_shape(unwrap(part), name, shape)
    return tuple(map(wide, parts))


def run_through(cell: Cell, x: Matrix, state: State, weights: Weights, *, reverse: bool) -> tuple[State, Matrix]:
    """The last state and every output, for a wide (steps, batch, features) input."""
    projected, step = cell.prepare(x, _widened(weights))
    return scan_with(step, state, projected, None, reverse, True)


def _one_step(cell: Cell, x: Any, hx: Any, weight_ih: Any, weight_hh: Any, biases: Sequence[Any]) -> State:
    x, weight_ih = as_operands(x, weight_ih, ("x", "weight_ih"))
    if x.ndim not in (1, 2):
        raise ValueError(f"x: got shape {x.shape}, expected (batch, features) or (features,)")
    if weight_ih.shape[1:] != x.shape[-1:] or not weight_ih.size or len(weight_ih) % cell.gates:
        raise ValueError(
            f"weight_ih: got shape {weight_ih.shape}, expected ({cell.gates} * hidden_size, {x.shape[-1]})"
        )
    rows, size = len(weight_ih), len(weight_ih) // cell.gates
    check_shape(unwrap(weight_hh := as_input(weight_hh, "weight_hh", weight_ih)), "weight_hh", (rows, size))
    arrays = {"weight_ih": weight_ih, "weight_hh": weight_hh}
    for name, bias in zip(WEIGHT_NAMES[2:], biases):
        if bias is not None:
            arrays[name] = as_input(bias, name, weight_ih)
            check_shape(unwrap(arrays[name]), name, (rows,))
    state = as_state(cell, hx, weight_ih, (*x.shape[:-1], size))
    projected, step = cell.prepare(wide(x), _widened(Weights(**arrays)))
    return tuple(part.astype(x.dtype, copy=False) for part in step(state, projected)[0])


def gru_cell(x: Any, hx: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None) -> Matrix:
    """One step of a GRU: the next hidden state. An `hx` of None stands for zeros."""
    return _one_step(GRU_CELL, x, hx, weight_ih, weight_hh, [bias_ih, bias_hh])[0]


def lstm_cell(
    x: Any, hx: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None
) -> tuple[Matrix, Matrix]:
    """One step of an LSTM: from the pair `hx` of hidden and cell state to the next. None stands for zeros."""
    h, c = _one_step(LSTM_CELL, x, hx, weight_ih, weight_hh, [bias_ih, bias_hh])
    return h, c
