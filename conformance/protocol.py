"""The `Device` protocol itself, mostly with no guards in between."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from ..devices.backends.probe import is_exact
from ..devices.protocol import Buffer, Command, Device
from ..devices.runtime.launch import bind_each
from ..devices.runtime.memory import allocate_arena, download, from_host
from ..devices.runtime.view import View, unwrap
from ..kernels.dtypes import INT32, Array
from ..kernels.ir.trace import Trace
from ..kernels.layout import Layout
from ..kernels.skeletons.map import Map
from .case import Case
from .samples import LENGTHS, LONG, any_bits
from .trial import Failure, Trial

_SIZES = (1, 7, 64, 1021, 4096, 4097, 65537, 2**20 + 3)


@cache
def _mixing() -> Map:
    """x = 3 x + y + number, whose result shows how often and in what order it ran."""
    trace = Trace()
    x, y = trace.stream(INT32), trace.stream(INT32)
    x.store(3 * x.load() + y.load() + trace.scalar(INT32))
    return Map(trace)


def _mix(x: View, y: View, number: int) -> Command:
    return next(iter(bind_each(_mixing(), [[x, y]], [number])), lambda: None)


def _read(device: Device, buffer: Buffer, nbytes: int) -> Array:
    out = np.full(nbytes + 2, 0xA5, np.uint8)
    device.read(buffer, out[1:-1])
    if out[0] != 0xA5 or out[-1] != 0xA5:
        raise Failure(f"a read of {nbytes:,} bytes wrote outside the array that it was given")
    return out[1:-1]


def _transfers(trial: Trial) -> None:
    device = trial.bare
    for size in _SIZES:
        buffer, expected = device.allocate(size), any_bits(trial, "uint8", size)
        trial.require(buffer.address % 8 == 0, f"allocate({size}) gave an address that is not aligned to 8 bytes")
        device.write(buffer, expected.tobytes())
        for start, stop in ((0, 1), (size // 3, size - size // 3), (size - 1, size)):
            expected[start:stop] = piece = any_bits(trial, "uint8", stop - start)
            device.write(buffer.at(start), piece)
            # The caller may reuse the array at once.
            piece ^= 0xFF
            trial.equal(f"{size} bytes after a write at {start}", _read(device, buffer, size), expected)
            trial.equal(f"a read at {start} of {size}", _read(device, buffer.at(start), size - start), expected[start:])


def _separate_allocations(trial: Trial) -> None:
    device = trial.bare
    held: list[tuple[Buffer, Array]] = []
    for turn in range(4):
        for size in _SIZES * 2:
            held.append((device.allocate(size), any_bits(trial, "uint8", size)))
            device.write(*held[-1])
        for buffer, expected in held:
            trial.equal("memory in use, after other allocations", _read(device, buffer, expected.size), expected)
        held = [held[n] for n in trial.rng.permutation(len(held))[: len(held) // 2]]
        if turn == 2:
            device.release_memory()


def _zeroing(trial: Trial) -> None:
    """`allocate` may give anything, so all state starts with a fill. The guarded device supplies the dirt."""
    for lengths in ([1], [LONG], [3, 0, 257, 4 * LONG]):
        for view in allocate_arena(trial.device, [Layout.dense(INT32, (length,)) for length in lengths]):
            trial.equal("zeroed memory", download(view), np.zeros(view.layout.shape, np.int32))


def _out_of_memory(trial: Trial) -> None:
    nbytes = min(trial.bare.info.max_buffer + 1, 2**62)
    try:
        trial.bare.allocate(nbytes)
    except MemoryError:
        values = any_bits(trial, "int32", LONG)
        trial.equal("memory allocated after a MemoryError", download(from_host(trial.bare, values)), values)
    else:
        raise Failure(f"allocate({nbytes:,}) returned, expected a MemoryError")


def _order(trial: Trial) -> None:
    device, expected = trial.bare, any_bits(trial, "int32", LONG)
    x, y = from_host(device, expected), from_host(device, expected)
    commands = [_mix(x, y, number) for number in range(3)]
    trial.equal("after bind alone", download(x), expected)
    for turn in range(12):
        added = any_bits(trial, "int32", LONG)
        device.write(y.buffer, added.tobytes() if turn % 2 else added.view(np.uint8))
        commands[turn % 3]()
        expected = 3 * expected + added + turn % 3
    trial.equal("writes and commands in turn", _read(device, x.buffer, 4 * LONG).view(np.int32), expected)
    commands[0]()
    device.synchronize()
    trial.equal("after synchronize", download(x), 3 * expected + added)


def _batches(trial: Trial) -> None:
    device, expected, added = trial.bare, any_bits(trial, "int32", LONG), any_bits(trial, "int32", LONG)
    x, y = from_host(device, expected), from_host(device, added)
    one, two, three = (_mix(x, y, number) for number in (1, 2, 3))
    listed = [one, two, one]
    flat = device.batch(listed)
    listed.clear()
    batches = {
        "an empty batch": (device.batch([]), []),
        "a batch of one": (device.batch([two]), [2]),
        "a batch": (flat, [1, 2, 1]),
        "a batch within a batch": (device.batch([three, flat, two]), [3, 1, 2, 1, 2]),
        "a batch with a plain function": (device.batch([one, lambda: three(), two]), [1, 3, 2]),
    }
    for label, (batch, numbers) in batches.items():
        batch()
        batch()
        for number in numbers * 2:
            expected = 3 * expected + added + number
        trial.equal(f"{label}, run twice", download(x), expected)


def _commands_keep_memory(trial: Trial, *, batched: bool) -> None:
    device, start, added = trial.bare, any_bits(trial, "int32", LONG), any_bits(trial, "int32", LONG)
    x = from_host(device, start)
    commands = [_mix(x, from_host(device, added), number) for number in (1, 2)]
    commands = [device.batch(commands)] if batched else commands
    gc.collect()
    # These would take over the inputs and the launch tables, had they been freed.
    others = [from_host(device, ~added) for _ in range(16)]
    rivals = [_mix(other, others[0], 0) for other in others[1:]]
    for command in commands + rivals:
        command()
    trial.equal("commands that alone hold their inputs", download(x), 3 * (3 * start + added + 1) + added + 2)


def _many_jobs(trial: Trial) -> None:
    """More buffers than an OpenCL kernel has arguments."""
    pairs = [(any_bits(trial, "int32", length), any_bits(trial, "int32", length)) for length in LENGTHS * 2]
    views = [
        (unwrap(trial.put(x, n % 4, writable=True)), unwrap(trial.put(y, n % 3))) for n, (x, y) in enumerate(pairs)
    ]
    for command in bind_each(_mixing(), views, [5]):
        command()
    for (x, y), (view, _) in zip(pairs, views):
        trial.equal(f"a job of {x.size} values", download(view), 3 * x + y + 5)


def _own_arrays(trial: Trial) -> None:
    device, values = trial.bare, any_bits(trial, "int32", LONG)
    trial.require(device.adopt(object()) is None, "adopt took an object that is no array, expected None")
    view = from_host(device, values)
    try:
        exported = device.export(view.buffer.at(4), Layout.dense(INT32, (LONG - 1,)))
    except TypeError:
        return
    if adopted := device.adopt(exported):
        shared = View(device, *adopted)
        _mix(shared, from_host(device, values[:-1]), 0)()
        trial.equal("memory that was exported and adopted", download(view)[1:], 3 * values[1:] + values[:-1])


def _exact_claim(trial: Trial) -> None:
    trial.require(
        not trial.bare.info.exact or is_exact(trial.device),
        "the device claims to be exact, but its divide, square root, fma or subnormals are not IEEE 754's",
    )


def cases() -> Iterator[Case]:
    checks = {
        "transfers": _transfers,
        "separate-allocations": _separate_allocations,
        "zeroing": _zeroing,
        "out-of-memory": _out_of_memory,
        "order": _order,
        "batches": _batches,
        "bind-keeps-memory": partial(_commands_keep_memory, batched=False),
        "batch-keeps-memory": partial(_commands_keep_memory, batched=True),
        "many-jobs": _many_jobs,
        "own-arrays": _own_arrays,
        "exact-claim": _exact_claim,
    }
    for name, check in checks.items():
        yield Case("protocol", name, check)  # type: ignore[arg-type]
