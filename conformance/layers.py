"""Layers and losses, forward and backward, and a recorded pass against an eager one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..kernels.dtypes import Array, dtype_named
from ..kernels.math.random import name_key, step_key
from ..matrix.matrix import Matrix
from ..transforms.jit.function import jit
from .case import Case
from .chains import chained_product
from .floats import WIDE, computed_in, rounded, widened
from .samples import FLOATS, ordinary
from .sampling import threefry
from .trial import Bound, Trial

#: At the size of the sum of the terms' magnitudes.
_BOUND = Bound(8, 16)
_QUICK = {"float32-linear", "float32-convolution", "float32-max-pooling", "float32-dropout", "float32-replay"}


class _Geometry(NamedTuple):
    #: (N, H, W, C)
    image: tuple[int, int, int, int]
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int] = (1, 1)
    filters: int = 5
    layout: str = "NHWC"

    def places(self) -> Array:
        """(N, down, across, window's element, C): each one's flat index in the image, or -1 in the padding."""
        (top, left), (down, across) = self.padding, self.stride
        index = np.arange(math.prod(self.image)).reshape(self.image)
        index = np.pad(index, ((0, 0), (top, top), (left, left), (0, 0)), constant_values=-1)
        spans = tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation))
        windows = np.lib.stride_tricks.sliding_window_view(index, spans, (1, 2))
        windows = windows[:, ::down, ::across, :, :: self.dilation[0], :: self.dilation[1]]
        return np.asarray(windows.reshape(*windows.shape[:4], -1).swapaxes(3, 4))

    def unfolded(self, x: Array, padding: float = 0) -> Array:
        return np.asarray(np.append(widened(x), padding)[self.places()])

    def folded(self, shares: Array) -> Array:
        """The sum of the shares that each element of the image has in the windows."""
        total = np.zeros(math.prod(self.image) + 1, WIDE)
        np.add.at(total, self.places(), shares)
        return total[:-1].reshape(self.image)

    def turned(self, x: Array) -> Array:
        return x if self.layout == "NHWC" else x.transpose(0, 3, 1, 2)


_CONVOLUTIONS = {
    "convolution": [_Geometry((3, 9, 11, 3), (3, 2), (2, 1), (1, 2), (1, 2))],
    "convolution-shapes": [
        _Geometry((2, 7, 8, 1), (3, 3), (1, 1), (1, 1), filters=17, layout="NCHW"),
        _Geometry((2, 10, 9, 4), (2, 1), (3, 4), (3, 0), (3, 1), layout="NCHW"),
        _Geometry((1, 2, 3, 7), (2, 3), (1, 1), (0, 0), filters=1),
    ],
    # From a depth of 2,048 a product is cut into parts: here the forward one, and then the weight's.
    "convolution-deep": [
        _Geometry((1, 3, 4, 229), (3, 3), (1, 1), (0, 0)),
        _Geometry((5, 21, 21, 2), (1, 2), (1, 1), (0, 0)),
    ],
}
_POOLINGS = {
    "pooling": [_Geometry((3, 9, 11, 5), (3, 2), (2, 2), (1, 0))],
    "pooling-shapes": [
        _Geometry((2, 7, 8, 17), (2, 2), (2, 2), (0, 0), layout="NCHW"),
        _Geometry((2, 9, 6, 1), (2, 4), (3, 1), (1, 2)),
    ],
}


def _whole(trial: Trial, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.asarray(trial.rng.integers(-2, 3, shape).astype(dtype_named(dtype)))


def _placed(trial: Trial, layer: nn.Layer, dtype: str, draw: Callable[..., Array]) -> list[Array]:
    """Give a layer random parameters on the device, and return their values."""
    parameters = layer.to(trial.device, dtype).parameters().values()
    values = [draw(trial, dtype, parameter.shape) for parameter in parameters]
    for parameter, value in zip(parameters, values):
        parameter.copy_from(value)
        parameter.grad = trial.blank(parameter.shape, dtype)
    return values


def _gradient(layer: nn.Layer, name: str) -> Any:
    return layer.parameters()[name].grad


def _exactly(trial: Trial, label: str, result: Matrix, expected: Array, dtype: str) -> None:
    # Adding zero turns -0 into +0.
    got = trial.fetch(label, result, dtype, expected.shape)
    trial.equal(label, got + np.zeros_like(got), rounded(expected + 0, dtype))


def _linear(trial: Trial, dtype: str) -> None:
    layer = nn.Linear(19, 7, device="numpy")
    weight, bias = map(widened, _placed(trial, layer, dtype, _whole))
    x, g = _whole(trial, dtype, (3, 23, 19)), _whole(trial, dtype, (3, 23, 7))
    _exactly(trial, "the output", layer(trial.put(x, 1)), widened(x) @ weight.T + bias, dtype)
    _exactly(trial, "the input's gradient", layer.backward(trial.put(g, 3)), widened(g) @ weight, dtype)
    expected = np.einsum("abo,abi->oi", widened(g), widened(x))
    _exactly(trial, "the weight's gradient", _gradient(layer, "weight"), expected, dtype)
    _exactly(trial, "the bias's gradient", _gradient(layer, "bias"), widened(g).sum((0, 1)), dtype)


def _convolution(trial: Trial, dtype: str, geometry: _Geometry) -> None:
    image, size, stride, padding, dilation, filters, layout = geometry
    layer = nn.Conv2d(image[3], filters, size, stride, padding, dilation, layout=layout, device="numpy")
    real, shape = computed_in(dtype), (*geometry.places().shape[:3], filters)
    for draw in (_whole, ordinary):
        weight, bias = _placed(trial, layer, dtype, draw)
        x, g = draw(trial, dtype, image), draw(trial, dtype, shape)
        y = layer(trial.put(geometry.turned(x), 1))
        back = layer.backward(trial.put(geometry.turned(g), 3))
        patches, rows = geometry.unfolded(x).reshape(math.prod(shape[:3]), -1), widened(g).reshape(-1, filters)
        columns = widened(weight).transpose(2, 3, 1, 0).reshape(-1, filters)

        def as_weight(product: Array) -> Array:
            return product.reshape(*size, image[3], filters).transpose(3, 2, 0, 1)

        def results(patches: Array, rows: Array, columns: Array, bias: Array) -> list[Array]:
            return [
                geometry.turned((patches @ columns + bias).reshape(shape)),
                geometry.turned(geometry.folded((rows @ columns.T).reshape(geometry.places().shape))),
                as_weight(patches.T @ rows),
                rows.sum(0),
            ]

        operands = patches, rows, columns, widened(bias)
        found = {"the output": y, "the input's gradient": back}
        found |= {f"the {name}'s gradient": _gradient(layer, name) for name in ("weight", "bias")}
        for (label, got), expected, scale in zip(found.items(), results(*operands), results(*map(np.abs, operands))):
            if draw is _whole:
                _exactly(trial, f"{label}, image {image}", got, expected, dtype)
            else:
                trial.close(f"{label}, random image {image}", got, expected, dtype, _BOUND, scale=scale, bits=False)
        if draw is ordinary:
            forward = chained_product(patches.astype(real), columns.astype(real)) + bias.astype(real)
            trial.compare_bits("the output", y.numpy(), rounded(geometry.turned(forward.reshape(shape)), dtype))
            chains = rounded(as_weight(chained_product(patches.T.astype(real), rows.astype(real))), dtype)
            trial.compare_bits("the weight's gradient", _gradient(layer, "weight").numpy(), chains)


def _pooling(trial: Trial, dtype: str, geometry: _Geometry, *, is_max: bool) -> None:
    """Small integers tie often. As multiples of the window's size, their means are whole too."""
    layer = (nn.MaxPool2d if is_max else nn.AvgPool2d)(*geometry[1:4], layout=geometry.layout)
    count = math.prod(geometry.size)
    x = rounded(count * widened(_whole(trial, dtype, geometry.image)), dtype)
    patches = geometry.unfolded(x, -np.inf if is_max else 0)
    g = rounded(count * widened(_whole(trial, dtype, patches.max(3).shape)), dtype)
    if is_max:
        y, shares = patches.max(3), (patches.argmax(3)[:, :, :, None] == np.arange(count)[:, None]) * g[:, :, :, None]
    else:
        y, shares = patches.mean(3), widened(g)[:, :, :, None] / count
    bound, turned = Bound(0, 0 if is_max else 8), geometry.turned
    trial.close("the output", layer(trial.put(turned(x), 1)), turned(y), dtype, bound, scale=count)
    back = layer.backward(trial.put(turned(g), 3))
    trial.close("the input's gradient", back, turned(geometry.folded(widened(shares))), dtype, bound, scale=count)


def _each(trial: Trial, dtype: str, check: Callable[..., None], geometries: list[_Geometry]) -> None:
    for geometry in geometries:
        check(trial, dtype, geometry)


def _activations(trial: Trial, dtype: str) -> None:
    """Slopes are taken at the device's own output, which in 16 bits has been rounded."""
    values, gradient = ordinary(trial, dtype, (37, 131)), ordinary(trial, dtype, (37, 131))
    values[0, 0] = 0
    x, g = widened(values), widened(gradient)

    def total(terms: Array) -> Array:
        return np.asarray(terms.sum(1, keepdims=True))

    shares, sizes = np.exp(x) / total(np.exp(x)), total(np.abs(g))
    table: list[tuple[nn.Layer, Array, Callable[[Array], tuple[Array, Any]]]] = [
        (nn.ReLU(), np.maximum(x, 0), lambda y: (g * (x > 0), 0)),
        (nn.LeakyReLU(0.25), np.maximum(x, x / 4), lambda y: (np.where(x > 0, g, g / 4), 0)),
        (nn.Sigmoid(), np.exp(x) / (1 + np.exp(x)), lambda y: (g * (y - y**2), 0)),
        (nn.Tanh(), np.tanh(x), lambda y: (g - g * y**2, np.abs(g))),
        (nn.Softmax(), shares, lambda y: (y * g - y * total(y * g), y * (np.abs(g) + total(np.abs(y * g))))),
        (nn.LogSoftmax(), np.log(shares), lambda y: (g - np.exp(y) * total(g), np.abs(g) + np.exp(y) * sizes)),
    ]
    for layer, expected, chain in table:
        y = layer(trial.put(values, 1))
        trial.close(f"{layer}", y, expected, dtype, _BOUND, scale=0)
        back, scale = chain(widened(y.numpy()))
        trial.close(
            f"the gradient of {layer}", layer.backward(trial.put(gradient, 3)), back, dtype, _BOUND, scale=scale
        )


def _batch_norm(trial: Trial, dtype: str) -> None:
    layer = nn.BatchNorm(5, 2.0**-7, 0.25, layout="NHWC", device="numpy")
    weight, bias = map(widened, _placed(trial, layer, dtype, ordinary))

    def close(label: str, result: Matrix, expected: Array, scale: Any, stored: str = dtype) -> None:
        trial.close(f"{label} in {mode}", result, expected, stored, _BOUND, scale=scale)

    for mode in ("training", "evaluation"):
        values, gradient = ordinary(trial, dtype, (131, 5)), ordinary(trial, dtype, (131, 5))
        x, g, is_training = widened(values), widened(gradient), mode == "training"
        running = widened(layer.running_mean.numpy()), widened(layer.running_var.numpy())
        mean, variance = (x.mean(0), x.var(0)) if is_training else running
        deviation = np.sqrt(variance + 2.0**-7)
        unit, slope = (x - mean) / deviation, weight / deviation
        y = layer.train(is_training)(trial.put(values, 1))
        close("the output", y, unit * weight + bias, np.abs(unit * weight) + np.abs(bias))
        expected = slope * (g - is_training * (g.mean(0) + unit * (g * unit).mean(0)))
        close("the input's gradient", layer.backward(trial.put(gradient, 3)), expected, np.abs(slope) * (np.abs(g) + 1))
        close("the weight's gradient", _gradient(layer, "weight"), (g * unit).sum(0), np.abs(g * unit).sum(0))
        close("the bias's gradient", _gradient(layer, "bias"), g.sum(0), np.abs(g).sum(0))
        close("the running mean", layer.running_mean, mean / 4 if is_training else mean, 0.25, computed_in(dtype))
        close(
            "the running variance",
            layer.running_var,
            0.75 + x.var(0, ddof=1) / 4 if is_training else variance,
            1,
            computed_in(dtype),
        )
        trial.equal("the count of batches", layer.num_batches_tracked, np.int64(1))


def _dropout(trial: Trial, dtype: str) -> None:
    layer = nn.Sequential(drop=nn.Dropout(0.75)).initialize(7)
    index = np.arange(67 * 131, dtype=np.uint32).reshape(67, 131)
    for step in (1, 2):
        low, high = threefry(step_key(7, name_key("drop")), np.array([step], np.uint32), np.zeros(1, np.uint32))
        is_kept = threefry(high.item() << 32 | low.item(), index, np.zeros_like(index))[0] >= 3 << 30
        x, g = ordinary(trial, dtype, index.shape), ordinary(trial, dtype, index.shape)
        _exactly(trial, f"pass {step}", layer(trial.put(x.T, 1).T), widened(x) * is_kept * 4, dtype)
        _exactly(trial, f"the gradient of pass {step}", layer.backward(trial.put(g)), widened(g) * is_kept * 4, dtype)


def _losses(trial: Trial, dtype: str) -> None:
    scores, others = ordinary(trial, dtype, (37, 11)), ordinary(trial, dtype, (37, 11))
    chances, aims = (rounded(trial.rng.uniform(0.05, 0.95, scores.shape), dtype) for _ in range(2))
    labels = trial.rng.integers(0, 11, 37)
    x, p, t, hot = widened(scores), widened(chances), widened(aims), widened(np.eye(11)[labels])
    shares, gap = np.exp(x) / np.exp(x).sum(1, keepdims=True), x - widened(others)
    huber = np.where(np.abs(gap) <= 1.5, gap**2 / 2, 1.5 * np.abs(gap) - 1.125)
    # Each has the terms of the mean, and the slope of their sum.
    table: list[tuple[nn.Loss, Array, Array, Array, Array]] = [
        (nn.NLLLoss(), scores, labels, -(x * hot).sum(1), -hot),
        (nn.CrossEntropyLoss(), scores, labels, -(np.log(shares) * hot).sum(1), shares - hot),
        (nn.MSELoss(), scores, others, gap**2, 2 * gap),
        (nn.HuberLoss(1.5), scores, others, huber, np.clip(gap, -1.5, 1.5)),
        (nn.BCELoss(), chances, aims, -t * np.log(p) - (1 - t) * np.log1p(-p), (1 - t) / (1 - p) - t / p),
    ]
    for loss, prediction, target, terms, slope in table:
        value = loss(trial.put(prediction, 1), trial.put(target))
        trial.close(f"{loss}", value, terms.mean(), computed_in(dtype), _BOUND, scale=np.abs(terms).mean())
        trial.close(f"the gradient of {loss}", loss.backward(), slope / terms.size, dtype, _BOUND, scale=1 / terms.size)


def _replay(trial: Trial, dtype: str, *, is_stateful: bool) -> None:
    """Two equal networks see the same batches. One runs each, and the other replays its second."""
    geometry = _CONVOLUTIONS["convolution"][0]

    def start() -> tuple[Matrix, Callable[[], list[Matrix]]]:
        layers = [nn.Conv2d(3, 5, *geometry[1:5], layout="NHWC", device="numpy"), nn.ReLU()]
        if is_stateful:
            layers += [nn.BatchNorm(5, layout="NHWC", device="numpy"), nn.Dropout()]
        layers += [nn.MaxPool2d(*_POOLINGS["pooling"][0][1:4], layout="NHWC"), nn.Flatten()]
        model = nn.Sequential(*layers).initialize(0).to(trial.device, dtype)
        x = trial.blank(geometry.image, dtype)

        def work() -> list[Matrix]:
            y = model(x)
            gradient = model.backward(y)
            return [y, gradient, *model.state_dict().values(), *(_gradient(model, n) for n in model.parameters())]

        return x, work

    (x, eager), (recorded_x, work) = start(), start()
    replay = jit(work)
    for step in range(4):
        x.copy_from(batch := ordinary(trial, dtype, x.shape))
        recorded_x.copy_from(batch)
        for number, (got, array) in enumerate(zip(replay(), eager(), strict=True)):
            expected = array.numpy()
            trial.require(np.isfinite(widened(expected)).all(), f"result {number} of step {step} is not finite")
            trial.equal(f"result {number} of step {step}", got, expected)


def cases() -> Iterator[Case]:
    checks: dict[str, Callable[..., None]] = {"linear": _linear}
    checks |= {name: partial(_each, check=_convolution, geometries=some) for name, some in _CONVOLUTIONS.items()}
    for kind in ("max", "average"):
        check = partial(_pooling, is_max=kind == "max")
        checks |= {f"{kind}-{name}": partial(_each, check=check, geometries=some) for name, some in _POOLINGS.items()}
    checks |= {"activations": _activations, "batch-norm": _batch_norm, "dropout": _dropout, "losses": _losses}
    checks |= {"replay": partial(_replay, is_stateful=False), "replay-with-state": partial(_replay, is_stateful=True)}
    for dtype in FLOATS:
        for title, run in checks.items():
            name = f"{dtype}-{title}"
            yield Case("layers", name, partial(run, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
