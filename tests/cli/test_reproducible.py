"""`tercet train --reproducible` ends with the conformance suite's pinned weights, however it is run."""

import ctypes
import ctypes.util
import hashlib
import os
import platform
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tercet
from tercet.conformance import runs
from tercet.devices import registry
from tercet.devices.backends.cpu import CpuDevice
from tercet.matrix.ops import products
from tests.backends import missing, need, open_backend, slowly
from tests.cli.training import DATA, bits
from tests.processes import run_python

MLP, CNN = runs.RUNS
each_run = pytest.mark.parametrize("run", runs.RUNS, ids=lambda run: run.model)


def options(run):
    """Writes the run's data, and gives the flags that repeat it."""
    (x, y, _), (test_x, test_y, _) = runs.strokes(run.examples, 0), runs.strokes(runs.TEST_EXAMPLES, 1)
    np.savez(f"{run.model}.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    flags = f"--data {run.model}.npz --model {run.model} --epochs {run.epochs}"
    return f"{flags} --optimizer adam --lr {runs.RATE} --batch-size {runs.BATCH} --reproducible --seed 0"


@each_run
def test_the_printed_checksum_is_that_of_the_saved_weights(command, run):
    assert command.status(f"train out.npz {options(run)}") == 0
    saved = b"".join(data for _, data in sorted(bits("out.npz").items()))
    assert hashlib.sha256(saved).hexdigest()[:16] == run.checksum == command.out.split()[-1]


@each_run
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_thread_count(command, run, threads):
    cpu = open_backend("cpu")
    before = cpu.threads
    cpu.set_threads(threads)
    try:
        assert command(f"train {options(run)}")["checksum"] == run.checksum
    finally:
        cpu.set_threads(before)


# The emulation runs cnn under the GPU schedule, and builds its kernels far sooner than PoCL does.
@pytest.mark.parametrize(
    ("device", "run"),
    [("pocl", MLP), ("pocl", CNN), slowly("pocl-gpu", MLP), ("cuda", MLP), ("cuda", CNN)],
    indirect=["device"],
    ids=lambda value: getattr(value, "model", value),
)
def test_a_run_moves_to_another_device_and_back_within_its_epochs(command, interrupt, name_of, device, run):
    interrupt(f"train out.safetensors {options(run)}", 1)
    interrupt(f"train out.safetensors --resume --device {name_of(device)}", 4)
    assert f" on {device} " in command.log
    assert command("train out.safetensors --resume")["checksum"] == run.checksum


@pytest.mark.slow
@pytest.mark.usefixtures("command")
def test_clang_gives_what_the_default_compiler_does():
    if not shutil.which("clang"):
        missing("clang", "it is not on the PATH")
    script = f"""
    import tercet, tercet.cli
    assert tercet.get_device("cpu").info.description.endswith("clang")
    for flags in {[options(run) for run in runs.RUNS]}:
        assert tercet.cli.main(["train", *flags.split()]) == 0
    """
    lines = run_python(script, CC="clang").splitlines()
    assert [line.split()[-1] for line in lines] == [run.checksum for run in runs.RUNS]


def test_no_path_reaches_a_vendors_product(command, interrupt, name_of, monkeypatch):
    asked = []

    class WithVendor(CpuDevice):
        def gemm(self, *operands):
            asked.append(operands)

    # Every product counts as large, in the plans that are made for this new device.
    monkeypatch.setattr(products, "_VENDOR_PRODUCTS", 0)
    device = f"--device {name_of(WithVendor())}"
    for run in runs.RUNS:
        interrupt(f"train out.safetensors {options(run)} {device}", 2)
        command(f"train out.safetensors --resume {device}")
        for line in ("train out.safetensors new.npz", "train --model out.safetensors", "evaluate new.npz"):
            line += f" --data {run.model}.npz {device}" + " --epochs 1" * line.startswith("train")
            command(f"{line} --reproducible")
            assert not asked
            command(line)
            assert asked
            asked.clear()


def test_a_named_device_that_is_not_exact_is_refused(command, monkeypatch):
    command(f"train out.safetensors {DATA} --epochs 1 --reproducible")
    reason = "--reproducible: got the device numpy, which is not exact"
    assert reason in command.error(f"train new.safetensors {DATA} --reproducible --device numpy")
    assert reason in command.error("train out.safetensors --resume --epochs 2 --device numpy")
    monkeypatch.setenv("TERCET_DEVICE", "numpy")
    assert reason in command.error("evaluate out.safetensors --data data.npz --reproducible")
    assert not os.path.exists("new.safetensors")


def test_auto_passes_over_a_device_that_is_not_exact(command, monkeypatch):
    monkeypatch.delenv("TERCET_DEVICE")
    monkeypatch.setattr(registry, "_best", lambda: open_backend("numpy"))
    assert command(f"train {options(MLP)}")["checksum"] == MLP.checksum and " on cpu " in command.log
    cpu = open_backend("cpu")
    monkeypatch.setattr(cpu, "info", replace(cpu.info, exact=False))
    assert "not exact" in command.error(f"train {options(MLP)}")


def test_a_host_that_flushes_subnormals_gives_the_same_bits_and_a_warning(command):
    torch, line = need("torch"), f"train {options(CNN)}"
    command(line)
    assert "Warning" not in command.log
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        assert command(line)["checksum"] == CNN.checksum
    finally:
        torch.set_flush_denormal(False)
    assert "flushes subnormals" in command.log


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="uses x86's constants")
@pytest.mark.parametrize("mode", [0x400, 0x800, 0xC00], ids=["down", "up", "towards zero"])
def test_another_rounding_mode_on_the_host_is_refused(command, mode):
    set_rounding = ctypes.CDLL(ctypes.util.find_library("m")).fesetround
    assert set_rounding(mode) == 0
    try:
        message = command.error(f"train {DATA} --reproducible")
    finally:
        set_rounding(0)
    assert "rounding mode" in message


def test_pytorch_reaches_the_pinned_loss():
    """The pinned values came from Tercet, so another library vouches for the run that has no dropout."""
    torch = need("torch")
    nn = torch.nn
    ours, _ = runs.recipes.cnn((1, 12, 12), runs.CLASSES, tercet.get_device("numpy"))
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 128), nn.ReLU(), nn.Linear(128, 8))
    weights = (torch.tensor(array.numpy()) for array in ours.initialize(0).state_dict().values())
    model.load_state_dict(dict(zip(model.state_dict(), weights)))
    optimizer = torch.optim.Adam(model.parameters(), lr=runs.RATE)

    def loss(x, y):
        return nn.functional.cross_entropy(model(torch.tensor(np.asarray(x))), torch.tensor(y))

    batches, test = runs.Batches(runs.strokes(CNN.examples, 0), runs.BATCH, 0), runs.strokes(runs.TEST_EXAMPLES, 1)
    for epoch in range(CNN.epochs):
        for batch in batches.rest_of_epoch(epoch * len(batches)):
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
    assert loss(test.inputs(slice(None)), test.y).item() == pytest.approx(CNN.loss, rel=1e-3)
