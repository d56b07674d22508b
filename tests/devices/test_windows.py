"""The cpu back end on Windows. scripts/check_platforms.sh runs this under Wine."""

import ctypes
import os
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import pytest

import tercet
from tercet import nn
from tercet.devices.backends import cache
from tercet.devices.backends.cpu import CpuDevice, compiler
from tercet.kernels.kernel import Job, Launch
from tests.arrays import assert_same_bits, normal
from tests.backends import open_backend

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

SOURCE = "EXPORT int answer(void) { return ANSWER; }"
# Each group waits until the other has begun, which only a second thread can bring about.
RENDEZVOUS = """EXPORT void tercet_kernel(const long long *table, long long group) {
    volatile int *x = (int *)table[3];
    x[group] = 1;
    for (long long spins = 0; spins < 10000000000 && !x[1 - group]; spins++);
    x[2 + group] = x[1 - group];
}"""


def test_workers_run_beside_the_caller_and_wake_from_their_sleep():
    device = CpuDevice()
    device.set_threads(2)
    program = ctypes.cast(device._compiler.load(RENDEZVOUS).tercet_kernel, ctypes.c_void_p).value
    for _ in range(3):
        flags = tercet.Matrix.zeros(4, "int32", device)
        device.bind(program, Launch([Job(2, (), ())], 1, 1 << 30), [flags._view.buffer], b"")()
        assert flags.numpy().tolist() == [1] * 4
        time.sleep(0.05)


def test_a_product_finds_room_on_the_stack_of_a_new_thread():
    a, results = tercet.Matrix(normal(0, (70, 700)), device=open_backend("cpu")), []
    thread = threading.Thread(target=lambda: results.append((a @ a.T).numpy()))
    thread.start(), thread.join()
    assert_same_bits(results[0], (a @ a.T).numpy())


def test_the_c_library_is_found():
    source = """EXPORT float use(float *x, long long bytes) {
        __builtin_memset(x, 0, bytes), __builtin_memcpy(x + 1, x + 2, bytes), __builtin_memmove(x + 2, x + 3, bytes);
        return x[0] + x[1] * x[2];
    }"""
    use, x = open_backend("cpu")._compiler.load(source).use, np.array([9, 9, 2, 3, 5], np.float32)
    use.restype = ctypes.c_float
    assert use(x.ctypes, ctypes.c_longlong(4)) == 0 + 2 * 3


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Builds through CC, with the cache and temporary files in folders with awkward names."""
    (folder := tmp_path / "Zoë Łukasz 李").mkdir()
    monkeypatch.setenv("TERCET_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    words = [f'"{word}"' for word in open_backend("cpu")._compiler.command]
    monkeypatch.setenv("CC", " ".join([*words, "-DANSWER=42"]))
    # MinGW's own programs need the DLLs beside it, even if it is not on the PATH.
    monkeypatch.delenv("WINEPATH", raising=False)
    monkeypatch.setenv("PATH", os.path.join(os.environ["SYSTEMROOT"], "system32"))
    return lambda: compiler.first_working(SOURCE)[1].answer()


def test_a_library_is_built_once_and_leaves_no_temporary_file(answer, tmp_path, monkeypatch):
    assert answer() == 42
    monkeypatch.setattr(compiler.Compiler, "_build", None)
    assert answer() == 42
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".dll"]


def test_a_library_that_another_process_has_stored_and_loaded_serves(answer, tmp_path):
    assert answer() == 42
    (stored,) = tmp_path.rglob("*.dll")
    entry = cache.CacheEntry(".dll")
    entry._folder = stored.parent
    assert entry.store(stored.read_bytes()) == stored
    assert list(stored.parent.iterdir()) == [stored]


def test_without_a_cache_the_temporary_library_serves(answer, tmp_path):
    (next(tmp_path.iterdir()) / "cache").write_text("a file is in the way")
    assert answer() == 42


def test_the_cache_is_in_the_local_application_data(tmp_path, monkeypatch):
    monkeypatch.delenv("TERCET_CACHE_DIR", raising=False)
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "tercet"


def test_ctrl_c_ends_the_wait_for_a_background_run():
    def feed():
        yield batch
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            yield batch

    model, batch = nn.Linear(2, 1, device="numpy"), (np.ones((4, 2), np.float32), np.ones((4, 1), np.float32))
    session = tercet.TrainingSession(model, nn.MSELoss(), tercet.optim.SGD(model.parameters(), lr=0.01))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        session.start(feed())
        with pytest.raises(KeyboardInterrupt):
            session.finish()
    finally:
        signal.signal(signal.SIGINT, before)
    assert session.state is tercet.train.State.STOPPED
