"""Random programs with views, overlapping writes, mixed dtypes, reductions, products, loops and gradients.

A program is a seed. Each line is chosen from the shapes and dtypes of the arrays so far, never from their values, so
the same seed gives the same lines wherever and however it is run.
"""

import random

import numpy as np

import tercet
import tercet.numpy as tnp
from tercet import Matrix
from tercet.devices.runtime.listening import GradientError

DTYPES = ["float32"] * 4 + ["bfloat16", "float16", "int32", "int8", "uint8", "bool", "int64", "float64"]
_UNARY = [tnp.negative, tnp.abs, tnp.tanh, tnp.exp, tnp.sqrt, tnp.sin, tnp.floor, tnp.sigmoid, tnp.square]
_BINARY = [tnp.add, tnp.add, tnp.subtract, tnp.multiply, tnp.multiply, tnp.divide, tnp.maximum, tnp.less, tnp.minimum]
_REDUCTIONS = ["sum", "sum", "mean", "max", "argmin", "prod", "var", "any"]


def is_float(x):
    return x.dtype.kind not in "iub"


class Program:
    def __init__(self, seed, lines, sizes, dtypes, loop=tercet.scan):
        self.choose, self.lines, self.sizes, self.dtypes, self.loop = random.Random(seed), lines, sizes, dtypes, loop
        self.depth = 0

    def view(self, x):
        choose = self.choose
        kind = choose.randrange(8)
        if kind == 0 or not x.size:
            return x.T
        if kind == 1 and x.ndim:
            return x[choose.randrange(len(x))]
        if kind == 2 and x.ndim:
            axis = choose.randrange(x.ndim)
            part = choose.choice(
                [slice(1, None), slice(-1), slice(None, None, -1), slice(0, None, 2), slice(1, None, 2)]
            )
            return x[(slice(None),) * axis + (part,)]
        if kind == 3:
            return x.reshape(-1)
        if kind == 4 and x.ndim < 3:
            return x[..., None] if choose.random() < 0.5 else x[None]
        return x

    def pick(self, pool, wanted=lambda x: True):
        for _ in range(12):
            x = self.view(pool[-1 - min(int(self.choose.expovariate(0.4)), len(pool) - 1)])
            if wanted(x):
                return x
        return None

    def beside(self, pool, x, may_grow=True):
        def fits(y):
            try:
                shape = np.broadcast_shapes(x.shape, y.shape)
            except ValueError:
                return False
            return shape == x.shape or (may_grow and len(shape) < 4 and np.prod(shape) < 30_000)

        y = self.pick(pool, fits) if self.choose.random() < 0.8 else None
        return self.choose.choice([2, 0.5, -1.25, 0.0, np.float32(3)]) if y is None else y

    def line(self, pool):
        choose, x = self.choose, self.pick(pool)
        kind = choose.choices(range(13), [4, 9, 2, 3, 4, 3, 1, 1, 1, 1, 1, 0.5, 0.7])[0]
        if kind == 0:
            return choose.choice(_UNARY)(x)
        if kind == 1:
            return choose.choice(_BINARY)(x, self.beside(pool, x))
        if kind == 2:
            return x.astype(choose.choice(self.dtypes))
        if kind == 3:
            return getattr(x, choose.choice(_REDUCTIONS))(choose.choice([None, 0, -1]), keepdims=choose.random() < 0.5)
        if kind == 4:
            y, how = self.beside(pool, x, False), choose.randrange(3)
            if how == 0:
                x[...] = y
            elif how == 1:
                x += y
            elif x.ndim:
                x[1:] = x[:-1]
            return x
        if kind == 5:
            y = self.pick(pool, lambda y: 0 < y.ndim < 3 and x.ndim and len(y) == x.shape[-1] and y.size < 5000)
            return x @ (x.T if y is None else y) if y is not None or max(x.shape, default=0) < 100 else x
        if kind == 6:
            return tnp.where(x > 0, x, self.beside(pool, x))
        if kind == 7:
            return choose.choice([x.copy, lambda: tnp.zeros_like(x), lambda: tnp.concatenate([x, x[:1]]), lambda: x])()
        if kind == 8:
            return (
                tnp.cumsum(x, 0) if choose.random() < 0.5 and len(x) < 99 else x[np.arange(len(x) + 2) % max(len(x), 1)]
            )
        if kind == 9:
            tnp.add.at(x, np.arange(len(x)) // 2, x.copy())
            return x
        if kind == 10:
            return x + tnp.asarray(np.arange(x.shape[-1]).astype("float32"), device=x.device)
        if self.depth > 1 or not is_float(x) or not x.size:
            return x
        return self.gradient(pool, x) if kind == 11 else self.looped(pool, x)

    def inner(self, seed, pool, lines):
        """It writes to nothing from outside."""
        program = Program(seed, lines, self.sizes, self.dtypes, self.loop)
        program.depth = self.depth + 1
        return program.run([x.copy() for x in pool])

    def gradient(self, pool, x):
        seed, others = self.choose.random(), pool[-2:]

        def total(x):
            return sum(y.astype("float32").sum() for y in [x, *self.inner(seed, [*others, x], 5)[-3:]])

        return tercet.grad(total)(x)

    def looped(self, pool, xs):
        seed, others, reverse = self.choose.random(), pool[-2:], self.choose.random() < 0.5
        if not xs.ndim or len(xs) > 6:
            return xs

        def body(carry, x):
            made = self.inner(seed, [*others, carry, x * carry], 4)
            same = [y for y in made if y.shape == carry.shape]
            return same[-1].astype(carry.dtype), made[-1]

        carry, ys = self.loop(body, xs[0], xs, reverse=reverse)
        pool.append(carry.copy())
        return ys

    def run(self, pool):
        for _ in range(self.lines):
            try:
                result = self.line(pool)
            except GradientError:
                raise
            except (TypeError, ValueError, IndexError, OverflowError):
                # The line does not suit these dtypes or shapes.
                continue
            pool += [result] * (result.ndim < 4)
        return pool


def python_loop(body, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = body(carry, x)
        ys.append(y.copy())
    return carry, tnp.stack(ys[::-1] if reverse else ys)


def case(seed, device, lines=25, loop=tercet.scan):
    """The function, what it closes over, and a function that gives the arguments of each call."""
    choose = random.Random(seed)
    dtypes = [dtype for dtype in DTYPES if dtype != "float64" or device.info.float64]
    sizes = choose.choice([(2, 3), (3, 3), (5, 4), (4, 37), (33, 70), (5, 1800)])
    forms = [(choose.choice([sizes, sizes, sizes[::-1], sizes[1:], ()]), choose.choice(dtypes)) for _ in range(4)]
    forms[-1] = sizes, "float32"

    def array(number, shape, dtype):
        return (
            Matrix(np.random.default_rng([seed, number]).normal(size=shape) * 3, device="numpy")
            .astype(dtype)
            .to(device)
        )

    kept, is_shared = array(99, *forms[0]), choose.random() < 0.2

    def function(*arrays):
        pool = Program(seed, lines, sizes, dtypes, loop).run([kept, *arrays])
        return pool[-2:] + pool[4::5]

    def arguments(call):
        arrays = [array(4 * call + at, *form) for at, form in enumerate(forms[1:])]
        return [arrays[0], arrays[-1][::-1], arrays[-1]] if is_shared else arrays

    return function, kept, arguments


def outcome(function, kept, arguments, calls=3):
    """Everything that the calls give or change. No result may be overwritten by a later call."""
    found = []
    for call in range(calls):
        found += [*function(*(given := arguments(call))), *given, kept.copy()]
    return [x.numpy() for x in found]


def loop_case(seed, device, loop, dtypes=DTYPES):
    """A function of a closed-over array, a carry and rows that runs one random body, and those arrays."""
    choose = random.Random(seed)
    dtypes = [dtype for dtype in dtypes if dtype != "float64" or device.info.float64]
    shape, length = choose.choice([(), (2,), (3,), (2, 3), (3, 3), (9,), (4, 37)]), choose.randint(1, 5)
    reverse, real = choose.random() < 0.5, dtypes[0]

    def function(outer, start, xs):
        def body(carry, x):
            made = Program(seed, 8, None, dtypes, loop).run([outer.copy(), carry[1].copy(), carry[0] * outer + x])
            same = [y for y in made if y.shape == shape]
            return (tnp.tanh(same[-1].astype(real) + made[2].astype(real)), carry[0]), made[-1]

        (first, second), ys = loop(body, (start, start / 2), xs, reverse=reverse)
        return first, second, ys

    values = np.random.default_rng(seed)
    return function, [Matrix(values.normal(size=own), real, device) for own in (shape, shape, (length, *shape))]
