"""Models that are written once, for an array library `np`, and once more with PyTorch's fused operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import cycle, pairwise
from typing import Any, NamedTuple

import numpy

WIDTH, HEADS, CONTEXT, TOKENS, BATCH = 64, 4, 64, 65, 16
Loss = Callable[..., Any]


class Network(NamedTuple):
    weights: Callable[[], dict[str, Any]]
    #: From a seed.
    batch: Callable[[int], tuple[Any, ...]]
    #: Each takes its library and a function for dropout. It gives the loss, as a function of the weights and a batch.
    for_numpy: Callable[[Any, Any], Loss]
    for_torch: Callable[[Any, Any], Loss]
    #: For tables that get row gradients, the array of the batch that indexes each. The loss is given those rows.
    tables: tuple[int, ...] = ()
    #: The steps go round so many batches.
    count: int = 32

    def batches(self, place: Callable[[Any], Any]) -> Iterator[list[Any]]:
        return cycle([list(map(place, self.batch(3 * seed))) for seed in range(self.count)])


def _normal(seed: int, deviation: float, *shape: int) -> Any:
    return numpy.random.default_rng(seed).normal(0, deviation, shape).astype("float32")


def _integers(seed: int, end: int, size: int) -> Any:
    return numpy.random.default_rng(seed).integers(end, size=size)


def _layers(*widths: int, gain: float = 1.0) -> dict[str, Any]:
    weights = {}
    for at, (inputs, outputs) in enumerate(pairwise(widths)):
        weights |= {f"w{at}": _normal(at, gain * inputs**-0.5, inputs, outputs), f"b{at}": _normal(at, 0.1, outputs)}
    return weights


def logistic(np: Any, _: Any) -> Loss:
    def loss(w: Any, x: Any, y: Any) -> Any:
        scores = x @ w["w"] + w["b"]
        return np.mean(np.logaddexp(0, scores) - y * scores)

    return loss


def _torch_logistic(torch: Any, _: Any) -> Loss:
    entropy = torch.nn.functional.binary_cross_entropy_with_logits
    return lambda w, x, y: entropy(torch.addmv(w["b"], x, w["w"]), y)


def _cross_entropy(np: Any, scores: Any, labels: Any) -> Any:
    scores = scores - scores.max(-1, keepdims=True)
    return (np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, labels[..., None], -1)[..., 0]).mean()


def mlp(np: Any, dropout: Any) -> Loss:
    def loss(w: Any, x: Any, y: Any) -> Any:
        hidden = dropout(np.maximum(x @ w["w0"] + w["b0"], 0))
        return _cross_entropy(np, np.maximum(hidden @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"], y)

    return loss


def _torch_mlp(torch: Any, dropout: Any) -> Loss:
    def loss(w: Any, x: Any, y: Any) -> Any:
        hidden = torch.addmm(w["b1"], dropout(torch.addmm(w["b0"], x, w["w0"]).relu_()), w["w1"]).relu_()
        return torch.nn.functional.cross_entropy(torch.addmm(w["b2"], hidden, w["w2"]), y)

    return loss


def siren(np: Any, _: Any) -> Loss:
    def loss(w: Any, x: Any, y: Any) -> Any:
        for at in range(3):
            x = np.sin(30 * (x @ w[f"w{at}"] + w[f"b{at}"]))
        return np.mean((x @ w["w3"] + w["b3"] - y) ** 2)

    return loss


def _torch_siren(torch: Any, _: Any) -> Loss:
    def loss(w: Any, x: Any, y: Any) -> Any:
        for at in range(3):
            x = torch.addmm(w[f"b{at}"], x, w[f"w{at}"], beta=30, alpha=30).sin()
        return torch.nn.functional.mse_loss(torch.addmm(w["b3"], x, w["w3"]), y)

    return loss


def factors(_: Any, __: Any) -> Loss:
    return lambda rows, users, items, y: (((rows["users"] * rows["items"]).sum(-1) - y) ** 2).mean()


def transformer_weights() -> dict[str, Any]:
    shapes: dict[str, tuple[int, ...]] = {"tokens": (TOKENS, WIDTH), "places": (CONTEXT, WIDTH), "out": (WIDTH, TOKENS)}
    for block in range(2):
        own = {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
        own |= {f"{name}_bias": shape[1:] for name, shape in own.items()}  # type: ignore[misc]
        shapes |= {f"{block}.{name}": shape for name, shape in own.items()}
    random = numpy.random.default_rng(0)
    weights = {name: random.normal(0, 0.05, shape).astype("float32") for name, shape in shapes.items()}
    for norm in ("0.first", "0.second", "1.first", "1.second", "last"):
        weights |= {norm: numpy.ones(WIDTH, "float32"), f"{norm}_bias": numpy.zeros(WIDTH, "float32")}
    return weights


def transformer_batch(seed: int = 0) -> tuple[Any, Any]:
    text = numpy.random.default_rng(seed).integers(TOKENS, size=(BATCH, CONTEXT + 1))
    return text[:, :-1].copy(), text[:, 1:].copy()


def transformer(np: Any, _: Any = None) -> Loss:
    """Two blocks with the norm first. Gives the loss."""
    is_seen = numpy.tri(CONTEXT, dtype=bool)

    def loss(w: Any, ids: Any, targets: Any) -> Any:
        def linear(name: str, x: Any) -> Any:
            return x @ w[name] + w[f"{name}_bias"]

        def norm(name: str, x: Any) -> Any:
            centred = x - x.mean(-1, keepdims=True)
            return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * w[name] + w[f"{name}_bias"]

        x = w["tokens"][ids] + w["places"]
        for block in range(2):
            qkv = linear(f"{block}.qkv", norm(f"{block}.first", x)).reshape(len(x), CONTEXT, 3, HEADS, -1)
            q, k, v = qkv.transpose(2, 0, 3, 1, 4)
            scores = np.where(is_seen, q @ k.swapaxes(-1, -2) * (WIDTH // HEADS) ** -0.5, -1e9)
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = shares / shares.sum(-1, keepdims=True) @ v
            x = x + linear(f"{block}.mix", mixed.swapaxes(1, 2).reshape(x.shape))
            h = linear(f"{block}.up", norm(f"{block}.second", x))
            x = x + linear(f"{block}.down", 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h))))
        return _cross_entropy(np, norm("last", x) @ w["out"], targets)

    return loss


def _torch_transformer(torch: Any, _: Any) -> Loss:
    functions = torch.nn.functional

    def loss(w: Any, ids: Any, targets: Any) -> Any:
        def linear(name: str, x: Any) -> Any:
            return torch.addmm(w[f"{name}_bias"], x, w[name])

        def norm(name: str, x: Any) -> Any:
            return functions.layer_norm(x, [WIDTH], w[name], w[f"{name}_bias"])

        x = (functions.embedding(ids, w["tokens"]) + w["places"]).view(-1, WIDTH)
        for block in range(2):
            qkv = linear(f"{block}.qkv", norm(f"{block}.first", x)).view(len(ids), CONTEXT, 3, HEADS, -1)
            mixed = functions.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
            x = x + linear(f"{block}.mix", mixed.transpose(1, 2).reshape(x.shape))
            h = linear(f"{block}.up", norm(f"{block}.second", x))
            # Its exact form is the faster one, and differs from the form with tanh by less than 0.001.
            x = x + linear(f"{block}.down", functions.gelu(h))
        return functions.cross_entropy(norm("last", x) @ w["out"], targets.view(-1))

    return loss


NETWORKS = {
    "logistic": Network(
        lambda: {"w": _normal(0, 0.1, 30), "b": _normal(1, 0.1, 1)},
        lambda _: (_normal(2, 1, 569, 30), _integers(3, 2, 569).astype("float32")),
        logistic,
        _torch_logistic,
        count=1,
    ),
    "mlp": Network(
        lambda: _layers(784, 64, 32, 10), lambda n: (_normal(n, 1, 64, 784), _integers(n, 10, 64)), mlp, _torch_mlp
    ),
    "siren": Network(
        lambda: _layers(2, 64, 64, 64, 1, gain=0.05),
        lambda _: (_normal(5, 0.5, 4096, 2), _normal(6, 0.5, 4096, 1)),
        siren,
        _torch_siren,
        count=1,
    ),
    "transformer": Network(transformer_weights, transformer_batch, transformer, _torch_transformer),
    "factors": Network(
        lambda: {"users": _normal(0, 0.1, 100_000, 32), "items": _normal(1, 0.1, 20_000, 32)},
        lambda n: (_integers(n, 100_000, 1024), _integers(n + 1, 20_000, 1024), _normal(n + 2, 1, 1024)),
        factors,
        factors,
        (0, 1),
        count=256,
    ),
}
