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
from ..kernels.dtypes import BOOL, FLOATS, INT64, SUPPORTED, UINT8, UINT64, Array, DType, as_dtype
from ..kernels.layout import Shape
from ..matrix.matrix import Matrix, Parameter, restore_gradients, wrap
from ..matrix.ops.values import host_values
from ..matrix.user_kernel import kernel
from ..nn.buffers import kept_in_place
from ..nn.converted import Converted
from ..nn.layer import Layer, as_one_pass, buffers_of, reseed, takes_integers
from ..nn.losses import Loss, NLLLoss
from ..nn.options import current_options, edition
from ..nn.passes import forget_passes, has_own_backward, has_own_forward, set_gradients
from ..optim.optimizer import Optimizer, parameters_of
from ..optim.result import StepResult
from ..transforms.gradients.passes import Pass
from .batches import SINGLE, Several, arrays_of
from .pixels import Pixels

#: Each holds a step's temporaries, so only the most recently used are kept.
_RECORDINGS = 4
_QUEUED_BYTES = 1 << 20

_divide = kernel(lambda stored, divisor: stored.astype("float32") / divisor)


class _Input:
    """The array that one of a batch's is copied to, for the recording to read."""

    def __init__(self, data: Any, held: DType, device: Device, keeps_digits: bool) -> None:
        self.array = self._given = Matrix.empty(data.shape, held, device)
        self._divisor = data.divisor if type(data) is Pixels else None
        if self._divisor is not None:
            self._given = Matrix.empty(data.shape, UINT8, device)
        elif keeps_digits and held in FLOATS and data.dtype.kind == "i":
            self.array = converted = Converted.empty(data.shape, held, device)
            self._given = converted.whole = Matrix.empty(data.shape, INT64, device)
        self.load = _loader(self._given)

    def prepared(self) -> Matrix:
        if self._divisor is not None:
            _divide(self._given, np.float32(self._divisor), out=self.array)
        elif self._given is not self.array:
            self.array[...] = self._given
        return self.array


class _Recording:
    """The inputs for one kind of batch, and the recording that reads them."""

    def __init__(self, x: list[_Input], y: list[_Input], forms: list[Any]) -> None:
        self.x, self.y, self.inputs, self.forms = x, y, [*x, *y], forms
        self.has_run = False
        self.classes: int | None = None
        self.replay: Command | None = None
        self.loss: Matrix | None = None
        self.gradients: list[tuple[Parameter, Any]] = []


def _kinds(part: Any) -> tuple[Any, ...]:
    if type(part) is Several:
        return part.form, *map(_kinds, part.arrays)
    return part.shape, part.divisor if type(part) is Pixels else "f" if part.dtype in FLOATS else part.dtype


class TrainingStep:
    """The model's parameters must share one device and dtype, to which each batch is copied and converted."""

    def __init__(self, model: Layer, loss: Loss, optimizer: Optimizer, *, record: bool = True) -> None:
        self._model, self._loss, self._optimizer, self._records = model, loss, optimizer, record
        self._recordings: dict[Any, _Recording] = {}
        self._last: tuple[Any, _Recording] | None = None
        self._layers: list[Layer] = []
        self._arrays: list[Matrix] = []
        #: Buffers, each with its values before the step.
        self._saved: list[tuple[Matrix, Matrix]] = []
        #: The shape of the last prediction, if that was one array.
        self.prediction_shape: Shape | None = None
        self.follow_model()

    def serves(self, model: Layer, loss: Loss, optimizer: Optimizer) -> bool:
        return self._model is model and self._loss is loss and self._optimizer is optimizer

    def follow_model(self) -> None:
        """Look at the model again, since its layers and arrays may have been replaced."""
        layers, arrays = list(self._model.layers().values()), list(self._model.state_dict().values())
        parameters = list(self._model.parameters().values())
        if not parameters:
            raise ValueError("model: got one with no parameters, expected something to train")
        check_optimizer(self._model, self._optimizer)
        if list(map(id, layers + arrays)) != list(map(id, self._layers + self._arrays)):
            self.release()
        self._layers, self._arrays, self._parameters, self._buffers = layers, arrays, parameters, buffers_of(layers)
        self.device: Device = parameters[0].device
        self.dtype: DType = parameters[0].dtype

    def begin(self, seed: int, step: int) -> None:
        """A run starts, after so many steps."""
        self.follow_model()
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
        self._save_buffers()
        loss = self._fill_gradients(x, y)
        self._undo_if_skipped(result := self._optimizer.step())
        return loss, result

    def _save_buffers(self) -> None:
        if self._last is None or self._last[0][1] is not edition():
            self._buffers = buffers_of(self._model.layers().values())
        self._saved = [(x, x.copy()) for x in self._buffers] if self._buffers and self._optimizer.skip_nonfinite else []

    def _undo_if_skipped(self, result: StepResult) -> None:
        """A step that the optimizer skips leaves the buffers as they were. Finding that out waits for the device."""
        for array, before in self._saved if self._saved and result.skipped else ():
            array[...] = before

    def _fill_gradients(self, x: Any, y: Any, first_row: int = 0) -> Matrix:
        # Layers' options are part of the recorded commands, so a change to one calls for a new recording.
        kinds = _kinds(x), _kinds(y), first_row, [parameter.requires_grad for parameter in self._parameters]
        if self._last is None or self._last[0] != (kinds, edition()):
            self.follow_model()
            key = (*kinds[:3], *kinds[3], *map(current_options, [*self._layers, self._loss]))
            self._last = (kinds, edition()), self._recording_for(key, x, y)
        shape = self._last[1]
        if shape.classes is not None and isinstance(y, np.ndarray):
            _check_labels(y, shape.classes, getattr(self._loss, "ignore_index", None))
        for target, source in zip(shape.inputs, (*arrays_of(x), *arrays_of(y))):
            target.load(source.stored if type(source) is Pixels else source)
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

    def _recording_for(self, key: Any, x: Any, y: Any) -> _Recording:
        shape = self._recordings.pop(key, None)
        if shape is None:
            is_whole = takes_integers(self._model)
            keeps_digits = any(has_own_forward(layer) for layer in self._layers)
            # Float targets are held at least as float32, and labels as int64, whatever they came as.
            real = self.dtype if self.dtype.itemsize == 8 else np.dtype("float32")
            takes_masks = has_own_forward(self._loss) and not has_own_backward(self._loss)

            def held(array: Any) -> DType:
                if type(array) is Pixels or array.dtype in FLOATS or array.dtype.kind == "f" or not is_whole:
                    return self.dtype
                return array.dtype if array.dtype in SUPPORTED else INT64

            def target(array: Any) -> DType:
                return real if array.dtype in FLOATS else BOOL if array.dtype == BOOL and takes_masks else INT64

            shape = _Recording(
                [_Input(array, held(array), self.device, keeps_digits) for array in arrays_of(x)],
                [_Input(array, target(array), self.device, False) for array in arrays_of(y)],
                [getattr(part, "form", SINGLE) for part in (x, y)],
            )
            while len(self._recordings) >= _RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = shape
        return shape

    def _forward(self, shape: _Recording) -> Matrix:
        (x, named), (y, more) = (
            form.arguments([each.prepared() for each in part]) for form, part in zip(shape.forms, (shape.x, shape.y))
        )
        prediction = self._model(*x, **named)
        loss = self._loss(prediction, *y, **more)
        if not isinstance(loss, Matrix) or loss.shape != () or loss.dtype not in FLOATS:
            raise TypeError(f"{type(self._loss).__name__}.forward: got {loss!r}, expected a Matrix with no axes")
        self.prediction_shape = prediction.shape if isinstance(prediction, Matrix) else None
        if isinstance(self._loss, NLLLoss) and shape.y[0].array.dtype == INT64 and prediction.ndim > 1:
            shape.classes = prediction.shape[1]
        return loss

    def _forward_and_backward(self, shape: _Recording) -> Matrix:
        run = Pass(self.device)
        run.tape.trusts_layers = True
        try:
            sources = [(parameter, source) for parameter in self._parameters if (source := run.parameter(parameter))]
            with kept_in_place(self._layers, self._saved), as_one_pass(self._layers, self.device):
                loss: Matrix = run.run(lambda: self._forward(shape))
                set_gradients(run.pull(1.0, "the loss", is_last=True), sources)
        finally:
            run.tape.close()
            forget_passes([*self._layers, self._loss])
        return loss

    def _record(self, shape: _Recording) -> None:
        before = self._model.state_dict()
        replay, loss = recording.record(self.device, lambda: self._forward_and_backward(shape))
        for name, array in self._model.state_dict().items():
            if array is not before.get(name):
                raise recording.RecordingError(
                    f"{name!r} was replaced during a step, which a replay cannot repeat; "
                    f"update it in place, as in self.weight[...] = new, or train with record=False"
                )
        shape.replay, shape.loss, shape.gradients = replay, loss, [(p, p.grad) for p in self._parameters]

    def release(self) -> None:
        """Free the recordings and their memory."""
        self._recordings.clear()
        self._last = None


def check_optimizer(model: Layer, optimizer: Optimizer) -> None:
    own = set(map(id, model.parameters().values()))
    if strangers := [name for name, array in parameters_of(optimizer).items() if id(array) not in own]:
        raise ValueError(
            f"optimizer: got one with the parameter {strangers[0]!r}, which is not the model's; "
            f"make it from model.parameters(), after any model.to(...) and after replacing a weight or a layer"
        )


def as_batch(data: Any, argument: str) -> Any:
    if type(data) is Several:
        return data.mapped(lambda array: as_batch(array, argument))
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


def _check_labels(labels: Array, classes: int, ignored: int | None) -> None:
    # Negative ones turn huge, so that one pass finds both kinds.
    if (
        labels.size
        and np.maximum.reduce(labels.view(UINT64) if labels.dtype is INT64 else labels.astype(UINT64), None) >= classes
    ):
        for wrong in labels[((labels < 0) | (labels >= classes)) & (labels != ignored)][:1]:
            raise IndexError(f"target: got {wrong}, expected values from 0 to {classes - 1}")
