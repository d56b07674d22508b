"""A whole step of NumPy models under `jit`, beside jitted JAX, PyTorch's fused operations and `torch.compile`."""

from __future__ import annotations

from functools import partial
from typing import Any

import tercet
from tercet import Matrix, nn

from .. import networks, trainers
from ..adams import LR
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload
from ..networks import HEADS, NETWORKS, WIDTH, Network

LAYERS = "Tercet, from layers"
_TARGETS = {"logistic": 1.5, "mlp": 2, "siren": 1.5, "transformer": 1.3, "factors": 10}
_PEERS = trainers.with_jax, trainers.with_torch, partial(trainers.with_torch, compiles=True)


def workloads(bench: Bench) -> dict[str, Workload]:
    return {name: partial(_compare, bench, name) for name in NETWORKS}


class _Block(nn.Layer):
    def __init__(self) -> None:
        self.first, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.second, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gelu = nn.GELU("tanh")

    def forward(self, x: Matrix) -> Matrix:
        h = self.first(x)
        x = x + self.attention(h, h, h, need_weights=False, is_causal=True)[0]
        return x + self.down(self.gelu(self.up(self.second(x))))  # type: ignore[no-any-return]


class _Transformer(nn.Layer):
    def __init__(self) -> None:
        self.tokens, self.places = nn.Embedding(networks.TOKENS, WIDTH), nn.Embedding(networks.CONTEXT, WIDTH)
        self.blocks, self.last = nn.Sequential(_Block(), _Block()), nn.LayerNorm(WIDTH)
        self.out = nn.Linear(WIDTH, networks.TOKENS, bias=False)

    def forward(self, ids: Matrix) -> Matrix:
        scores = self.out(self.last(self.blocks(self.tokens(ids) + self.places.weight)))
        return scores.reshape(-1, networks.TOKENS)  # type: ignore[no-any-return]


def from_layers(bench: Bench, network: Network) -> Contender:
    """The transformer, with the same weights."""
    state = {}
    for name, array in network.weights().items():
        own, _, bias = name.partition("_")
        own = own.replace("qkv", "attention.in_proj_").replace("mix", "attention.out_proj")
        key = f"{'blocks.' * own[0].isdigit()}{own}.{bias or 'weight'}".replace("_.", "_")
        state[key] = array if own in ("tokens", "places") else array.T
    model, loss = _Transformer().to(bench.device), nn.CrossEntropyLoss()
    model.load_state_dict(state)
    optimizer = tercet.optim.Adam(model.parameters(), LR)

    @tercet.jit
    def step(ids: Any, targets: Any) -> Any:
        value, grads = tercet.value_and_grad(lambda model: loss(model(ids), targets.reshape(-1)))(model)
        optimizer.step(grads)
        return value

    run = trainers.stepping(step, network, partial(Matrix, device=bench.device))
    return Contender(run, bench.device.synchronize)


def _contenders(bench: Bench, name: str, dropout: float) -> dict[str, Contender | Missing]:
    network = NETWORKS[name]
    ours = {TERCET: trainers.with_tercet(bench, network, dropout)}
    ours |= {LAYERS: from_layers(bench, network)} if name == "transformer" else {}
    return ours | trainers.peers(bench, [partial(make, bench, network, dropout) for make in _PEERS])


def _compare(bench: Bench, name: str) -> list[Row]:
    # Dropout is off for the check, since each library draws other masks.
    contenders, losses = _contenders(bench, name, 0.0), {}
    for subject, contender in contenders.items():
        if isinstance(contender, Contender):
            losses[subject] = [contender.run().item() for _ in range(3)]  # type: ignore[attr-defined]
            if max(abs(a / b - 1) for a, b in zip(losses[subject], losses[TERCET])) > 1e-3:
                raise Disagreement(f"{subject}'s first losses are {losses[subject]}, and {TERCET}'s {losses[TERCET]}")
    targets = dict.fromkeys(contenders.keys() - {TERCET, LAYERS}, 1 if bench.is_gpu else _TARGETS[name])
    return bench.compare(_contenders(bench, name, 0.5) if name == "mlp" else contenders, targets)
