"""ResNet-18 on images of 224 by 224 pixels, from `tercet.nn` under `jit`, beside PyTorch and JAX."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import tercet
from tercet import Matrix, nn

from .. import trainers
from ..harness import TERCET, Bench, Contender, Disagreement, Row, Workload

#: The channels that enter and leave each block, and its stride.
_BLOCKS = [(64, 64, 1), (64, 64, 1), *((n // s, n, s) for n in (128, 256, 512) for s in (2, 1))]


def workloads(bench: Bench) -> dict[str, Workload]:
    return {f"resnet-{batch}": partial(_compare, bench, batch) for batch in (1, 8)}


def _resnet(layers: Any, base: Any, norm: Any) -> Any:
    """Tercet's layers have PyTorch's names and weights, so one text serves for both."""

    def normed(inputs: int, outputs: int, size: int, stride: int) -> Any:
        return layers.Sequential(layers.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm(outputs))

    class Block(base):  # type: ignore[misc]
        def __init__(self, inputs: int, outputs: int, stride: int) -> None:
            super().__init__()
            self.first, self.second = normed(inputs, outputs, 3, stride), normed(outputs, outputs, 3, 1)
            self.shortcut, self.relu = normed(inputs, outputs, 1, stride) if stride > 1 else None, layers.ReLU()

        def forward(self, x: Any) -> Any:
            return self.relu(self.second(self.relu(self.first(x))) + (x if self.shortcut is None else self.shortcut(x)))

    stem = normed(3, 64, 7, 2), layers.ReLU(), layers.MaxPool2d(3, 2, 1)
    head = layers.AdaptiveAvgPool2d(1), layers.Flatten(), layers.Linear(512, 1000)
    return layers.Sequential(*stem, *(Block(*block) for block in _BLOCKS), *head).eval()


def _images(bench: Bench, batch: int) -> Any:
    side = 32 if bench.is_quick else 224
    return np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)


def ours(bench: Bench, batch: int) -> tuple[Contender, dict[str, Any]]:
    model = _resnet(nn, nn.Layer, nn.BatchNorm).initialize(0).to(bench.device)
    run = partial(tercet.jit(model), Matrix(_images(bench, batch), device=bench.device))
    return Contender(run, bench.device.synchronize), {name: x.numpy() for name, x in model.state_dict().items()}


def _torch(bench: Bench, batch: int, weights: dict[str, Any], *, compiles: bool = False) -> Contender:
    """Batch normalisation is folded into the weights beforehand, which changes their bits."""
    torch, device, wait = trainers.torch_on(bench)
    model = _resnet(torch.nn, torch.nn.Module, torch.nn.BatchNorm2d)
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    for pair in list(model.modules()):
        if isinstance(pair, torch.nn.Sequential) and len(pair) == 2:
            pair[0] = torch.nn.utils.fuse_conv_bn_eval(pair[0], pair.pop(1))
    model.to(device, memory_format=torch.channels_last)
    images = torch.tensor(_images(bench, batch), device=device).to(memory_format=torch.channels_last)
    function = trainers.compiled(bench, torch, model, freezing=True) if compiles else model
    return Contender(partial(torch.no_grad()(function), images), wait)


def _jax(bench: Bench, batch: int, weights: dict[str, Any]) -> Contender:
    jax, device = trainers.jax_on(bench)
    lax, relu, folded = jax.lax, jax.nn.relu, {}
    for name in (name.removesuffix(".1.running_var") for name in weights if name.endswith("running_var")):
        scale = weights[f"{name}.1.weight"] / np.sqrt(weights[f"{name}.1.running_var"] + np.float32(1e-5))
        shift = weights[f"{name}.1.bias"] - scale * weights[f"{name}.1.running_mean"]
        folded[name] = weights[f"{name}.0.weight"].transpose(2, 3, 1, 0) * scale, shift
    folded["head"] = weights["13.weight"].T, weights["13.bias"]

    def forward(w: Any, x: Any) -> Any:
        def normed(name: str, x: Any, stride: int) -> Any:
            filters, shift = w[name]
            padding, axes = [(len(filters) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(x, filters, (stride, stride), padding, dimension_numbers=axes) + shift

        margins = (0, 0), (1, 1), (1, 1), (0, 0)
        x = lax.reduce_window(relu(normed("0", x, 2)), -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), margins)
        for at, (_, _, stride) in enumerate(_BLOCKS, 3):
            shortcut = normed(f"{at}.shortcut", x, stride) if stride > 1 else x
            x = relu(normed(f"{at}.second", relu(normed(f"{at}.first", x, stride)), 1) + shortcut)
        return x.mean((1, 2)) @ w["head"][0] + w["head"][1]

    run = partial(jax.jit(forward), *jax.device_put((folded, _images(bench, batch).transpose(0, 2, 3, 1)), device))
    return Contender(lambda: run().block_until_ready())


def _compare(bench: Bench, batch: int) -> list[Row]:
    contender, weights = ours(bench, batch)
    makers = _jax, _torch, partial(_torch, compiles=True)
    peers = trainers.peers(bench, [partial(make, bench, batch, weights) for make in makers])
    expected = np.array(contender.run().tolist())  # type: ignore[attr-defined]
    for name, peer in peers.items():
        if isinstance(peer, Contender):
            error = np.abs(np.array(peer.run().tolist()) - expected).max()  # type: ignore[attr-defined]
            # A GPU's libraries multiply in TF32.
            if not error < (1e-2 if bench.is_gpu else 1e-4) * np.abs(expected).max():
                raise Disagreement(f"{name}'s scores differ from {TERCET}'s by {error}")
    return bench.compare({TERCET: contender, **peers}, dict.fromkeys(peers, 1))
