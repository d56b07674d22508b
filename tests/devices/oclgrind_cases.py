"""Work for the GPU schedule under Oclgrind, which reports races and bad accesses on standard error.

    oclgrind --data-races python -m tests.devices.oclgrind_cases [CASE ...]

To add a case, write a function under `@case` that takes a device and returns arrays. They must equal the cpu
device's bit for bit. Keep it small: Oclgrind interprets every work-item.
"""

import sys

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix, nn
from tercet.devices.backends.opencl import OpenCLDevice
from tercet.kernels.skeletons.map import CHUNK
from tercet.kernels.skeletons.reduce import CHUNK as REDUCE_CHUNK
from tercet.optim import SGD, Adam
from tests.arrays import assert_same_bits, gradients, normal, train, window
from tests.transforms import programs

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def dense(device):
    return [train(device, normal(0, CHUNK + 3), gradients(1, CHUNK + 3))]


@case
def tails_of_many_tensors(device):
    sizes = [1, 2, 3, 5, 0, 255, 1023, 1025, 4, 7]
    params = [Matrix(normal(size, size), device=device) for size in sizes]
    Adam(params).step([Matrix(normal(size + 1, size), device=device) for size in sizes])
    return [p.numpy() for p in params]


@case
def unaligned_neighbours(device):
    p, g = (Matrix(normal(seed, 100), device=device) for seed in range(2))
    parts = [lambda a: a[1:14], lambda a: a[14:51], lambda a: a[51:]]
    Adam([window(p, part) for part in parts]).step([window(g, part) for part in parts])
    return [p.numpy()]


@case
def strided(device):
    p, g = Matrix(normal(0, (33, 70)), device=device), Matrix(normal(1, (35, 33)), device=device)
    opt = Adam([window(p, lambda a: a[::-1, ::2]), window(p, lambda a: a[:, 1::2])])
    opt.step([window(g, lambda a: a.T)] * 2)
    return [p.numpy()]


@case
def sixteen_bit(device):
    return [train(device, normal(0, 1027, dtype), gradients(2, 1027, dtype)) for dtype in ("float16", "bfloat16")]


@case
def int8_state(device):
    """Its barriers are passed twice by one group, the second time with most work-items past the end."""
    return [train(device, normal(0, 1024 + 259), gradients(2, 1024 + 259), state_dtype="int8")]


@case
def guarded_step(device):
    """Two chunks and a second tensor, whose infinity makes the first step a skipped one."""
    sizes = (REDUCE_CHUNK + 5, 3)
    params = [Matrix(normal(0, size), device=device) for size in sizes]
    opt, grads = SGD(params, max_grad_norm=1.0, skip_nonfinite=True), [normal(1, size) for size in sizes]
    for last in (float("inf"), 1.0):
        grads[-1][-1] = last
        opt.step([Matrix(g, device=device) for g in grads])
    return [p.numpy() for p in params]


@case
def row_gradients(device):
    """Rows that repeat, in a dense table and a transposed one."""
    tables = [Matrix(np.ones(shape, "float32"), device=device) for shape in ((21, 5), (5, 21))]
    values = Matrix(np.arange(200, dtype="float32").reshape(40, 5), device=device)
    gradient = tercet.RowGradient(np.arange(40) ** 2 % 42 - 21, values)
    Adam([tables[0], tables[1].T], max_grad_norm=1.0).step([gradient] * 2)
    return [table.numpy() for table in tables]


@case
def reductions(device):
    """Along and across rows, with more rows than a group has teams; and one row in two passes."""
    x, long = Matrix(normal(0, (11, 133)), device=device), Matrix(normal(1, REDUCE_CHUNK + 5), device=device)
    return [result.numpy() for result in (x.sum(1), x.argmax(0), x[:, ::-2].norm(axis=1), long.sum())]


@case
def products(device):
    """Ragged tiles and several steps of k, with operands that lie along k, across it and neither way."""
    a, b = Matrix(normal(0, (67, 37)), device=device), Matrix(normal(1, (37, 9)), device=device)
    return [result.numpy() for result in (a @ b, b.T @ a[:5].T, a[:3, ::-2] @ b[::2, ::2])]


@case
def convolution_and_pooling(device):
    """Both ways, with padding and with windows that overlap."""
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1, device="numpy"), nn.MaxPool2d(3, 2, 1)).initialize(0).to(device)
    y = model(Matrix(normal(0, (2, 2, 7, 6)), device=device))
    return [result.numpy() for result in (y, model.backward(y), *(p.grad for p in model.parameters().values()))]


@case
def gather_and_scatter(device):
    """Repeated indices, few and then enough to be sorted; and a replay whose indices are far out of range."""
    x, results = Matrix(normal(0, (7, 3)), device=device), []
    step = tercet.jit(lambda rows: tnp.add.at(own := x.copy(), rows, x[rows] / 99) or own)
    for count in (5, 300):
        rows = Matrix(np.arange(count) ** 2 % 14 - 7, device=device)
        results.append(step(rows).numpy())
        rows[::2] = 7 + 2**33 * (count > 5)
        with pytest.raises(IndexError):
            step(rows)
    return [*results, x[x > 0].numpy()]


@case
def sorting_and_running_totals(device):
    x = Matrix(normal(0, 1030) * 50, device=device)
    row = tnp.sort(x.astype("int8"))
    return [result.numpy() for result in (row, x[:9].argsort(), tnp.searchsorted(row, row[::99]), x.cumsum())]


@case
def fused(device):
    return programs.fused(device, 9, 7)


@case
def loops(device):
    return programs.loops(device, 3)


class _Sabotaged(OpenCLDevice):
    """Compiles with one piece of each source replaced."""

    change = ("", "")

    def compile(self, kernel):
        source = kernel.source("opencl", "gpu").replace(*self.change)
        return super().compile(type("Edited", (), {"source": lambda *_: source})())


#: Faults that the checker must report: the case, and a text to replace in its kernels.
PLANTED = {
    "planted_overrun": (tails_of_many_tensors, ("if (lane < count)", "if (count)")),
    # Last, because Oclgrind falls silent after 1,000 reports.
    "planted_race": (int8_state, ("BARRIER();", "")),
}


def main(names):
    import pyopencl as cl

    (platform,) = (platform for platform in cl.get_platforms() if platform.name == "Oclgrind")
    context = cl.Context(platform.get_devices())
    device = OpenCLDevice(cl.CommandQueue(context), "oclgrind", "gpu")
    for name in names or CASES:
        print(f"case {name}", file=sys.stderr, flush=True)
        if name in PLANTED:
            broken = _Sabotaged(cl.CommandQueue(context), "sabotaged", "gpu")
            function, broken.change = PLANTED[name]
            function(broken)
            continue
        for ours, expected in zip(CASES[name](device), CASES[name](tercet.get_device("cpu")), strict=True):
            assert_same_bits(ours, expected)


if __name__ == "__main__":
    main(sys.argv[1:])
