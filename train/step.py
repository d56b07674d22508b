"""One training step. The first with each batch shape runs eagerly, the second is recorded, and the rest replay it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.interop.foreign import is_device_array, view_of
from ..devices.protocol import Command, Device
from ..devices.runtime import recording
from ..devices.runtime.host import HostDevice
from ..devices.runtime.memory import as_host_array
from ..devices.runtime.view import unwrap
from ..kernels.dtypes import FLOATS, INT64, UINT8, UINT64, Array, DType, as_dtype
from ..matrix.matrix import Matrix, Parameter, restore_gradients, wrap
from ..matrix.ops.values import host_values
from ..matrix.user_kernel import kernel
from ..nn.layer import Layer, backward_to_parameters, forward_to_train, reseed
from ..nn.losses import Loss, NLLLoss
from ..nn.options import current_options, edition
from ..optim.optimizer import Optimizer, parameters_of
from ..optim.result import StepResult
from .pixels import Pixels

#: Each holds a step's temporaries, so only the most recently used are kept.
_RECORDINGS = 4
_QUEUED_BYTES = 1 << 20

_divide = kernel(lambda stored, divisor: stored.astype("float32") / divisor)


class _Recording:
    """The input arrays for one kind of batch, and the recording that reads them."""

    def __init__(self, x: Matrix, y: Matrix, divisor: float | None) -> None:
        self.x, self.y, self.divisor = x, y, divisor
        #: Where the inputs arrive: as they are used, or as bytes that have yet to be divided.
        self.given = x if divisor is None else Matrix.empty(x.shape, UINT8, x.device)
        self.load_x, self.load_y = _loader(self.given), _loader(y)
        self.has_run = False
        self.classes: int | None = None
        self.replay: Command | None = None
        self.loss: Matrix | None = None
        self.gradients: list[tuple[Parameter, Matrix | None]] = []


class TrainingStep:
    """The model's parameters must share one device and dtype, to which each batch is copied and converted."""

    def __init__(self, model: Layer, loss: Loss, optimizer: Optimizer, *, record: bool = True) -> None:
        self._model, self._loss, self._optimizer, self._records = model, loss, optimizer, record
        self._layers = list(model.layers().values())
        self._parameters = list(model.parameters().values())
        if not self._parameters:
            raise ValueError("model: got one with no parameters, expected something to train")
        self.device: Device = self._parameters[0].device
        self.dtype: DType = self._parameters[0].dtype
        own = set(map(id, self._parameters))
        if strangers := [name for name, array in parameters_of(optimizer).items() if id(array) not in own]:
            raise ValueError(
                f"optimizer: got one with the parameter {strangers[0]!r}, which is not the model's; "
                f"make it from model.parameters(), after any model.to(...)"
            )
        self._recordings: dict[Any, _Recording] = {}
        self._last: tuple[Any, _Recording] | None = None

    def begin(self, seed: int, step: int) -> None:
        """A run starts, after so many steps."""
        reseed(self._model, seed, step)
        # An option may have been changed in place, which only a look at every layer shows.
        self._last = None

    def should_stop(self, wish: bool) -> bool:
        """Asked before each step."""
        return wish

    def end(self) -> None:
        """A run has ended well."""

    def fail(self, error: BaseException) -> None:
        """A run has ended with an error."""

    def __call__(self, x: Any, y: Any) -> tuple[Matrix, StepResult]:
        """Train on one batch. The loss is a Matrix of its own, so that only reading it waits."""
        x, y = as_batch(x, "the batch's inputs"), as_batch(y, "the batch's targets")
        return self._fill_gradients(x, y), self._optimizer.step()

    def _fill_gradients(self, x: Any, y: Any, first_row: int = 0) -> Matrix:
        x, divisor = (x.stored, x.divisor) if type(x) is Pixels else (x, None)
        # Layers' options are part of the recorded commands, so a change to one calls for a new recording.
        seen = x.shape, y.shape, y.dtype, first_row, divisor, edition()
        if self._last is None or self._last[0] != seen:
            key = (
                x.shape,
                y.shape,
                y.dtype in FLOATS,
                first_row,
                divisor,
                *map(current_options, [*self._layers, self._loss]),
            )
            self._last = seen, self._recording_for(key, x, y, divisor)
        shape = self._last[1]
        if shape.classes is not None and isinstance(y, np.ndarray):
            _check_labels(y, shape.classes)
        shape.load_x(x)
        shape.load_y(y)
        if shape.replay is None and shape.has_run and self._records:
            self._record(shape)
        if shape.replay is None or shape.loss is None:
            loss = self._forward_and_backward(shape)
            shape.has_run = True
        else:
            shape.replay()
            loss = shape.loss.copy()
            restore_gradients(shape.gradients)
        return loss

    def _recording_for(self, key: Any, x: Any, y: Any, divisor: float | None) -> _Recording:
        shape = self._recordings.pop(key, None)
        if shape is None:
            # Float targets are held at least as float32, and labels as int64, whatever they came as.
            real = self.dtype if self.dtype.itemsize == 8 else "float32"
            targets = Matrix.empty(y.shape, real if y.dtype in FLOATS else INT64, self.device)
            shape = _Recording(Matrix.empty(x.shape, self.dtype, self.device), targets, divisor)
            while len(self._recordings) >= _RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = shape
        return shape

    def _forward_and_backward(self, shape: _Recording) -> Matrix:
        if shape.divisor is not None:
            _divide(shape.given, np.float32(shape.divisor), out=shape.x)
        prediction = forward_to_train(self._model, shape.x)
        loss = self._loss(prediction, shape.y)
        if not isinstance(loss, Matrix) or loss.shape != ():
            raise TypeError(f"{type(self._loss).__name__}.forward: got {loss!r}, expected a Matrix with no axes")
        if isinstance(self._loss, NLLLoss):
            shape.classes = prediction.shape[1]
        backward_to_parameters(self._model, self._loss.backward())
        return loss

    def _record(self, shape: _Recording) -> None:
        before = self._model.state_dict()
        replay, loss = recording.record(self.device, lambda: self._forward_and_backward(shape))
        for name, array in self._model.state_dict().items():
            if array is not before.get(name):
                raise recording.RecordingError(
                    f"{name!r} was replaced during a step, which a replay cannot repeat; "
                    f"update it in place, as in self.total[...] = new, or train with record=False"
                )
        shape.replay, shape.loss, shape.gradients = replay, loss, [(p, p.grad) for p in self._parameters]

    def release(self) -> None:
        """Free the recordings and their memory."""
        self._recordings.clear()
        self._last = None


def as_batch(data: Any, argument: str) -> Any:
    if type(data) is Pixels or (type(data) is np.ndarray and data.dtype.kind in "biuf"):
        return data
    if is_device_array(data):
        view = view_of(data, argument)
        as_dtype(view.layout.dtype, argument=argument)
        return wrap(view)
    return host_values(data, None, argument)


def _loader(target: Matrix) -> Callable[[Matrix | Array], None]:
    """`target.copy_from`, with short cuts for a NumPy array that needs no conversion."""
    device, buffer, layout, *_ = unwrap(target)
    shared = as_host_array(unwrap(target)) if isinstance(device, HostDevice) else None

    def load(source: Matrix | Array) -> None:
        if type(source) is not np.ndarray or source.dtype != layout.dtype:
            target.copy_from(source)
        elif shared is not None:
            shared[...] = source
        elif 0 < source.nbytes <= _QUEUED_BYTES:
            # Bytes cannot change, so the device need not be waited for.
            device.write(buffer, source.tobytes())
        else:
            target.copy_from(source)

    return load


def _check_labels(labels: Array, classes: int) -> None:
    # Negative ones turn huge, so that one pass finds both kinds.
    if (
        labels.size
        and np.maximum.reduce(labels.view(UINT64) if labels.dtype is INT64 else labels.astype(UINT64), None) >= classes
    ):
        wrong = labels[(labels < 0) | (labels >= classes)].flat[0]
        raise IndexError(f"target: got {wrong}, expected values from 0 to {classes - 1}")
