"""Which C compiler is used, and what happens without one."""

import importlib.util
import shutil
import sys

import pytest

from tercet import DeviceError
from tercet.devices.backends.cpu.compiler import first_working
from tests.backends import missing
from tests.processes import FIRST_STEP, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

SOURCE = "#ifndef ANSWER\n#define ANSWER 42\n#endif\nint answer(void) { return ANSWER; }"


@pytest.fixture
def gcc():
    return shutil.which("gcc") or missing("gcc", "it is not on the PATH")


@pytest.fixture
def install(tmp_path, monkeypatch, gcc):
    """Writes a program into a folder that is first on the PATH. `$GCC` in it is the real compiler."""
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\nGCC='{gcc}'\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return write


BROKEN = "echo 'stdio.h is missing' >&2; exit 1"


def test_cc_may_hold_flags(install, monkeypatch):
    monkeypatch.setenv("CC", "gcc -DANSWER=7")
    assert first_working(SOURCE)[1].answer() == 7


def test_cc_may_be_a_path_with_spaces(install, monkeypatch):
    monkeypatch.setenv("CC", install("my compiler", 'exec "$GCC" -DANSWER=7 "$@"'))
    assert first_working(SOURCE)[1].answer() == 7


@pytest.mark.parametrize(
    ("value", "message"),
    [("no-such-compiler", "names no program"), ("broken-cc", "stdio.h is missing"), ("'gcc", "cannot be read")],
)
def test_a_bad_cc_is_never_replaced(install, monkeypatch, value, message):
    install("broken-cc", BROKEN)
    monkeypatch.setenv("CC", value)
    with pytest.raises(DeviceError, match=message):
        first_working(SOURCE)


def test_the_usual_names_are_tried_in_turn(install):
    install("cc", BROKEN)
    install("gcc", 'exec "$GCC" -DANSWER=1 "$@"')
    install("clang", 'exec "$GCC" -DANSWER=2 "$@"')
    chosen, library = first_working(SOURCE)
    assert (chosen.name, library.answer()) == ("gcc", 1)
    assert chosen.command[-1].endswith("=native")


def test_a_compiler_that_cannot_tune_for_the_host_still_serves(install):
    install("cc", 'case "$*" in *=native*) exit 1;; esac; exec "$GCC" -DANSWER=1 "$@"')
    assert first_working(SOURCE)[1].answer() == 1


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-funsafe-math-optimizations"])
def test_fast_math_in_cc_does_not_change_the_hosts_mode(install, flag):
    """With such a flag gcc links start-up code that makes the whole process flush subnormals."""
    script = f"""
        import numpy as np
        from tercet.devices.backends.cpu.compiler import first_working
        first_working({SOURCE!r})
        print((np.float32(2.0**-100) * np.float32(2.0**-40)).view(np.uint32))
    """
    assert run_python(script, CC=f"gcc {flag}") == str(1 << 9)


@pytest.mark.skipif(importlib.util.find_spec("ziglang") is None, reason="the ziglang extra is not installed")
def test_ziglang_serves_when_there_is_no_other_compiler(tmp_path):
    script = "info = tercet.get_device('cpu').info; print(info.exact, info.description.endswith('zig cc'))"
    assert run_python(FIRST_STEP, script, PATH=tmp_path, CC=None) == "True True"


FALLBACK = """
import sys, warnings
import numpy as np, tercet

{prepare}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        p = np.zeros(5000, np.float32)
        opt = tercet.optim.Adam([p], lr=0.1)
        for _ in range(3):
            opt.step([np.ones_like(p)])
        assert np.all(np.abs(p + 0.3) < 1e-6), p
    tercet.set_num_threads(2)
    print(tercet.get_device("auto"), *tercet.list_devices(), tercet.get_num_threads())
print(*(f"{{warning.category.__name__}}: {{warning.message}}" for warning in caught), sep="\\n")
try:
    tercet.get_device("cpu")
except tercet.DeviceError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("cause", "reason"),
    [("absent", "install gcc or clang"), ("broken", "stdio.h is missing")],
)
def test_without_a_compiler_numpy_arrays_train_with_one_warning(install, tmp_path, cause, reason):
    prepare = "sys.modules.update(cupy=None, pyopencl=None, ziglang=None)"
    if cause == "broken":
        install("cc", BROKEN)
    devices, warning, error = run_python(FALLBACK.format(prepare=prepare), PATH=tmp_path).splitlines()
    assert devices == "numpy numpy 1"
    assert warning.startswith("RuntimeWarning: Tercet falls back to its slower numpy device")
    assert error.startswith("device 'cpu' is not usable")
    assert reason in warning
    assert reason in error
