"""The emulation catches the mistakes that it is there to catch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tercet
from tests import emulation
from tests.backends import emulated_gpu

STORE = "out[blockIdx.x * blockDim.x + threadIdx.x] = 1;"
NEIGHBOUR = "__shared__ float s[32]; s[threadIdx.x] = 1; {} out[threadIdx.x] = s[threadIdx.x ? threadIdx.x - 1 : 0];"


@pytest.fixture
def cupy():
    emulated_gpu()
    return emulation.cupy


def kernel(body, parameters="float *out", target="sm_90"):
    from tercet.devices.backends.cuda import nvrtc

    source = f'extern "C" __global__ void __launch_bounds__(64) test({parameters}) {{ {body} }}'
    module = emulation.cupy.cuda.Module()
    module.load(nvrtc.cached_build(source, target))
    return module.get_function("test")


def run(body):
    kernel(body)((1,), (32,), (out := emulation.cupy.zeros(32, "float32"),))
    return out.get()


def test_a_missing_barrier_shows_in_one_of_the_two_thread_orders(cupy):
    assert run(NEIGHBOUR.format("")).tolist() == [1] * 32
    with emulation.reversed_threads():
        assert np.isnan(run(NEIGHBOUR.format(""))).any()
        assert run(NEIGHBOUR.format("__syncthreads();")).tolist() == [1] * 32


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("out[threadIdx.x + 1] = 1;", "illegal memory access"),
        ("struct __align__(16) Q { float x, y, z, w; }; Q q = *(Q *)(out + 1); out[0] = q.x + q.w;", "misaligned"),
        ("struct __align__(16) Q { float x, y, z, w; }; Q q = {}; *(Q *)(out + 2) = q;", "misaligned"),
        ("__shared__ float s[31]; s[threadIdx.x] = 1;", "outside a shared"),
        ("if (threadIdx.x == 5) return; __syncthreads();", "same barrier"),
        ("if (threadIdx.x == 5) __syncthreads();", "same barrier"),
        ("if (threadIdx.x) __syncthreads(); else __syncthreads();", "same barrier"),
    ],
)
def test_a_fault_in_a_kernel_is_an_error_and_the_next_launch_works(cupy, body, fault):
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match=fault):
        run(body)
    assert run(NEIGHBOUR.format("__syncthreads();")).tolist() == [1] * 32


@pytest.mark.parametrize(
    ("body", "error"),
    [("__shared__ float s[12289]; s[0] = 1;", "too much shared"), ("__syncwarp();", "__syncwarp")],
)
def test_too_much_shared_memory_or_a_warp_intrinsic_does_not_compile(cupy, body, error):
    with pytest.raises(tercet.DeviceError, match=f"(?s){error}.*\n +1 extern"):
        kernel(body)


@pytest.mark.parametrize(
    ("grid", "block"), [((0,), (1,)), ((2**31,), (1,)), ((1, 65536), (1,)), ((1,), (0,)), ((1,), (65,)), ((1,), (8, 9))]
)
def test_a_launch_outside_the_limits_is_refused(cupy, grid, block):
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="INVALID_VALUE"):
        kernel(STORE)(grid, block, (cupy.zeros(1, "float32"),))


def test_arguments_must_match_in_number_and_type(cupy):
    function, out = kernel("out[at] = value;", "float *out, int at, float value"), cupy.zeros(2, "float32")
    at, value = np.int32(1), np.float32(2.5)
    for wrong in [(out, at), (out, 1, value), (out, at, 2.5), (out, value, at), (out.get(), at, value)]:
        with pytest.raises(TypeError, match="argument"):
            function((1,), (1,), wrong)
    function((1,), (1,), (out, at, value))
    assert out.get().tolist() == [0, 2.5]


def test_kernels_streams_and_memory_belong_to_one_gpu(cupy):
    function, near, host = kernel(STORE), cupy.zeros(1, "float32"), np.zeros(1, np.float32)
    with cupy.cuda.Device(1):
        far, far_stream = cupy.zeros(1, "float32"), cupy.cuda.Stream()
        with pytest.raises(RuntimeError, match="not current"):
            function((1,), (1,), (far,))
        with pytest.raises(RuntimeError, match="NO_BINARY_FOR_GPU"):
            kernel(STORE)
    with pytest.raises(RuntimeError, match="stream belongs"):
        function((1,), (1,), (near,), stream=far_stream)
    for stranger in (far, np.uint64(host.ctypes.data)):
        function((1,), (1,), (stranger,))
        with pytest.raises(RuntimeError, match="illegal memory access"):
            cupy.cuda.Device().synchronize()


def test_a_copy_must_stay_inside_an_allocation(cupy):
    runtime, array, host = cupy.cuda.runtime, cupy.zeros(32, "uint8"), np.zeros(33, np.uint8)
    with pytest.raises(RuntimeError, match="not allocated"):
        runtime.memcpyAsync(array.data.ptr, host.ctypes.data, 33, runtime.memcpyHostToDevice, 0)
    with pytest.raises(RuntimeError, match="not a host pointer"):
        runtime.memcpyAsync(array.data.ptr, host.ctypes.data, 32, runtime.memcpyDeviceToHost, 0)


def test_fresh_and_reused_memory_is_dirty(cupy):
    for _ in range(2):
        array = cupy.empty(12345, "float32")
        assert np.isnan(array.get()).all()
        array.fill(0)
        del array


@pytest.mark.parametrize(("non_blocking", "waits", "seen"), [(True, False, 0), (True, True, 1), (False, False, 1)])
def test_one_stream_sees_anothers_work_only_if_it_is_ordered_after_it(cupy, non_blocking, waits, seen):
    array = cupy.zeros(1, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=non_blocking) as side:
        array.fill(1)
    if waits:
        cupy.cuda.Stream.null.wait_event(side.record())
    assert array.item() == seen


def test_leaving_a_with_forgets_a_stream_that_was_chosen_with_use(cupy):
    stream = cupy.cuda.Stream().use()
    with stream:
        pass
    assert cupy.cuda.get_current_stream() is cupy.cuda.Stream.null


def test_each_thread_has_its_own_per_thread_stream(cupy):
    array, own = cupy.zeros(1, "float32"), cupy.cuda.Stream.ptds
    with own:
        array.fill(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(array.get, own).result() == 0
    assert array.get(own) == 1


def test_a_thread_gets_a_context_from_a_call_that_needs_one_and_from_set_device(cupy):
    def has_context_after(call):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: (call(), cupy.cuda.driver.ctxGetCurrent())[1] != 0).result()

    runtime, events = cupy.cuda.runtime, [cupy.cuda.Event()]
    calls = [runtime.getDevice, runtime.getDeviceCount, runtime.memGetInfo, lambda: runtime.setDevice(0), events.clear]
    assert [has_context_after(call) for call in calls] == [False, False, True, True, True]


def test_a_capture_records_kernels_and_refuses_the_rest(cupy):
    function, out = kernel(STORE), cupy.zeros((2, 2), "float32")
    with pytest.raises(RuntimeError, match="default"):
        cupy.cuda.Stream.null.begin_capture()
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        function((2,), (2,), (out,))
        for call in (stream.synchronize, out.get, lambda: cupy.asarray([1]), lambda: cupy.matmul(out, out)):
            with pytest.raises(RuntimeError, match="capture"):
                call()
        graph = stream.end_capture()
        assert not out.get().any()
        graph.launch()
        assert out.get().all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_products_and_dlpack_work_on_views(cupy, dtype):
    host = np.arange(6).reshape(2, 3).astype(dtype)
    view, out = cupy.from_dlpack(cupy.asarray(host)[::-1].T), cupy.empty((3, 3), dtype)
    cupy.matmul(view, view.T, out=out)
    assert out.get().astype(float).tolist() == (host.T.astype(float) @ host.astype(float)).tolist()


def test_emulated_kernels_have_cache_keys_of_their_own(cupy, tmp_path, monkeypatch):
    from tercet.devices.backends.cuda import nvrtc

    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path))
    kernel(STORE)
    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", lambda: (13, 0))
    kernel(STORE)
    assert nvrtc.version() == "13.0"
    assert len({path.parent for path in tmp_path.rglob("*.cubin")}) == 2
