import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tercet
from tercet import cli
from tercet.train.step import TrainingStep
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
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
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


@pytest.fixture
def terminate(command, monkeypatch):
    """Runs a command, and sends SIGTERM during one of its steps and again during the save that follows."""

    def run(line, step):
        steps = []

        def signalling(method, is_step):
            def call(*arguments):
                steps.append(is_step)
                # Without a handler the signal would end the test run.
                assert callable(signal.getsignal(signal.SIGTERM))
                if sum(steps) == step:
                    signal.raise_signal(signal.SIGTERM)
                return method(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(TrainingStep, "__call__", signalling(TrainingStep.__call__, True))
            patch.setattr(tercet.TrainingSession, "save", signalling(tercet.TrainingSession.save, False))
            assert command.status(line) == 143
        assert "Saved" in command.log and command.log.endswith("tercet: terminated\n") and not command.out
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    return run


@pytest.mark.parametrize("out", ["out.safetensors", "out.npz"])
def test_one_command_line_serves_a_first_start_and_every_restart(command, terminate, out):
    command(f"train in.npz {RUN} --epochs 1")
    whole = command(f"train in.npz whole.npz {RUN}")
    line = f"train in.npz {out} {RUN} --auto-resume"
    terminate(line, 4)
    assert "Resuming" not in command.log
    terminate(line, STEPS)
    assert "after 0 epoch(s) and 4 batch(es)" in command.log and "after 1 epoch(s) and 4 batch(es)" in command.log
    for epochs in (2, 0):
        result = command(line)
        assert (result["loss"], len(result["epoch_seconds"])) == (whole["loss"], epochs)
        assert bits(out) == bits("whole.npz")


def test_a_restart_after_the_end_spares_a_newer_out_and_notices_a_new_in(command):
    command(f"train in.npz {RUN} --epochs 1")
    command(line := f"train in.npz out.npz {RUN} --auto-resume")
    trained, start = bits("out.npz"), Path("in.npz").read_bytes()
    Path("out.npz").write_bytes(start)
    command(line)
    assert Path("out.npz").read_bytes() == start
    os.utime("out.npz", (0, 0))
    command(line)
    assert bits("out.npz") == trained
    os.replace("out.npz", "in.npz")
    assert "IN: 'in.npz' has other weights than the run in 'out.npz.resume.safetensors'" in command.error(line)


def test_a_sigterm_whose_exception_is_lost_still_stops_the_run(command, monkeypatch):
    def lose(*arguments):
        with pytest.raises(KeyboardInterrupt):
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        return evaluate(*arguments)

    evaluate = cli.train.evaluate
    monkeypatch.setattr(cli.train, "evaluate", lose)
    assert command.status(f"train out.safetensors {RUN}") == 143
    assert tercet.TrainingSession.open("out.safetensors").step == STEPS


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("", "--auto-resume: got no OUT"),
        ("out.safetensors out.safetensors", "as both IN and OUT"),
        ("plain.safetensors", "--auto-resume: 'plain.safetensors' is no checkpoint"),
        ("out.safetensors --lr 0.02", "--lr: got 0.02, but the run in 'out.safetensors' has 0.01"),
    ],
)
def test_an_automatic_resume_never_overwrites_another_run(command, words, reason):
    command(f"train out.safetensors {RUN}")
    tercet.save("plain.safetensors", tercet.read_weights("out.safetensors"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert reason in command.error(f"train {DATA} {words} --auto-resume")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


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
