import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tercet
from tercet import cli
from tests.backends import need, open_backend
from tests.cli.tables import PRICES, QUICK, birds, write
from tests.cli.training import DATA, STEPS, bits, write_data
from tests.processes import TIMEOUT_SECONDS
from tests.ranks import mpiexec, start_job, wait_for

MAIN = """
import signal, sys
from tercet import cli
from tercet.train.mpi import rendezvous
signal.signal(signal.SIGINT, signal.default_int_handler)
# A loaded machine must not turn an orderly end into an abort.
rendezvous._PATIENCE_SECONDS = 60
sys.exit(cli.main())
"""
#: Does something on rank 1, before the step with this number.
DURING = """
import os, signal, time, tercet
usual = tercet.TrainingSession._take_step
def take_step(session, x, y):
    if (session.rank, session.step + 1) == (1, {}):
        {}
    usual(session, x, y)
tercet.TrainingSession._take_step = take_step
"""
RUN = f"{DATA} --optimizer adam --epochs 3"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    open_backend("cpu")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERCET_DEVICE", "cpu")
    for name in ("DATA_DIR", "N_SPLITS", "SPLIT"):
        monkeypatch.delenv(name, raising=False)
    write_data("data.npz")


def start(*lines, before="", **environment):
    """`tercet train`, with a line of arguments for each rank."""
    return start_job([(1, ["-c", before + MAIN, "train", *line.split()]) for line in lines], **environment)


def train(count, line, **options):
    return wait_for(start(*[line] * count, **options))


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unstopped")
    write_data(folder / "data.npz")
    job = train(2, f"out.safetensors {RUN} --device cpu", cwd=folder, N_SPLITS=None, SPLIT=None)
    assert job.returncode == 0, job.stderr
    return job, bits(folder / "out.safetensors")


def test_everything_is_printed_once(unstopped):
    job, _ = unstopped
    starts = [line.split(":")[0].split(" (")[0] for line in job.stderr.splitlines()]
    assert starts == ["Training mlp on 2 ranks", "epoch 1/3", "epoch 2/3", "epoch 3/3"]
    assert job.stdout.startswith("test loss") and job.stdout.count("\n") == 1


def test_a_reproducible_run_says_that_its_bits_depend_on_the_ranks(unstopped):
    job = train(2, f"out.safetensors {RUN} --reproducible")
    assert job.stderr.count("reproducible only with 2 ranks") == 1
    assert bits("out.safetensors") == unstopped[1]


def test_ranks_train_a_tables_regression_as_one_process_does(capsys):
    write("birds.csv", birds())
    job = train(2, line := f"{PRICES} {QUICK} --json")
    assert job.returncode == 0 and job.stderr.count("Baseline") == 1, job.stderr
    assert cli.main(f"train {line}".split()) == 0
    assert json.loads(job.stdout)["r2"] == pytest.approx(json.loads(capsys.readouterr().out)["r2"], rel=1e-3)


def test_a_split_trained_by_ranks_is_what_one_process_trains(capsys):
    line = f"{DATA} --epochs 2 --splits 2 --split 0 --json"
    job = train(3, f"ranks.npz {line} --shard-state")
    assert job.returncode == 0, job.stderr
    assert cli.main(f"train alone.npz {line}".split()) == 0
    ours, expected = json.loads(job.stdout), json.loads(capsys.readouterr().out)
    assert (ours["loss"], ours["acc"]) == (pytest.approx(expected["loss"], rel=1e-5), expected["acc"])
    assert sorted(os.listdir()) == ["alone.npz", "data.npz", "ranks.npz"]
    assert tercet.load("ranks.npz")["examples"] == tercet.load("alone.npz")["examples"] == 104
    weights = tercet.read_weights("ranks.npz")
    for name, array in tercet.read_weights("alone.npz").items():
        np.testing.assert_allclose(weights[name], array, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(("name", "step"), [("SIGINT", STEPS + 4), ("SIGTERM", STEPS + 4), ("SIGKILL", STEPS)])
def test_a_run_resumes_to_the_same_bits_after_a_signal_to_one_rank(unstopped, name, step):
    before = DURING.format(STEPS + 4, f"os.kill(os.getpid(), signal.{name})")
    job = train(2, f"out.safetensors {RUN}", before=before)
    assert job.returncode != 0 and "Traceback" not in job.stderr
    if name == "SIGINT":
        assert job.returncode == 130 and job.stderr.count("Saved") == job.stderr.count("interrupted") == 1
    if name == "SIGTERM":
        assert job.returncode == 143 and job.stderr.count("Saved") == job.stderr.count("terminated") == 1
    assert tercet.TrainingSession.open("out.safetensors").step == step
    job = train(2, "out.safetensors --resume")
    assert job.returncode == 0 and job.stderr.count("Resuming") == 1
    assert bits("out.safetensors") == unstopped[1]


def test_ctrl_c_stops_epochs_of_a_single_batch():
    line = "out.safetensors --data data.npz --batch-size 200 --epochs 5"
    job = train(2, line, before=DURING.format(2, "os.kill(os.getpid(), signal.SIGINT)"))
    assert job.returncode == 130 and tercet.TrainingSession.open("out.safetensors").step == 2


@pytest.mark.parametrize(("name", "word"), [("SIGINT", "interrupted"), ("SIGTERM", "terminated")])
def test_a_signal_to_the_launcher_saves(name, word):
    if "HYDRA" not in subprocess.run([mpiexec(), "--version"], capture_output=True, text=True).stdout:
        pytest.skip("only MPICH's launcher passes Ctrl-C on")
    job = start(*[f"out.safetensors {DATA} --epochs 1000000 --shard-state"] * 2)
    for line in job.stderr:
        if line.startswith("epoch"):
            break
    job.send_signal(getattr(signal, name))
    errors = wait_for(job).stderr
    epochs, batches = divmod(tercet.TrainingSession.open("out.safetensors").step, STEPS)
    assert errors.count(f"Saved 'out.safetensors' after {epochs} epoch(s) and {batches} batch(es)") == 1
    assert errors.count(f"tercet: {word}") == 1 and "Traceback" not in errors


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("--epochs many", "--epochs many", "invalid int value: 'many'"),
        ("", "--bogus", "unrecognized arguments: --bogus"),
        ("", "--lr -1", "error on rank 1: --lr: got -1.0"),
        ("--data none.npz", "--data none.npz", "none.npz"),
        ("", "--model cnn", "the ranks disagree on parameter 0"),
        ("", "--seed 1", "the ranks disagree on seed: rank 0 has 0, and rank 1 has 1"),
        ("", "--data other.npz", "the ranks disagree on data_checksum"),
        ("", "--data other_test.npz", "the ranks disagree on the test data's checksum"),
        ("none/out.npz", "none/out.npz", "OUT: cannot write 'none/out.npz'"),
        ("--lr 1e30", "--lr 1e30", "the loss is"),
    ],
)
def test_bad_input_on_one_rank_or_all_is_said_once(first, second, message):
    write_data("other.npz", seed=1)
    with np.load("data.npz") as data:
        np.savez("other_test.npz", **{**data, "y_test": data["y_test"][::-1]})
    job = wait_for(start(f"{DATA} {first}", f"{DATA} {second}"))
    assert job.returncode != 0 and not job.stdout and "Traceback" not in job.stderr and "accuracy" not in job.stderr
    errors = [line for line in job.stderr.splitlines() if line.startswith("tercet")]
    assert len(errors) == 1 and message in errors[0]


def test_an_abort_during_a_run_is_one_line():
    hang = DURING.format(2, "time.sleep(600)")
    fail = DURING.replace("(1, {})", "(0, 2)").format("rendezvous._PATIENCE_SECONDS = 0.1; raise OSError('disk full')")
    ranks = [(1, ["-c", before + MAIN, "train", *RUN.split()]) for before in (fail, hang)]
    job = wait_for(start_job(ranks))
    assert job.returncode != 0 and "tercet: error: disk full\n" in job.stderr and "Traceback" not in job.stderr


def test_help_is_printed_once():
    job = train(2, "--help")
    assert (job.returncode, job.stdout.count("usage:"), job.stderr) == (0, 1, "")


NO_MPI4PY = "import sys; sys.modules['mpi4py'] = None"


@pytest.mark.parametrize("options", [{"before": NO_MPI4PY}, {"MPI4PY_LIBMPI": "/none"}], ids=["mpi4py", "library"])
def test_without_mpi_it_says_once_what_to_install(options):
    if "before" not in options and not hasattr(need("mpi4py"), "_mpiabi"):
        pytest.skip("this mpi4py was built for one library")
    job = train(2, f"out.safetensors {RUN}", **options)
    assert job.returncode != 0 and job.stderr.count("pip install mpi4py mpich") == 1
    assert "Traceback" not in job.stderr and os.listdir() == ["data.npz"]


def test_a_machine_without_mpi_does_not_leave_the_others_waiting():
    elsewhere = f"{NO_MPI4PY}; import os; os.environ.update(MPI_LOCALRANKID='0', MPI_LOCALNRANKS='1')"
    job = wait_for(start_job([(1, ["-c", before + MAIN, "train", *RUN.split()]) for before in ("", elsewhere)]))
    assert job.returncode != 0 and job.stderr.count("pip install mpi4py mpich") == 1


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_another_librarys_launcher_trains_nothing(variable):
    mpiexec()
    command = [sys.executable, "-m", "tercet", "train", "out.safetensors", *RUN.split()]
    environment = {**os.environ, variable: "2"}
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert job.returncode == 1 and os.listdir() == ["data.npz"]
    assert job.stderr.startswith("tercet: error: the launcher started 2 ranks") and job.stderr.count("\n") == 1
