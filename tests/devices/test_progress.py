"""A long wait for the compiler shows on a terminal, and nowhere else."""

import io
import sys
import time

import pytest

import tercet
from tercet import Matrix
from tercet.devices.backends import progress
from tercet.devices.backends.cpu import CpuDevice
from tests.backends import need, open_backend


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def fresh_line(monkeypatch):
    monkeypatch.setattr(progress, "_line", progress._Line())


@pytest.mark.parametrize(("stream", "patience"), [(Terminal, 0), (Terminal, 3600), (io.StringIO, 0)])
def test_only_a_long_wait_on_a_terminal_is_shown_and_it_leaves_a_clean_line(stream, patience, monkeypatch, tmp_path):
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path))
    x = Matrix([[1.0, 2.0]], "float32", CpuDevice())
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(sys, "stderr", output := stream())
    assert tercet.jit(lambda: (x.T @ x).sum(0).max())().item() == 6
    lines = output.getvalue().split("\r")
    if (stream, patience) == (Terminal, 0):
        assert "compiling kernels" in lines[1] and " left, " in lines[1] and lines[-2].isspace()
    else:
        assert lines == [""]


def test_one_slow_build_is_shown_while_it_runs(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(sys, "stderr", output := Terminal())
    with progress.compiling():
        deadline = time.monotonic() + 60
        while not output.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert "0 done" in output.getvalue()


def test_pocl_builds_a_steps_kernels_as_one_program_and_their_first_runs_count(monkeypatch):
    cl, shared = need("pyopencl"), open_backend("pocl")
    device, built = type(shared)(cl.CommandQueue(shared.queue.context), "opencl:9"), []
    x, build = Matrix([[1.0, 2.0], [3.0, 4.0]], "float32", device), device._build
    monkeypatch.setattr(device, "_build", lambda source: built.append(source) or build(source))
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", output := Terminal())
    function = tercet.jit(lambda: ((x @ x + 1) @ x.astype("float16")).max(1).argmax() + (x.T - x).sum(0))
    assert function().tolist() == [0, 2]
    assert len(built) == 1 and len(function.report().sources) > 4 and output.getvalue().count("compiling") > 4
