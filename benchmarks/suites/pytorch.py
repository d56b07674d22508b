"""The drop-in AdamW against PyTorch's fused one: the step alone, and whole training steps."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import tercet

from ..adams import LR, peer
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload
from ..models import MANY, MLP, Shapes, values

TORCH = "torch fused"
_CHECKED_STEPS = 3

#: Given torch, makes a model, its input and the labels.
Job: TypeAlias = Callable[[Any], tuple[Any, Any, Any]]


def workloads(bench: Bench) -> dict[str, Workload]:
    if bench.backend not in ("cpu", "cuda"):
        return {}
    measures = {
        "drop-in-small": partial(_steps, MLP, 2),
        "drop-in-many": partial(_steps, MANY, 3),
        "torch-mlp": partial(_training, partial(_mlp, (784, 64, 32, 10))),
        "torch-wide-mlp": partial(_training, partial(_mlp, (784, 1536, 1536, 10))),
        "torch-cnn": partial(_training, _cnn),
        "torch-transformer": partial(_training, _transformer),
    }
    return {name: partial(_with_torch, bench, measure) for name, measure in measures.items()}


class _Setup:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.torch = torch = peer("torch")
        is_cuda = bench.backend == "cuda"
        if is_cuda and not torch.cuda.is_available():
            raise Missing(f"torch {torch.__version__} finds no GPU")
        torch.set_num_threads(tercet.get_num_threads())
        torch.manual_seed(0)
        self.device = torch.device(f"cuda:{bench.index}" if is_cuda else "cpu")
        self.wait = partial(torch.cuda.synchronize, self.device) if is_cuda else lambda: None
        self.optimizers = {
            TERCET: partial(peer("tercet.optim.pytorch").AdamW, lr=LR),
            TORCH: partial(torch.optim.AdamW, lr=LR, fused=True),
        }


def _with_torch(bench: Bench, measure: Callable[[_Setup], list[Row]]) -> list[Row]:
    try:
        setup = _Setup(bench)
    except Missing as reason:
        return [Row(TORCH, note=f"missing: {reason}")]
    return measure(setup)


def _steps(shapes: Shapes, target: float, setup: _Setup) -> list[Row]:
    """Each step has new gradient tensors at new addresses, as after `zero_grad` and a backward pass."""
    torch = setup.torch
    start, gradients = ([torch.tensor(x, device=setup.device) for x in values(shapes, seed)] for seed in (0, 1))

    def renew(weights: Sequence[Any], earlier: deque[list[Any]]) -> None:
        # While earlier gradients live, the allocator cannot hand out their addresses again.
        earlier.append([weight.grad for weight in weights])
        for weight, gradient in zip(weights, gradients):
            weight.grad = gradient.clone()

    contenders, results = {}, []
    for name, make in setup.optimizers.items():
        weights = [torch.nn.Parameter(weight.clone()) for weight in start]
        optimizer, prepare = make(weights), partial(renew, weights, deque(maxlen=2))
        for _ in range(_CHECKED_STEPS):
            prepare()
            optimizer.step()
        results.append(torch.nn.utils.parameters_to_vector(weights).detach())
        contenders[name] = Contender(optimizer.step, setup.wait, prepare)
    if not (error := float((results[0] - results[1]).abs().max()) / LR) < 1e-3:
        raise Disagreement(f"{TERCET} is off {TORCH} by {error:.2g} of a step after {_CHECKED_STEPS} steps")
    return setup.bench.compare(contenders, {TORCH: target})


def _training(job: Job, setup: _Setup) -> list[Row]:
    """`zero_grad`, forward, backward and `step`: on a CPU, Tercet's threads take turns with PyTorch's."""
    torch = setup.torch
    original, inputs, labels = (item.to(setup.device) for item in job(torch))

    def train(model: Any, optimizer: Any) -> Any:
        optimizer.zero_grad()
        # Smoothing keeps the gradients from fading into subnormals once the one batch is learnt.
        loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss

    contenders, losses = {}, []
    for name, make in setup.optimizers.items():
        model = copy.deepcopy(original)
        run = partial(train, model, make(model.parameters()))
        losses.append([run().item() for _ in range(_CHECKED_STEPS + 1)][-1])
        contenders[name] = Contender(run, setup.wait)
    if not abs(losses[0] - losses[1]) < 2e-3 * losses[1]:
        raise Disagreement(f"after {_CHECKED_STEPS} steps {TERCET}'s loss is {losses[0]} and {TORCH}'s {losses[1]}")
    rows = setup.bench.compare(contenders, {TORCH: 1})
    weights = list(original.parameters())
    rows[0].note = f"{len(weights)} tensors, {sum(weight.numel() for weight in weights):,} values"
    return rows


def _mlp(widths: Sequence[int], torch: Any) -> tuple[Any, Any, Any]:
    nn = torch.nn
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), torch.randn(64, widths[0]), torch.randint(widths[-1], (64,))


def _cnn(torch: Any) -> tuple[Any, Any, Any]:
    nn = torch.nn
    blocks = [layer for pair in ((1, 16), (16, 32)) for layer in (nn.Conv2d(*pair, 3), nn.ReLU(), nn.MaxPool2d(2))]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, torch.randn(32, 1, 28, 28), torch.randint(10, (32,))


def _transformer(torch: Any) -> tuple[Any, Any, Any]:
    nn, words, width = torch.nn, 1000, 128
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words))
    return model, torch.randint(words, (4, 32)), torch.randint(words, (4 * 32,))
