"""Train a model, from fresh weights or those in IN, and save it as OUT.

Ctrl-C and SIGTERM save a checkpoint, as does the end of an epoch. --resume continues from it with the same options,
and ends with the same bits as a run that never stopped. Under `mpiexec -n N` the ranks share each batch.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.calls import read_weights
from ..optim import Optimizer
from ..optim.distributed.ranks import ranks_of
from ..train import ProgressBar, recipes
from ..train.checksum import checksum
from ..train.mpi.communicator import Communicator
from ..train.recipes import table
from ..train.recipes.batches import Batches, Examples
from ..train.recipes.epochs import RegressionScore, Score, evaluate, finish_epoch
from ..train.recipes.networks import Weights
from ..train.session import TrainingSession
from ..train.state import State
from . import ranks
from . import settings as options
from .models import Task, prepare, report
from .outputs import Output
from .reproducible import device_for
from .settings import Settings
from .signals import StopSignals

_STEPS_BETWEEN_SAVES = 150


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [[IN] OUT] --data PATH [options]"
    add = parser.add_argument
    add("first", nargs="?", metavar="IN", help="starting weights: an archive, safetensors or their index, .npz or JSON")
    add("second", nargs="?", metavar="OUT", help="an archive; or only the weights, if it ends in .npz or .json")
    options.add_shared_arguments(parser)
    add("--optimizer", type=str.lower, choices=recipes.OPTIMIZERS, help="(default: sgd; for table, adamw)")
    add(
        "--lr",
        type=float,
        metavar="X",
        help="the learning rate (default: 0.01 for sgd and table, else the optimizer's)",
    )
    add(
        "--epochs",
        type=int,
        metavar="N",
        help="in all, counting those before a --resume (default: 10; for table, by its rows)",
    )
    add("--batch-size", type=int, metavar="N", help="(default: 64; for table, by its rows)")
    add("--seed", type=int, metavar="N", help="for the weights, the shuffle and dropout (default: 0)")
    add("--splits", type=int, metavar="N", help="deal the batches among N clients (default: $N_SPLITS, or 1)")
    add("--split", type=int, metavar="K", help="train as client K, from 0 (default: $SPLIT)")
    resuming = parser.add_mutually_exclusive_group().add_argument
    resuming("--resume", action="store_true", help="continue the run that was writing OUT")
    resuming("--auto-resume", action="store_true", help="the same if OUT has a checkpoint, and else start the run")
    ranks.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    communicator = ranks.join(arguments.gpu_aware_mpi)
    signals = StopSignals(communicator)
    with signals.sigterm_as_ctrl_c():
        return _run(arguments, communicator, signals)


def _run(arguments: argparse.Namespace, communicator: Communicator | None, signals: StopSignals) -> int:
    start, out = (None, arguments.first) if arguments.second is None else (arguments.first, arguments.second)
    output, chosen = None if out is None else Output(out, arguments.auto_resume), options.given(arguments)
    is_resumed = _has_begun(start, output) if arguments.auto_resume else arguments.resume
    checkpoint = _checkpoint_to_resume(start, output, arguments.auto_resume) if is_resumed else None
    if checkpoint is None:
        # Holding out another share than IN's training did would put examples that it has seen into the test set.
        settings = options.fresh(({} if start is None else options.of_data(Weights.of(start).metadata, start)) | chosen)
    else:
        settings = options.resumed(
            chosen, options.recorded(checkpoint.metadata["run"], checkpoint.path), checkpoint.path
        )
    device = device_for(arguments.device, settings.reproducible)
    if output is not None and not (communicator and communicator.rank):
        output.check_writable(settings.data)

    with ranks.downloading_once(communicator, settings.data):
        if checkpoint is None:
            task = prepare(settings, start, device)
        else:
            task = prepare(replace(settings, model=None), checkpoint.path, device)
    is_table = task.record.table is not None
    if is_table and output is not None:
        output.check_holds_a_table()
    if is_table and checkpoint is None:
        settings = _with_table_defaults(settings, chosen, len(task.train.y) // settings.splits or 1)
    batches = Batches(task.train, settings.batch_size, settings.seed, settings.splits, settings.split)
    parallel = {} if communicator is None else {"communicator": communicator, "shard_state": arguments.shard_state}
    optimizer = _optimizer(task, settings, len(batches.rows), parallel)
    settings = replace(settings, lr=optimizer.lr, model=settings.model or task.name)
    record = options.record_of(settings)
    record |= {"start": start and os.path.realpath(start), "data_checksum": _checksum(task.train)}
    if arguments.auto_resume and start is not None and os.path.exists(start):
        record["start_checksum"] = _checksum_of_weights(start)
    if communicator is not None:
        # Paths may differ between machines.
        facts = {name: repr(value) for name, value in record.items() if name not in ("data", "model", "start")}
        facts |= {"--resume": str(is_resumed), "the test data's checksum": _checksum(task.test)}
        ranks_of(communicator).check_agreement("starting", facts)

    with TrainingSession(
        task.model, task.loss, optimizer, seed=settings.seed, input_shape=task.train.sample, labels=task.labels
    ) as session:
        if checkpoint is not None:
            assert output is not None
            earlier = checkpoint.metadata["run"]
            if earlier.get("data_checksum") != record["data_checksum"]:
                raise ValueError(f"{settings.data!r}: got other data than the run in {checkpoint.path!r} trained on")
            if len({each["start_checksum"] for each in (earlier, record) if "start_checksum" in each}) > 1:
                raise ValueError(
                    f"IN: {start!r} has other weights than the run in {checkpoint.path!r} started from; "
                    f"delete that file, or choose another OUT, to start a new run"
                )
            session.load(checkpoint.path)
            _check_position(session.step, len(batches), settings.epochs, checkpoint.path, output)
            session.metadata = {}
            if checkpoint.path == output.checkpoint:
                record |= {name: earlier[name] for name in ("start", "start_checksum") if name in earlier}
        metadata = {
            "examples": len(batches.rows),
            **({"labels": task.labels} if task.labels else {}),
            **task.record.metadata(),
            "label_column": settings.label_column,
            "holdout": settings.holdout,
            "divisor": task.train.divisor,
            "run": record,
        }
        if output is not None:
            output.check_holds(session, metadata)
        share = f" (split {settings.split} of {settings.splits})" if settings.splits > 1 else ""
        place = str(device) if communicator is None else f"{communicator.size} ranks (the first on {device})"
        report(
            f"Training {settings.model} on {place} with {settings.optimizer} at rate {settings.lr:g}: "
            f"{len(batches.rows):,} examples{share} in {len(batches):,} batches, {len(task.test.y):,} to test on"
        )
        if settings.reproducible and communicator is not None:
            report(f"Warning: the bits are reproducible only with {communicator.size} ranks and this MPI library")
        if checkpoint is not None:
            report(f"Resuming {checkpoint.path!r} after {_position(session.step, len(batches))}")
        with signals.training():
            score, seconds = _train(session, batches, task.test, settings, output, metadata, signals)
    task.report_baseline(score)
    if session.rank == 0:
        result, line = {**score._asdict(), "epoch_seconds": seconds}, str(score)
        if settings.reproducible:
            result["checksum"] = checksum(task.model)
            line += f", checksum {result['checksum']}"
        print(json.dumps(result) if arguments.json else line)
    return 0


def _with_table_defaults(settings: Settings, chosen: Collection[str], rows: int) -> Settings:
    batch = settings.batch_size if "batch_size" in chosen else table.batch_size(rows)
    defaults: dict[str, Any] = {"optimizer": table.OPTIMIZER, "batch_size": batch, "epochs": table.epochs(rows, batch)}
    return replace(settings, **{name: value for name, value in defaults.items() if name not in chosen})


def _optimizer(task: Task, settings: Settings, rows: int, parallel: Mapping[str, Any]) -> Optimizer:
    own: dict[str, Any] = {"params": task.model.parameters()}
    if task.record.table is not None:
        own = table.optimizer_options(task.model, settings.optimizer, rows, settings.batch_size, task.record.table)
    return recipes.OPTIMIZERS[settings.optimizer](
        **own | ({} if settings.lr is None else {"lr": settings.lr}), **parallel
    )


def _has_begun(start: str | None, output: Output | None) -> bool:
    if output is None:
        raise ValueError("--auto-resume: got no OUT, expected the file that the run writes")
    if start is not None and os.path.realpath(start) == os.path.realpath(output.checkpoint):
        raise ValueError(
            f"--auto-resume: got {start!r} as both IN and OUT, so a first start cannot be told from a restart; "
            f"expected two files"
        )
    return os.path.exists(output.checkpoint)


def _checkpoint_to_resume(start: str | None, output: Output | None, is_automatic: bool) -> Weights:
    """OUT's own, or else IN, so that a run can also go on under a new name."""
    if output is None:
        raise ValueError("--resume: got no OUT, expected the file that the interrupted run was writing")
    path = output.checkpoint if start is None or os.path.exists(output.checkpoint) else start
    if not os.path.exists(path):
        raise ValueError(f"--resume: found no checkpoint at {path!r}; use --auto-resume to start the run in that case")
    checkpoint = Weights.of(path)
    if not checkpoint.has_network or not isinstance(record := checkpoint.metadata.get("run"), dict):
        flag = "--auto-resume" if is_automatic else "--resume"
        raise ValueError(
            f"{flag}: {path!r} is no checkpoint of `tercet train`; to start from its weights, give it as IN "
            f"and leave out {flag}"
        )
    if start is not None and os.path.realpath(start) not in (os.path.realpath(path), record.get("start")):
        raise ValueError(f"IN: got {start!r}, but the run in {path!r} did not start from it; leave it out")
    return checkpoint


def _check_position(step: int, steps_an_epoch: int, epochs: int, path: str, output: Output) -> None:
    if step > epochs * steps_an_epoch:
        raise ValueError(f"--epochs: got {epochs}, but the run in {path!r} has done {_position(step, steps_an_epoch)}")
    # IN then held only the starting weights, of a run that saved nothing.
    if step == epochs * steps_an_epoch and path != output.checkpoint:
        raise ValueError(
            f"--resume: found no checkpoint at {output.checkpoint!r}, and the run in {path!r} is complete; "
            f"raise --epochs to extend that one, or leave out --resume to start from its weights"
        )


def _position(step: int, steps_an_epoch: int) -> str:
    return "{} epoch(s) and {} batch(es)".format(*divmod(step, steps_an_epoch))


def _checksum(examples: Examples) -> str:
    """Of the values alone, so that the files may move, or be unpacked."""
    x, y = (np.ascontiguousarray(array).data for array in (examples.x, examples.y))
    return f"{zlib.crc32(y, zlib.crc32(x)):08x}"


def _checksum_of_weights(path: str) -> str:
    total = 0
    for array in read_weights(path).values():
        total = zlib.crc32(array.tobytes(), total)
    return f"{total:08x}"


def _train(
    session: TrainingSession,
    batches: Batches,
    test: Examples,
    settings: Settings,
    output: Output | None,
    metadata: Mapping[str, Any],
    signals: StopSignals,
) -> tuple[Score | RegressionScore, list[float]]:
    seconds: list[float] = []
    last, saved = settings.epochs * len(batches), session.step
    prefix = f"split {settings.split}, " if settings.splits > 1 else ""
    # A small table takes hundreds of epochs, each far shorter than scoring and saving it.
    interval = 1 if test.table is None else -(-_STEPS_BETWEEN_SAVES // len(batches))
    try:
        while True:
            name = f"{prefix}epoch {session.step // len(batches) + 1}/{settings.epochs}"
            if has_trained := session.step < last:
                bars = _progress(name, session.step, len(batches)) if interval == 1 else []
                seconds.append(finish_epoch(session, batches, [*bars, signals]))
                if session.state is State.STOPPED:
                    signals.check()
                if session.step < last and session.step // len(batches) % interval:
                    signals.check()
                    continue
            score = evaluate(session.model, session.loss, test, session.optimizer.communicator)
            if not math.isfinite(score.loss):
                raise FloatingPointError(f"the test loss is {score.loss} after step {session.step}; try a lower --lr")
            scored = {**metadata, **{f"test_{kind}": value for kind, value in score._asdict().items()}}
            if output is not None and session.step < last:
                session.save(output.checkpoint, scored)
            elif output is not None:
                output.finish(session, scored, has_trained)
            saved = session.step
            if has_trained:
                report(f"{name}: {seconds[-1]:.2f} s, {score}")
            if session.step == last:
                return score, seconds
            # A run of one batch has no step boundary to stop at.
            signals.check()
    except KeyboardInterrupt:
        if output is None or session.step == 0:
            report("Nothing is saved" + (", because no OUT was given" if output is None else ""))
        else:
            session.save(output.checkpoint, metadata)
            report(f"Saved {output.checkpoint!r} after {_position(session.step, len(batches))}; --resume continues")
        raise
    except FloatingPointError as error:
        kept = f" ({output.checkpoint!r} keeps step {saved})" if output and saved else ""
        raise FloatingPointError(f"{error}{kept}") from None


def _progress(name: str, step: int, steps_an_epoch: int) -> list[ProgressBar]:
    """A log gets one line an epoch, and no bar."""
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    return [ProgressBar(steps_an_epoch - step % steps_an_epoch, label=name)] if is_watched else []
