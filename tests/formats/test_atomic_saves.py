import errno
import os
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tercet
from tercet.formats.io import atomic
from tests.processes import TIMEOUT_SECONDS, run_python, start_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")

OLD, NEW = {"w": np.zeros(3)}, {"w": np.ones(30_000)}


def fail(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture(params=["unnamed", "named", "no links"])
def path(request, tmp_path, monkeypatch):
    """A file that holds OLD, on each kind of system."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", fail(errno.EPERM))
    # The tests watch fsync, which macOS would otherwise not reach.
    monkeypatch.delattr("fcntl.F_FULLFSYNC", raising=False)
    tercet.save(tmp_path / "w", OLD)
    return tmp_path / "w"


def holds(path, weights):
    return np.array_equal(tercet.read_weights(path)["w"], weights["w"])


def test_the_whole_file_is_synced_before_the_rename_and_the_folder_after_it(path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd)), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    tercet.save(path, NEW)
    file, rename, folder = events[-3:]
    assert (file.st_ino, file.st_size, rename) == (path.stat().st_ino, path.stat().st_size, "rename")
    assert folder.st_ino == path.parent.stat().st_ino
    assert holds(path, NEW) and os.listdir(path.parent) == ["w"]


def as_on_macos(monkeypatch, refusal=None):
    """A stand-in for F_FULLFSYNC. Gives the list in which each sync, with its file's inode, and the rename appear."""
    events, replace = [], os.replace

    def full_sync(descriptor, command):
        assert command == 51
        if refusal:
            fail(refusal)()
        events.append(("full", os.fstat(descriptor).st_ino))

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(("plain", os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    return events


@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_macos_flushes_the_drive_where_the_file_system_allows_it(path, refusal, monkeypatch):
    events, kind = as_on_macos(monkeypatch, refusal), "plain" if refusal else "full"
    tercet.save(path, NEW)
    assert events[-3:] == [(kind, path.stat().st_ino), "rename", (kind, path.parent.stat().st_ino)]


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_flush_that_loses_data_on_macos_is_not_taken_for_a_refusal(path, number, monkeypatch):
    as_on_macos(monkeypatch, number)
    with pytest.raises(OSError) as error:
        tercet.save(path, NEW)
    assert (error.value.errno, error.value.filename) == (number, str(path))
    assert holds(path, OLD) and os.listdir(path.parent) == ["w"]


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_late_failure_names_the_file_and_leaves_only_the_old_one(path, call, monkeypatch):
    monkeypatch.setattr(os, call, fail(errno.ENOSPC))
    with pytest.raises(OSError) as error:
        tercet.save(path, NEW)
    assert (error.value.errno, error.value.filename) == (errno.ENOSPC, str(path))
    assert holds(path, OLD) and os.listdir(path.parent) == ["w"]


def test_ctrl_c_leaves_only_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), atomic.replacing(str(path)) as out:
        out.write(b"half")
        raise KeyboardInterrupt
    assert holds(path, OLD) and os.listdir(path.parent) == ["w"]


def test_a_disk_that_fills_at_any_point_leaves_the_old_file(tmp_path):
    names = ["w.json", "w.npz", "w.safetensors"]
    for name in names:
        tercet.save(tmp_path / name, {"tensor": np.zeros(3)})
    script = f"""
        import errno, os, resource, numpy as np, tercet, tercet.formats.weights.files, tercet.formats.weights.models
        os.chdir({str(tmp_path)!r})
        for room in (0, 20, 5_000, 100_000, 240_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
            for name in {names}:
                try:
                    tercet.save(name, dict(tensor=np.ones(30_000)))
                except OSError as error:
                    print(errno.errorcode[error.errno], error.filename)
    """
    assert run_python(script).splitlines() == [f"EFBIG {name}" for name in names] * 5
    assert sorted(os.listdir(tmp_path)) == names
    assert all(tercet.read_weights(tmp_path / name)["tensor"].tolist() == [0] * 3 for name in names)


@pytest.mark.parametrize(
    ("call", "survivor"), [("zlib.crc32", OLD), ("os.fsync", OLD), ("os.replace", OLD), ("os.unlink", NEW)]
)
def test_a_kill_leaves_one_whole_file_and_the_next_save_clears_up(call, survivor, tmp_path):
    tercet.save(path := tmp_path / "w", OLD)
    process = start_python(f"""
        import os, signal, zlib, numpy as np, tercet, tercet.formats.weights.files
        {call} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        tercet.save({str(path)!r}, dict(w=np.ones(30_000)))
    """)
    process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == -signal.SIGKILL
    assert holds(path, survivor)
    if unnamed := atomic._open_unnamed(str(tmp_path), 0o600):
        unnamed.close()
        assert len(list(tmp_path.glob("*.partial"))) == (call == "os.replace")
    tercet.save(path, OLD)
    assert os.listdir(tmp_path) == ["w"]


def test_saves_at_the_same_time_never_show_a_mixed_file(path):
    def save_and_read(number):
        tercet.save(path, {"w": np.full(30_000, number)})
        return len(set(tercet.read_weights(path)["w"].tolist()))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_read, range(12))) == {1}
    assert os.listdir(path.parent) == ["w"]


def test_a_link_is_followed_and_permissions_are_kept(path):
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path.name)
    tercet.save(link, NEW)
    assert link.is_symlink() and holds(path, NEW) and stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_new_file_follows_the_umask_and_may_have_a_long_name(path):
    before = os.umask(0o027)
    try:
        tercet.save(new := path.with_name("n" * 255), NEW)
    finally:
        os.umask(before)
    assert stat.S_IMODE(new.stat().st_mode) == 0o640


def test_a_write_protected_file_is_not_replaced(path, monkeypatch):
    path.chmod(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match=str(path)):
        tercet.save(path, NEW)
    assert holds(path, OLD)


@pytest.mark.parametrize(
    ("name", "kind"), [("absent/w", FileNotFoundError), ("absent/", FileNotFoundError), (".", IsADirectoryError)]
)
def test_a_path_that_cannot_be_a_file_is_named(name, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kind) as error:
        tercet.save(name, OLD)
    assert error.value.filename == name and not os.listdir()
