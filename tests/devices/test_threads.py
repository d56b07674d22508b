"""The thread pool and its settings, the host's floating-point mode, Python threads, and fork."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.devices.backends.cpu import default_threads, processor
from tercet.optim import Adam
from tests.arrays import assert_same_bits, bits, gradients, normal, train
from tests.backends import need, on
from tests.processes import run_python

#: Enough work for several threads.
LARGE = 200_003
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def four_threads():
    before = tercet.get_num_threads()
    tercet.set_num_threads(4)
    yield
    tercet.set_num_threads(before)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("count", [0, -1, 257, 2.0, "2", True, None])
def test_a_bad_thread_count_changes_nothing(count):
    with pytest.raises((TypeError, ValueError), match="count: got"):
        tercet.set_num_threads(count)
    assert tercet.get_num_threads() == 4


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "1000"])
def test_a_bad_thread_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("TERCET_NUM_THREADS", text)
    with pytest.raises(ValueError, match="TERCET_NUM_THREADS: got"):
        default_threads()


@linux_only
def test_the_setting_bounds_the_threads_and_small_steps_start_none():
    script = """
        import os, numpy as np, tercet

        def started_by_a_step(size):
            before = len(os.listdir("/proc/self/task"))
            tercet.optim.Adam([np.zeros(size, np.float32)]).step([np.ones(size, np.float32)])
            return len(os.listdir("/proc/self/task")) - before

        print(tercet.get_num_threads(), started_by_a_step(100), started_by_a_step(1 << 20))
        tercet.set_num_threads(5)
        print(tercet.get_num_threads(), started_by_a_step(1 << 20))
    """
    assert run_python(script, TERCET_NUM_THREADS=3).split() == ["3", "0", "2", "5", "2"]


@pytest.mark.parametrize(("cores", "quota", "expected"), [(6, math.inf, 6), (6, 2.5, 3), (2, 8.0, 2), (6, 0.1, 1)])
def test_threads_respect_affinity_and_quota(monkeypatch, cores, quota, expected):
    monkeypatch.delenv("TERCET_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    monkeypatch.setattr(processor, "cpu_quota", lambda: quota)
    assert default_threads() == expected


def version_1(folder, quota):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "100000 50000", "c/cpu.max": "1 9"}, 2.0),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, 3.0),
        ("0::/", {"cpu.max": "nonsense"}, math.inf),
        ("5:cpuset:/b\n4:cpu,cpuacct:/a", version_1("a", "250000"), 2.5),
        ("4:cpu,cpuacct:/a", version_1("a", "-1"), math.inf),
        (None, {}, math.inf),
    ],
)
def test_control_group_quotas(tmp_path, membership, files, expected):
    for name, text in (files if membership is None else {**files, "membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert processor.cpu_quota(tmp_path, tmp_path / "membership") == expected


def host_keeps_subnormals():
    return bool(bits(np.float32(2.0**-100) * np.float32(2.0**-40)))


@on("cpu", "pocl")
@pytest.mark.usefixtures("four_threads")
def test_the_hosts_floating_point_mode_is_neither_obeyed_nor_changed(device):
    torch = need("torch")
    start, grads = normal(0, LARGE) * np.float32(1e-39), [g * np.float32(1e-20) for g in gradients(2, LARGE)]
    expected = train("numpy", start, grads, lr=1e-28)
    assert (np.abs(expected) < np.finfo(np.float32).smallest_normal).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        result = train(device, start, grads, lr=1e-28)
        still_flushing = not host_keeps_subnormals()
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bits(result, expected)


@on("cpu", "numpy", "pocl", "rusticl")
def test_the_host_computes_subnormals_after_moments_have_decayed(device):
    p, one, zero = (Matrix(np.full(9, value, np.float32), device=device) for value in (0, 1, 0))
    opt = Adam([p])
    opt.step([one])
    for _ in range(2000 if device.info.name == "cpu" else 20):
        opt.step([zero])
    assert (p.numpy() < 0).all()
    assert host_keeps_subnormals()


@pytest.mark.usefixtures("four_threads")
def test_two_python_threads_with_an_optimizer_each(device):
    size, rounds = (LARGE, 40) if device.info.name == "cpu" else (5000, 5)
    grads = gradients(3, size) * rounds
    gate = Barrier(2, timeout=60)

    def work(seed, together):
        if together:
            gate.wait()
        return train(device, normal(seed, size), grads, lr=0.01 * (1 + seed))

    expected = [work(seed, False) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for result, alone in zip(pool.map(work, range(2), [True] * 2), expected):
            assert_same_bits(result, alone)


#: Runs `child` in a fork, which ends as a program normally does; the alarm turns a hang into a failure.
FORK = """
import os, signal, sys, warnings

def in_a_fork(child):
    sys.stdout.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        signal.alarm(20)
        child()
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


@needs_fork
def test_a_threaded_step_works_after_fork_even_in_the_middle_of_another():
    script = """
        import threading, numpy as np, tercet

        p, q, g = np.zeros(1 << 19, np.float32), np.zeros(1 << 19, np.float32), np.ones(1 << 19, np.float32)
        opt, other, stop = tercet.optim.Adam([p], lr=0.1), tercet.optim.Adam([q]), threading.Event()

        def step_to(expected):
            opt.step([g])
            assert np.all(np.abs(p - expected) < 1e-6), p

        def keep_busy():
            while not stop.is_set():
                other.step([g])

        step_to(-0.1)
        in_a_fork(lambda: step_to(-0.2))
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(3):
            in_a_fork(lambda: step_to(-0.2))
        stop.set()
        step_to(-0.2)
        print("done")
    """
    assert run_python(FORK, script, TERCET_NUM_THREADS=3) == "done"


@needs_fork
@on("pocl")
def test_opencl_after_fork_is_an_error_and_not_a_hang(device):
    script = f"""
        import numpy as np, tercet

        p, g = (tercet.Matrix(np.full(1 << 20, value, np.float32), device="{device}") for value in (0, 1))
        opt = tercet.optim.Adam([p], lr=0.1)

        def child():
            for call in (lambda: opt.step([g]), p.numpy, p.device.synchronize):
                try:
                    call()
                except tercet.DeviceError as error:
                    print("spawn" in str(error))

        # Work is still queued at the fork.
        for _ in range(20):
            opt.step([g])
        in_a_fork(child)
        opt.step([g])
        assert np.all(np.abs(p.numpy() + 2.1) < 1e-5)
    """
    assert run_python(FORK, script).split() == ["True"] * 3
