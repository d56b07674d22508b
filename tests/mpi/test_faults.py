"""A job that hangs fails its test when `wait_for` gives up on it."""

import signal

import pytest

from tests.backends import open_backend
from tests.ranks import run_ranks

START = """
import os, signal, sys, threading, time
import numpy as np, tercet
from mpi4py import MPI
from tercet import nn
from tercet.train import Checkpoint, Communicator
from tercet.train.mpi import rendezvous
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
SETUP = """
world = Communicator()

def fail(rank):
    if world.rank == rank:
        raise LookupError('the ' + 'cause')

class Fragile(nn.ReLU):
    hook = staticmethod(lambda: None)

    def forward(self, x):
        self.hook()
        return super().forward(x)

def new(**options):
    model = nn.Sequential(nn.Linear(2, 2, device='cpu'), Fragile())
    optimizer = tercet.optim.Adam(model.parameters(), communicator=world, **options)
    return tercet.TrainingSession(model, nn.MSELoss(), optimizer)

def feed(count=5, hook=lambda: None):
    for number in range(count):
        if number == 3:
            hook()
        yield np.ones((6, 2), 'float32'), np.ones((6, 2), 'float32')
"""
CAUSE = "LookupError: the cause"
IMPATIENT = "rendezvous._PATIENCE_SECONDS = 0.3\n"
# A loaded machine must not turn an orderly end into an abort.
PATIENT = "rendezvous._PATIENCE_SECONDS = 60\n"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    open_backend("cpu")
    monkeypatch.chdir(tmp_path)


def errors_of(script, count=2, patience=PATIENT):
    job = run_ranks(count, START, patience, SETUP, script)
    assert job.returncode != 0, job.stderr
    return job.stderr


@pytest.mark.parametrize(
    ("rank", "script"),
    [
        pytest.param(1, "fail(1); new()", id="before the first collective"),
        pytest.param(0, "new().run(feed(hook=lambda: fail(0)))", id="feed"),
        pytest.param(2, "new().run(feed(), progress=lambda *_: fail(2))", id="callback"),
        pytest.param(1, "Fragile.hook = lambda _: fail(1); new(shard_state=True).run(feed())", id="layer"),
        pytest.param(1, "s = new(); s.start(feed(hook=lambda: fail(1))); s.finish()", id="background"),
        pytest.param(0, "new().run(feed()); fail(0)", id="after the others have finished"),
        pytest.param(0, "new().run(feed(hook=lambda: fail(world.rank)))", id="on all ranks"),
    ],
)
def test_an_exception_is_printed_once_and_ends_the_job(rank, script):
    errors = errors_of(script, max(rank + 1, 2))
    assert errors.startswith(f"On rank {rank}:\nTraceback") and errors.endswith(CAUSE + "\n")
    assert errors.count("On rank") == 1 and "RankError" not in errors


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("new().run(feed(hook=lambda: (fail(1), time.sleep(1000))))", id="busy in a session"),
        pytest.param("fail(1); MPI.COMM_WORLD.Barrier()", id="in their own MPI call"),
        pytest.param("new().start(feed(10**9)); fail(1)", id="training in the background"),
    ],
)
def test_ranks_that_do_not_answer_are_aborted(script):
    errors = errors_of(script, patience=IMPATIENT)
    assert errors.count("On rank 1:") == errors.count(CAUSE) == 1


def test_an_exception_ends_the_ranks_outside_its_communicator_too():
    script = """
    group = Communicator(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank))
    if MPI.COMM_WORLD.rank:
        raise LookupError('the ' + 'cause')
    time.sleep(1000)
    """
    job = run_ranks(2, START, script)
    assert job.returncode != 0 and job.stderr.count(CAUSE) == 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("world.rank and sys.exit(0); new()", "rank 1 has come to its exit while rank 0 is at making an optimizer"),
        ("s = new(); world.rank or sys.exit(1); s.run(feed())", "rank 0 has come to its exit while rank 1 is at"),
        ("new().run(feed(hook=lambda: world.rank and sys.exit(0)))", "rank 1 failed with SystemExit: 0"),
        ("new().run(feed(5 - world.rank))", "rank 1 has come to the end of its data"),
        ("s = new(shard_state=True); world.rank or s.save('a'); s.run(feed())", "while rank 0 is at saving"),
    ],
    ids=["exit 0", "exit 1", "exit in a run", "less data", "a lone save"],
)
def test_a_rank_that_goes_its_own_way_is_named(script, message):
    assert errors_of(script).count(message) == 1


def test_an_exit_in_a_sharded_run_with_checkpoints_is_named():
    script = "new(shard_state=True).run(feed(hook=lambda: world.rank and sys.exit(3)), callbacks=[Checkpoint('a')])"
    assert errors_of(script).splitlines()[-1].endswith("RankError: rank 1 failed with SystemExit: 3")


def test_ctrl_c_ends_a_job_in_which_one_rank_still_works():
    script = f"""
    if world.rank:
        # The last meeting has begun when this is first called.
        usual = rendezvous._yield
        def press():
            rendezvous._yield = usual
            try:
                signal.raise_signal({signal.SIGINT:d})
            finally:
                open('pressed', 'w').close()
        rendezvous._yield, rendezvous._SPIN_SECONDS = press, 1000
    else:
        while not os.path.exists('pressed'):
            time.sleep(0.01)
        raise KeyboardInterrupt
    """
    errors = errors_of(script)
    assert errors.startswith("On rank 0:") and errors.count("Traceback") == 1


def test_an_alarm_ends_a_wait_for_a_rank_that_hangs():
    script = """
    signal.signal(signal.SIGALRM, lambda *_: fail(0))
    new().run(feed(hook=lambda: time.sleep(1000) if world.rank else signal.setitimer(signal.ITIMER_REAL, 0.2)))
    """
    assert "tercet: rank 0 was interrupted" in errors_of(script, patience=IMPATIENT)


def test_a_rank_may_work_alone_for_long_at_the_end():
    script = "new().run(feed()); world.rank or (time.sleep(1), print('done'))"
    job = run_ranks(2, START, IMPATIENT, SETUP, script)
    assert (job.returncode, job.stdout, job.stderr) == (0, "done\n", "")


def test_several_ranks_compile_into_one_cold_cache(tmp_path):
    script = """
    weight = np.zeros(5000, 'float32')
    tercet.optim.Adam([weight], lr=0.1, communicator=Communicator()).step([np.ones_like(weight)])
    assert np.abs(weight + 0.1).max() < 1e-7
    """
    job = run_ranks(3, START, script, TERCET_CACHE_DIR=tmp_path / "cache", TERCET_DEVICE="cpu")
    assert (job.returncode, job.stderr) == (0, "")
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
