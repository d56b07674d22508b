"""Models that are written once, for an array library `np`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

WIDTH, HEADS, CONTEXT, TOKENS, BATCH = 64, 4, 64, 65, 16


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


def transformer_batch() -> tuple[Any, Any]:
    text = numpy.random.default_rng(1).integers(TOKENS, size=(BATCH, CONTEXT + 1))
    return text[:, :-1].copy(), text[:, 1:].copy()


def transformer(np: Any) -> Callable[..., Any]:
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
        scores = norm("last", x) @ w["out"]
        scores = scores - scores.max(-1, keepdims=True)
        return (np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, targets[..., None], -1)[..., 0]).mean()

    return loss
