"""One training step: the forward and backward pass under `jit`, and then the optimizer's step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..devices.interop.foreign import is_device_array, view_of
from ..devices.protocol import Device
from ..devices.runtime import recording
from ..kernels.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, SUPPORTED, UINT64, Array, DType, as_dtype
from ..kernels.layout import Shape
from ..matrix.io.stored import Watched
from ..matrix.matrix import Matrix, Parameter, wrap
from ..matrix.ops.values import convert_on_host, host_values
from ..matrix.user_kernel import kernel
from ..nn.buffers import SavedBuffers, keeping_their_form
from ..nn.converted import Converted
from ..nn.functional.classification import Checked
from ..nn.layer import Layer, as_one_pass, reseed, takes_integers
from ..nn.losses import Loss, NLLLoss
from ..nn.members import members
from ..nn.passes import forget_passes, has_own_backward, has_own_forward, set_gradients
from ..optim.optimizer import Optimizer, parameters_of
from ..optim.result import StepResult
from ..transforms.gradients.passes import Pass, as_matrix
from ..transforms.jit.tracer import Tracer
from .batches import SINGLE, Form, Several, arrays_of
from .pixels import Pixels

_divide = kernel(lambda stored, divisor: stored.astype("float32") / divisor)


class _Gradients(Watched):
    """The function that is traced. It fills each parameter's `.grad`, and gives the loss."""

    _UNWATCHED = (
        "labels",
        "prediction_shape",
        "layers",
        "device",
        "dtype",
        "_parameters",
        "_parts",
        "_keeps_digits",
        "_model",
        "_loss",
        "_optimizer",
    )

    def __init__(self, model: Layer, loss: Loss, optimizer: Optimizer) -> None:
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self.prediction_shape: Shape | None = None
        #: The targets of the batch in hand, where they are one NumPy array.
        self.labels: Array | None = None
        self.follow_model()

    def follow_model(self) -> None:
        """Look at the model again, since its layers and arrays may have been replaced."""
        parameters = list(self._model.parameters().values())
        if not parameters:
            raise ValueError("model: got one with no parameters, expected something to train")
        check_optimizer(self._model, self._optimizer)
        self.layers, self._parameters = list(self._model.layers().values()), parameters
        self.device: Device = parameters[0].device
        self.dtype: DType = parameters[0].dtype
        self._parts = self._parts_now()
        self._keeps_digits = any(map(has_own_forward, self.layers))

    def _watched_parts(self) -> Iterable[tuple[str, Any]]:
        return ("model", self._model), ("loss", self._loss)

    def _parts_now(self) -> list[Any]:
        return [x for layer in self.layers for _, x in members(vars(layer)) if isinstance(x, Layer | Parameter)]

    def __call__(self, count: int, x_form: Form | None, y_form: Form | None, *arrays: Any) -> Matrix:
        """So many of the arrays are inputs, and the others are targets."""
        if list(map(id, self._parts_now())) != list(map(id, self._parts)):
            self.follow_model()
        model, loss, run = self._model, self._loss, Pass(self.device)
        run.tape.trusts_layers = True
        x, named = (x_form or SINGLE).arguments(self._inputs(arrays[:count]))
        y, more = (y_form or SINGLE).arguments(self._targets(loss, arrays[count:]))

        def forward() -> Matrix:
            prediction = model(*x, **named)
            self.prediction_shape = prediction.shape if isinstance(prediction, Matrix) else None
            value = loss(prediction, *self._checked(loss, y, self.prediction_shape), **more)
            if not isinstance(value, Matrix) or value.shape != () or value.dtype not in FLOATS:
                raise TypeError(f"{type(loss).__name__}.forward: got {value!r}, expected a Matrix with no axes")
            return value

        try:
            sources = [(parameter, source) for parameter in self._parameters if (source := run.parameter(parameter))]
            with keeping_their_form(self.layers), as_one_pass(self.layers, self.device):
                value: Matrix = run.run(forward)
                set_gradients(run.pull(1.0, "the loss", is_last=True), sources)
        finally:
            run.tape.close()
            forget_passes([*self.layers, loss])
        return value

    def _inputs(self, given: Sequence[Any]) -> list[Matrix]:
        """Copies, in the model's dtype unless it takes integers. Pixels come as a pair."""
        is_whole, inputs = takes_integers(self._model), []
        for item in given:
            array = as_matrix(item[0] if type(item) is tuple else item, self.device)
            if type(item) is tuple:
                own = _divide(array, np.float32(item[1]), out=Matrix.empty(array.shape, self.dtype, self.device))
            elif array.dtype not in FLOATS and is_whole:
                own = array.copy()
            elif array.dtype.kind == "i" and self._keeps_digits:
                own = Converted(array, self.dtype)
                own.whole = array.astype(INT64)
            else:
                own = array.astype(self.dtype)
            inputs.append(own)
        return inputs

    def _targets(self, loss: Loss, given: Sequence[Any]) -> list[Matrix]:
        """Floats are held at least as float32, and labels as int64, whatever they came as."""
        real = self.dtype if self.dtype == FLOAT64 else FLOAT32
        mask = BOOL if has_own_forward(loss) and not has_own_backward(loss) else INT64
        arrays = [as_matrix(array, self.device) for array in given]
        return [x.astype(real if x.dtype in FLOATS else mask if x.dtype == BOOL else INT64) for x in arrays]

    def _checked(self, loss: Loss, y: Sequence[Any], shape: Shape | None) -> Sequence[Any]:
        """Labels are checked while they are on the host, so that no step has to wait for the device to do it."""
        if self.labels is None or not isinstance(loss, NLLLoss) or has_own_forward(loss) or len(shape or ()) < 2:
            return y
        assert shape is not None
        if (wrong := self._wrong_label(shape[1], loss.ignore_index)) is not None:
            raise IndexError(f"target: got {wrong}, expected values from 0 to {shape[1] - 1}")
        if (recorder := recording.current.recorder) is not None:
            recorder.depend("the first wrong label", partial(self._wrong_label, shape[1], loss.ignore_index))
        return [Checked.sharing(y[0])]

    def _wrong_label(self, classes: int, ignored: int) -> Any:
        labels = self.labels
        if labels is None:
            return "unknown"
        # Negative ones turn huge, so that one pass finds both kinds.
        unsigned = labels.view(UINT64) if labels.dtype is INT64 else labels.astype(UINT64)
        if labels.size and np.maximum.reduce(unsigned, None) >= classes:
            for wrong in labels[((labels < 0) | (labels >= classes)) & (labels != ignored)][:1]:
                return wrong
        return None


class TrainingStep:
    """The model's parameters must share one device and dtype, to which each batch is copied and converted."""

    def __init__(self, model: Layer, loss: Loss, optimizer: Optimizer, *, record: bool = True) -> None:
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._gradients = _Gradients(model, loss, optimizer)
        self._tracer = Tracer(self._gradients, "the training step", checks=False, is_lenient=True) if record else None
        self._saved: SavedBuffers | None = None

    @property
    def prediction_shape(self) -> Shape | None:
        """That of the last prediction that was traced, if it was one array."""
        return self._gradients.prediction_shape

    @property
    def layers(self) -> list[Layer]:
        return self._gradients.layers

    @property
    def device(self) -> Device:
        return self._gradients.device

    @property
    def dtype(self) -> DType:
        return self._gradients.dtype

    def serves(self, model: Layer, loss: Loss, optimizer: Optimizer) -> bool:
        return self._model is model and self._loss is loss and self._optimizer is optimizer

    def begin(self, seed: int, step: int) -> None:
        """A run starts, after so many steps."""
        self._gradients.follow_model()
        reseed(self._model, seed, step)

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
        holders = [layer for layer in self.layers if layer.buffers] if self._optimizer.skip_nonfinite else []
        self._saved = SavedBuffers(holders) if holders else None

    def _undo_if_skipped(self, result: StepResult) -> None:
        """A step that the optimizer skips leaves the buffers as they were. Finding that out waits for the device."""
        if self._saved is not None and result.skipped:
            self._saved.restore()

    def _fill_gradients(self, x: Any, y: Any) -> Matrix:
        gradients = self._gradients
        gradients.labels = y if type(y) is np.ndarray and y.dtype.kind in "iu" else None
        if type(x) is Several or type(y) is Several:
            inputs, forms = arrays_of(x), (getattr(x, "form", None), getattr(y, "form", None))
            arrays = *(self._movable(item, False) for item in inputs), *(self._movable(t, True) for t in arrays_of(y))
            arguments: tuple[Any, ...] = len(inputs), *forms, *arrays
        else:
            arguments = 1, None, None, self._movable(x, False), self._movable(y, True)
        return gradients(*arguments) if self._tracer is None else self._tracer(arguments, {})

    def _movable(self, array: Any, is_target: bool) -> Any:
        """On the host or the model's device, in a dtype that this has. Floats travel no wider than they are used."""
        if type(array) is not np.ndarray:
            if type(array) is Pixels:
                return array.stored, array.divisor
            return array if array.device is self.device else Matrix(array, device=self.device)
        if array.dtype is FLOAT32 or array.dtype is INT64:
            return array
        real = FLOAT32 if is_target and self.dtype != FLOAT64 else self.dtype
        if array.dtype.kind == "f" and (array.dtype.itemsize > max(real.itemsize, 4) or not array.dtype.isnative):
            return convert_on_host(array, real)
        return array if array.dtype in SUPPORTED else array.astype(INT64)

    def release(self) -> None:
        """Free the replays and their memory."""
        if self._tracer is not None:
            self._tracer.clear()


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
