"""Windows neither replaces nor removes an open file. These tests run there, and on Linux with a stand-in for that."""

import errno
import glob
import io
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import cli
from tercet.formats.io import atomic, sharing
from tercet.formats.weights import files

#: Its bytes include line ends and Ctrl-Z, which a file in text mode would alter.
OLD = {"fc.weight": np.frombuffer(b"\r\n\x1a?" * 640, "f4").reshape(64, 10)}
NEW = {"fc.weight": np.ones((64, 10), "f4")}
SUFFIXES = ["safetensors", "npz", "json"]

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows' names")


@pytest.fixture(autouse=True)
def processes(tmp_path, monkeypatch):
    """The ids of the processes whose open files the stand-in sees."""
    ids = [os.getpid()]

    def unless_open(call):
        def guarded(*paths):
            # POSIX locks are removed while they are held, which Windows' own code for them does not do.
            wanted = {os.path.realpath(path) for path in paths if not os.fspath(path).endswith(".lock")}
            for link in (link for pid in ids for link in glob.glob(f"/proc/{pid}/fd/*")):
                with suppress(FileNotFoundError):
                    if os.readlink(link) in wanted:
                        error = PermissionError(errno.EACCES, "Access is denied", paths[0])
                        error.winerror = 5
                        raise error
            call(*paths)

        return guarded

    if sys.platform == "linux":
        monkeypatch.delattr(os, "O_TMPFILE")
        monkeypatch.setattr(os, "replace", unless_open(os.replace))
        monkeypatch.setattr(os, "unlink", unless_open(os.unlink))
    elif sys.platform != "win32":
        pytest.skip("the stand-in needs /proc")
    monkeypatch.chdir(tmp_path)
    return ids


def holds(path, model):
    [array] = tercet.read_weights(path).values()
    return array.tobytes() == model["fc.weight"].tobytes()


def tercet_command(words):
    return cli.main(words.split())


@contextmanager
def held_for_a_moment(path):
    with open(path, "rb") as file:
        (timer := threading.Timer(0.1, file.close)).start()
        try:
            yield
        finally:
            timer.join()


def train(words):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("f4")
    np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int))
    return tercet_command(f"train {words} --data data.npz --epochs 2 --device numpy")


def test_an_open_file_cannot_be_replaced_here():
    Path("a").touch()
    Path("b").touch()
    with open("b", "rb"), pytest.raises(PermissionError):
        os.replace("a", "b")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_converted_in_place(suffix):
    tercet.save(name := f"w.{suffix}", OLD)
    assert tercet_command(f"convert {name} {name} --dtype float64") == 0
    assert holds(name, {"fc.weight": OLD["fc.weight"].astype("f8")}) and os.listdir() == [name]


def test_shards_are_converted_into_one_of_them():
    tercet.save("a.safetensors", OLD)
    Path("index.json").write_text('{"weight_map": {"fc.weight": "a.safetensors"}}')
    assert tercet_command("convert index.json a.safetensors --dtype float64") == 0
    assert holds("a.safetensors", {"fc.weight": OLD["fc.weight"].astype("f8")})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_average_replaces_one_of_its_files(suffix):
    tercet.save(f"a.{suffix}", {"fc.weight": NEW["fc.weight"] * 3})
    tercet.save(f"b.{suffix}", {"fc.weight": NEW["fc.weight"] * -1})
    assert tercet_command(f"average a.{suffix} b.{suffix} -o a.{suffix}") == 0
    assert holds(f"a.{suffix}", NEW) and len(os.listdir()) == 2


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_training_replaces_its_starting_weights(suffix):
    name = f"w.{suffix}"
    assert train(name) == 0
    before = Path(name).read_bytes()
    assert train(f"{name} {name}") == 0
    assert Path(name).read_bytes() != before and sorted(os.listdir()) == ["data.npz", name]


def test_a_refused_file_is_closed_while_its_error_is_still_held():
    tercet.save("w", OLD)
    with pytest.raises(ValueError, match="does not fit") as error:
        tercet.load("w", {"other": np.zeros(1)})
    tercet.save("w", NEW)
    assert error.traceback and holds("w", NEW)


def test_a_save_waits_for_a_reader():
    tercet.save("w", OLD)
    with held_for_a_moment("w"):
        tercet.save("w", NEW)
    assert holds("w", NEW) and os.listdir() == ["w"]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_a_save_waits_for_a_scanner_that_has_opened_its_temporary_file(is_abandoned):
    with suppress(KeyboardInterrupt), atomic.replacing("w"):
        [temporary] = glob.glob(".w.*.partial")
        scanned = open(temporary, "rb")  # noqa: SIM115 - the timer closes it
        (timer := threading.Timer(0.1, scanned.close)).start()
        if is_abandoned:
            raise KeyboardInterrupt
    timer.join()
    assert os.listdir() == ([] if is_abandoned else ["w"])


def test_a_finished_run_waits_to_remove_its_checkpoint(monkeypatch):
    remove = os.unlink

    def first_while_held(path):
        if os.unlink is remove or not path.endswith("resume.safetensors"):
            return remove(path)
        monkeypatch.setattr(os, "unlink", remove)
        with held_for_a_moment(path):
            remove(path)

    monkeypatch.setattr(os, "unlink", first_while_held)
    assert train("w.npz") == 0
    assert os.unlink is remove and sorted(os.listdir()) == ["data.npz", "w.npz"]


def test_a_file_that_another_process_keeps_open_stays_whole_and_the_error_says_why(processes, monkeypatch, capsys):
    monkeypatch.setattr(sharing, "_PATIENCE_SECONDS", 0.05)
    tercet.save("w.npz", OLD)
    script = "import sys; file = open('w.npz', 'rb'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline()
        processes.append(reader.pid)
        with pytest.raises(PermissionError, match=r"Still open in a program.*the file is unchanged: 'w\.npz'"):
            tercet.save("w.npz", NEW)
        assert tercet_command("convert w.npz w.npz --dtype float64") == 1
    assert "Still open in a program" in capsys.readouterr().err
    assert holds("w.npz", OLD) and os.listdir() == ["w.npz"]


def test_a_load_in_another_thread_gets_the_old_file_and_the_save_follows_it():
    tercet.save("w", OLD)
    saver = threading.Thread(target=tercet.save, args=("w", NEW))
    with files.opened("w") as contents:
        saver.start()
        saver.join(0.1)
        assert contents.weights["fc.weight"].numpy().tobytes() == OLD["fc.weight"].tobytes()
    saver.join()
    assert holds("w", NEW)


def test_a_load_waits_for_a_save_that_is_renaming_the_file(monkeypatch):
    tercet.save("w", OLD)
    refusals = [PermissionError(errno.EACCES, "Permission denied", "w")] * 2

    def open_after_refusals(*arguments):
        if refusals:
            raise refusals.pop()
        return open(*arguments)

    monkeypatch.setattr(sharing, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(sharing, "open", open_after_refusals, raising=False)
    assert holds("w", OLD) and not refusals


class WindowsPipe(io.FileIO):
    """On Windows, though not under Wine, seeking in a pipe succeeds and does nothing."""

    def seekable(self):
        return True

    def seek(self, *_):
        return 0

    tell = seek


def test_a_pipe_is_read_though_it_claims_that_it_can_seek():
    reading, writing = os.pipe()
    with open(writing, "wb") as out:
        tercet.save(out, small := {"fc.weight": OLD["fc.weight"][:20]})
    with WindowsPipe(reading) as pipe:
        assert holds(pipe, small)


def test_the_null_device_is_written_to_and_is_no_place_for_a_run(capsys):
    tercet.save(os.devnull, OLD)
    assert train(os.devnull) == 1 and "not a folder, a pipe or a device" in capsys.readouterr().err
    assert os.listdir() == ["data.npz"]


@windows_only
@pytest.mark.parametrize("character", ':?*"<>|')
def test_a_name_that_windows_forbids_is_refused_and_makes_no_file(character):
    with pytest.raises(OSError, match="in the name, expected only characters that Windows allows") as error:
        tercet.save(name := f"run 12{character}30.safetensors", OLD)
    assert error.value.filename == name and not os.listdir()


@windows_only
def test_wildcards_are_expanded_since_the_shell_does_not(capsys):
    os.mkdir("round[1]")
    for name, factor in (("a", 3), ("b", -1)):
        tercet.save(f"round[1]\\{name}.npz", {"fc.weight": NEW["fc.weight"] * factor})
    assert tercet_command("average round[1]\\*.npz -o mean") == 0 and holds("mean", NEW)
    assert tercet_command("average absent*.npz -o mean") == 1 and "absent*.npz" in capsys.readouterr().err
