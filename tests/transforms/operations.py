"""A line for each differentiable operation, and one in PyTorch's words where those differ."""

# ruff: noqa: E501

import numpy as np

import tercet


def inputs():
    """Away from every kink and pole. `u` lies between 0 and 1."""
    random = np.random.default_rng(0)
    shapes = {"a": (3, 4), "b": (3, 4), "w": (4, 2), "t": (2, 3, 4), "v": (4,), "s": ()}
    return {name: random.normal(size=shape) for name, shape in shapes.items()} | {"u": random.uniform(0.1, 0.9, (3, 4))}


CONSTANTS = {
    "i": np.array([2, 0, -1, 0, 0]),
    "j": np.array([1, 3, 1, 3, 0]),
    "mask": np.arange(12).reshape(3, 4) % 3 == 1,
}


def _body(xp, x, y, k):
    z = xp.tanh(x * y) + k * xp.exp(-x * x) / (1 + abs(y)) ** 1.5
    return xp.where(z > 0, xp.sin(z) * y, z**2), xp.maximum(x, y)


KERNELS = {
    "pair": tercet.kernel(lambda x, y, k: _body(np, x, y, k)),
    "identity": tercet.kernel(lambda x, y: (x, x.astype("float64") * 2, x > y)),
    "many": tercet.kernel(lambda *xs: np.sin(sum(n * x for n, x in enumerate(xs)))),
    **{
        name: tercet.kernel(lambda x, k, y: _body(np, x, y, k)[0], reduce=name)
        for name in ("sum", "mean", "min", "max")
    },
}

#: Statements and then the results. After `=>` comes the same for PyTorch, whose `np` is the module `torch`.
TEXT = """
    a + v, a - s, 2 - a, a * b, a / u, 1 / u, -a, +a, abs(a), u ** b, a ** 2, u ** 0.5, a ** -1, a ** 3, a ** 1, 2 ** a
    a % u, a // u + a, np.remainder(a, 0.7), np.floor_divide(a, 2) * a => a % u, (a // u).detach() + a, a % 0.7, (a // 2).detach() * a
    np.add(a, b), np.subtract(a, b), np.multiply(a, b), np.divide(a, u), np.negative(a), np.positive(a), np.absolute(a), np.pow(u, a)
    np.sqrt(u), np.square(a), np.reciprocal(u), np.exp(a), np.exp2(a), np.expm1(a), np.log(u), np.log2(u), np.log10(u), np.log1p(u)
    np.sin(a), np.cos(a), np.tan(u), np.arcsin(u), np.arccos(u), np.arctan(a), np.arctan2(a, b), np.hypot(a, b)
    np.sinh(a), np.cosh(a), np.tanh(a), np.arcsinh(a), np.arccosh(1 + u), np.arctanh(u), np.logaddexp(a, b)
    np.sigmoid(a), np.erf(a), np.lgamma(u), np.lgamma(3 * a), np.lgamma(50 * u)
    np.floor(a) * b, np.ceil(a) * b, np.trunc(a) * b, np.sign(a) * b, np.round(a) * b, np.copysign(a, b), np.nextafter(a, b)
    np.rint(a) * b, np.round(a, 1) * b, np.nan_to_num(a), np.real(a), np.imag(a) + a => a.round() * b, a.round(decimals=1) * b, a, a, a
    np.maximum(a, b), np.minimum(a, v), np.clip(a, -0.5, 0.5), np.clip(a, -u, u), np.where(mask, a, v), np.where(a > 0, a, 0.0)
    a.sum(), t.sum((0, 2)), a.mean(0), np.mean(t), np.sum(t, 1), np.prod(a), np.prod(t, 1), np.trace(a), np.trace(w.T @ w)
    a.max(), t.min(1), np.max(t, (0, 2), keepdims=True), np.min(a) => a.max(), t.amin(1), t.amax((0, 2), True), a.min()
    np.var(t, 1), np.std(a), a.std(0, ddof=1), np.prod(t, (2, 0)) => t.var(1, correction=0), a.std(correction=0), a.std(0), t.prod(2).prod(0)
    np.logsumexp(t, 1), np.softmax(t, -1), np.softmax(a, 0), np.cumsum(t, 1), np.cumprod(t, 2), np.cumprod(t.ravel(), 0), np.diff(a, 2)
    np.cumulative_sum(v, include_initial=True)[1:], np.cumulative_prod(v), np.maximum.accumulate(t, 2), np.minimum.accumulate(v) => v.cumsum(0), v.cumprod(0), t.cummax(2)[0], v.cummin(0)[0]
    np.linalg.norm(a), np.linalg.norm(v, 1), np.linalg.norm(v, np.inf), np.linalg.norm(v, 3), np.linalg.norm(a, 1), np.linalg.vector_norm(t, axis=1), np.linalg.matrix_norm(t)
    a @ w, t @ w, v @ w, a @ v, t @ v, v @ v, t @ t.mT, a @ t.mT, v @ t.mT, t[:, None] @ t.mT, a @ b.T, np.matmul(a.T, b)
    np.dot(v, v), np.outer(v, v), np.tensordot(t, a), np.einsum("bij,ij,jk->kb", t, a, w), np.einsum("ii->i", a[:, 1:])
    np.dot(a, t.mT), np.vecdot(t, a), np.add.outer(v, s), np.add.reduce(a) => np.einsum("ij,bkj->ibk", a, t), (t * a).sum(-1), v + s, a.sum(0)
    a.T, t.reshape(4, 6), t.mT.reshape(-1), a[1:, ::2], t[1, None, :, 2], a[1, 2], np.broadcast_to(v, (3, 4)), np.diagonal(a, 1), np.diag(v), np.diag(a)
    np.ravel(a.T), np.squeeze(a[:1]), np.swapaxes(t, 0, 2), np.moveaxis(t, 0, -1), np.flip(t, (0, 2)), np.tril(a), np.triu(t, 1), np.atleast_1d(s), np.atleast_2d(v)
    np.transpose(t, (1, 2, 0)), np.expand_dims(a, 1), np.matrix_transpose(t), np.reshape(a, (2, 6)), a[::-1, ::-2], t[::-1].T.reshape(-1) => t.permute(1, 2, 0), a[:, None], t.mT, a.reshape(2, 6), a.flip(0, 1)[:, ::2], t.flip(0).permute(2, 1, 0).reshape(-1)
    np.concatenate([a, b, a], 1), np.stack([a, b], -1), np.hstack([v, v]), np.vstack([a, v]), np.column_stack([v, w]), np.roll(a, 1, 1), np.tile(a, (2, 1))
    *np.split(a, 2, 1), *np.array_split(v, 3), *np.unstack(a), np.repeat(a, 2, 0), np.repeat(v, [1, 0, 2, 3]) => *a.chunk(2, 1), *v.tensor_split(3), *a, a.repeat_interleave(2, 0), v[[0, 2, 2, 3, 3, 3]]
    np.pad(v, (1, 2)), np.pad(v, 2, "reflect"), np.pad(v, 1, constant_values=s) => np.nn.functional.pad(v, (1, 2)), v[[2, 1, 0, 1, 2, 3, 2, 1]], np.hstack([s, v, s])
    *np.meshgrid(v, a[0], indexing="ij"), *np.broadcast_arrays(a, v) => *np.meshgrid(v, a[0], indexing="ij"), a, v.expand(3, 4)
    np.asarray([s, v[0], 1.0]), np.array(a), np.copy(a), np.ascontiguousarray(a.T), np.astype(a, "float64"), a.to("numpy").to(a.device) => np.hstack([s, v[0], np.ones(1)]), a, a, a.T, a, a
    np.full((2,), s), np.full_like(a, v), np.linspace(s, v[0], 3), np.from_dlpack(a) => s.expand(2), v.expand(3, 4), np.stack([s, (s + v[0]) / 2, v[0]]), a
    a[i], a[i, j], t[:, i], t[:, i, j], a[mask], a.T[j], a[None][[0, 0]], np.broadcast_to(v, (3, 4))[i]
    np.take(a, j, 1), np.take_along_axis(a, np.argsort(b), 1), np.sort(t, 1), np.unique(v), np.bincount(j, a.ravel()[:5]) => a[:, j], a.gather(1, b.argsort()), t.sort(1)[0], v.sort()[0], np.zeros(4, dtype=a.dtype).index_add(0, j, a.ravel()[:5])
    np.unique_values(v), np.unique_all(v)[0], np.unique_counts(v)[0], np.unique_inverse(v)[0] => (v.sort()[0],) * 4
    y = a * 1; y += v; y -= s; y *= b; y /= u; y
    y = a * b; z = y * y; y[1] = v; y[:, ::2] *= s; y.T[1] = 3; y, z => y = a * b; z = y * y; y = y.clone(); y[1] = v; y = y * np.stack([s, s ** 0] * 2); y.T[1] = 3; y, z
    y = np.zeros_like(a); y[0] = v; y[1] = np.sin(y[0]); y[2] = y[1] * y[0]; y => np.stack([v, v.sin(), v.sin() * v])
    y = np.exp(a); y[1:] += y[:-1]; y => y = a.exp(); np.cat([y[:1], y[1:] + y[:-1]])
    y = a * 1; y[mask] = s; y[[0, 2], [1, 1]] = v[:2]; y[a > 0] *= 2; y
    y = a * 1; y[i] = np.outer(a.ravel()[:5], v); y => np.stack([a[1, 0] * v, a[1], a[0, 2] * v])
    y = a * 1; np.put_along_axis(y, j[:3, None], b[:, :1], 1); y => a.scatter(1, j[:3, None], b[:, :1])
    y = a * 1; np.add.at(y, i, v); np.subtract.at(y, (i, j), s); y => a.index_add(0, i % 3, v.expand(5, 4)).index_put((i, j), -s, True)
    y, z = a * 1, a * 1; np.maximum.at(y, i % 2, t.reshape(6, 4)[:5]); np.minimum.at(z, i % 2, t.reshape(6, 4)[:5]); y, z => [a.scatter_reduce(0, (i % 2)[:, None].expand(5, 4), t.reshape(6, 4)[:5], way) for way in ("amax", "amin")]
    y = a * 1; np.multiply.at(y, i, t.reshape(6, 4)[:5]); y => r = t.reshape(6, 4); np.stack([a[0] * r[1] * r[3] * r[4], a[1], a[2] * r[0] * r[2]])
    y = np.empty_like(a); np.sin(a, out=y); np.matmul(y, w @ w.T, out=y); z = np.sum(y, 0, out=v * 1); y.sort(); y, z => y = a.sin() @ (w @ w.T); y.sort()[0], y.sum(0)
    y = np.zeros_like(a); y.copy_from(b); (a * a)[0].copy_to(y[1]); y => np.stack([b[0], a[0] * a[0], b[2]])
    *kernels["pair"](a, v, 0.5), kernels["pair"](s, a, 2)[0] => *body(np, a, v, 0.5), body(np, s, a, 2)[0]
    *kernels["identity"](a, b)[:2], kernels["many"](*t.reshape(12, 2)) => a, 2 * a, np.sin(sum(n * x for n, x in enumerate(t.reshape(12, 2))))
    [kernels[way](a, 0.5, v, axis=0) for way in ("sum", "mean", "min", "max")] => [way(body(np, a, v, 0.5)[0], 0) for way in (np.sum, np.mean, np.amin, np.amax)]
"""
LINES = [line.strip() for line in TEXT.strip().splitlines()]


def run(line, library, arrays):
    """The list of results."""
    *statements, last = line.split("; ")
    names = {"np": library, "kernels": KERNELS, "body": _body, **arrays}
    exec("; ".join(statements), names)
    results = eval(f"({last})", names)
    return list(results) if isinstance(results, list | tuple) else [results]
