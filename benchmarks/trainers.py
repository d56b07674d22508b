"""A network's whole step with Adam, in each library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

import tercet

from .adams import BETA1, BETA2, EPS, LR, peer
from .harness import Bench, Contender, Missing
from .networks import Network

JAX, TORCH, COMPILED = "JAX, jitted", "PyTorch, fused", "torch.compile"


def peers(bench: Bench, makers: Sequence[Callable[[], Contender]]) -> dict[str, Contender | Missing]:
    """From a function for each of the three, in that order. They have no OpenCL."""
    found: dict[str, Contender | Missing] = {}
    for name, make in zip((JAX, TORCH, COMPILED), makers) if bench.backend in ("cpu", "cuda") else ():
        try:
            found[name] = Missing("it takes a minute to compile") if bench.is_quick and name == COMPILED else make()
        except Missing as reason:
            found[name] = reason
    return found


def stepping(step: Callable[..., Any], network: Network, place: Callable[[Any], Any]) -> Callable[[], Any]:
    """The batches are on the device already."""
    return starmap(step, network.batches(place)).__next__


def with_tercet(bench: Bench, network: Network, dropout: float) -> Contender:
    place = partial(tercet.Matrix, device=bench.device)
    weights = {name: place(array) for name, array in network.weights().items()}
    optimizer, indices = tercet.optim.Adam(weights, LR), dict(zip(weights, network.tables))
    differentiated = tercet.value_and_grad(network.for_numpy(np, tercet.nn.Dropout(dropout).to(bench.device)))

    @tercet.jit
    def step(*batch: Any) -> Any:
        value, grads = differentiated(
            {name: weights[name][batch[at]] for name, at in indices.items()} or weights, *batch
        )
        optimizer.step({name: tercet.RowGradient(batch[at], grads[name]) for name, at in indices.items()} or grads)
        return value

    return Contender(stepping(step, network, place), bench.device.synchronize)


def jax_on(bench: Bench) -> tuple[Any, Any]:
    """The module and the device."""
    jax = peer("jax")
    jax.config.update("jax_enable_x64", False)
    try:
        return jax, jax.devices(bench.backend)[bench.index]
    except RuntimeError:
        raise Missing(f"JAX has no {bench.backend} device") from None


def jax_stepper(bench: Bench, loss: Any, weights: Any, rate: float = LR, is_adam: bool = True) -> Contender:
    """`loss` takes the weights, a key and a batch, and so does the contender's `run` but for the first two."""
    jax, device = jax_on(bench)
    each, jnp = jax.tree.map, jax.numpy

    def step(state: Any, *batch: Any) -> Any:
        weights, first, second, count = state
        value, grads = jax.value_and_grad(loss)(weights, jax.random.fold_in(jax.random.key(0), count), *batch)
        if not is_adam:
            return (each(lambda w, g: w - rate * g, weights, grads), first, second, count + 1), value
        first = each(lambda m, g: BETA1 * m + (1 - BETA1) * g, first, grads)
        second = each(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, second, grads)
        size, scale = rate / (1 - BETA1 ** (count + 1)), jax.lax.rsqrt(1 - BETA2 ** (count + 1))
        weights = each(lambda w, m, v: w - size * m / (jnp.sqrt(v) * scale + EPS), weights, first, second)
        return (weights, first, second, count + 1), value

    moments = [each(np.zeros_like, weights) if is_adam else None for _ in range(2)]
    state, compiled = jax.device_put((weights, *moments, np.int32(0)), device), jax.jit(step, donate_argnums=0)

    def run(*batch: Any) -> Any:
        nonlocal state
        state, value = compiled(state, *batch)
        return value

    return Contender(run, lambda: jax.block_until_ready(state))


def jax_dropout(jax: Any, key: Any, share: float, x: Any) -> Any:
    return jax.numpy.where(jax.random.bernoulli(key, share, x.shape), 0, x / (1 - share))


def with_jax(bench: Bench, network: Network, dropout: float) -> Contender:
    """It has no sparse gradients, so it updates whole tables."""
    (jax, device), weights = jax_on(bench), network.weights()
    indices = dict(zip(weights, network.tables))

    def loss(w: Any, key: Any, *batch: Any) -> Any:
        rows = {name: w[name][batch[at]] for name, at in indices.items()}
        return network.for_numpy(jax.numpy, partial(jax_dropout, jax, key, dropout))(rows or w, *batch)

    run, wait, _ = jax_stepper(bench, loss, weights)
    return Contender(stepping(run, network, partial(jax.device_put, device=device)), wait)


def torch_on(bench: Bench) -> tuple[Any, str, Callable[[], object]]:
    """The module, the device, and a function that waits for it."""
    torch, device = peer("torch"), f"cuda:{bench.index}" if bench.backend == "cuda" else "cpu"
    if bench.backend == "cuda" and not torch.cuda.is_available():
        raise Missing(f"torch {torch.__version__} finds no GPU")
    torch.set_num_threads(tercet.get_num_threads())
    torch.backends.cudnn.benchmark = True
    return torch, device, partial(torch.cuda.synchronize, device) if device != "cpu" else lambda: None


def compiled(bench: Bench, torch: Any, function: Any, **options: Any) -> Any:
    """On a GPU, with CUDA graphs."""
    return torch.compile(function, dynamic=False, options={"triton.cudagraphs": bench.is_gpu, **options})


def with_torch(bench: Bench, network: Network, dropout: float, *, compiles: bool = False) -> Contender:
    torch, device, wait = torch_on(bench)
    if compiles and network.tables:
        raise Missing("it does not take sparse gradients")
    weights = {name: torch.tensor(x, device=device, requires_grad=True) for name, x in network.weights().items()}
    indices = dict(zip(weights, network.tables))
    make = torch.optim.SparseAdam if indices else partial(torch.optim.Adam, fused=True)
    optimizer, functions = make(list(weights.values()), LR), torch.nn.functional
    loss = network.for_torch(torch, partial(functions.dropout, p=dropout))
    loss = compiled(bench, torch, loss) if compiles else loss

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        rows = {name: functions.embedding(batch[at], weights[name], sparse=True) for name, at in indices.items()}
        (value := loss(rows or weights, *batch)).backward()
        optimizer.step()
        return value.detach()

    return Contender(stepping(step, network, partial(torch.tensor, device=device)), wait)
