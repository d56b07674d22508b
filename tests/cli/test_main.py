import os
import subprocess
import sys

import pytest

import tercet
from tercet import cli

COMMAND = [sys.executable, "-m", "tercet"]


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"tercet {tercet.__version__}\n"


@pytest.mark.parametrize("words", [[], ["dmeo"], ["devices", "--jason"], ["devices", "--js"], ["demo", "--device"]])
def test_bad_usage_shows_the_usage(words, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(words)
    assert stop.value.code == 2
    assert capsys.readouterr().err.startswith("usage: tercet")


@pytest.mark.parametrize(
    ("name", "reason"), [("gpu", "expected auto or one of"), ("cpu:3", "has 1 device"), ("", "got ''")]
)
def test_a_bad_device_is_one_line_of_error(name, reason, capsys):
    assert cli.main(["demo", "--device", name]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("tercet: error: ") and reason in err and err.count("\n") == 1


def test_a_bad_setting_gives_no_traceback():
    environment = os.environ | {"TERCET_NUM_THREADS": "many"}
    done = subprocess.run([*COMMAND, "demo", "--device", "cpu"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("tercet: error: ") and "TERCET_NUM_THREADS" in done.stderr


@pytest.mark.parametrize("words", [["--version"], ["demo", "--device", "numpy"]])
def test_a_closed_pipe_ends_it_quietly(words):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as pipe:
        done = subprocess.run([*COMMAND, *words], stdout=pipe, stderr=subprocess.PIPE, env=environment)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line_of_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*COMMAND, "demo", "--device", "numpy"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("tercet: error: ") and done.stderr.count("\n") == 1


def test_ctrl_c_gives_no_traceback(monkeypatch, capsys, ctrl_c):
    monkeypatch.setattr(cli.demo, "train", ctrl_c)
    assert cli.main(["demo", "--device", "numpy"]) == 130
    assert capsys.readouterr().err == "tercet: interrupted\n"
