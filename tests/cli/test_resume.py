import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tercet
from tercet import cli
from tests.cli.training import DATA, STEPS, bits, write_data

RUN = f"{DATA} --optimizer adam --lr 0.01 --seed 3 --epochs 3"


@pytest.mark.parametrize("step", [1, STEPS - 1, STEPS, STEPS + 5, 3 * STEPS])
def test_a_resumed_run_writes_the_same_file(command, interrupt, step):
    whole = command(f"train whole.safetensors {RUN}")
    interrupt(f"train out.safetensors {RUN}", step)
    assert tercet.TrainingSession.open("out.safetensors").step == step
    assert "test_loss" not in tercet.load("out.safetensors")
    resumed = command("train out.safetensors --resume")
    assert Path("out.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()
    assert resumed["loss"] == whole["loss"] and len(resumed["epoch_seconds"]) == 3 - step // STEPS


@pytest.mark.parametrize("options", ["--splits 2 --split 1", "--model cnn"])
def test_an_npz_run_repeats_its_command_and_has_a_checkpoint_beside_it(command, interrupt, options):
    command(f"train in.npz {RUN} {options} --epochs 1")
    command(f"train in.npz whole.npz {RUN} {options}")
    line = f"train in.npz out.npz {RUN} {options}"
    interrupt(line, 4)
    interrupt(f"{line} --resume", 4)
    assert not os.path.exists("out.npz") and os.path.exists("out.npz.resume.safetensors")
    command(f"{line} --resume")
    assert bits("out.npz") == bits("whole.npz") and not os.path.exists("out.npz.resume.safetensors")


def test_ctrl_c_during_the_evaluation_loses_nothing(command, monkeypatch, ctrl_c):
    command(f"train whole.safetensors {RUN}")
    with monkeypatch.context() as patch:
        patch.setattr(cli.train, "evaluate", ctrl_c)
        assert command.status(f"train out.safetensors {RUN}") == 130
    assert len(command("train out.safetensors --resume")["epoch_seconds"]) == 2
    assert bits("out.safetensors") == bits("whole.safetensors")


def test_a_finished_run_can_be_extended_under_a_new_name_and_with_moved_data(command):
    command(f"train whole.safetensors {RUN}")
    command(f"train short.safetensors {RUN} --epochs 1")
    os.rename("data.npz", "moved.npz")
    command("train short.safetensors out.safetensors --resume --epochs 3 --data moved.npz")
    assert bits("out.safetensors") == bits("whole.safetensors")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
@pytest.mark.usefixtures("ctrl_c")
def test_a_process_that_gets_a_signal_can_be_resumed(command, name, status):
    words = [sys.executable, "-m", "tercet", *f"train out.safetensors {RUN} --epochs 1000000".split()]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("epoch 2/") for line in process.stderr)
            process.send_signal(getattr(signal, name))
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == status
    epochs = tercet.TrainingSession.open("out.safetensors").step // STEPS + 1
    command(f"train out.safetensors --resume --epochs {epochs}")
    command(f"train whole.safetensors {RUN} --epochs {epochs}")
    assert bits("out.safetensors") == bits("whole.safetensors")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("", "got no OUT"),
        ("absent.safetensors", "found no checkpoint at 'absent.safetensors'"),
        ("plain.safetensors", "is no checkpoint of `tercet train`"),
        ("plain.safetensors out.safetensors", "did not start from it"),
        ("out.safetensors absent.npz", "is complete"),
        ("out.safetensors --lr 0.02", "--lr: got 0.02, but the run in 'out.safetensors' has 0.01"),
        ("out.safetensors --batch-size 64", "--batch-size: got 64"),
        ("out.safetensors --optimizer sgd", "--optimizer: got 'sgd'"),
        ("out.safetensors --model cnn", "--model: got 'cnn'"),
        ("out.safetensors --seed 0", "--seed: got 0"),
        ("out.safetensors --splits 2 --split 0", "--splits: got 2"),
        ("out.safetensors --reproducible", "--reproducible"),
        ("out.safetensors --epochs 2", "has done 3 epoch(s)"),
        ("out.safetensors --data other.npz", "got other data"),
    ],
)
def test_a_resume_that_would_differ_is_refused(command, words, reason):
    command(f"train out.safetensors {RUN}")
    tercet.save("plain.safetensors", tercet.read_weights("out.safetensors"))
    write_data("other.npz", seed=1)
    before = Path("out.safetensors").read_bytes()
    assert reason in command.error(f"train {words} --resume")
    assert Path("out.safetensors").read_bytes() == before
