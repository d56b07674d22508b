"""One rank of the suite `mpi`. Rank 0 prints the figures as JSON."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import tercet
from tercet.train import Communicator

from . import models
from .adams import peer
from .harness import TERCET, Bench, Contender, Missing, time_calls
from .suites import training
from .suites.mpi import APART, DDP, ONE, SHARDED


def _distributed(folder: str, world: Communicator) -> Callable[[Any], Any]:
    torch, distributed = peer("torch"), peer("torch.distributed")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=world.size, rank=world.rank)
    return lambda model: torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )


def speed(world: Communicator, folder: str, rounds: str, steps: str) -> dict[str, Any]:
    """Contenders take turns in the same two processes. While one rank trains alone, the other sleeps."""
    bench, job, count = Bench(tercet.get_device("cpu")), training.JOBS["cnn-adam"], int(steps)

    def ours(size: int = training.BATCH, **options: Any) -> tuple[Contender, tercet.TrainingSession]:
        session, batches = training.session_for(bench, job, **options), training.endless(training.data()[0], size)
        return Contender(lambda: session.run(islice(batches, count))), session

    contenders, notes = {}, {}
    contenders[TERCET], session = ours(communicator=world)
    contenders[SHARDED] = ours(communicator=world, shard_state=True)[0]
    contenders[ONE] = ours()[0] if world.rank == 0 else Contender(lambda: None)
    contenders[APART] = ours(training.BATCH // world.size)[0]
    try:
        weights = {name: array.numpy() for name, array in session.model.state_dict().items()}
        contenders[DDP], loss = training.torch_peer(
            bench, job, weights, count, _distributed(folder, world), world.share(training.BATCH)
        )
        training.check_first_loss(DDP, loss, session)
    except Missing as reason:
        notes[DDP] = f"missing: {reason}"
    times: dict[str, list[float]] = {name: [] for name in (TERCET, ONE, SHARDED, APART, DDP)}
    order = list(contenders)
    for _ in range(1 + int(rounds)):
        for name in order:
            world._ranks.rendezvous("a turn")
            start = time.perf_counter()
            time_calls(contenders[name], 1)
            slowest = max(row[0] for row in world._ranks.rendezvous("its end", time.perf_counter() - start))
            times[name].append(slowest * training.EPOCH / count)
        order.append(order.pop(0))
    notes[TERCET] = f"two ranks of one thread: an epoch, from turns of {count} steps"
    # The first round has compiled and recorded.
    return {"times": {name: seconds[1:] for name, seconds in times.items()}, "notes": notes}


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def memory(world: Communicator, folder: str, model: str, mode: str) -> dict[str, Any]:
    """The whole process's, so that MPI's own buffers count."""
    shapes, options = getattr(models, model), {} if mode == "alone" else {"communicator": world}
    weights, gradients = ([np.full(shape, 0.01, np.float32) for shape in shapes] for _ in range(2))
    tercet.optim.Adam(weights[-1:], **options).step(gradients[-1:])
    before = _resident("VmRSS")
    optimizer = tercet.optim.Adam(weights, shard_state=mode == "sharded", **options)
    for _ in range(3):
        optimizer.step(gradients)
    tercet.save(Path(folder, "run.safetensors"), weights, optimizer)
    peak, state = np.max(world._ranks.rendezvous("the end", _resident("VmHWM") - before, optimizer.nbytes), axis=0)[:2]
    return {"peak": peak / models.count(shapes), "state": state / models.count(shapes)}


def main(folder: str, task: str, *words: str) -> None:
    world = Communicator()
    result = (speed if task == "speed" else memory)(world, folder, *words)
    if world.rank == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
