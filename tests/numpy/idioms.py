"""Lines of NumPy code, each of which must mean the same for Matrix. Together they use every function."""

# ruff: noqa: E501

import numpy as np


def inputs():
    random = np.random.default_rng(0)
    return {
        "a": random.normal(size=(5, 7)).astype("float32"),
        "b": random.normal(size=(5, 7)).astype("float32"),
        "w": random.normal(size=(7, 3)).astype("float32"),
        "t": random.normal(size=(3, 5, 7)).astype("float32"),
        "v": random.normal(size=7).astype("float32"),
        "u": random.uniform(0.1, 0.9, (5, 7)).astype("float32"),
        "odd": np.array([np.nan, -np.inf, 2.5, -0.0, 0.0, np.inf, np.nan, -1.5, 2.5], "float32"),
        "n": random.integers(-9, 10, (5, 7)).astype("int32"),
        "i": np.array([4, 0, -1, 2, 0, 0]),
        "j": np.array([6, 1, 1, -7, 1, 3]),
        "small": np.array([200, 3, 3, 0, 255], "uint8"),
        "mask": random.random((5, 7)) < 0.4,
        "rows": np.array([True, False, True, True, False]),
    }


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


#: The last statement of a line is its result. `on` holds the `device=` of what makes an array.
MATHEMATICS = _lines("""
    np.sin(a), np.cos(a), np.tan(u), np.arcsin(u), np.arccos(u), np.arctan(a), np.arctan2(a, b)
    np.asin(u), np.acos(u), np.atan(a), np.atan2(a, 2), np.asinh(a), np.acosh(u + 1), np.atanh(u)
    np.sinh(a), np.cosh(a), np.tanh(a), np.arcsinh(a), np.arccosh(u + 1), np.arctanh(u), np.hypot(a, b)
    np.exp(a), np.exp2(a), np.expm1(a), np.log(u), np.log2(u), np.log10(u), np.log1p(u), np.logaddexp(a, 0)
    np.floor(odd), np.ceil(odd), np.trunc(odd), np.rint(odd), np.round(odd), np.sign(odd), np.sign(n)
    np.round(a, 2), np.around(a * 100, -1), a.round(1), np.round(n), round(a[0, 0], 2), round(a.max())
    a // b, a % b, 2 // a, a % -0.75, np.floor_divide(n, 4), np.mod(n, -4), np.remainder(a, 2)
    np.isnan(odd), np.isinf(odd), np.isfinite(odd), np.signbit(odd), np.isnan(n), np.isfinite(n)
    np.nan_to_num(odd), np.nan_to_num(odd, nan=1, posinf=2, neginf=3), np.nan_to_num(n)
    np.add(a, b), np.subtract(1, a), np.multiply(a, v), np.divide(a, u), np.true_divide(a, 2), np.negative(a)
    np.power(u, a), np.pow(a, 2), np.square(a), np.sqrt(u), np.reciprocal(u), np.abs(a), np.absolute(n), np.positive(a)
    np.maximum(a, 0), np.minimum(a, b), np.copysign(a, b), np.nextafter(a, b), np.nextafter(odd, 1)
    np.clip(a, -1, 1), np.clip(a, None, 0), a.clip(min=0), a.clip(-u, u), np.clip(small, -5, 300), a.clip()
    np.less(a, b), np.less_equal(a, 0), np.greater(a, v), np.greater_equal(n, 2), np.equal(n, 1), np.not_equal(n, 1)
    np.logical_and(mask, n), np.logical_or(mask, a > 0), np.logical_xor(mask, True), np.logical_not(n)
    np.bitwise_and(n, 6), np.bitwise_or(n, 6), np.bitwise_xor(n, 6), np.invert(n), np.bitwise_invert(mask)
    n << 2, n >> 1, 1 << abs(n), small << 3, np.left_shift(n, 40), np.right_shift(n, 40)
    np.bitwise_left_shift(n, 1), np.bitwise_right_shift(n, 2), np.conj(a), np.conjugate(a), np.real(a), np.imag(a)
    np.where(mask, a, 0), np.where(rows[:, None], a, v), np.where(mask)
    np.isclose(a, a + 1e-6), np.isclose(odd, odd), np.isclose(odd, odd, equal_nan=True), np.allclose(a, b)
    np.array_equal(a, a), np.array_equal(a, b), np.array_equal(a, v), np.array_equal(odd, odd, equal_nan=True)
    np.array_equiv(a[:1], a[0]), np.array_equiv(a, w)
    n * [1, -1, 1, -1, 1, -1, 1], [2] + n, np.add(n, range(7)), n == [[1]]
    np.sin(a, out=b), np.add(a, 1, u), b, u
    np.exp(n, dtype="float32"), np.divide(n, 4, dtype="float32"), np.add(small, small, dtype="int32")
    np.add.reduce(a), np.maximum.reduce(a, axis=1), np.logical_or.reduce(mask, None), np.logaddexp.reduce(a, 1)
    np.multiply.accumulate(a), np.maximum.accumulate(n, 1), np.minimum.accumulate(odd), np.subtract.outer(v, a)
""")
MAKING = _lines("""
    np.zeros(3, "float32", **on), np.ones((2, 3), int, **on), np.full((2,), 7, **on), np.full(2, True, **on)
    np.zeros((2, 0), **on), np.ones((), **on), np.full((2, 2), [1.5, 2], **on), np.empty((4, 2), **on).shape
    np.zeros_like(a), np.ones_like(n), np.full_like(a, 2.5), np.full_like(n, 3, "float32", shape=2), np.empty_like(t).shape
    np.arange(5, **on), np.arange(2, 20, 3, **on), np.arange(5, -3, -2, **on), np.arange(3, 3, **on)
    np.arange(0.1, 9, 0.3, **on), np.arange(0.1, 9, 0.3, dtype="float32", **on), np.arange(7, dtype="uint8", **on)
    np.arange(1, 30, 0.7, dtype="float16", **on), np.arange(3, dtype="float32", **on), np.arange(1.5, 2, **on)
    np.linspace(0, 1, 11, **on), np.linspace(-3, 2, 7, False, dtype="float32", **on), np.linspace(0, 9, 4, dtype=int, **on)
    np.linspace(v[0], v[1], 5), np.linspace(v, 2, 3)
    np.eye(3, **on), np.eye(2, 4, 1, "int32", **on), np.eye(4, k=-2, dtype=bool, **on)
    np.array([[1, 2], [3, 4]], **on), np.asarray([0.5], "float32", **on), np.array(3, **on), np.array([], **on)
    np.meshgrid(v, i), np.meshgrid(v, i, small, indexing="ij"), np.meshgrid(v, i, sparse=True), np.meshgrid(v)
    np.tril(a), np.triu(a, 1), np.tril(t, -2), np.triu(n, -1), np.triu(mask), np.tril(v), np.tril(odd[None] + odd[:, None])
    np.diag(v), np.diag(v, 2), np.diag(i, -1), np.diag(a), np.diag(a, -3), np.diag(v[:0], 1)
    np.copy(a), np.astype(a, "int32"), a.astype("float16", copy=False)
""")
#: NumPy has no `device=` for these, or hands a Matrix to nobody.
MAKING_IN_TERCET_ONLY = _lines("""
    np.identity(3, "float32", **on), np.tri(3, 4, -1, **on), np.ascontiguousarray(a.T), np.from_dlpack(a)
    np.array([a[0], v]), np.array([[v[0], v[1]], [v[2], 1]], "float32"), np.asarray((v, [1] * 7)), np.array(v, ndmin=3)
    np.full((2, 7), v), np.sqrt(2), np.sin(np.float32(1)), np.maximum(1, 2.5), np.round(2.567, 1), np.isclose(1, 1 + 1e-9)
    np.pi, np.e, np.inf, np.nan, v[np.newaxis], np.broadcast_shapes((2, 1), 3), np.result_type(a, n), np.result_type(a, 1.0)
    np.can_cast(np.int8, np.float32), np.can_cast(np.int64, np.int32), np.isdtype(a.dtype, ("bool", "real floating"))
    np.finfo(a.dtype).eps, np.iinfo(np.uint8).max, np.dtype(np.float16), np.float64(1), np.bool(1), np.bool_(0)
""")
SHAPES = _lines("""
    np.stack([a, b]), np.stack((a, b, u), -1), np.stack([v[0], v[1]]), np.stack(t, 1), np.stack([n, mask])
    np.concatenate([a, b]), np.concatenate((a, b), axis=-1), np.concat([a, v], axis=None), np.concatenate([i, [1, 2]])
    np.hstack([a, b]), np.hstack([v, v[0]]), np.vstack([a, v]), np.column_stack([v, v, w])
    np.split(v, [2, 5]), np.split(t, 3), np.split(a, [4, 2, 9], 1), np.array_split(a, 3, axis=1), np.unstack(a, axis=1)
    np.squeeze(a[None, :, None]), a[:1, :1].squeeze(1), a[:1, :1].squeeze(), np.expand_dims(a, -1), np.expand_dims(a, (0, 2))
    np.ravel(t), a.T.ravel(), a.ravel("F"), a.T.flatten(), np.reshape(t, (-1, 7)), np.reshape(a, (7, 5), order="F")
    np.swapaxes(t, 0, -1), t.swapaxes(1, 1), np.moveaxis(t, 0, -1), np.moveaxis(t, [0, 1], [2, 0]), t.mT
    np.transpose(t), np.transpose(t, (1, 0, 2)), np.permute_dims(t, (2, 0, 1)), np.matrix_transpose(t)
    np.flip(t), np.flip(a, 1), np.flip(t, (0, -1)), np.roll(a, 3), np.roll(a, -2, 1), np.roll(t, (1, 9), (0, 2))
    np.roll(a, (1, 2), 1), np.roll(a, 1, (0, 1)), np.roll(v[:0], 1), np.roll(v, 0)
    np.tile(v, 2), np.tile(a, (2, 1, 3)), np.tile(t, 2), np.tile(a, 1), np.tile(v[0], 3), np.tile(a, 0)
    np.repeat(a, 2), a.repeat(3, axis=0), np.repeat(v, [1, 0, 2, 0, 0, 3, 1]), np.repeat(a, small % 4, 0), v.repeat([2])
    np.pad(a, 1), np.pad(a, ((0, 2), (3, 1)), constant_values=((1, 2), (3, 4))), np.pad(n, (1, 2), constant_values=-1)
    [np.pad(a, ((2, 13), (9, 0)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")], np.pad(v[:1], 2, "reflect")
    np.broadcast_to(v, (2, 7)), np.broadcast_arrays(v, t), np.atleast_1d(v[0]), np.atleast_2d(v, a)
    np.diagonal(t), t.diagonal(1, 2, 1), np.diagonal(a, -9), a.itemsize
""")
REDUCTIONS = _lines("""
    np.sum(a), np.sum(t, (0, 2), keepdims=True), np.mean(a, 0), np.min(a, 1), np.max(a), np.amax(a, 0), np.amin(a)
    np.argmax(a), np.argmin(a, 1), np.count_nonzero(n, 0), np.count_nonzero(odd[None], 1)
    np.prod(u, 1), a.prod(), np.prod(n[:2], 0), np.prod(a[:0], 0), np.prod(small, dtype="uint8")
    np.var(a), a.var(0), np.std(t, (0, 1), ddof=1), a.std(axis=1, keepdims=True), np.var(a + 1000, correction=1)
    np.var(n, dtype="float32"), np.std(a.astype("float16"))
    np.any(mask), mask.all(), np.any(n > 8, 0), np.all(n, 1), odd.any(), a[:0].any(), a[:0].all(0), np.all(u, keepdims=True)
    np.cumsum(a), a.cumsum(0), np.cumsum(t, -1), np.cumsum(mask, 1), np.cumsum(n, 0, "int8"), np.cumsum(a[:0], 1)
    np.cumprod(u, 1), n[0].cumprod(), np.cumulative_sum(a, axis=1, include_initial=True), np.cumulative_prod(v)
    np.diff(a), np.diff(t, 2, 1), np.diff(mask), np.diff(i, prepend=0), np.diff(a, axis=0, append=b[:2]), np.diff(v, 9)
    np.trace(a), t.trace(1, 1, 2), np.trace(n, -1)
    np.sort(a), np.sort(t, 0), np.sort(n, None), np.sort(odd, stable=True), np.sort(small), np.sort(mask)
    np.argsort(a), n.argsort(0, "stable"), np.argsort(odd, stable=True), np.argsort(a, None)
    a[1:].sort(0); a
    np.searchsorted(np.sort(v), a), np.searchsorted(np.sort(odd), odd, "right"), np.searchsorted(v, v[2], sorter=v.argsort())
    np.unique(n), np.unique(n, True, True, True), np.unique(abs(odd), return_counts=True), np.unique(v[:0], return_counts=True)
    np.unique_all(i), np.unique_counts(abs(odd)), np.unique_inverse(n), np.sort(np.unique_values(n))
    np.bincount(abs(j)), np.bincount(small, minlength=300), np.bincount(abs(i), v[:6])
    np.linalg.norm(t), np.linalg.norm(a, axis=1, keepdims=True), [np.linalg.norm(v, p) for p in (0, 1, 3, np.inf, -np.inf)]
    [np.linalg.norm(a, p) for p in ("fro", 1, -1, np.inf, -np.inf)], np.linalg.norm(t, 1, (2, 0))
    np.linalg.vector_norm(t, axis=(0, 1), ord=1), np.linalg.matrix_norm(t, keepdims=True)
""")
PRODUCTS = _lines("""
    np.dot(a, w), a.dot(v), np.dot(v, v), np.dot(t, t.mT), np.dot(v, t.mT), np.dot(a, v[0]), np.matmul(t, w)
    np.outer(v, a), np.vecdot(t, v), np.vecdot(a, b, axis=0)
    np.tensordot(t, a), np.tensordot(a, w, 1), np.tensordot(v, w, 0), np.tensordot(t, a, ([2, 1], [1, 0])), np.tensordot(t, w, (0, 1))
    np.einsum("ij,jk->ik", a, w), np.einsum("ij,jk", a, w), np.einsum("ji", a), np.einsum("ij->", a), np.einsum("i,i", v, v)
    np.einsum("bqd,bkd->bqk", t, t), np.einsum("...d,dk->k...", t, w), np.einsum("...i,...i->...", t, a[:1])
    np.einsum("ii", a[:, :5]), np.einsum("bii->ib", t[..., :5]), np.einsum("i,j->ij", v, v), np.einsum("ij,ij->ij", a, b)
    np.einsum("ij,jk,kab,b->ia", a, w, t, v, optimize=True), np.einsum(a, [0, 1], w, [1, 2], [2, 0]), np.einsum(t, [..., 3])
    np.einsum("ij,kj", n, n), np.einsum("i->", small), np.einsum("ij,kj", mask, mask), np.einsum(",i", v[0], v)
""")
INDEXING = _lines("""
    a[i], a[:, j], a[i, j], a[i[:, None], j], a[[1, 2], 3], a[(0, 1), (2, 3)], a[range(2)], a[[]], a[i[0]]
    t[:, i, j], t[[0, 2], :, [1, 3]], t[..., j], t[1, :, j], t[None, 0, i, ::-2], t[[[0], [1]], ..., None, [1, 2]]
    a[mask], a[rows], a[rows, 1:], t[:, mask], t[0, rows, [1, 2, 3]], a[a > 9], a[True], v[0][v[0] < 9], a[[True] * 5]
    a[mask] = 0; a
    a[mask] = b[mask]; a
    a[mask] *= 2; a[rows] = v; a
    a[i] = 1; a[i, j] = v[:6]; a
    t[:, i, j] = a[:3, :6]; t[[0, 0], :, [1, 1]] = [[1] * 5, [2] * 5]; t
    a[:, j] += 1; n[n < 0] = 2.7; a, n
    v[[1, 2, 3]] = v[:3]; a[::-1][i] = v; a.T[j, 1] = 5; a, v
    a.fill(2); a
    v[:3] = [a[0, 0], 2, a[1, 1]]; v, a[[i[0], i[3]]], w * [a[0, 0], a[0, 1], a[0, 2]]
    np.einsum("ii->i", a[:, :5])[:] += 1; a
    np.shape(a), np.ndim(a), np.size(a), np.size(a, 1), a[1, 2] in a, 99 in a, a.reshape(i[0] + 3, -1).sum(i[1])
    np.linspace(small[0], small[1], 3), np.less(v, 0.5, dtype=bool), np.zeros_like(a, order="C"), np.copy(a, "C")
    np.prod(n + 99, out=np.zeros_like(v, "float64", shape=())), np.cumsum(small, out=np.zeros_like(v[:5]))
    np.einsum("i,j->", (u[0] * 7e4).astype("float16"), (u[1] / 1e4).astype("float16"), dtype="float16") < 1e4
    np.errstate, np.issubdtype(a.dtype, np.floating), np.issubdtype(np.intp, np.integer)
    np.take(a, j), np.take(a, i, 0), a.take([[0, 1]], 1), np.take(v, 2), np.take(v, [True, False])
    np.take(a, j * 3, 1, mode="wrap"), np.take(a, j * 3, 1, mode="clip")
    np.take_along_axis(a, a.argsort(1)[:, :3], 1), np.take_along_axis(t, t.argmax(0, keepdims=True), 0), np.take_along_axis(a, j, None)
    np.put_along_axis(a, a.argmax(1)[:, None], 9, 1); a
    np.nonzero(mask), n.nonzero(), np.nonzero(odd), np.nonzero(t > 9)
    np.add.at(a, i, v); np.add.at(b, (i, j), 1); np.add.at(t, (slice(None), i), v); a, b, t
    np.subtract.at(n, rows, 2); np.multiply.at(v, j, v[:6]); np.maximum.at(a, i, v); np.minimum.at(b, 0, v); n, v, a, b
""")
SHARED = [*MATHEMATICS, *MAKING, *SHAPES, *REDUCTIONS, *PRODUCTS, *INDEXING]


def run(line, library, arrays, **on):
    *statements, last = line.split("; ")
    names = {"np": library, "on": on, **arrays}
    exec("; ".join(statements), names)
    return eval(last, names)
