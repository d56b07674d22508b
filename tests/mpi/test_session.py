import os

import numpy as np
import pytest

import tercet
from tests.backends import on, open_backend, slowly
from tests.mpi import sessions
from tests.mpi.cases import run_cases
from tests.ranks import run_ranks

START = """
import io, os, threading
import numpy as np, tercet
from tercet import nn
from tercet.train import *
from tests.mpi.sessions import *
world = Communicator()
found = {}
"""
END = "np.savez(f'rank{world.rank}.npz', **found)"


def found_by_ranks(count, folder, script):
    job = run_ranks(count, START, script, END, cwd=folder)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")
    found = []
    for rank in range(count):
        with np.load(folder / f"rank{rank}.npz") as arrays:
            found.append(dict(arrays))
    return found


def same_on_all(found, name):
    assert len({own[name].tobytes() for own in found}) == 1, name
    return found[0][name]


def assert_within_rounding(actual, expected, name=""):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False, err_msg=name)


JITTED = """
for name, wrap in (("plain", lambda function: function), ("jit", tercet.jit)):
    w, table = tercet.Matrix.ones(300, device="cpu"), nn.Embedding(9, 2, sparse=True, device="cpu").initialize(0)
    optimizer = tercet.optim.Adam([w, table.weight], 0.1, max_grad_norm=1.0, communicator=world)

    @wrap
    def step(x, ids):
        dense, rows = tercet.grad(lambda w, table: (np.tanh(w * x).sum() + table(ids) ** 2).sum(), (0, 1))(w, table)
        return optimizer.step([dense, rows["weight"]], samples=len(ids))

    for number in range(6):
        ids = np.arange(2 + (number == 3 + world.rank)) + number + world.rank
        norm = step(np.linspace(-1, world.rank + number, 300, dtype="float32"), ids).grad_norm
    found[name] = np.concatenate([w.numpy(), table.weight.numpy().ravel(), [norm]])
"""


def test_a_jitted_step_is_shared_by_ranks_that_trace_at_different_times(tmp_path):
    open_backend("cpu")
    found = found_by_ranks(2, tmp_path, JITTED)
    assert same_on_all(found, "jit").tobytes() == same_on_all(found, "plain").tobytes()


TRAININGS = """
from mpi4py import MPI

def cut_before(rank):
    return Communicator(MPI.COMM_WORLD.Split(int(world.rank >= rank)))

# One job serves every size, since each process loads the kernels anew.
for group in (cut_before(3), cut_before(2), world):
    own = {}
    for model in ('mlp', 'cnn'):
        own[model] = train(session_of(model, DEVICE, group))
        own[model + ' sharded'] = train(session_of(model, DEVICE, group, shard=True))
    own['mlp eager'] = train(session_of('mlp', DEVICE, group, record=False))
    own['mlp background'] = train(session_of('mlp', DEVICE, group), background=True)
    meddler = lambda session, *_: group.share(100, session.model)
    own['mlp meddled'] = train(session_of('mlp', DEVICE, group), callbacks=[meddler])
    own['masks'] = masks(DEVICE, group)
    found |= {f'{name} {group.size}': value for name, value in own.items()}
"""
#: The ranks of the job that make up a group of each size.
GROUPS = {1: slice(3, 4), 2: slice(0, 2), 3: slice(0, 3), 4: slice(0, 4)}


@on("cpu", slow=["pocl"])
def test_one_to_four_ranks_train_as_one_process_does(device, tmp_path):
    name = device.info.name
    # This comes first, so that the ranks find its kernels in the cache.
    alone = {model: sessions.train(sessions.session_of(model, name)) for model in ("mlp", "cnn")}
    found = found_by_ranks(4, tmp_path, f"DEVICE = {name!r}" + TRAININGS)
    for size, members in GROUPS.items():
        group = found[members]
        for case in ("mlp", "cnn", "mlp sharded", "cnn sharded"):
            assert_within_rounding(same_on_all(group, f"{case} {size}"), alone[case.split()[0]], f"{case} {size}")
        for case in ("mlp eager", "mlp background", "mlp meddled"):
            assert same_on_all(group, f"{case} {size}").tobytes() == group[0][f"mlp {size}"].tobytes(), (case, size)
        assert np.array_equal(sum(own[f"masks {size}"] for own in group), sessions.masks(name))


@on("cpu", "pocl") if os.environ.get("TERCET_TEST_FULL") == "1" else on("cpu")
def test_batch_norm_normalises_each_ranks_rows_and_keeps_the_first_ranks_statistics(device, tmp_path):
    script = f"""
    for count in (8, 5, 3):
        model = nn.Sequential(nn.BatchNorm(16, device={device.info.name!r}))
        optimizer = tercet.optim.SGD(model.parameters(), lr=0.1, communicator=world)
        x = data(count)[0].reshape(count, 16)
        session = tercet.TrainingSession(model, nn.MSELoss(), optimizer)
        session.run([(x, x)], progress=lambda _, state, loss, step: found.update({{f'loss{{count}}': loss.numpy()}}))
        found[f'weights{{count}}'] = weights(model)
        found[f'mean{{count}}'] = model.state_dict()['0.running_mean'].numpy()
    """
    found = found_by_ranks(3, tmp_path, script)
    for count, cuts in ((8, [3, 6]), (5, [3]), (3, [])):
        x = sessions.data(count)[0].reshape(count, 16).astype("float64")
        parts = np.split(x, cuts)
        normalised = np.concatenate([(part - part.mean(0)) / np.sqrt(part.var(0) + 1e-5) for part in parts])
        assert_within_rounding(same_on_all(found, f"loss{count}"), np.mean((normalised - x) ** 2))
        assert_within_rounding(same_on_all(found, f"mean{count}"), 0.1 * parts[0].mean(0))
        same_on_all(found, f"weights{count}")


ENDINGS = """
def ending(name, session, items, *callbacks):
    try:
        session.run(items, callbacks=callbacks)
    except (Exception, KeyboardInterrupt) as error:
        found[name + ' error'] = f'{type(error).__name__}: {error}'
    found[name] = f'{session.state.name} at {session.step}'
    found[name + ' weights'] = weights(session.model)

def at(step, rank, action):
    return lambda session, _, loss, now: action(session) if (now, world.rank) == (step, rank) else None

def fail(session):
    if session.state is State.STEP_COMPLETED:
        raise KeyError('mine')

import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
new, (x, y) = lambda **options: session_of('mlp', DEVICE, world, **options), data(100)
ending('stop', new(), [(x, y)], at(3, 2, lambda session: session.stop()))
stopping = EarlyStopping(1, every=2, metric=lambda session: 1 if world.rank == 1 else -session.step)
ending('early', new(), [(x, y)], stopping)
ending('plateau', new(), [(x, y)], EarlyStopping(2, every=2, min_delta=100))
press = lambda session: session.state is State.STEP_COMPLETED and signal.raise_signal(signal.SIGINT)
ending('ctrl-c', new(shard=True), [(x, y)], at(4, 1, press), Checkpoint('pressed.safetensors'))
poisoned = x.copy()
poisoned[29] = np.nan
ending('nan', new(), [(poisoned, y)], Checkpoint('good.safetensors', every=1))

session = new()
try:
    session.run([(x, y)], callbacks=[at(2, 1, fail)])
except Exception:
    ending('retry', session, [(x, y)], at(5, 2, fail))
ending('recovered', session, [(x, y)])

shown = io.StringIO()
os.mkdir(own := f'files{world.rank}')
reports = CsvLog(f'{own}/log.csv'), LossPlot(f'{own}/loss.svg'), ProgressBar(stream=shown)
ending('reports', new(), [(x, y)], *reports, Checkpoint(own + '/{step}.safetensors', every=6))
found['bar'] = shown.getvalue()

session, may_go_on = new(shard=True), threading.Event()
session.start([(x, y)], progress=lambda *_: may_go_on.wait())
try:
    session.save('never.safetensors')
except RuntimeError as error:
    found['save'] = str(error)
may_go_on.set()
session.finish()
"""


@pytest.fixture(scope="module", params=["cpu", slowly("pocl")])
def endings(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("endings"), open_backend(request.param).info.name
    return found_by_ranks(3, folder, f"DEVICE = {name!r}" + ENDINGS), folder


@pytest.mark.parametrize(("case", "step"), [("stop", 3), ("early", 4), ("plateau", 6), ("ctrl-c", 4)])
def test_all_ranks_stop_after_the_same_step(endings, case, step):
    assert same_on_all(endings[0], case) == f"STOPPED at {step}"
    same_on_all(endings[0], f"{case} weights")


def test_ctrl_c_on_one_rank_is_raised_on_all_and_saves(endings):
    found, folder = endings
    assert same_on_all(found, "ctrl-c error") == "KeyboardInterrupt: "
    saved = tercet.TrainingSession.open(folder / "pressed.safetensors", device="numpy")
    assert np.array_equal(sessions.weights(saved.model), found[0]["ctrl-c weights"])


def test_a_nan_in_one_ranks_rows_fails_all_and_keeps_the_checkpoint(endings):
    found, folder = endings
    assert "FloatingPointError: the loss is NaN at step 3" in str(same_on_all(found, "nan error"))
    assert tercet.TrainingSession.open(folder / "good.safetensors", device="numpy").step == 2


def test_ranks_can_go_on_after_an_error_even_within_its_handler(endings):
    found, _ = endings
    told = "RankError: rank 2 failed with KeyError: 'mine'"
    assert [own["retry error"] for own in found] == [told, told, "KeyError: 'mine'"]
    assert same_on_all(found, "recovered") == "COMPLETED at 15"
    same_on_all(found, "recovered weights")


def test_only_the_first_rank_reports_and_writes(endings):
    found, folder = endings
    files = [sorted(os.listdir(folder / f"files{rank}")) for rank in range(3)]
    assert files == [["10.safetensors", "6.safetensors", "log.csv", "loss.svg"], [], []]
    assert len((folder / "files0/log.csv").read_text().splitlines()) == 11
    assert ["step 10" in str(own["bar"]) for own in found] == [True, False, False]


def test_sharded_state_is_not_saved_from_beside_a_run(endings):
    assert "save from a callback" in str(same_on_all(endings[0], "save"))


def test_a_checkpoint_goes_on_under_any_number_of_ranks(tmp_path):
    open_backend("cpu")
    script = """
    session = session_of('mlp', 'cpu', world, shard=True)
    train(session, [UNEVEN])
    session.save('first.safetensors')
    """
    found_by_ranks(2, tmp_path, script)
    script = """
    opened = tercet.TrainingSession.open('first.safetensors', device='cpu', communicator=world, shard_state=True)
    loaded = session_of('mlp', 'cpu', world)
    loaded.load('first.safetensors')
    found['opened'], found['loaded'] = train(opened, [SHORT, SHORT]), train(loaded, [SHORT, SHORT])
    opened.save('second.safetensors')
    """
    found = found_by_ranks(3, tmp_path, script)
    unstopped = sessions.session_of("mlp", "cpu")
    sessions.train(unstopped, [sessions.UNEVEN])
    expected = sessions.train(unstopped, [sessions.SHORT] * 2)
    for case in ("opened", "loaded"):
        assert_within_rounding(same_on_all(found, case), expected, case)
    last = tercet.TrainingSession.open(tmp_path / "second.safetensors", device="cpu")
    assert_within_rounding(sessions.train(last, [sessions.UNEVEN]), sessions.train(unstopped, [sessions.UNEVEN]))


def test_ranks_that_differ_are_refused_by_the_first_difference(tmp_path):
    open_backend("cpu")
    script = """
    def attempt(name, act=nn.ReLU, p=0.5, loss=nn.MSELoss, width=4, shift=0, **options):
        try:
            layers = nn.Linear(16, width, device='cpu'), act(), nn.Dropout(p), nn.Linear(width, 16, device='cpu')
            model, x = nn.Sequential(*layers), data(20)[0].reshape(20, 16)
            optimizer = tercet.optim.SGD(model.parameters(), lr=0.1, communicator=world)
            tercet.TrainingSession(model, loss(), optimizer, **options).run([(x, x + shift)])
        except ValueError as error:
            found[name] = str(error)

    for name, value in dict(act=nn.Tanh, p=0.25, loss=nn.HuberLoss, width=5, seed=1, batch_size=4, shift=1).items():
        attempt(name, **({name: value} if world.rank == 2 else {}))
    """
    found = found_by_ranks(3, tmp_path, script)
    for case, words in {
        "act": "layer '1': rank 0 has ReLU, and rank 2 has Tanh",
        "p": "rank 2 has Dropout {'p': 0.25}",
        "loss": "the loss: rank 0 has MSELoss",
        "width": "(5, 16)",
        "seed": "the session's seed: rank 0 has 0, and rank 2 has 1",
        "shift": "give every rank the same data",
        "batch_size": "the size of the global batch: rank 0 has 20, and rank 2 has 4",
    }.items():
        assert words in str(same_on_all(found, case))


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_users_own_models_and_weighted_losses(count, tmp_path):
    run_cases(count, tmp_path, "own_models")
