"""What a killed save leaves goes with the next one, and nothing else does. These tests also run on Windows."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import tercet
from tercet.formats.io import atomic, temporaries
from tests.processes import TIMEOUT_SECONDS, start_python

MODEL = {"w": np.arange(3.0)}
RELEASED = ".w.0123456789abcdef.partial"

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX locks or links")


@pytest.fixture(autouse=True)
def _with_named_temporary_files_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def leave(name, age=3600):
    with open(name, "wb"):
        pass
    os.utime(name, (time.time() - age,) * 2)


def hidden():
    return {name for name in os.listdir() if name.startswith(".")}


def paused_save():
    """A process that has closed its temporary file, and renames it when it gets a line."""
    script = """
        import os, sys, numpy as np, tercet
        replace = os.replace
        os.replace = lambda *paths: (print(flush=True), sys.stdin.readline(), replace(*paths))
        tercet.save("w", dict(w=np.ones(3)))
    """
    process = start_python(script, options={"stdin": subprocess.PIPE})
    assert process.stdout.readline() == "\n", process.communicate()
    return process


def test_a_killed_save_is_cleared_up_even_in_a_large_folder_and_a_paused_one_is_not(monkeypatch):
    monkeypatch.setattr(temporaries, "_MANY_FILES", -1)
    tercet.save("w", MODEL)
    with paused_save() as running:
        of_running = hidden()
        with paused_save() as killed:
            killed.kill()
        assert hidden() > of_running != set()
        for name in of_running:
            if name.endswith(".partial"):
                os.utime(name, (0, 0))
        tercet.save("w", MODEL)
        assert hidden() == of_running
        assert running.communicate("\n", TIMEOUT_SECONDS) == ("", "")
    assert os.listdir() == ["w"] and tercet.read_weights("w")["w"].tolist() == [1, 1, 1]


def test_a_save_that_was_under_way_does_not_hide_one_that_was_killed_meanwhile():
    target = os.path.realpath("w")
    with paused_save() as killed:
        killed.kill()
    with temporaries.reserved(target):
        pass
    tercet.save("w", MODEL)
    assert os.listdir() == ["w"]


def test_more_saves_than_slots_in_one_process_leave_each_other_alone(monkeypatch):
    monkeypatch.setattr(temporaries, "_ABANDONED_SECONDS", -60)
    with ExitStack() as stack:
        for number in range(temporaries._SLOTS + 3):
            stack.enter_context(atomic.replacing("w")).write(b"%d" % number)
    with open("w", "rb") as file:
        assert file.read() == b"0" and os.listdir() == ["w"]


def test_threads_that_race_for_one_path_all_succeed():
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(atomic.write_bytes, ["w"] * 60, [b"data"] * 60))
    assert os.listdir() == ["w"]


@pytest.mark.parametrize("name", ["w", "[a].+(b" + "é" * 50])
def test_a_file_of_the_first_release_or_another_machine_goes_once_it_is_old_and_before_the_save_needs_room(name):
    young = f".{name[:48]}.{'1' * 16}.partial"
    leave(young, age=60)
    for old in (f"{'2' * 16}.partial", f"{'3' * 16}.partial", f"{'3' * 8}.partial.lock", f"{'4' * 8}.partial.lock"):
        leave(f".{name[:48]}.{old}")
    before = hidden()
    with atomic.replacing(name):
        assert hidden() & before == {young}
    assert hidden() == {young}


def test_the_users_files_and_those_of_other_paths_stay():
    names = {".w.partial", ".w.old.partial", "w.partial", RELEASED[1:], RELEASED + ".bak", ".w.lock", ".w" + RELEASED}
    names |= {RELEASED.replace("w", "v"), RELEASED.replace("f.", "."), RELEASED.replace("abc", "xyz")}
    for name in (*names, RELEASED):
        leave(name)
    os.mkdir(folder := RELEASED.replace("0", "1"))
    os.utime(folder, (0, 0))
    tercet.save("w", MODEL)
    assert set(os.listdir()) == {*names, folder, "w"}


@posix_only
def test_a_save_through_a_link_clears_up_beside_its_target_and_keeps_a_link_named_like_a_leftover():
    os.mkdir("runs")
    os.symlink("runs/w", "latest")
    leave(f"runs/{RELEASED}")
    os.symlink("w", link := f"runs/{RELEASED.replace('0', '1')}")
    os.utime(link, (0, 0), follow_symlinks=False)
    tercet.save("latest", MODEL)
    assert sorted(os.listdir("runs")) == [os.path.basename(link), "w"]


@posix_only
def test_where_there_are_no_locks_saves_work_and_only_old_files_go(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    leave(RELEASED)
    with atomic.replacing("w"):
        tercet.save("w", MODEL)
    assert os.listdir() == ["w"]


@posix_only
def test_a_running_save_of_a_machine_whose_locks_are_not_shared_is_left_alone(monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with atomic.replacing("w") as out:
        out.write(b"first")
        monkeypatch.setattr("socket.gethostname", lambda: "another machine")
        tercet.save("w", MODEL)
    assert os.listdir() == ["w"] and os.path.getsize("w") == 5


def test_a_large_folder_is_listed_once_for_many_saves(monkeypatch):
    leave(RELEASED)
    listed, listdir = [], os.listdir
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda path: listed.append(path) or [*listdir(path), *map(str, range(2000))])
        for name in "uvwu":
            tercet.save(name, MODEL)
    assert len(listed) == 1 and sorted(os.listdir()) == ["u", "v", "w"]
