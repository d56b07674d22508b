import csv
import io
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import tercet
from tercet.train import Checkpoint, CsvLog, EarlyStopping, LossPlot, ProgressBar, State
from tests.backends import on
from tests.train.sessions import Log, at, batches, poisoned, session

SVG = "{http://www.w3.org/2000/svg}"


def report(callback, values):
    """Tell a callback of a run with these losses, and give the step at which it asked to stop."""
    stops = []
    fake = SimpleNamespace(rank=0, _checked=(None, 0.0), stop=lambda: stops.append(step))
    for step, value in enumerate(values, 1):
        callback(fake, State.COMPLETED if step == len(values) else State.STEP_COMPLETED, np.array(value, float), step)
    return next(iter(stops), None)


def test_the_bar_redraws_one_line_on_a_terminal():
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    report(ProgressBar(4, label="epoch 1", stream=terminal), [4, 3, 2, 0.5])
    _, first, *_, last = terminal.getvalue().split("\r")
    assert first == "epoch 1 [#####               ] 1/4, loss 4"
    assert re.fullmatch(r"epoch 1 \[#{20}\] 4/4, loss 0.5, .*completed *\n", last)


def test_elsewhere_the_bar_writes_whole_lines_and_counts_each_run(capsys):
    trained, bar = session(), ProgressBar()
    trained.run(batches(4, 4, 4), progress=bar)
    trained.run(batches(4, 4, 4), progress=bar, callbacks=[at(5, tercet.TrainingSession.stop)])
    out, err = capsys.readouterr()
    assert re.findall(r"(?m)^step (\d), loss .*(completed|stopped)$", err) == [("3", "completed"), ("2", "stopped")]
    assert not out and "\r" not in err


def test_a_closed_stream_does_not_end_the_run():
    (stream := io.StringIO()).close()
    assert session().run(batches(4, 4), progress=ProgressBar(stream=stream)) is State.COMPLETED


def test_checkpoints_are_periodic_and_at_the_end(tmp_path):
    trained, checkpoint = session(), Checkpoint(tmp_path / "{step}.safetensors", every=2)
    trained.run(batches(*[4] * 5), progress=checkpoint)
    trained.run(batches(*[4] * 5), progress=checkpoint, callbacks=[at(7, tercet.TrainingSession.stop)])
    steps = {int(path.stem): tercet.TrainingSession.open(path, device="numpy").step for path in tmp_path.iterdir()}
    assert steps == {step: step for step in (2, 4, 5, 6, 7)}


def test_early_stopping_scores_the_mean_of_each_stretch():
    stopping = EarlyStopping(2, every=2, min_delta=0.5)
    assert report(stopping, [9, 9, 9, 9, 1, 7, 3.75, 3.75, np.nan, np.nan, 0, 0]) == 10
    assert report(stopping := EarlyStopping(2, every=2), [4, 2, 9, 9, 1]) is None
    assert (stopping.best, stopping.best_step, stopping.stopped) == (3, 2, False)


@on("numpy", "cuda")
def test_early_stopping_follows_a_metric(device):
    trained, stopping = session(device), EarlyStopping(2, every=1, metric=lambda s: abs(s.step - 3))
    assert trained.run(batches(*[4] * 9), progress=stopping) is State.STOPPED
    assert (trained.step, stopping.best_step, stopping.stopped) == (5, 3, True)


def rows(path):
    with open(path, newline="") as file:
        return [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)]


@on("numpy", "cuda")
def test_the_log_has_each_step_once_across_a_stop_and_a_resume(device, tmp_path):
    data, path, archive, log = batches(*[4] * 6), tmp_path / "log.csv", tmp_path / "run.safetensors", Log()
    session(device).run(data, progress=log)
    callbacks = [CsvLog(path), at(2, lambda s: s.save(archive)), at(4, tercet.TrainingSession.stop)]
    session(device).run(data, callbacks=callbacks)
    assert rows(path) == list(enumerate(log.values(), 1))[:4]
    with open(path, "a") as file:
        file.write("5,0.")
    tercet.TrainingSession.open(archive, device=device).run(data[2:], progress=CsvLog(path))
    assert rows(path) == list(enumerate(log.values(), 1))


def test_the_log_and_the_plot_are_written_after_an_error(tmp_path):
    (batch,), callbacks = batches(4), [CsvLog(tmp_path / "log.csv"), LossPlot(tmp_path / "loss.svg")]
    with pytest.raises(FloatingPointError):
        session().run([batch, poisoned(batch)], callbacks=callbacks)
    assert [np.isnan(loss) for _, loss in rows(tmp_path / "log.csv")] == [False, True]
    assert len(curve(tmp_path / "loss.svg")) == 1


def test_the_log_does_not_overwrite_another_table(tmp_path):
    (path := tmp_path / "data.csv").write_text("label,pixel\n1,2\n")
    with pytest.raises(ValueError, match="expected a new file or an earlier log"):
        CsvLog(path)


def curve(path):
    points = ElementTree.parse(path).find(f"{SVG}polyline").get("points")
    return np.array([point.split(",") for point in points.split()], float).reshape(-1, 2)


def test_a_long_run_is_plotted_with_a_bounded_number_of_points(tmp_path):
    report(LossPlot(path := tmp_path / "loss.svg", title="<b> & \0"), np.linspace(2, 1, 8192))
    points = curve(path)
    assert 512 <= len(points) <= 1024 and (np.diff(points, axis=0) > 0).all()
    assert np.corrcoef(points.T)[0, 1] > 0.9999
    assert ElementTree.parse(path).find(f"{SVG}text").text == "<b> &  "


@pytest.mark.parametrize("values", [[0.0], [2.5] * 3, [-1.7e308, 1.7e308], [5e-324, 0], [-3, -3], [np.nan]], ids=str)
def test_any_losses_stay_inside_the_plot(values, tmp_path):
    report(LossPlot(path := tmp_path / "loss.svg"), values)
    assert len(curve(path)) == np.isfinite(values).sum() and ((curve(path) > 0) & (curve(path) < (720, 420))).all()


@pytest.mark.parametrize(
    ("kind", "name"), [(CsvLog, "no/log.csv"), (Checkpoint, "."), (Checkpoint, "run.npz"), (LossPlot, "loss.png")]
)
def test_a_wrong_path_is_found_before_training(kind, name, tmp_path):
    with pytest.raises(ValueError, match="path: got"):
        kind(tmp_path / name)
