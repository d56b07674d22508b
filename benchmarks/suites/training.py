"""Epochs of `tercet train`'s recipes at batch 64, against PyTorch and JAX or, on OpenCL, against tinygrad.

Contenders take turns at a slice of an epoch, and the times are scaled to a whole one. The data is Fashion-MNIST from
the folder in DATA_DIR or from Debian's package, and otherwise generated. Accuracies come from `tercet train --json`.
"""

from __future__ import annotations

import ctypes
import gc
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tercet
from tercet.formats.datasets import read_dataset
from tercet.train import recipes
from tercet.train.recipes.batches import Batches, Examples
from tercet.train.recipes.epochs import evaluate, finish_epoch

from .. import trainers
from ..adams import peer
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload
from ..models import Array

TORCH = "torch, fused, channels-last"
BATCH, EXAMPLES = 64, 60_000
EPOCH = -(-EXAMPLES // BATCH)
_RATES = {"sgd": 0.01, "adam": 1e-3}
_STATM = Path("/proc/self/statm")


class Job(NamedTuple):
    model: str
    optimizer: str
    #: The least ratio on a CPU: against PyTorch, and for `cnn` against JAX too.
    target: float
    #: The steps of one turn on cpu, cuda and opencl.
    steps: tuple[int, int, int]


JOBS = {
    "mlp-sgd": Job("mlp", "sgd", 3, (EPOCH, 200, 60)),
    "mlp-adam": Job("mlp", "adam", 3, (EPOCH, 200, 60)),
    "cnn-adam": Job("cnn", "adam", 2, (100, 100, 6)),
}


def workloads(bench: Bench) -> dict[str, Workload]:
    if bench.backend not in ("cpu", "cuda", "opencl"):
        return {}
    found: dict[str, Workload] = {name: partial(_epochs, bench, job) for name, job in JOBS.items()}
    if bench.backend == "cpu":
        found |= {"flat-memory": partial(_memory, bench), "ten-times": partial(_scaling, bench)}
    return found


@cache
def data() -> tuple[Examples, str]:
    folder = os.environ.get("DATA_DIR") or "/usr/share/datasets/fashion-mnist"
    if os.path.isdir(folder):
        dataset = read_dataset(folder)
        return Examples(dataset.train_x, dataset.train_y, dataset.divisor), folder
    generator = np.random.default_rng(0)
    pixels = generator.integers(256, size=(EXAMPLES, 1, 28, 28), dtype=np.uint8)
    return Examples(pixels, generator.integers(10, size=EXAMPLES), 255.0), "generated data"


def _resized(size: int) -> Examples:
    x, y, divisor = data()[0]
    rows = np.arange(size) % len(y)
    return Examples(x[rows], y[rows], divisor)


def session_for(bench: Bench, job: Job, **options: Any) -> tercet.TrainingSession:
    model, _ = recipes.MODELS[job.model]((1, 28, 28), 10, bench.device)
    optimizer = recipes.OPTIMIZERS[job.optimizer](model.initialize(0).parameters(), lr=_RATES[job.optimizer], **options)
    return tercet.TrainingSession(model, tercet.nn.NLLLoss(), optimizer)


def endless(examples: Examples, size: int = BATCH) -> Iterator[tuple[Any, Array]]:
    batches = Batches(examples, size, seed=0)
    return chain.from_iterable(batches.rest_of_epoch(epoch * len(batches)) for epoch in count())


#: A peer, and its loss on the first batch of the data before any training, without dropout.
Peer = tuple[Contender, float]


def torch_peer(
    bench: Bench,
    job: Job,
    weights: dict[str, Array],
    steps: int,
    wrap: Callable[[Any], Any] = lambda model: model,
    share: slice = slice(None),
) -> Peer:
    """For several ranks, `wrap` makes the model a distributed one, and `share` is this rank's rows of a batch."""
    torch, device, wait = trainers.torch_on(bench)
    nn, examples = torch.nn, data()[0]
    relu = partial(nn.ReLU, inplace=True)
    if job.model == "mlp":
        layers = [nn.Flatten(), nn.Linear(784, 64), relu(), nn.Dropout(), nn.Linear(64, 32), relu(), nn.Linear(32, 10)]
    else:
        layers = [nn.Conv2d(1, 16, 3, padding=1), relu(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), relu()]
        layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1568, 128), relu(), nn.Linear(128, 10)]
    model = nn.Sequential(*layers)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights.values()))))
    model.to(device, memory_format=torch.channels_last)
    make = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[job.optimizer]
    optimizer = make(model.parameters(), lr=_RATES[job.optimizer], fused=True)
    x, y = (torch.tensor(array, device=device) for array in (examples.inputs(slice(None)), examples.y))
    x = x.view(len(y), -1)

    def loss_at(rows: Any) -> Any:
        # With one channel, only these strides say channels-last.
        images = x.index_select(0, rows).view(-1, 28, 28, 1).permute(0, 3, 1, 2)
        return nn.functional.cross_entropy(model(images), y.index_select(0, rows))

    model.eval()
    first = loss_at(torch.arange(BATCH, device=device)).item()
    model = wrap(model.train())
    batches = chain.from_iterable(torch.randperm(len(y), device=device).split(BATCH) for _ in count())
    if share != slice(None):
        batches = chain(rows[share] for rows in batches if len(rows) == BATCH)

    def run() -> None:
        for rows in islice(batches, steps):
            optimizer.zero_grad()
            loss_at(rows).backward()
            optimizer.step()

    return Contender(run, wait), first


def _compiled(bench: Bench, job: Job, weights: dict[str, Array], steps: int) -> Peer:
    if bench.is_quick:
        raise Missing("it takes a minute to compile")
    return torch_peer(bench, job, weights, steps, partial(trainers.compiled, bench, peer("torch")))


def _jax(bench: Bench, job: Job, weights: dict[str, Array], steps: int) -> Peer:
    """The data is on the device, and the jitted step picks its batch from it."""
    (jax, device), examples = trainers.jax_on(bench), data()[0]
    jnp, relu = jax.numpy, jax.nn.relu
    own = {name: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T for name, x in weights.items()}
    arrays = jax.device_put((examples.inputs(slice(None)).reshape(-1, 28, 28, 1), examples.y), device)

    def loss(w: Any, key: Any, x: Any, y: Any, rows: Any) -> Any:
        def dense(x: Any, name: str) -> Any:
            return x.reshape(BATCH, -1) @ w[f"{name}.weight"] + w[f"{name}.bias"]

        x = x[rows]
        if job.model == "mlp":
            x = relu(dense(x, "fc1"))
            x = dense(relu(dense(x if key is None else trainers.jax_dropout(jax, key, 0.5, x), "fc2")), "fc3")
        else:
            for name in ("conv1", "conv2"):
                axes = "NHWC", "HWIO", "NHWC"
                x = jax.lax.conv_general_dilated(x, w[f"{name}.weight"], (1, 1), "SAME", dimension_numbers=axes)
                x = relu(x + w[f"{name}.bias"]).reshape(BATCH, x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max((2, 4))
            x = dense(relu(dense(x.transpose(0, 3, 1, 2), "fc1")), "fc2")
        return -jnp.take_along_axis(jax.nn.log_softmax(x), y[rows, None], 1).mean()

    first = jax.jit(loss)(own, None, *arrays, np.arange(BATCH)).item()
    step, wait, _ = trainers.jax_stepper(bench, loss, own, _RATES[job.optimizer], job.optimizer == "adam")
    # A step takes one shape only, so it is spared the short last batch.
    orders = (np.random.default_rng(epoch).permutation(len(examples.y)).astype(np.int32) for epoch in count())
    batches = chain.from_iterable(order[: len(order) // BATCH * BATCH].reshape(-1, BATCH) for order in orders)

    def run() -> None:
        for rows in islice(batches, steps):
            step(*arrays, rows)

    return Contender(run, wait), first


def _tinygrad(bench: Bench, job: Job, weights: dict[str, Array], steps: int, *, fused: bool) -> Peer:
    tinygrad, runtime, optim = map(peer, ("tinygrad", "tinygrad.runtime.ops_cl", "tinygrad.nn.optim"))
    # tinygrad looks at the first platform alone, which need not be the one that Tercet runs on.
    handle = ctypes.cast(bench.queue.device.int_ptr, runtime.cl.cl_device_id)
    runtime.CLDevice.device_ids = (runtime.cl.cl_device_id * 1)(handle)

    def upload(array: Array) -> Any:
        return tinygrad.Tensor(array.copy(), device="CL").contiguous().realize()

    w, examples = {name: upload(array) for name, array in weights.items()}, data()[0]
    make = {"sgd": optim.SGD, "adam": optim.Adam}[job.optimizer]
    optimizer = make(list(w.values()), _RATES[job.optimizer], fused=fused)

    def dense(x: Any, name: str) -> Any:
        return x.flatten(1).linear(w[f"{name}.weight"].T, w[f"{name}.bias"])

    def loss_of(x: Any, y: Any) -> Any:
        if job.model == "mlp":
            return dense(dense(dense(x, "fc1").relu().dropout(0.5), "fc2").relu(), "fc3").cross_entropy(y)
        for name in ("conv1", "conv2"):
            x = x.conv2d(w[f"{name}.weight"], w[f"{name}.bias"], padding=1).relu().max_pool2d(2)
        return dense(dense(x, "fc1").relu(), "fc2").cross_entropy(y)

    def step(x: Any, y: Any) -> None:
        with tinygrad.Context(TRAINING=1):
            optimizer.zero_grad()
            loss_of(x, y).backward()
            optimizer.step()

    first = loss_of(upload(examples.inputs(slice(BATCH))), upload(examples.y[:BATCH].astype(np.int32))).item()
    # Its recording takes one shape only, so it is spared the short last batch.
    jitted, batches = tinygrad.TinyJit(step), (batch for batch in endless(examples) if len(batch[1]) == BATCH)

    def run() -> None:
        for x, y in islice(batches, steps):
            jitted(upload(np.asarray(x)), upload(y.astype(np.int32)))

    return Contender(run, tinygrad.Device["CL"].synchronize), first


def check_first_loss(name: str, loss: float, session: tercet.TrainingSession) -> None:
    x, y, divisor = data()[0]
    expected = evaluate(session.model, session.loss, Examples(x[:BATCH], y[:BATCH], divisor))
    if not abs(loss - expected.loss) < 1e-3:
        raise Disagreement(f"from the same weights {name}'s loss is {loss} and {TERCET}'s {expected.loss}")


def _epochs(bench: Bench, job: Job) -> list[Row]:
    steps = 3 if bench.is_quick else job.steps[("cpu", "cuda", "opencl").index(bench.backend)]
    (examples, origin), session = data(), session_for(bench, job)
    weights = {name: array.numpy() for name, array in session.model.state_dict().items()}
    peers: dict[str, Callable[..., Peer]] = {TORCH: torch_peer, trainers.COMPILED: _compiled, trainers.JAX: _jax}
    targets = dict.fromkeys(peers, job.target) | ({} if job.model == "cnn" else {trainers.JAX: 1})
    targets = targets if bench.backend == "cpu" else dict.fromkeys(peers, 1)
    if bench.backend == "opencl":
        peers = {"tinygrad, jitted": partial(_tinygrad, fused=False)}
        if job.optimizer == "adam":
            peers["tinygrad, jitted, fused"] = partial(_tinygrad, fused=True)
        targets = dict.fromkeys(peers, 2.0)

    batches = endless(examples)
    contenders: dict[str, Contender | Missing] = {
        TERCET: Contender(lambda: session.run(islice(batches, steps)), bench.device.synchronize)
    }
    for name, make in peers.items():
        try:
            contenders[name], loss = make(bench, job, weights, steps)
        except Missing as reason:
            contenders[name] = reason
            continue
        check_first_loss(name, loss, session)
    rows, scale = bench.compare(contenders, targets), EPOCH / steps
    for row in rows:
        if row.value is not None and row.quartiles is not None:
            row.value, row.quartiles = row.value * scale, (row.quartiles[0] * scale, row.quartiles[1] * scale)
    rows[0].note = f"an epoch, from turns of {steps} steps on {origin}"
    return rows


def _memory(bench: Bench) -> list[Row]:
    """Of the whole process, so that what the C code and the allocator hold is counted too."""
    if not _STATM.exists():
        return [Row("growth", note=f"missing: {_STATM}")]
    examples, epochs = (_resized(200), 2) if bench.is_quick else (data()[0], 20)
    session, batches, resident = session_for(bench, JOBS["mlp-adam"]), Batches(examples, BATCH, seed=0), []
    gc.collect()
    for _ in range(3 + epochs):
        finish_epoch(session, batches)
        evaluate(session.model, session.loss, Examples(examples.x[:10_000], examples.y[:10_000], examples.divisor))
        resident.append(int(_STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    growth = max(0, resident[-1] - resident[2]) / epochs
    return [Row("growth an epoch", growth, "B", most=1 << 17, note=f"resident memory, over {epochs} epochs")]


def _scaling(bench: Bench) -> list[Row]:
    size, contenders = 200 if bench.is_quick else EXAMPLES, {}
    for examples in map(_resized, (size, 10 * size)):
        run = partial(finish_epoch, session_for(bench, JOBS["mlp-sgd"]), Batches(examples, BATCH, seed=0))
        contenders[f"{len(examples.y):,} examples"] = Contender(run)
    times = replace(bench, rounds=min(bench.rounds, 5)).race(contenders)
    small, large = (Row(name, statistics.median(seconds)) for name, seconds in times.items())
    assert small.value and large.value
    return [small, large, Row("the larger over the smaller", large.value / small.value, "x", most=12)]
