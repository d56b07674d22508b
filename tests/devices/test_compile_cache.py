"""The disk cache survives damage, crashes and company."""

import os
import shutil
import signal
import sys
from contextlib import suppress

import pytest

from tercet.devices.backends import cache
from tercet.devices.backends.cache import cache_folder
from tercet.devices.backends.cpu import compiler, processor
from tercet.devices.backends.cpu.compiler import Compiler, first_working
from tests.processes import FIRST_STEP, TIMEOUT_SECONDS, finish, run_python, start_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

SOURCE = "int answer(void) { return 42; }"
LOAD = f"""
from tercet.devices.backends.cpu.compiler import first_working
assert first_working({SOURCE!r})[1].answer() == 42
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each run of the compiler."""
    sources, original = [], Compiler._build
    monkeypatch.setattr(Compiler, "_build", lambda self, *rest: sources.append(rest[0]) or original(self, *rest))
    return sources


def answer(source=SOURCE):
    return first_working(source)[1].answer()


def entries(folder):
    return sorted(folder.rglob("*.so"))


def test_a_source_is_built_once(folder, builds):
    assert [answer(), answer(SOURCE.replace("42", "43")), answer()] == [42, 43, 42]
    assert len(builds) == len(entries(folder)) == 2
    assert folder.stat().st_mode & 0o077 == 0


def test_a_full_cache_drops_what_has_gone_unused_for_longest(folder, builds, monkeypatch):
    sources = [SOURCE.replace("42", str(number)) for number in range(5)]
    for source in sources[:4]:
        answer(source)
    for path in entries(folder):
        os.utime(path, (0, 0))
    (stranger := folder / "kernels" / "notes.txt").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(cache, "MOST_BYTES", int(3.3 * entries(folder)[0].stat().st_size))
    monkeypatch.setattr(cache, "_PRUNING_INTERVAL", 1)
    assert [answer(sources[at]) for at in (1, 4, 1, 4)] == [1, 4, 1, 4]
    assert len(builds) == 5 and len(entries(folder)) == 2 and len(list(stranger.parent.iterdir())) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-1] + b"\xff",
    ],
    ids=["truncated", "empty", "altered"],
)
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    assert answer() == 42
    (entry,) = entries(folder)
    damaged = damage(entry.read_bytes())
    # A new file, because this process has the old one mapped.
    entry.unlink()
    entry.write_bytes(damaged)
    assert [answer(), answer()] == [42, 42]
    assert len(builds) == 2


def test_a_process_killed_while_it_stores_leaves_no_entry(folder):
    script = "import os, signal\nos.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    process = start_python(script, LOAD)
    process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == -signal.SIGKILL
    assert any(path.is_file() for path in folder.rglob("*"))
    assert entries(folder) == []
    assert answer() == 42


def test_a_compiler_killed_halfway_leaves_no_entry(folder, tmp_path, monkeypatch):
    real = first_working("")[0].command
    wrapper, once = tmp_path / "flaky-cc", tmp_path / "once"
    wrapper.write_text(
        f"#!/bin/sh\n[ -e '{once}' ] || exec {' '.join(real)} \"$@\"\n"
        'while [ "$1" != -o ]; do shift; done\nprintf half > "$2"\nkill -9 $$\n'
    )
    wrapper.chmod(0o755)
    once.touch()
    shutil.rmtree(folder)
    monkeypatch.setenv("CC", str(wrapper))
    with pytest.raises(compiler.DeviceError, match="status -9"):
        answer()
    assert entries(folder) == []
    once.unlink()
    assert answer() == 42


def test_several_cold_starts_at_once(folder):
    processes = [start_python(FIRST_STEP) for _ in range(3)]
    try:
        for process in processes:
            finish(process)
    finally:
        for process in processes:
            with suppress(OSError):
                process.kill()
    assert entries(folder)
    assert list(folder.rglob("*.partial")) == []
    warm = "from tercet.devices.backends.cpu.compiler import Compiler\nCompiler._build = None"
    assert run_python(warm, FIRST_STEP, "print(tercet.asmatrix(p).device)") == "cpu"


def test_a_read_only_cache_serves_what_it_has_and_builds_the_rest(folder, builds, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only file system")

    assert answer() == 42
    # Permissions would not stop root, so the write itself is refused.
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert [answer(), answer(SOURCE.replace("42", "43"))] == [42, 43]
    assert len(builds) == 2
    assert len(entries(folder)) == 1


def test_a_cache_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert cache_folder() is None
    assert answer() == 42


def test_a_folder_that_anyone_can_write_is_not_used(folder, builds):
    assert answer() == 42
    folder.chmod(0o777)
    assert [answer(), answer(SOURCE.replace("42", "43"))] == [42, 43]
    assert len(builds) == 3
    assert len(entries(folder)) == 1


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_not_used(folder):
    assert cache_folder() == folder
    os.chown(folder, 12345, -1)
    assert cache_folder() is None


def test_two_processor_models_get_two_entries(folder, builds, monkeypatch):
    for model in ("old", "new", "old"):
        monkeypatch.setattr(processor, "identity", lambda model=model: ("one name", model))
        assert answer() == 42
    assert len(builds) == len({path.parent for path in entries(folder)}) == 2


def test_a_replaced_compiler_or_new_flags_get_new_entries(builds):
    found = first_working(SOURCE)[0]
    for changed in (found._replace(stamp="upgraded"), found._replace(command=(*found.command, "-DFLAG")), found):
        assert changed.load(SOURCE).answer() == 42
    assert len(builds) == 3


def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TERCET_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/tercet"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "tercet"


def test_only_abandoned_partial_files_are_removed():
    entry = cache.CacheEntry(".so", "source")
    stored = entry.store(b"binary")
    abandoned, in_progress = stored.with_name("a.partial"), stored.with_name("b.partial")
    for path in (abandoned, in_progress):
        path.write_bytes(b"bin")
    for path in (abandoned, stored):
        os.utime(path, (0, 0))
    assert entry.find() == stored
    assert set(stored.parent.iterdir()) == {stored, in_progress}
