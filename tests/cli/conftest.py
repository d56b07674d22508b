import itertools
import signal

import pytest

from tercet.devices import registry
from tercet.train.step import TrainingStep
from tests.backends import open_backend
from tests.cli.training import Command, write_data


@pytest.fixture(autouse=True)
def no_client_variables(monkeypatch):
    for name in ("DATA_DIR", "N_SPLITS", "SPLIT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def ctrl_c():
    # A test run that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    open_backend("cpu")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERCET_DEVICE", "cpu")
    write_data("data.npz")
    return Command(capsys)


@pytest.fixture
def interrupt(command, monkeypatch, ctrl_c):
    """Runs a command, and presses Ctrl-C during one of its steps."""

    def run(line, step):
        train, counter = TrainingStep.__call__, itertools.count(1)

        def press(*arguments):
            if next(counter) == step:
                ctrl_c()
            return train(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(TrainingStep, "__call__", press)
            assert command.status(line) == 130
        assert "--resume continues" in command.log and not command.out

    return run


@pytest.fixture
def name_of(monkeypatch):
    """Makes any device one that `--device` can name."""

    def register(device):
        monkeypatch.setitem(registry._opened, ("tested", 0), device)
        return "tested"

    return register
