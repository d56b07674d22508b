"""Finding devices by name, by TERCET_DEVICE and automatically."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import DeviceError, Matrix
from tercet.devices import DeviceInfo, registry
from tercet.devices.backends.evaluator import NumpyDevice
from tests.backends import need, on
from tests.processes import FIRST_STEP, run_python


class Named(NumpyDevice):
    def __init__(self, name):
        self.info = DeviceInfo(name, "a stand-in", memory="host", schedule="cpu", exact=False)


def absent():
    raise DeviceError("there is none; install it")


@pytest.fixture
def fresh_registry(monkeypatch):
    def forget():
        registry._best.cache_clear()
        registry._cpu_or_fallback.cache_clear()

    monkeypatch.setattr(registry, "_opened", {})
    forget()
    yield
    forget()


@pytest.fixture
def machine(fresh_registry, monkeypatch):
    """Sets the back ends to stand-ins. OpenCL lists its GPUs first and then one CPU driver."""

    def install(cuda=0, opencl_gpus=0, broken=()):
        def backend(name, count):
            names = [f"{name}:{index}" for index in range(count)]
            openers = [absent if each in broken else lambda each=each: Named(each) for each in names]
            return (lambda: openers) if count else absent

        opencl = SimpleNamespace(devices=backend("opencl", opencl_gpus + 1), gpu_count=lambda: opencl_gpus)
        monkeypatch.setitem(sys.modules, "tercet.devices.backends.opencl", opencl)
        monkeypatch.setitem(registry._BUILT_IN, "cuda", backend("cuda", cuda))
        monkeypatch.setitem(registry._BUILT_IN, "cpu", lambda: [lambda: Named("cpu")])

    return install


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({"cuda": 2, "opencl_gpus": 1}, "cuda:0"),
        ({"cuda": 2, "opencl_gpus": 1, "broken": ("cuda:0",)}, "cuda:1"),
        ({"opencl_gpus": 2}, "opencl:0"),
        ({"cuda": 1, "opencl_gpus": 2, "broken": ("cuda:0", "opencl:0")}, "opencl:1"),
        ({"opencl_gpus": 1, "broken": ("opencl:0",)}, "cpu"),
        ({}, "cpu"),
    ],
)
def test_auto_takes_cuda_then_an_opencl_gpu_then_the_cpu(machine, hardware, expected):
    machine(**hardware)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert str(tercet.get_device()) == str(tercet.get_device(None)) == str(tercet.get_device("auto")) == expected
    assert [str(warning.message) for warning in caught] == [
        f"Tercet passes over the GPU {name}: there is none; install it" for name in hardware.get("broken", ())
    ]


def test_a_name_always_gives_the_same_device(machine):
    machine(cuda=2)
    assert tercet.get_device("cuda") is tercet.get_device("cuda:0") is tercet.get_device(" CUDA:0 ")
    assert str(tercet.get_device("cuda:1")) == "cuda:1"


def test_only_usable_devices_are_listed_and_the_scan_says_why(machine):
    machine(opencl_gpus=1, broken=("opencl:0",))
    assert [str(device) for device in tercet.list_devices()] == ["opencl:1", "cpu", "numpy"]
    failures = {name: str(found) for name, found in registry.scan_devices() if isinstance(found, DeviceError)}
    assert failures == dict.fromkeys(["cuda", "opencl:0"], "there is none; install it")


@on("pocl")
def test_every_listed_device_opens_by_its_name(device):
    listed = tercet.list_devices()
    assert {device, tercet.get_device("cpu"), tercet.get_device("numpy")} <= set(listed)
    assert [tercet.get_device(each.info.name) for each in listed] == listed


def test_the_variable_sets_auto_but_not_a_name(machine, monkeypatch):
    machine(cuda=2)
    monkeypatch.setenv("TERCET_DEVICE", "cuda:1")
    assert str(tercet.get_device()) == str(Matrix([1.0]).device) == "cuda:1"
    assert str(tercet.get_device("numpy")) == "numpy"
    assert str(tercet.asmatrix(np.ones(2)).device) == "cpu"
    monkeypatch.setenv("TERCET_DEVICE", "numpy")
    assert str(tercet.asmatrix(np.ones(2)).device) == "numpy"
    monkeypatch.setenv("TERCET_DEVICE", "")
    assert str(tercet.get_device()) == "cuda:0"


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("cuda", DeviceError, "'cuda' is not usable: there is none; install it"),
        ("opencl:1", DeviceError, r"'opencl:1' is not usable: .* has 1 device"),
        ("cpu:1", DeviceError, r"'cpu:1' is not usable: .* has 1 device"),
        ("gpu", ValueError, "'gpu', expected auto or one of cuda, opencl, cpu, numpy"),
        ("cuda:-1", ValueError, "'cuda:-1'"),
        ("cuda:", ValueError, "'cuda:'"),
    ],
)
def test_a_missing_device_is_never_replaced(machine, monkeypatch, name, error, message):
    machine()
    with pytest.raises(error, match=f"^device.*{message}"):
        tercet.get_device(name)
    monkeypatch.setenv("TERCET_DEVICE", name)
    with pytest.raises(error, match=f"^TERCET_DEVICE.*{message}"):
        tercet.get_device()


def test_a_number_is_no_device():
    with pytest.raises(TypeError, match="device: got 0"):
        tercet.get_device(0)


@pytest.mark.usefixtures("fresh_registry")
@pytest.mark.parametrize(("name", "library", "extra"), [("cuda", "cupy", "cuda12"), ("opencl", "pyopencl", "opencl")])
def test_a_missing_library_says_what_to_install(monkeypatch, name, library, extra):
    monkeypatch.delitem(sys.modules, f"tercet.devices.backends.{name}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(DeviceError, match=f"cannot be imported.*install Tercet's '{extra}'"):
        tercet.get_device(name)


@pytest.mark.usefixtures("fresh_registry")
def test_opencl_without_a_driver_says_what_to_install(monkeypatch):
    cl = need("pyopencl")

    def no_platforms():
        raise cl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(cl, "get_platforms", no_platforms)
    with pytest.raises(DeviceError, match=r"no OpenCL driver.*pocl"):
        tercet.get_device("opencl")


def test_a_package_adds_a_back_end_and_a_broken_one_harms_no_other(machine, monkeypatch, tmp_path):
    machine()
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    points = "[tercet.backends]\ntoy = toy_backend:devices\nbroken = toy_backend:nothing\nnumpy = toy_backend:devices\n"
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "toy_backend", SimpleNamespace(devices=lambda: [lambda: Named("toy")]))
    assert str(tercet.get_device("toy")) == "toy"
    assert [str(device) for device in tercet.list_devices()] == ["opencl:0", "cpu", "numpy", "toy"]
    with pytest.raises(DeviceError, match="toy_backend:nothing failed"):
        tercet.get_device("broken")


def test_training_on_the_host_imports_no_optional_library():
    script = "import sys; print(sorted({'cupy', 'pyopencl', 'torch', 'jax'} & sys.modules.keys()))"
    assert run_python(FIRST_STEP, script) == "[]"
