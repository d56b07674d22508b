"""Recording: a thread's commands are collected instead of run, to be replayed as one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..protocol import Command, Device

Result = TypeVar("Result")


class RecordingError(RuntimeError):
    """Something was done during a recording that a replay could not repeat."""


class _Current(threading.local):
    device: Device | None = None
    commands: list[Command] | None = None
    after_replay: Callable[[], object] | None = None


#: Only `launch` looks at it. Other code says what a replay could not repeat, through the functions below.
current = _Current()


def submit(device: Device, command: Command) -> None:
    """Run a command, or add it to the recording."""
    if current.commands is None:
        command()
    elif current.device is not None and device.info is current.device.info:
        current.commands.append(command)
    else:
        raise RecordingError(f"work for device {device} cannot join a recording on device {current.device}")


def forbid(action: str) -> None:
    if current.commands is not None:
        raise RecordingError(
            f"{action} cannot be replayed, so it is not allowed while a step is recorded; "
            f"keep to Matrix operations in forward and backward, or train with record=False"
        )


def outside_replay(check: Callable[[], object], in_replay: Callable[[], object] = lambda: None) -> None:
    """Run a check that reads from the device or, in a recording, what its replays can do in its place."""
    (check if current.commands is None else in_replay)()


def after_replay(call: Callable[[], object]) -> None:
    """Have each replay of this recording end with a call on the host."""
    current.after_replay = call


def identity() -> object:
    """What tells the recording that is under way from any other, or None."""
    return current.commands


@contextmanager
def paused(is_wanted: bool = True) -> Iterator[None]:
    """Around work on host values that gives a constant."""
    commands, current.commands = current.commands, None if is_wanted else current.commands
    try:
        yield
    finally:
        current.commands = commands


def record(device: Device, work: Callable[[], Result]) -> tuple[Command, Result]:
    """Call `work` without running its commands. Each replay runs them on the very memory that `work` used."""
    forbid("another recording")
    commands: list[Command] = []
    current.device, current.commands = device, commands
    try:
        result, after = work(), current.after_replay
    finally:
        current.device = current.commands = current.after_replay = None
    batch = device.batch(commands)
    if after is None:
        return batch, result

    def replay() -> None:
        try:
            batch()
        finally:
            after()

    return replay, result
