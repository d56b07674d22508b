import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tercet
from benchmarks import adams, harness, models, report
from benchmarks.__main__ import main
from benchmarks.harness import TERCET, Bench, Contender, Disagreement, Missing
from benchmarks.suites import adam
from tests.backends import on, open_backend
from tests.project.checkout import ROOT


@pytest.fixture
def spend(monkeypatch):
    """Gives functions that take a set time on a pretended clock."""
    spent = []
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: sum(spent), sleep=spent.append))
    return lambda seconds: lambda: spent.append(seconds)


def test_ratios_leave_out_preparation_and_meet_their_targets_or_not(spend):
    contenders = {
        TERCET: Contender(spend(1)),
        "slow": Contender(spend(3), wait=spend(2), prepare=spend(100)),
        "close": Contender(spend(2)),
        "absent": Missing("not installed"),
    }
    bench = Bench(tercet.get_device("numpy"), rounds=3, burst=8, pause=50)
    rows = bench.compare(contenders, dict.fromkeys(["slow", "close", "absent"], 4))
    assert [(row.value, row.ratio, row.met) for row in rows] == [
        (1, None, None),
        (5, 5, True),
        (2, 2, False),
        (None,) * 3,
    ]
    _, slow, close, absent = report.lines("work", rows)
    assert slow.endswith("met") and close.endswith("MISSED") and absent.endswith("missing: not installed")


def test_contenders_take_turns():
    turns = []
    contenders = {name: Contender(lambda name=name: turns.append(name)) for name in "abc"}
    Bench(tercet.get_device("numpy"), rounds=3, burst=0, pause=0).race(contenders)
    assert "".join(turns).endswith("abc" + "bca" + "cab")


def test_the_workloads_have_the_models_sizes():
    assert (len(models.MLP), models.count(models.MLP)) == (6, 52_650)
    assert (len(models.GPT2), models.count(models.GPT2)) == (148, 124_439_808)


def test_a_contender_that_computes_something_else_is_refused(monkeypatch):
    weights, *history = (models.values(models.MLP, seed) for seed in range(4))
    expected, bench = adam.reference(weights, history), Bench(tercet.get_device("numpy"))
    adam.verified("right", adams.NumpyAdam(bench, weights), history, expected)
    monkeypatch.setattr(adams, "BETA1", 0.89)
    with pytest.raises(Disagreement, match="wrong is off the reference"):
        adam.verified("wrong", adams.NumpyAdam(bench, weights), history, expected)


def test_fresh_gradients_lie_elsewhere_at_each_step():
    gradients = models.values(models.MLP, 0)
    stepper = adams.NumpyAdam(Bench(tercet.get_device("numpy")), gradients)
    stepper.load(gradients)
    contender, addresses = adam._fresh(stepper, gradients), []
    for _ in range(3):
        contender.prepare()
        addresses += [gradient.ctypes.data for gradient in stepper.gradients]
    assert len(set(addresses)) == len(addresses)


@on("cpu", "pocl", "cuda")
def test_the_memory_loop_and_tercet_run_on(device, monkeypatch):
    monkeypatch.setattr(adam, "_PEERS", {})
    rows = adam.workloads(Bench(device, rounds=1, burst=0, pause=0))["small"]()
    assert [row.subject for row in rows if row.value > 0] == [TERCET, adam.LOOP]


def test_the_command_prints_and_saves_its_rows(tmp_path):
    open_backend("cpu")
    words = ["adam", "--quick", "--only", "small", "--json", tmp_path / "out.json"]
    done = subprocess.run([sys.executable, "-m", "benchmarks", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = {row["subject"]: row for row in json.loads((tmp_path / "out.json").read_text())["results"]}
    assert list(rows) == [TERCET, adam.TORCH, adam.OPTAX, adam.NUMPY, adam.LOOP]
    assert rows[adam.NUMPY]["ratio"] == rows[adam.NUMPY]["value"] / rows[TERCET]["value"]
    assert all(subject in done.stdout for subject in rows) and "it failed" not in done.stdout


@pytest.mark.parametrize("words", [["nothing"], ["--only", "nothing"], ["--device", "nothing"]])
def test_an_unknown_name_is_a_usage_error(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--device", "numpy", *words])
    assert stop.value.code == 2
    assert "nothing" in capsys.readouterr().err
