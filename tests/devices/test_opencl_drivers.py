"""What other vendors' OpenCL drivers do, played by PoCL with PyOpenCL's calls changed."""

import gc
import weakref

import numpy as np
import pytest

import tercet
from tercet import DeviceError, Matrix
from tercet.devices import registry
from tercet.devices.backends.evaluator import NumpyDevice
from tercet.kernels.codegen.joining import joined
from tests.backends import need, on, open_backend
from tests.kernels.catalogue import WORKLOADS
from tests.processes import run_python


@pytest.fixture
def cl():
    return need("pyopencl")


@pytest.fixture
def opencl(cl):
    open_backend("pocl")
    return need("tercet.devices.backends.opencl")


@pytest.fixture
def reopen(opencl):
    """Opens PoCL anew, so that nothing is compiled yet."""
    return lambda: opencl._open(open_backend("pocl").queue.device, "opencl:0")


@pytest.fixture
def auto(opencl, monkeypatch):
    """Chooses automatically on a machine with no CUDA, whose only GPU is PoCL."""
    hardware = open_backend("pocl").queue.device
    monkeypatch.setattr(opencl, "_hardware", lambda: [hardware])
    monkeypatch.setattr(opencl, "_is_gpu", lambda _: True)
    monkeypatch.setattr(registry, "_opened", {("cpu", 0): open_backend("cpu")})
    monkeypatch.setitem(registry._BUILT_IN, "cuda", list)
    return registry._best.__wrapped__


def test_the_context_and_each_program_outlive_their_use(cl, reopen, monkeypatch):
    """Intel's runtime invalidates either at its last release, even while a queue or a kernel needs it."""
    made = {"Context": [], "Program": []}

    def watched(name):
        class Watched(getattr(cl, name)):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                made[name].append(weakref.ref(self))

        monkeypatch.setattr(cl, name, Watched)

    def check_context(device, *arguments):
        assert made["Context"][0]() is not None
        usual(device, *arguments)

    kind = type(open_backend("pocl"))
    usual = kind.__init__
    monkeypatch.setattr(kind, "__init__", check_context)
    watched("Context"), watched("Program")
    device = reopen()
    made["Program"].clear()
    assert (Matrix([1.0], "float32", device) + Matrix([2.0], "float32", device)).item() == 3
    gc.collect()
    assert made["Program"] and all(program() is not None for program in made["Program"])


def test_auto_passes_over_a_gpu_with_an_old_language(cl, auto, monkeypatch):
    monkeypatch.setattr(cl.Device, "opencl_c_version", "OpenCL C 1.1 ")
    with pytest.warns(RuntimeWarning, match=r"passes over the GPU opencl:0: .* OpenCL C 1\.1, expected 1\.2 or later$"):
        assert str(auto()) == "cpu"


@pytest.mark.parametrize("can_be_exact", [True, False])
def test_auto_passes_over_a_gpu_that_cannot_build_the_source(cl, auto, monkeypatch, can_be_exact):
    build = cl.Program.build
    monkeypatch.setattr(cl.Program, "build", lambda program, _, devices: build(program, ["-Dlong=?"], devices))
    if not can_be_exact:
        monkeypatch.setattr(cl.Device, "single_fp_config", 0)
    with pytest.warns(RuntimeWarning, match="passes over the GPU opencl:0: a kernel did not compile.*error") as caught:
        assert str(auto()) == "cpu"
    (message,) = (str(warning.message) for warning in caught)
    assert "\n" not in message and len(message) < 400


def test_auto_passes_over_a_gpu_that_others_have_filled(cl, auto, monkeypatch):
    def refuse(*_):
        raise cl.MemoryError("clCreateBuffer failed: MEM_OBJECT_ALLOCATION_FAILURE")

    monkeypatch.setattr(cl.tools, "ImmediateAllocator", refuse)
    with pytest.warns(RuntimeWarning, match="passes over the GPU opencl:0: it has no free memory"):
        assert str(auto()) == "cpu"


@on("rusticl")
@pytest.mark.parametrize(("blocked", "outcome"), [("pyopencl", "llvmpipe"), ("pytools", "set PYOPENCL_NO_CACHE=1")])
def test_a_cache_that_pyopencl_cannot_write_is_done_without_or_named(device, tmp_path, blocked, outcome):
    (tmp_path / blocked).write_text("a file is in the way")
    script = f"""
    import warnings, tercet
    warnings.simplefilter("ignore")
    try:
        print(repr(tercet.get_device("{device}")))
    except tercet.DeviceError as error:
        print(error)
    """
    assert outcome in run_python(script, XDG_CACHE_HOME=tmp_path, PYOPENCL_NO_CACHE=None)


def test_a_kernel_with_a_low_limit_on_its_groups_is_refused_before_anything_changes(cl, monkeypatch):
    @tercet.kernel
    def unseen(x):
        return x + 1

    x = Matrix(np.ones(5, np.float32), device=open_backend("pocl-gpu"))
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 128)
    with pytest.raises(DeviceError, match=r"^.* groups of at most 128 work-items, and Tercet needs 256; use .*$"):
        unseen(x, out=x)
    assert x.numpy().tolist() == [1] * 5


@pytest.mark.parametrize(("name", "expected"), [("RuntimeError", DeviceError), ("MemoryError", MemoryError)])
@pytest.mark.parametrize(
    ("failing", "use"),
    [
        ("enqueue_nd_range_kernel", lambda x: x + x),
        ("Buffer", lambda x: x + x),
        ("enqueue_copy", Matrix.numpy),
        ("enqueue_copy", lambda x: Matrix([1.0], "float32", x.device)),
        ("CommandQueue.finish", lambda x: x.device.synchronize()),
        ("Context", lambda x: need("tercet.devices.backends.opencl")._open(x.device.queue.device, "opencl:0")),
    ],
    ids=["launch", "bind", "read", "write", "synchronize", "open"],
)
def test_any_error_of_the_driver_is_one_short_line(cl, monkeypatch, failing, use, name, expected):
    def fail(*_, **__):
        raise getattr(cl, name)("clSomething failed: INVALID_OPERATION\n\nand a long log")

    x = Matrix([1.0], "float32", open_backend("pocl"))
    monkeypatch.setattr(f"pyopencl.{failing}", fail)
    with pytest.raises(expected, match=r"^the OpenCL driver failed: clSomething failed: INVALID_OPERATION$"):
        use(x)


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_kernels_of_every_kind_can_be_built_as_one_program(schedule):
    class Noting(NumpyDevice):
        def compile(self, kernel):
            sources.append(kernel.source("opencl", schedule))
            return kernel

    sources, names = [], ("product", "product-float64", "convolution-and-pooling", "dropout", "scatters", "jit", "scan")
    for name in names:
        WORKLOADS[name].run(Noting())
    named = {f"_{number}": source for number, source in enumerate(dict.fromkeys(sources))}
    built = open_backend("pocl")._build(joined(named))
    assert sorted(built.kernel_names.split(";")) == sorted(f"tercet_kernel{suffix}" for suffix in named)
