"""The `tercet` command.

A subcommand is a module listed in `_COMMANDS`. Its docstring is its help, `add_arguments(parser)` declares its options,
and `run(arguments)` returns the exit status. For bad input it raises one of `_USER_ERRORS`.
"""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

from .. import __version__
from ..devices import DeviceError
from ..train.mpi import aborts
from ..train.mpi.communicator import launched_ranks
from ..train.mpi.rendezvous import RankError
from ..train.mpi.shutdown import end_job, rank_of_process
from . import average, conformance, convert, demo, devices, evaluate, inspect, predict, ranks, train

_COMMANDS = (devices, demo, train, evaluate, predict, conformance, inspect, convert, average)
_USER_ERRORS = (DeviceError, FloatingPointError, MemoryError, OSError, RankError, ValueError)
# What a shell reports for SIGPIPE.
_PIPE_CLOSED = 141


def _parser() -> argparse.ArgumentParser:
    # A script that abbreviated a flag would break when a later release adds another with the same start.
    parser = argparse.ArgumentParser(
        prog="tercet", description="Fused optimizers on CPU, CUDA and OpenCL.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"tercet {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        name, description = command.__name__.rpartition(".")[2], command.__doc__ or ""
        subparser = subparsers.add_parser(
            name, help=description.partition("\n")[0], description=description, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    if launched_ranks() == 1:
        return _parser().parse_args(argv)
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            return _parser().parse_args(argv)
    except SystemExit as leaving:
        if "train" in argv[:1]:
            # The other ranks would wait for ever for one that leaves without having joined them.
            ranks.join()
        stream = sys.stderr if leaving.code else sys.stdout
        end_job(SystemExit(said.getvalue()), partial(print, said.getvalue(), end="", file=stream, flush=True))
        raise


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    try:
        try:
            arguments = _parse(sys.argv[1:] if argv is None else argv)
            with aborts.worded_by(_line_for):
                return int(arguments.run(arguments))
        finally:
            # Output is flushed here, because a failure at exit could not be caught.
            if sys.stdout is not None:
                sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        end_job(interrupt, partial(print, _line_for(interrupt, None), file=sys.stderr))
        return aborts.status_for(interrupt)
    except _USER_ERRORS as error:
        _drop_unwritable_output()
        if _is_closed_pipe(error):
            return _PIPE_CLOSED
        end_job(error, partial(print, _line_for(error, rank_of_process()), file=sys.stderr))
        return 1


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls it an invalid argument. An error about any other output would name its file."""
    is_unnamed = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_unnamed)


def _line_for(error: BaseException, rank: int | None) -> str | None:
    if isinstance(error, KeyboardInterrupt):
        return "tercet: terminated" if isinstance(error, aborts.Terminated) else "tercet: interrupted"
    where = f" on rank {rank}" if rank else ""
    return f"tercet: error{where}: {error}" if isinstance(error, _USER_ERRORS) else None


def _drop_unwritable_output() -> None:
    """Python would try it once more at exit, and complain."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
