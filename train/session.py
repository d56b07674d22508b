"""The training session: the loop over steps, in the caller's thread or in the background."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from ..devices.protocol import Device
from ..devices.registry import get_device
from ..devices.runtime.checks import check_count, check_flag
from ..devices.runtime.signals import NEVER, WHEN_REPEATED, Interrupts
from ..kernels.layout import Shape
from ..matrix.io.stored import loading
from ..matrix.matrix import Matrix
from ..nn.layer import Layer
from ..nn.losses import Loss
from ..optim.distributed.ranks import ranks_of
from ..optim.optimizer import Optimizer, check_parallel, is_sharded
from ..optim.result import StepResult
from . import sizes
from .batches import Signature
from .feed import Feed, items_of
from .mpi.communicator import Communicator
from .mpi.rendezvous import summary
from .mpi.shutdown import TRAINING_THREAD
from .mpi.step import ParallelStep
from .state import State
from .step import TrainingStep, check_optimizer

if TYPE_CHECKING:
    from ..formats.calls import File
    from ..formats.weights.contents import Contents

Data = Iterable[Any] | Callable[[], Any]
Release = Callable[[Any], object]
#: Gets the session, the state, the latest loss (None before a run's first step) and the batches trained in all.
Callback = Callable[["TrainingSession", State, Matrix | None, int], object]


class TrainingSession:
    """Trains a model in place. With a `batch_size` the data is regrouped to it; without, each item is a batch.

    `seed` sets the dropout masks, `input_shape` is one sample's, and `labels` names the classes in an archive.
    If the optimizer has a communicator, every rank is given the same data and trains on its share of each batch.
    """

    def __init__(
        self,
        model: Layer,
        loss: Loss,
        optimizer: Optimizer,
        *,
        batch_size: int | None = None,
        seed: int = 0,
        input_shape: int | Sequence[int] | None = None,
        labels: Iterable[Any] | None = None,
        record: bool = True,
    ) -> None:
        _check_parts(model, loss, optimizer)
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.batch_size = _check_batch_size(batch_size)
        self.seed = check_count(seed, "seed")
        self.input_shape = sizes.check_input_shape(input_shape)
        if self.input_shape is None:
            self.input_shape = sizes.input_shape(model)
        self.output_size = sizes.output_size(model)
        self.labels = sizes.check_labels(labels, self.output_size)
        #: The batches trained in all.
        self.step = 0
        self.metadata: dict[str, Any] = {}
        self.state = State.READY
        self.error: str | None = None
        self.user_data: Any = None
        self._records = check_flag(record, "record")
        self._train = self._new_step()
        #: The layers that were last in evaluation inside a training model.
        self._resting: list[Layer] = []
        self._note_modes()
        self._is_shape_given = input_shape is not None
        self._is_closed = self._is_running = self._should_stop = False
        #: Held for a step, a save or a load, and to begin a run.
        self._lock = threading.RLock()
        self._idle = threading.Event()
        self._idle.set()
        self._runner: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._latest: Matrix | None = None
        self._unchecked: tuple[Matrix, StepResult] | None = None
        self._checked: tuple[Matrix | None, float] = None, math.nan

    @property
    def input_size(self) -> int | None:
        """The values in one sample, where that is known."""
        return sizes.input_size(self.model) if self.input_shape is None else math.prod(self.input_shape)

    @property
    def rank(self) -> int:
        """This process's number among the optimizer's ranks, or 0 without any. Only rank 0 should print and write."""
        return 0 if self.optimizer.communicator is None else int(self.optimizer.communicator.rank)

    @property
    def ready(self) -> bool:
        """Whether a run can begin: the session is open and none is under way."""
        return not (self._is_closed or self._is_running)

    def _new_step(self) -> TrainingStep:
        _check_parts(self.model, self.loss, self.optimizer)
        make_step = TrainingStep if self.optimizer.communicator is None else ParallelStep
        return make_step(self.model, self.loss, self.optimizer, record=self._records)

    def _follow_parts(self) -> bool:
        """Whether the model, the loss or the optimizer has been replaced."""
        if self._train.serves(self.model, self.loss, self.optimizer):
            return False
        self._train = self._new_step()
        return True

    def _note_modes(self) -> None:
        if self.model.training:
            self._resting = [layer for layer in self._train.layers if not layer.training]

    # Running

    def run(
        self,
        data: Data,
        *,
        release: Release | None = None,
        progress: Callback | None = None,
        user_data: Any = None,
        callbacks: Iterable[Callback] = (),
    ) -> State:
        """Train on (x, y) items from an iterable, or from a function that returns None at the end.

        `release(item)` is called once for each item. `progress` and then each callback are called as
        `callback(session, state, loss, step)`. Returns COMPLETED or STOPPED. Data with no samples is an error.
        """
        self._begin(data, release, progress, user_data, callbacks, threading.current_thread())()
        return self.state

    def start(
        self,
        data: Data,
        *,
        release: Release | None = None,
        progress: Callback | None = None,
        user_data: Any = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        """As `run`, but in a thread of its own, which also calls the feed and the callbacks."""

        def in_background() -> None:
            try:
                work()
            except BaseException as error:
                self._failure = error

        thread = threading.Thread(target=in_background, name=TRAINING_THREAD)
        with self._lock:
            work = self._begin(data, release, progress, user_data, callbacks, thread)
            self._background = thread
            try:
                thread.start()
            except RuntimeError:
                self._background, self.state = None, State.READY
                self._end()
                raise

    def finish(self) -> State:
        """Wait for the run, and raise what it raised. Ctrl-C stops it first."""
        if self._is_running and self._runner is threading.current_thread():
            raise RuntimeError("a callback cannot wait for its own run; call stop() instead")
        try:
            self._wait_until_idle()
        except (KeyboardInterrupt, SystemExit):
            self.stop()
            self._wait_until_idle()
            raise
        self._raise_failure()
        return self.state

    def _wait_until_idle(self) -> None:
        # On Windows, Ctrl-C cannot end a wait, and is seen only between two.
        while not self._idle.wait(0.1):
            pass

    def _raise_failure(self) -> None:
        if (thread := self._background) is not None:
            thread.join()
        failure, self._failure, self._background = self._failure, None, None
        try:
            if failure is not None:
                raise failure
        finally:
            # Its traceback holds this frame, and the cycle would keep the model's memory until a collection.
            del failure

    def stop(self) -> None:
        """Ask the run to end at the next step boundary. This does not wait, so a callback may call it."""
        self._should_stop = True

    def close(self) -> None:
        """Stop, finish, and free the recordings. The model and the optimizer stay usable, and so does `save`."""
        self.stop()
        try:
            self.finish()
        finally:
            if not self._is_running:
                self._is_closed, self._latest = True, None
                self._train.release()

    def __enter__(self) -> TrainingSession:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # The run's own error stays in `error`, and does not replace the one that ends the block.
        with suppress(*([] if kind is None else [Exception])):
            self.close()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else self.state
        return f"<TrainingSession on {self._train.device}, step {self.step}, {state}>"

    def _check_ready(self, call: str) -> None:
        if not self.ready:
            why = "is closed; make a new one" if self._is_closed else "is running; call finish() first"
            raise RuntimeError(f"cannot {call}: the session {why}")

    def _begin(
        self, data: Data, release: Any, progress: Any, user_data: Any, callbacks: Any, runner: threading.Thread
    ) -> Callable[[], None]:
        if not isinstance(callbacks, Iterable):
            raise TypeError(f"callbacks: got {type(callbacks).__name__}, expected a list of functions")
        named = [(name, value) for name, value in (("release", release), ("progress", progress)) if value is not None]
        named += [("callbacks", callback) for callback in callbacks]
        for name, value in named:
            if not callable(value):
                raise TypeError(f"{name}: got {type(value).__name__}, expected a function")
        listeners = [value for name, value in named if name != "release"]
        with self._lock:
            self._check_ready("train")
            self._raise_failure()
            self._follow_parts()
            interrupts, signatures = Interrupts(), (Signature(self.model), Signature(self.loss))
            feed = Feed(
                items_of(data), release, _check_batch_size(self.batch_size), self._sample_shape, interrupts, signatures
            )
            self.state, self.error, self._latest = State.RUNNING, None, None
            self.user_data = self.user_data if user_data is None else user_data
            self._is_running, self._should_stop, self._runner = True, False, runner
            self._idle.clear()
        return lambda: self._work(feed, listeners, interrupts)

    def _end(self) -> None:
        with self._lock:
            self._is_running = False
            self._idle.set()

    def _work(self, feed: Feed, callbacks: list[Callback], interrupts: Interrupts) -> None:
        try:
            with interrupts:
                try:
                    try:
                        state = self._loop(feed, callbacks, interrupts)
                    finally:
                        feed.release()
                    self._check_loss()
                    self._train.end()
                except BaseException as error:
                    self._train.fail(error)
                    self._abort(error, callbacks, interrupts)
                    raise
                self._report_end(state, callbacks, interrupts)
        finally:
            self._end()

    def _loop(self, feed: Feed, callbacks: list[Callback], interrupts: Interrupts) -> State:
        self._check_loss()
        self._train.begin(self.seed, self.step)
        is_queued = self._train.device.info.memory != "host"
        if not feed.has_more():
            raise ValueError("data: got no samples, expected at least one; an iterator can be used only once")
        while not self._train.should_stop(self._should_stop):
            x, y = feed.take()
            # On a GPU the loss is read only now, so that its step ran during the fetch and the callbacks.
            self._check_loss()
            interrupts.cover_handlers()
            self._take_step(x, y)
            if not is_queued:
                self._check_loss()
            try:
                if not feed.has_more():
                    return State.COMPLETED
            except BaseException:
                # The step was taken, whatever became of the next item.
                self._report_step(callbacks, interrupts)
                raise
            self._report_step(callbacks, interrupts)
            if interrupts.caught:
                interrupts.deliver()
        return State.STOPPED

    def _take_step(self, x: Any, y: Any) -> None:
        if not self.model.training:
            self.model.train()
            for layer in self._resting:
                layer.training = False
        self._note_modes()
        with self._lock:
            if self._follow_parts():
                self._train.begin(self.seed, self.step)
            self._unchecked = outcome = self._train(x, y)
            self.step += 1
            if self._latest is None:
                self._learn_sizes(x.shape[1:])
            self._latest = outcome[0]

    def _check_loss(self) -> None:
        if self._unchecked is None:
            return
        with self._lock:
            if self._unchecked is not None:
                loss, result = self._unchecked
                self._checked = loss, (value := loss.item())
                if not math.isfinite(value) and not result.skipped:
                    # It stays unchecked, so that nothing is trained or saved until a load.
                    raise FloatingPointError(
                        f"the loss is {'NaN' if math.isnan(value) else 'infinite'} at step {self.step}; "
                        f"check the data, or load the last checkpoint and lower the learning rate"
                    )
                self._unchecked = None

    def _report_step(self, callbacks: list[Callback], interrupts: Interrupts) -> None:
        self.state, interrupts.patience = State.STEP_COMPLETED, WHEN_REPEATED
        try:
            for callback in callbacks:
                callback(self, State.STEP_COMPLETED, self._latest, self.step)
        finally:
            interrupts.patience = NEVER

    def _report_end(self, state: State, callbacks: list[Callback], interrupts: Interrupts) -> None:
        """Every callback hears of the end, whatever the others raise, so that each can close what it opened."""
        self.state, interrupts.patience = state, WHEN_REPEATED
        first = None
        for callback in callbacks:
            try:
                callback(self, self.state, self._latest, self.step)
            except Exception as error:
                if self.state is not State.ERROR:
                    first = error
                    self._set_error(error)
        try:
            if first is not None:
                raise first
        finally:
            del first

    def _abort(self, error: BaseException, callbacks: list[Callback], interrupts: Interrupts) -> None:
        if isinstance(error, Exception):
            self._set_error(error)
        else:
            self.state = State.STOPPED
            try:
                self._check_loss()
            except FloatingPointError as divergence:
                self._set_error(divergence)
        self._report_end(self.state, callbacks, interrupts)

    def _set_error(self, error: BaseException) -> None:
        self.state, self.error = State.ERROR, summary(error)

    def _sample_shape(self, x: Shape, y: Shape) -> Shape:
        if self.input_shape is None:
            self.input_shape = sizes.sample_shape(self.model, self.loss, x, y)
        return self.input_shape

    def _learn_sizes(self, sample: Shape) -> None:
        if not self._is_shape_given:
            self.input_shape = sample
        if self._train.prediction_shape is not None:
            self.output_size = math.prod(self._train.prediction_shape[1:])

    # Files. The formats are imported when first used, which keeps `import tercet` quick.

    def save(self, file: File, metadata: Mapping[str, Any] | None = None) -> None:
        """Write an archive, atomically and between steps, with `self.metadata` and any more that is given.

        A state that has turned NaN is refused with `FloatingPointError`, so the file keeps the last good one.
        """
        from . import archive

        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"metadata: got {type(metadata).__name__}, expected a dict")
        is_elsewhere = self._is_running and self._runner is not threading.current_thread()
        if is_elsewhere and is_sharded(self.optimizer):
            # Each rank's thread would get its turn after another step.
            raise RuntimeError(
                "cannot save: the session is running with sharded state; save from a callback, or call finish() first"
            )
        with self._lock:
            self._check_loss()
            _check_parts(self.model, self.loss, self.optimizer)
            check_optimizer(self.model, self.optimizer)
            facts = archive.Facts(
                self.step, self.seed, self.batch_size, self.input_shape, self.input_size, self.output_size, self.labels
            )
            archive.write(file, self.model, self.loss, self.optimizer, facts, {**self.metadata, **(metadata or {})})

    def load(self, file: File) -> dict[str, Any]:
        """Take a checkpoint's weights, optimizer state, step count, seed and metadata; or raise and change nothing."""
        from ..formats.weights import files

        with self._lock:
            self._check_ready("load")
            with loading(self.optimizer), files.opened(file) as contents:
                self._restore(contents)
        return self.metadata

    def _restore(self, contents: Contents) -> None:
        from ..formats.weights.restore import restore_from
        from . import archive

        facts = archive.facts_of(contents)
        with Interrupts():
            self.metadata = restore_from(contents, self.model, self.optimizer)
            self.step, self.seed = (self.optimizer.steps, self.seed) if facts is None else (facts.step, facts.seed)
            self.state, self.error, self._unchecked = State.READY, None, None
            if facts is not None and self.labels is None:
                self.labels = facts.labels

    @classmethod
    def open(
        cls,
        file: File,
        batch_size: int | None = None,
        *,
        device: str | Device | None = None,
        communicator: Communicator | None = None,
        shard_state: bool = False,
    ) -> TrainingSession:
        """The session that an archive holds. Without a `batch_size` it has the one that was saved."""
        from ..formats.weights import files
        from . import archive

        batch_size, target = _check_batch_size(batch_size), get_device(device)
        check_parallel(communicator, shard_state)
        parallel = {"communicator": communicator, "shard_state": shard_state}
        together = nullcontext() if communicator is None else ranks_of(communicator).together("loading")
        with together, files.opened(file) as contents:
            facts, parts = archive.facts_of(contents), archive.build(contents, target, parallel)
            assert facts is not None
            with archive.refusing():
                size = batch_size or facts.batch_size
                session = cls(*parts, batch_size=size, input_shape=facts.input_shape)
            session.output_size = session.output_size or facts.output_size
            session._restore(contents)
        return session


def _check_parts(model: Any, loss: Any, optimizer: Any) -> None:
    for name, value, kind in (("model", model, Layer), ("loss", loss, Loss), ("optimizer", optimizer, Optimizer)):
        if not isinstance(value, kind):
            came = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
            raise TypeError(f"{name}: got {came}, expected an instance of Tercet's {kind.__name__}")


def _check_batch_size(value: Any) -> int | None:
    return None if value is None else check_count(value, "batch_size", 1)
