"""Shared by the tests of the PyTorch drop-in, which step twins with Tercet's class and with PyTorch's."""

import io
from functools import wraps

import pytest

from tests.backends import need, real_gpu

try:
    torch, pytorch = need("torch"), need("tercet.optim.pytorch")
except pytest.skip.Exception as reason:
    pytest.skip(str(reason), allow_module_level=True)

SHAPES = [(37, 19), (19,), ()]
#: Options that give each class all of its usual state.
USUAL = {"Adam": {}, "AdamW": {}, "SGD": {"momentum": 0.9, "dampening": 0.2}}
#: PyTorch takes parameters with their names from 2.6 on.
HAS_NAMES = torch.__version__ >= (2, 6)


def _in(*places):
    """Run a test that takes `place` with tensors on each of these PyTorch devices."""

    def decorate(test):
        @wraps(test)
        def guarded(**arguments):
            if arguments["place"] == "cuda":
                real_gpu()
                if not torch.cuda.is_available():
                    pytest.skip("this build of PyTorch finds no GPU")
            test(**arguments)

        return pytest.mark.parametrize("place", places)(guarded)

    return decorate


everywhere, on_cuda = _in("cpu", "cuda"), _in("cuda")


def normal(seed, shape, dtype=torch.float32, place="cpu"):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(dtype).to(place)


def weights(dtype=torch.float32, place="cpu", shapes=SHAPES):
    return [torch.nn.Parameter(normal(seed, shape, dtype, place)) for seed, shape in enumerate(shapes)]


def named(tensors):
    return zip("abcd", tensors) if HAS_NAMES else tensors


def twins(name, make=weights, **options):
    """Tercet's optimizer and PyTorch's, each over its own `make()`."""
    return [getattr(library, name)(make(), **{"lr": 0.05, **options}) for library in (pytorch, torch.optim)]


def parameters(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def give_gradients(tensors, step):
    for at, p in enumerate(tensors):
        if p.requires_grad:
            p.grad = torch.empty_like(p).copy_(normal(1000 * (step + 1) + at, p.shape, p.dtype))


def run(optimizers, steps=range(4)):
    """Four steps reach the steady path: it learns the layouts in the first ones."""
    for opt in optimizers:
        for step in steps:
            give_gradients(parameters(opt), step)
            opt.step()


def close(found, expected):
    tolerance = 1e-12 if expected.dtype in (torch.float64, torch.complex128) else 2e-6
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_agree(ours, theirs):
    """The weights, and all the state that PyTorch keeps."""
    for p, q in zip(parameters(ours), parameters(theirs), strict=True):
        close(p, q)
        for name, value in theirs.state.get(q, {}).items():
            if name != "step":
                close(ours.state[p][name], value)
            elif not isinstance(theirs, torch.optim.SGD):
                assert float(ours.state[p][name]) == float(value)


def through_a_file(state_dict, **options):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def snapshot(opt):
    """The dtype and the bits of every weight and of all its state."""

    def bits(tensor):
        return tensor.dtype, tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()

    return [(bits(p), {name: bits(x) for name, x in opt.state.get(p, {}).items()}) for p in parameters(opt)]
