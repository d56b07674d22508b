import json

import pytest

from tercet import DeviceError, cli
from tercet.conformance.runs import RUNS
from tercet.devices import registry
from tests.backends import on
from tests.conformance import broken


@pytest.fixture
def install(monkeypatch):
    """Leaves the numpy back end, and adds the given ones."""
    monkeypatch.setattr(registry, "_opened", {})
    monkeypatch.setattr(registry, "_BUILT_IN", {"numpy": registry._BUILT_IN["numpy"]})
    return lambda **openers: registry._BUILT_IN.update({name: lambda x=x: [x] for name, x in openers.items()})


def command(capsys, *words):
    return cli.main(["conformance", *words]), *capsys.readouterr()


@on("cpu")
def test_the_table_has_a_column_for_each_device(device, capsys):
    status, out, err = command(capsys, "--device", "cpu", "--device", "numpy", "--only", "float32-normal")
    header, row, *_ = (line.split() for line in out.splitlines())
    assert (status, err) == (0, "")
    assert header == ["cpu", "(exact)", "numpy", "(not", "exact)"]
    assert row == ["random", row[1], "ulp,", "same", "bits", row[1], "ulp"] and 0 < float(row[1]) <= 4
    assert "cpu: passed 1 case(s)" in out


@on("cpu")
def test_checksums_stand_beside_the_expected_ones(device, install, capsys):
    install(cpu=lambda: device, rough=lambda: broken.Rewritten(device, "MATH(sqrtf)(", "ROUNDED_TWICE("))
    words = "--device", "cpu", "--device", "rough", "--only", "training/"
    status, out, _ = command(capsys, *words)
    rows = {first: rest for first, *rest in map(str.split, filter(None, out.splitlines()))}
    assert status == 1 and rows["checksum"] == ["expected", "cpu", "rewritten"]
    rough = json.loads(command(capsys, *words, "--json")[1])["devices"][1]["checksums"]
    for run in RUNS:
        assert rows[run.model] == [run.checksum, run.checksum, rough[run.model]["got"]]
        assert rough[run.model]["got"] != rough[run.model]["expected"] == run.checksum


def test_every_usable_device_is_checked_and_one_failure_sets_the_status(install, capsys):
    def absent():
        raise DeviceError("there is none")

    install(onenan=broken.OneNaN, absent=absent)
    status, out, _ = command(capsys, "--json", "--only", "random/")
    report = json.loads(out)
    sound, faulty = report["devices"]
    assert (status, report["passed"], sound["passed"], faulty["passed"]) == (1, False, True, False)
    assert report["unusable"] == {"absent": "there is none"}
    assert faulty["features"]["random"] == {"cases": 2, "failed": 1, "worst_ulp": None, "same_bits": True}
    assert "got nan" in faulty["failures"]["random/float32-normal"]


def test_full_adds_cases(capsys):
    reports = [command(capsys, "--device", "numpy", "--json", "--only", "random/", *x)[1] for x in ([], ["--full"])]
    assert [json.loads(report)["devices"][0]["cases"] for report in reports] == [2, 8]


def test_a_device_that_cannot_compile_gives_a_short_report(install, capsys):
    install(toy=broken.CannotCompile)
    status, out, err = command(capsys, "--device", "toy")
    assert (status, err) == (1, "")
    assert "FAILED 3 of 3" in out and "no compiler" in out and "more, which --json lists" in out
    assert len(out.splitlines()) < 60


@pytest.mark.parametrize(
    ("words", "reason"),
    [(["--device", "gpu"], "expected auto"), (["--device", "toy"], "ZeroDivisionError"), (["--only", "?"], "no case")],
)
def test_what_cannot_be_checked_is_one_line_of_error(install, capsys, words, reason):
    install(toy=lambda: 1 / 0)
    status, out, err = command(capsys, *words)
    assert (status, out) == (1, "")
    assert err.startswith("tercet: error: ") and reason in err and err.count("\n") == 1
