"""Work with each kind of kernel that `jit` and `scan` make, for the checks of GPU source."""

import tercet
import tercet.numpy as tnp
from tercet import Matrix
from tests.arrays import normal


def fused(device, rows, columns):
    """A product's epilogue, a map with a uniform operand and two results, and a reduction's load."""

    def function(x, w, scale):
        hidden = tnp.maximum(x @ w + w[0], 0)
        gated = (x * scale).astype("bfloat16") + 1
        return hidden, gated, tnp.tanh(gated), ((x - x[0]) ** 2).sum(1)

    arrays = [Matrix(normal(n, shape), device=device) for n, shape in enumerate([(rows, columns), (columns, 5), ()])]
    return [result.numpy() for result in tercet.jit(function)(*arrays)]


def loops(device, length):
    """A body in one kernel, forward and backward, and one that is replayed."""

    def small(rate, xs):
        return tercet.scan(lambda c, x: (c := tnp.tanh(c * rate + x), c.sum()), xs[0], xs, reverse=True)[1]

    xs, wide = (Matrix(normal(size, (length, size)), device=device) for size in (2, 700))
    outputs, pull = tercet.vjp(small, Matrix(0.5, "float32", device), xs)
    replayed = tercet.scan(lambda c, x: (c * x + 1, (c * x).sum()), wide[0], wide)
    return [result.numpy() for result in (outputs, *pull(outputs), *replayed)]
