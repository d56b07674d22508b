"""Adam in each library, behind one interface, and the loops that only move the same bytes."""

from __future__ import annotations

import ctypes
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

import tercet
from tercet.devices.interop.foreign import view_of
from tercet.devices.runtime.launch import bind_each
from tercet.devices.runtime.memory import allocate_arena
from tercet.kernels.dtypes import UINT32
from tercet.kernels.ir.trace import Trace
from tercet.kernels.skeletons.map import Map

from .harness import Bench, Contender, Missing
from .models import Array

LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8

_PEER_SETTINGS = {
    # JAX would take three quarters of the GPU's memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Huge pages for PyTorch's large tensors, which NumPy's have by default.
    "THP_MEM_ALLOC_ENABLE": "1",
    "DEV": "CL",
}


def peer(module: str) -> Any:
    """Import a library, set up to do its best."""
    for name, value in _PEER_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise Missing(" ".join(str(error).split())) from None


def upload(bench: Bench, array: Array) -> Any:
    """A copy, as the kind of array that a user of the device would have."""
    if bench.device.info.name == "cpu":
        return array.copy()
    if bench.backend == "cuda":
        cupy = peer("cupy")
        with cupy.cuda.Device(bench.index):
            return cupy.asarray(array)
    return tercet.Matrix(array, device=bench.device)


class Stepper(ABC):
    """An optimizer with its own copies of the weights and the gradients."""

    gradients: list[Any]

    @abstractmethod
    def __init__(self, bench: Bench, weights: Sequence[Array]) -> None: ...

    @abstractmethod
    def load(self, gradients: Sequence[Array]) -> None:
        """Replace the gradients with new arrays that hold these values."""

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def weight(self, position: int) -> Array: ...


class TercetAdam(Stepper):
    def __init__(self, bench: Bench, weights: Sequence[Array]) -> None:
        self._bench = bench
        self.weights = [upload(bench, weight) for weight in weights]
        self._optimizer = tercet.optim.Adam(self.weights, LR, (BETA1, BETA2), EPS)

    def load(self, gradients: Sequence[Array]) -> None:
        self.gradients = [upload(self._bench, gradient) for gradient in gradients]

    def step(self) -> None:
        self._optimizer.step(self.gradients)

    def wait(self) -> None:
        self._bench.device.synchronize()

    def weight(self, position: int) -> Array:
        return tercet.asmatrix(self.weights[position]).numpy()


class TorchAdam(Stepper):
    def __init__(self, bench: Bench, weights: Sequence[Array]) -> None:
        self._torch = torch = peer("torch")
        self._is_cuda = bench.backend == "cuda"
        if self._is_cuda and not torch.cuda.is_available():
            raise Missing(f"torch {torch.__version__} finds no GPU")
        torch.set_num_threads(tercet.get_num_threads())
        self._device = torch.device(f"cuda:{bench.index}" if self._is_cuda else "cpu")
        self._weights = [self._upload(weight).requires_grad_() for weight in weights]
        self._optimizer = torch.optim.Adam(self._weights, LR, (BETA1, BETA2), EPS, fused=True)

    def _upload(self, array: Array) -> Any:
        return self._torch.tensor(array, device=self._device)

    def load(self, gradients: Sequence[Array]) -> None:
        self.gradients = [self._upload(gradient) for gradient in gradients]
        for weight, gradient in zip(self._weights, self.gradients):
            weight.grad = gradient

    def step(self) -> None:
        self._optimizer.step()

    def wait(self) -> None:
        if self._is_cuda:
            self._torch.cuda.synchronize(self._device)

    def weight(self, position: int) -> Array:
        return np.asarray(self._weights[position].detach().cpu())


@cache
def _optax_functions() -> tuple[Any, Any]:
    """Kept, so that workloads of the same shapes compile once."""
    jax, optax = peer("jax"), peer("optax")
    adam = optax.adam(LR, BETA1, BETA2, EPS)

    def step(weights: Any, state: Any, gradients: Any) -> Any:
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    return adam.init, jax.jit(step, donate_argnums=(0, 1))


class OptaxAdam(Stepper):
    def __init__(self, bench: Bench, weights: Sequence[Array]) -> None:
        self._jax = peer("jax")
        start, self._step = _optax_functions()
        try:
            self._device = self._jax.devices(bench.backend)[bench.index]
        except RuntimeError:
            raise Missing(f"JAX has no {bench.backend} back end") from None
        self._weights = self._upload(weights)
        # Placed like the step's results, or the second step would compile again.
        self._state = self._jax.device_put(start(self._weights), self._device)

    def _upload(self, arrays: Sequence[Array]) -> Any:
        # JAX may share a NumPy array's memory, so it gets copies.
        return self._jax.block_until_ready(self._jax.device_put([array.copy() for array in arrays], self._device))

    def load(self, gradients: Sequence[Array]) -> None:
        self.gradients = self._upload(gradients)

    def step(self) -> None:
        self._weights, self._state = self._step(self._weights, self._state, self.gradients)

    def wait(self) -> None:
        # All results of one call become ready together.
        self._weights[-1].block_until_ready()

    def weight(self, position: int) -> Array:
        # Through a copy on the device: a view of the weight itself would keep it from being donated.
        return np.asarray(self._weights[position].copy())


class NumpyAdam(Stepper):
    """In place, with one scratch array."""

    def __init__(self, bench: Bench, weights: Sequence[Array]) -> None:
        scratch = np.empty(max(weight.size for weight in weights), np.float32)
        self._arrays = [
            (w.copy(), np.zeros_like(w), np.zeros_like(w), scratch[: w.size].reshape(w.shape)) for w in weights
        ]
        self._steps = 0

    def load(self, gradients: Sequence[Array]) -> None:
        self.gradients = [gradient.copy() for gradient in gradients]

    def step(self) -> None:
        self._steps += 1
        root = (1 - BETA2**self._steps) ** 0.5
        rate, eps = LR * root / (1 - BETA1**self._steps), EPS * root
        for (p, m, v, scratch), g in zip(self._arrays, self.gradients):
            m -= g
            m *= BETA1
            m += g
            np.square(g, out=scratch)
            scratch *= 1 - BETA2
            v *= BETA2
            v += scratch
            np.sqrt(v, out=scratch)
            scratch += eps
            np.divide(m, scratch, out=scratch)
            scratch *= rate
            p -= scratch

    def wait(self) -> None:
        """NumPy has finished when it returns."""

    def weight(self, position: int) -> Array:
        return self._arrays[position][0]


class TinygradAdam(Stepper):
    #: Whether it joins all tensors into one, which is quicker for some shapes and slower for others.
    is_fused = False

    def __init__(self, bench: Bench, weights: Sequence[Array]) -> None:
        self._tinygrad = tinygrad = peer("tinygrad")
        runtime = peer("tinygrad.runtime.ops_cl")
        # tinygrad looks at the first platform alone, which need not be the one that Tercet runs on.
        handle = ctypes.cast(bench.queue.device.int_ptr, runtime.cl.cl_device_id)
        runtime.CLDevice.device_ids = (runtime.cl.cl_device_id * 1)(handle)
        self._device = tinygrad.Device["CL"]
        self._weights = [self._upload(weight) for weight in weights]
        optimizer = peer("tinygrad.nn.optim").Adam(self._weights, LR, BETA1, BETA2, EPS, fused=self.is_fused)
        self._buffers = [self._upload(np.zeros_like(weight)) for weight in weights]

        def step() -> None:
            for weight, gradient in zip(self._weights, self._buffers):
                weight.grad = gradient
            with tinygrad.Context(TRAINING=1):
                optimizer.step()

        self._step = tinygrad.TinyJit(step)

    def _upload(self, array: Array) -> Any:
        return self._tinygrad.Tensor(array.copy(), device="CL").contiguous().realize()

    def load(self, gradients: Sequence[Array]) -> None:
        # Its step is quickest with no arguments, so the gradients stay where the recording has them.
        self.gradients = [buffer.assign(self._upload(g)).realize() for buffer, g in zip(self._buffers, gradients)]

    def step(self) -> None:
        self._step()

    def wait(self) -> None:
        self._device.synchronize()

    def weight(self, position: int) -> Array:
        return np.asarray(self._weights[position].numpy())


class TinygradFusedAdam(TinygradAdam):
    is_fused = True


@cache
def _shuffle() -> Map:
    trace = Trace()
    p, g, m, v = (trace.stream(UINT32) for _ in range(4))
    # Each store takes another array's bits, so the compiler can drop no access.
    p.store(m.load())
    m.store(v.load())
    v.store(p.load() ^ g.load())
    return Map(trace)


def memory_loop(bench: Bench, weights: Sequence[Array], gradients: Sequence[Array]) -> Contender:
    """Adam's four reads and three writes with no arithmetic: the same threads and layout, as one bound launch."""
    device = bench.device
    p, g = ([view_of(upload(bench, array), "array", device) for array in arrays] for arrays in (weights, gradients))
    m, v = (allocate_arena(device, [view.layout for view in p]) for _ in range(2))
    [command] = bind_each(_shuffle(), list(zip(p, g, m, v)))
    return Contender(command, device.synchronize)


def device_copy(bench: Bench, traffic: int) -> Contender:
    """The driver's own copy within a GPU, reading and writing `traffic` bytes in all."""
    # Two copies, each of which reads and writes a buffer.
    nbytes = traffic // 4
    first, second = (bench.device.allocate(nbytes) for _ in range(2))
    # Not zeros, which a GPU may compress.
    noise = np.resize(np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8), nbytes)
    bench.device.write(first, noise)
    if bench.backend == "cuda":
        cupy = peer("cupy")
        runtime, gpu = cupy.cuda.runtime, cupy.cuda.Device(bench.index)

        def copy(target: Any, source: Any) -> None:
            with gpu:
                stream = cupy.cuda.get_current_stream().ptr
                runtime.memcpyAsync(target.address, source.address, nbytes, runtime.memcpyDeviceToDevice, stream)
    else:
        enqueue_copy = peer("pyopencl").enqueue_copy

        def copy(target: Any, source: Any) -> None:
            enqueue_copy(bench.queue, target.handle, source.handle, byte_count=nbytes)

    def there_and_back() -> None:
        copy(second, first)
        copy(first, second)

    return Contender(there_and_back, bench.device.synchronize)
