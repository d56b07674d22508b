"""Small workloads that between them launch every kind of kernel.

To cover a new kernel, add a workload. Each one is then run on CUDA against the CPU, compiled by the real NVRTC, run
with each of its barriers removed, and run under compute-sanitizer by scripts/gpu_check.sh.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np

import tercet
import tercet.numpy as tnp
from tercet import Matrix, nn
from tercet.optim import SGD, Adagrad, Adam, Lion, RMSprop
from tercet.optim.distributed.packing import Gradients, Packer, Run, run_of
from tercet.optim.step.binding import NO_BUFFER
from tests.transforms import programs

#: Three groups, the last with a partial pass that ends in the middle of a work-item's four lanes.
SIZE = 2 * 4096 + 1024 + 7


class Workload(NamedTuple):
    #: Takes a device, and gives a list of NumPy arrays without NaN. It must go twice round any loop with a barrier.
    run: Callable
    #: Whether it may compute in float64.
    float64: bool = False
    barriers: bool = False
    #: The bytes of stack that a kernel may have.
    stack: int = 0


def values(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def adam(device, dtype="float32", gradient=None, **options):
    sizes = (SIZE, 3)
    params = [Matrix(values(size, dtype), device=device) for size in sizes]
    optimizer = Adam(params, lr=0.1, **options)
    for step in (1, 2, 3):
        optimizer.step([Matrix(values(size, gradient or dtype, step), device=device) for size in sizes])
    return [param.numpy() for param in params]


def other_optimizers(device):
    results = []
    for make in (partial(RMSprop, momentum=0.5, centered=True), Adagrad, Lion):
        p = Matrix(values(SIZE, "float32"), device=device)
        optimizer = make([p], lr=0.1)
        for step in (1, 2):
            optimizer.step([Matrix(values(SIZE, "float32", step), device=device)])
        results.append(p.numpy())
    return results


def guarded_sgd(device, dtypes=("float32", "float32")):
    """A clipped step, a skipped one and another, over more chunks than a group has teams."""
    sizes, norms = (9 * SIZE, 3), []
    params = [Matrix(values(size, dtype), device=device) for size, dtype in zip(sizes, dtypes)]
    optimizer = SGD(params, 0.1, momentum=0.9, nesterov=True, max_grad_norm=1.0, skip_nonfinite=True)
    for step in (1, 2, 3):
        grads = [values(size, dtype, step) for size, dtype in zip(sizes, dtypes)]
        grads[-1][-1] = np.inf if step == 2 else 1
        norms.append(optimizer.step([Matrix(g, device=device) for g in grads], grad_scale=3.0).grad_norm)
    return [np.array(norms), *(param.numpy() for param in params)]


def strided_adam(device):
    base, gradient = (Matrix(values(shape, "float32"), device=device) for shape in [(70, 150), (75, 70)])
    Adam([base[:, ::2]], lr=0.1).step([gradient.T])
    return [base.numpy()]


def row_gradients(device):
    """A dense table and a transposed 16-bit one, with clipping."""
    tables = [Matrix(values((70, 75), dtype), device=device) for dtype in ("float32", "bfloat16")]
    optimizer = Adam([tables[0], tables[1].T], lr=0.1, max_grad_norm=1.0, rounding="stochastic")
    for count in (5, 200):
        rows = np.arange(count) ** 2 % 140 - 70
        gradients = [Matrix(values((count, columns), "float32", count), device=device) for columns in (75, 70)]
        optimizer.step([tercet.RowGradient(rows, gradient) for gradient in gradients])
    return [table.numpy() for table in tables]


def computes(function, *shapes, dtype="float32"):
    """Runs a function of random matrices."""

    def run(device):
        operands = [Matrix(values(shape, dtype, seed), device=device) for seed, shape in enumerate(shapes)]
        return [function(*operands).numpy()]

    return run


def fills(device):
    return [Matrix.zeros(SIZE, dtype, device).numpy() for dtype in ("int8", "float16", "float32", "int64")]


def casts(device, *chain):
    matrix, results = Matrix(100 * values(SIZE, "float32"), device=device), []
    for dtype in chain:
        results.append((matrix := matrix.astype(dtype)).numpy())
    return results


def stats(device):
    return [np.array(Matrix(values(3 * SIZE, "float32"), device=device).stats())]


def sampling(device):
    uniform = Matrix.uniform(SIZE, -1, 2, seed=1, dtype="bfloat16", device=device)
    return [uniform.numpy(), Matrix.normal(SIZE, seed=2, device=device).numpy()]


def convolution_and_pooling(device):
    """Only the pooling goes backward: a convolution does so with the plain product."""
    convolution = nn.Conv2d(5, 7, 3, device="numpy").initialize(0).to(device)
    pool = nn.MaxPool2d(2)
    y = pool(convolution(Matrix(values((2, 5, 9, 8), "float32"), device=device)))
    return [y.numpy(), pool.backward(y).numpy()]


def pooling(device):
    """Windows that overlap, so that the second scatter adds. Three channels make lanes cross from pixel to pixel."""
    results = []
    for channels in (3, 8):
        pool = nn.MaxPool2d((2, 1), 1, layout="NHWC")
        y = pool(Matrix(values((2, 9, 8, channels), "float32"), device=device)[:, :, 1:])
        results += [y.numpy(), pool.backward(y).numpy()]
    return results


def dropout(device):
    return [nn.Dropout(0.3).initialize(0)(Matrix(values(SIZE, "float32"), device=device)).numpy()]


def packing(device):
    """What a rank does to its gradients before they are summed: one is weighed, and a missing one is zeros."""
    message, gradient = (
        Matrix(values(2 * SIZE, "float32"), device=device),
        Matrix(values(SIZE, "bfloat16"), device=device),
    )
    runs = [Run(n, 0, run_of(message._view, n * SIZE, SIZE)) for n in range(2)]
    Packer(runs)(Gradients([gradient.dtype, None], [gradient._view.buffer, NO_BUFFER]), [0.5, 0.3])
    return [message.numpy()]


@tercet.kernel
def elementary(x, y):
    return tercet.exp(x) + tercet.tanh(y) * tercet.log(abs(x)) + abs(y) ** x


def each_function(*names):
    """In one kernel. Its second operand is between 0 and 1, where all but arccosh are defined."""

    def functions(x, y):
        inside = 1 / (2 + y * y)
        special = {"arccosh": 1 / inside, "sin": x * 1e30}
        return sum(getattr(tnp, name)(*[special.get(name, inside), x][: getattr(tnp, name).nin]) for name in names)

    return tercet.kernel(functions)


def scatters(device):
    """Few rows go one after another, and many are sorted first. A mask needs a running total."""
    x, results = Matrix(values((70, 75), "float32"), device=device), []
    for count in (5, 300):
        rows = np.arange(count) ** 2 % 140 - 70
        tnp.add.at(x, rows, x[rows] / 3)
        x[rows, rows] = Matrix(values(count, "float32"), device=device)
        results.append(x.numpy())
    return [*results, x[x > 0].numpy()]


def sorts(device):
    x = Matrix(values((3, 1100), "float16"), device=device)
    row = tnp.sort(x[0])
    return [result.numpy() for result in (row, tnp.argsort(x[:, :50]), tnp.searchsorted(row, x))]


def slopes(function):
    """The kernels that gradients make from a user's one, to the second order."""

    def first(x, y):
        return tnp.add(*tercet.vjp(function, x, y)[1](y))

    return lambda x, y: tnp.add(*tercet.vjp(first, x, y)[1](x))


TRIGONOMETRY = each_function("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2")
HYPERBOLIC = each_function("sinh", "cosh", "arcsinh", "arccosh", "arctanh", "hypot")
LOGARITHMS = each_function("exp2", "expm1", "log1p", "log2", "log10", "logaddexp")
SPECIAL = each_function("sigmoid", "erf", "lgamma")
ROUNDING = each_function("floor", "ceil", "trunc", "rint", "sign", "floor_divide", "remainder", "copysign", "nextafter")

WORKLOADS = {
    "adam-float32": Workload(adam),
    "adam-float64": Workload(partial(adam, dtype="float64"), float64=True),
    "adam-float16": Workload(partial(adam, dtype="float16")),
    "adam-bfloat16": Workload(partial(adam, dtype="bfloat16")),
    "adam-float64-gradient": Workload(partial(adam, gradient="float64"), float64=True),
    "adam-amsgrad-l1": Workload(partial(adam, amsgrad=True, l1_penalty=0.01)),
    "adam-stochastic": Workload(partial(adam, dtype="bfloat16", rounding="stochastic", state_dtype="bfloat16")),
    "adam-int8-state": Workload(partial(adam, state_dtype="int8"), barriers=True),
    "adam-stochastic-float16": Workload(partial(adam, dtype="float16", rounding="stochastic")),
    "other-optimizers": Workload(other_optimizers),
    "guarded-sgd": Workload(guarded_sgd, barriers=True),
    "guarded-sgd-float64": Workload(partial(guarded_sgd, dtypes=("float32", "float64")), float64=True, barriers=True),
    "adam-strided": Workload(strided_adam),
    "row-gradients": Workload(row_gradients, barriers=True),
    "copy-strided": Workload(computes(lambda x: x.T.copy(), (70, 75))),
    "fills": Workload(fills),
    "casts": Workload(lambda device: casts(device, "float32", "float16", "bfloat16", "int32", "int8", "bool")),
    "casts-float64": Workload(lambda device: casts(device, "float64", "float16", "float64", "int64"), float64=True),
    "broadcast": Workload(computes(lambda x, y: x / y, (70, 75), (75,))),
    "sum": Workload(computes(Matrix.sum, 5 * SIZE), barriers=True),
    "norm-of-columns": Workload(computes(lambda x: x.norm(axis=0), (300, 21)), barriers=True),
    "argmax-of-rows": Workload(computes(lambda x: x.argmax(axis=1), (21, 300), dtype="float16"), barriers=True),
    "softmax": Workload(computes(tercet.softmax, (21, 300)), barriers=True),
    "stats": Workload(stats, barriers=True),
    "sampling": Workload(sampling),
    "gather": Workload(computes(lambda x: x[np.arange(-70, 70) * 3 % 140 - 70], (70, 75))),
    "elementary-functions": Workload(computes(elementary, SIZE, SIZE)),
    "trigonometry": Workload(computes(TRIGONOMETRY, SIZE, SIZE)),
    "sine-float64": Workload(computes(each_function("sin"), SIZE, SIZE, dtype="float64"), float64=True),
    "hyperbolic-functions": Workload(computes(HYPERBOLIC, SIZE, SIZE)),
    "logarithms": Workload(computes(LOGARITHMS, SIZE, SIZE)),
    "special-functions": Workload(computes(SPECIAL, SIZE, SIZE)),
    "rounding": Workload(computes(ROUNDING, SIZE, SIZE)),
    "derivatives": Workload(computes(slopes(elementary), SIZE, SIZE)),
    # For sm_120 the assembler spills a few values of the reduction that has several strided streams.
    "derivatives-of-reductions": Workload(
        computes(tercet.grad(lambda x: (tercet.softmax(x) * x.max(0)).norm()), (21, 300)), barriers=True, stack=24
    ),
    "scatters": Workload(scatters),
    "sorts": Workload(sorts, barriers=True),
    "running-totals": Workload(computes(lambda x: x.cumsum(0) + x.T.cumsum().reshape(x.shape), (1100, 3))),
    "product-of-rows": Workload(computes(lambda x: x.prod(1), (21, 300)), barriers=True),
    "product": Workload(computes(lambda a, b: a @ b.T, (70, 300), (67, 300)), barriers=True),
    # The large tile takes 2**21 results or more.
    "product-large-tile": Workload(computes(lambda a, b: a @ b, (1451, 18), (18, 1447)), barriers=True),
    # To fit two groups, the assembler sets a few of the tile's coordinates aside, outside the loop over k.
    "product-float64": Workload(
        computes(lambda a, b: a @ b, (2, 9, 40), (2, 40, 7), dtype="float64"), float64=True, barriers=True, stack=32
    ),
    # For sm_120 it also spills a value or two of the pooling maps, which have four strided streams.
    "convolution-and-pooling": Workload(convolution_and_pooling, barriers=True, stack=16),
    "overlapping-pooling": Workload(pooling),
    "dropout": Workload(dropout),
    "packing": Workload(packing),
    "jit": Workload(lambda device: programs.fused(device, 70, 300), barriers=True),
    "scan": Workload(lambda device: programs.loops(device, 5), barriers=True),
}


def run_on_cuda(workload, edit=lambda source: source):
    """The workload's results, and the kernels that it used. `edit` may change each source before it is compiled."""
    from tercet.devices.backends.cuda import CudaDevice

    def compile(kernel):
        kernels.append(kernel)
        edited = copy(kernel)
        edited.source = lambda *target: edit(kernel.source(*target))
        return CudaDevice.compile(device, edited)

    # A device of its own has compiled nothing yet, and its edited kernels reach no other test.
    device, kernels = CudaDevice(0), []
    device.compile, device.gemm = compile, lambda *_: None
    return workload.run(device), kernels


def same_bits(results, expected):
    """NaNs never count as equal: no workload gives one, and fresh emulated memory is full of them."""
    pairs = zip(results, expected, strict=True)
    return all(a.tobytes() == b.tobytes() and np.array_equal(a, b) for a, b in pairs)
