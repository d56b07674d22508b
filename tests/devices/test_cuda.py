"""The CUDA back end with CuPy's and PyTorch's arrays, on a real GPU or on the emulated ones."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.devices.runtime.launch import bind_each
from tercet.kernels.skeletons import basic
from tercet.optim import Adam
from tests import emulation
from tests.backends import need, open_backend, real_gpu
from tests.kernels.catalogue import SIZE, same_bits, values

ROOT = Path(__file__).parents[2]
STEPS = (1, 2, 3)
VIEWS = {
    "transposed": lambda base: base.T,
    "every other column": lambda base: base[:, ::2],
    "reversed": lambda base: base[::-1, ::-1],
    "one element in": lambda base: base.reshape(-1)[1:],
    "inner block": lambda base: base[3:60, 5:70],
    "one element": lambda base: base[4, 5, ...],
}


@pytest.fixture
def gpu():
    return open_backend("cuda")


@pytest.fixture
def cupy(gpu):
    return need("cupy")


@pytest.fixture
def torch():
    real_gpu()
    torch = need("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def second_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    return tercet.get_device("cuda:1")


@pytest.fixture
def launches(gpu, monkeypatch):
    """The kernels that have been launched one by one, or captured."""
    from tercet.devices.backends.cuda import _KernelCall

    seen, enqueue = [], _KernelCall.enqueue
    monkeypatch.setattr(_KernelCall, "enqueue", lambda call, stream: (seen.append(call), enqueue(call, stream)))
    return seen


@cache
def _spin():
    import cupy

    from tercet.devices.backends.cuda import nvrtc

    module = cupy.cuda.Module()
    target = nvrtc.target_for(int(cupy.cuda.Device().compute_capability))
    module.load(nvrtc.build(Path(__file__).with_name("spin.cu").read_text(), target))
    return module.get_function("spin")


def delay(stream, cycles=10**8):
    """Hold a stream back, so that work which fails to wait for it overtakes it. An emulated one always lags."""
    if not emulation.is_installed():
        _spin()((1,), (1,), (np.int64(cycles),), stream=stream)


def on_host(start, gradients, **options):
    """Where the steps take a parameter on the CPU."""
    optimizer = Adam([param := start.copy()], **options)
    for gradient in gradients:
        optimizer.step([gradient])
    return param


def problem(shape=SIZE, dtype="float32", seed=0):
    """A parameter, three gradients, and the parameter after them."""
    start, gradients = values(shape, dtype, seed), [values(shape, dtype, seed + step) for step in STEPS]
    return start, gradients, on_host(start, gradients)


def run_child(script):
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_auto_takes_cuda_and_it_is_exact(gpu):
    assert tercet.get_device("auto") is gpu
    assert gpu.info.exact


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
def test_a_cupy_array_is_updated_in_place(cupy, dtype):
    start, gradients, expected = problem(dtype=dtype)
    optimizer = Adam([param := cupy.asarray(start)])
    for gradient in gradients:
        optimizer.step([cupy.asarray(gradient)])
    assert same_bits([param.get()], [expected])


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_changes_its_base_at_just_its_own_places(cupy, view):
    start = values((67, 131), "float32")
    base = cupy.asarray(start)
    gradients = [np.asarray(values(view(start).shape, "float32", step)) for step in STEPS]
    optimizer = Adam([view(base)])
    for gradient in gradients:
        optimizer.step([cupy.asarray(gradient)])
    view(start)[...] = on_host(view(start), gradients)
    assert same_bits([base.get()], [start])


def test_a_fortran_order_gradient_is_paired_by_index(cupy):
    start, gradients, expected = problem((67, 131))
    optimizer = Adam([param := cupy.asarray(start)])
    for gradient in gradients:
        optimizer.step([cupy.asarray(np.asfortranarray(gradient))])
    assert same_bits([param.get()], [expected])


def test_empty_arrays_launch_nothing(cupy, launches):
    shapes = [(0,), (3, 0)]
    optimizer = Adam([cupy.empty(shape, "float32") for shape in shapes])
    launches.clear()
    for _ in STEPS:
        optimizer.step([cupy.empty(shape, "float32") for shape in shapes])
    assert launches == []


def test_one_launch_serves_many_tensors(cupy, launches):
    sizes = [0, *range(300), SIZE, 0]
    starts, gradients, expected = zip(*(problem(size, seed=size) for size in sizes))
    optimizer = Adam(params := [cupy.asarray(start) for start in starts])
    launches.clear()
    for step in zip(*gradients):
        optimizer.step([cupy.asarray(gradient) for gradient in step])
    assert len(launches) == len(STEPS)
    assert same_bits([param.get() for param in params], expected)


def test_a_host_gradient_for_a_gpu_parameter_is_refused(cupy):
    start, gradients, _ = problem()
    with pytest.raises(ValueError, match="cuda:0"):
        Adam([param := cupy.asarray(start)]).step(gradients[:1])
    assert same_bits([param.get()], [start])


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_memory_passes_to_a_matrix_and_back_without_a_copy(gpu, cupy, view):
    start = values((67, 131), "float32")
    array = view(cupy.asarray(start))
    address, matrix = array.data.ptr, tercet.asmatrix(array)
    assert matrix.device is gpu
    assert same_bits([matrix.numpy()], [view(start)])
    exported = gpu.export(matrix._view.buffer, matrix._view.layout)
    del array, matrix
    cupy.zeros(start.shape, "float32")
    assert exported.data.ptr == address
    assert same_bits([exported.get()], [view(start)])


def test_an_object_with_only_the_cuda_array_interface_is_read_after_its_stream(cupy):
    source, array = cupy.asarray(start := values(SIZE, "float32")), cupy.zeros(SIZE, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        delay(side)
        array[...] = source
        offered = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    assert same_bits([tercet.asmatrix(offered).numpy()], [start])


def test_cupy_reads_a_matrix_after_its_work_through_either_protocol(gpu, cupy):
    source = Matrix(start := values(SIZE, "float32"), device=gpu)
    for factor, share in [(2, cupy.from_dlpack), (4, cupy.asarray)]:
        with cupy.cuda.Stream(non_blocking=True) as side:
            delay(side)
            result = source * factor
        with cupy.cuda.Stream(non_blocking=True):
            assert same_bits([share(result).get()], [start * factor])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_large_product_goes_to_cublas_on_the_current_stream(gpu, cupy, launches, dtype):
    a, b = (np.sign(values((512, 1024), "float32", seed)) for seed in (1, 2))
    left, right = (Matrix(operand, dtype, gpu) for operand in (a, b))
    launches.clear()
    with cupy.cuda.Stream(non_blocking=True) as side:
        delay(side)
        result = left @ right.T
    assert same_bits([result.numpy()], [(a @ b.T).astype(dtype)])
    assert launches == []


def test_subnormals_are_kept(gpu):
    tiny = np.array([1, 2, 3, 0x1234, 0x7FFFFF, 0x80000001], np.uint32).view(np.float32)
    param = Matrix(tiny, device=gpu)
    assert same_bits([param.astype("float64").astype("float32").numpy()], [tiny])
    Adam([param], lr=0.5, weight_decay=0.5, decoupled_weight_decay=True).step([Matrix.zeros(6, device=gpu)])
    assert same_bits([param.numpy()], [(tiny.astype(np.float64) * 0.75).astype(np.float32)])


def test_parameters_on_gpu_1_are_updated_while_gpu_0_is_current(cupy, second_gpu):
    start, gradients, expected = problem()
    with cupy.cuda.Device(1):
        far, far_gradients = cupy.asarray(start), [cupy.asarray(gradient) for gradient in gradients]
    params = [far, cupy.asarray(start), Matrix(start, device=second_gpu)]
    optimizer = Adam(params)
    for gradient, far_gradient in zip(gradients, far_gradients):
        optimizer.step([far_gradient, cupy.asarray(gradient), far_gradient])
        assert cupy.cuda.Device().id == 0
    assert tercet.asmatrix(far).device is second_gpu
    assert same_bits([params[0].get(), params[1].get(), params[2].numpy()], [expected] * 3)


def test_each_gpu_uses_its_own_current_stream(cupy, second_gpu):
    start, gradients, expected = problem()
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        optimizer = Adam([param := cupy.asarray(start)])
        for gradient in map(cupy.asarray, gradients):
            with cupy.cuda.Device(0), cupy.cuda.Stream(non_blocking=True):
                optimizer.step([gradient])
        assert same_bits([param.get()], [expected])


def test_a_gradient_on_another_gpu_is_refused(cupy, second_gpu):
    start, gradients, _ = problem()
    optimizer = Adam([param := Matrix(start, device=second_gpu)])
    with pytest.raises(ValueError, match=r"cuda:0.*cuda:1"):
        optimizer.step([cupy.asarray(gradients[0])])
    assert same_bits([param.numpy()], [start])


def test_a_step_follows_a_gradient_that_is_filled_on_a_side_stream(cupy):
    start, gradients, expected = problem()
    sources, gradient = [cupy.asarray(gradient) for gradient in gradients], cupy.zeros(SIZE, "float32")
    optimizer = Adam([param := cupy.asarray(start)])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        for source in sources:
            delay(side)
            gradient[...] = source
            optimizer.step([gradient])
        assert same_bits([param.get()], [expected])


def test_steps_on_different_streams_stay_in_order(cupy):
    start, gradients, expected = problem()
    param, gradients = cupy.asarray(start), [cupy.asarray(gradient) for gradient in gradients]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        delay(stream, 4 * 10**8)
        optimizer = Adam([param])
    streams = [cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]
    for lag, stream, gradient in zip((3, 2, 1), streams, gradients):
        with stream:
            delay(stream, lag * 10**8)
            optimizer.step([gradient])
    assert same_bits([param.get(streams[-1])], [expected])


def test_a_matrix_is_read_after_the_work_of_a_stream_that_is_gone(gpu, cupy):
    start = values(SIZE, "float32")
    source = Matrix(start, device=gpu)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        delay(stream)
        result = source.copy()
    del stream, source
    Matrix.zeros(SIZE, device=gpu)
    assert same_bits([result.numpy()], [start])


def test_threads_with_their_own_streams_both_get_their_result(cupy):
    problems = [problem(seed=seed) for seed in (10, 20)]

    def train(start, gradients, _):
        with cupy.cuda.Stream(non_blocking=True):
            optimizer = Adam([param := cupy.asarray(start)])
            for gradient in gradients:
                optimizer.step([cupy.asarray(gradient)])
            return param.get()

    with ThreadPoolExecutor(2) as pool:
        assert same_bits(list(pool.map(train, *zip(*problems))), [expected for *_, expected in problems])


@pytest.mark.parametrize("count", [1, 2000])
@pytest.mark.parametrize("moves", [False, True], ids=["same gradients", "other gradients"])
def test_a_step_does_not_wait_for_the_gpu(cupy, count, moves):
    params, first, second = (list(cupy.ones((count, 8), "float32")) for _ in range(3))
    optimizer, stream = Adam(params), cupy.cuda.get_current_stream()
    for gradients in (first, second, first):
        optimizer.step(gradients)
    delay(stream, 2 * 10**9)
    after_delay = stream.record()
    optimizer.step(second if moves else first)
    assert not after_delay.done
    stream.synchronize()


def test_a_batch_is_one_graph_that_runs_in_order_and_holds_its_memory(gpu, cupy, launches):
    source, middle, target = (Matrix.zeros(SIZE, device=gpu)._view for _ in range(3))
    copy = basic.copy(source.layout.dtype, source.layout.dtype)
    batch = gpu.batch([bind_each(copy, [[middle, source]])[0], bind_each(copy, [[target, middle]])[0]])
    del middle
    bystander = Matrix.zeros(SIZE, device=gpu)
    launches.clear()
    for seed, stream in enumerate([cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]):
        sent, received = values(SIZE, "float32", seed), np.empty(SIZE, np.float32)
        with stream:
            gpu.write(source.buffer, sent.tobytes())
            batch()
            gpu.read(target.buffer, received.view(np.uint8))
        assert same_bits([received], [sent])
    assert launches == []
    assert not bystander.numpy().any()


def test_a_step_inside_the_callers_capture_is_refused_and_changes_nothing(cupy):
    start, gradients, expected = problem()
    optimizer = Adam([param := cupy.asarray(start)])
    for gradient in map(cupy.asarray, gradients):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            with pytest.raises(tercet.DeviceError, match="captured"):
                optimizer.step([gradient])
            stream.end_capture()
        optimizer.step([gradient])
    assert same_bits([param.get()], [expected])


@pytest.mark.parametrize("share", [1, 2], ids=["all memory", "more than there is"])
def test_running_out_of_memory_is_a_memory_error_and_does_no_harm(gpu, share):
    held, nbytes = Matrix(start := values(SIZE, "float32"), device=gpu), share * gpu.info.max_buffer
    with pytest.raises(MemoryError, match=f"{nbytes:,} bytes.*cuda:0"):
        Matrix.empty(nbytes, "uint8", gpu)
    assert same_bits([held.copy().numpy()], [start])


@pytest.mark.skipif(not emulation.is_installed(), reason="it would starve others who use the GPU")
def test_memory_that_either_pool_only_keeps_for_reuse_can_be_had(gpu, cupy):
    gc.collect()
    gpu.release_memory()
    most = cupy.cuda.Device().mem_info[0] * 3 // 4
    cupy.empty(most, "uint8")
    assert Matrix.empty(most, "uint8", gpu).shape == (most,)
    assert Matrix.empty(most + 4096, "uint8", gpu).shape == (most + 4096,)
    gpu.release_memory()
    assert cupy.cuda.Device().mem_info[0] > most


AFTER_FORK = """
import os, signal
from tests.backends import choose_cuda
choose_cuda()
import tercet
param, gradient = (tercet.Matrix([1.0], "float32", "cuda") for _ in range(2))
optimizer = tercet.optim.Adam([param], lr=0.25)
optimizer.step([gradient])
if not os.fork():
    signal.alarm(60)
    for call in (lambda: optimizer.step([gradient]), param.numpy, lambda: tercet.Matrix([1.0], device="cuda")):
        try:
            call()
        except tercet.DeviceError as error:
            print(error, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
optimizer.step([gradient])
print(f"{param.numpy()[0]:.3f}")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_child_gets_an_error_and_the_parent_carries_on(gpu):
    *errors, result = run_child(AFTER_FORK).splitlines()
    assert ["forked" in error and "spawn" in error for error in errors] == [True] * 3
    assert result == "0.500"


def test_only_the_tests_can_reach_the_emulation():
    script = "import sys, tercet; print(tercet.list_devices(), [name for name in sys.modules if 'emulation' in name])"
    output = run_child(script)
    assert "numpy" in output
    assert "emulat" not in output.lower()


def to_torch(torch, array):
    return torch.from_numpy(array.astype(np.float64)).to("cuda", getattr(torch, array.dtype.name))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_torch_tensor_is_updated_in_place(torch, dtype):
    start, gradients, expected = problem((67, 131), dtype)
    params = [torch.nn.Parameter(to_torch(torch, start)), to_torch(torch, start).T.contiguous().T]
    optimizer = Adam(params)
    for gradient in gradients:
        optimizer.step([to_torch(torch, gradient) for _ in params])
    assert same_bits([param.detach().double().cpu().numpy() for param in params], [expected.astype(np.float64)] * 2)


def test_a_step_follows_torchs_side_streams(torch):
    start, gradients, expected = problem()
    sources = [to_torch(torch, gradient) for gradient in gradients]
    filled = [torch.zeros_like(source) for source in sources]
    optimizer = Adam([param := to_torch(torch, start)])
    torch.cuda.synchronize()
    for lag, source, gradient in zip((3, 2, 1), sources, filled):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(lag * 10**8)
            gradient.copy_(source)
            optimizer.step([gradient])
    with torch.cuda.stream(side):
        assert same_bits([param.cpu().numpy()], [expected])
