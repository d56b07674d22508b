import io
import json
import math
import sys

import numpy as np
import pytest

import tercet
from tercet import cli
from tercet.formats.weights import tensor
from tests.arrays import BFLOAT16, normal
from tests.formats.runs import Run
from tests.formats.samples import GOCUNETS

FIGURES = ("min", "max", "mean", "l1", "l2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture
def inspect(path, capsys):
    def run(*options):
        assert cli.main(["inspect", str(path), *options]) == 0
        output = capsys.readouterr().out
        return json.loads(output, parse_constant=pytest.fail) if options else output

    return run


def test_the_table(path, inspect):
    path.write_text(GOCUNETS)
    assert inspect().splitlines() == [
        "format: gocunets",
        "weights: 3 values in 2 tensor(s)",
        'gocunets: ["CNN"]',
        "metadata:",
        "  test_loss: 0.25",
        "",
        "name      dtype    shape         layout  min  max  mean   l1       l2",
        "0.weight  float32  (1, 2, 1, 1)  NCHW      1    2   1.5    3  2.23607",
        "0.bias    float32  (1, 1, 1, 1)  NCHW    0.5  0.5   0.5  0.5      0.5",
    ]


@pytest.mark.parametrize("dtype", ["float64", "float16", BFLOAT16, "int8", "bool"])
def test_the_figures_span_all_pieces(dtype, path, inspect, monkeypatch):
    monkeypatch.setattr(tensor, "PIECE", 64)
    tercet.save(path, {"w": (array := (normal(0, (9, 111)) * np.linspace(1, 30, 111)).astype(dtype))})
    [row], x = inspect("--json")["weights"], array.astype("f8")
    assert (row["name"], row["dtype"], row["shape"]) == ("w", array.dtype.name, [9, 111])
    expected = [x.min(), x.max(), x.mean(), np.abs(x).sum(), np.linalg.norm(x)]
    assert [row[key] for key in FIGURES] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3 * 2.0**600, 4 * 2.0**600], [x * 2.0**600 for x in (3, 4, 3.5, 7, 5)]),
        ([3 * 2.0**-1070, -4 * 2.0**-1070], [x * 2.0**-1070 for x in (-4, 3, -0.5, 7, 5)]),
        ([2.0**1023] * 4, [*[2.0**1023] * 3, "inf", "inf"]),
        ([math.inf, 1.0, math.nan], ["nan"] * 5),
        ([-math.inf, 1.0], ["-inf", 1.0, "-inf", "inf", "inf"]),
        ([2**63 - 1], [2**63 - 1] * 2 + [2.0**63] * 3),
        ([3 + 4j], [5.0] * 5),
        ([], [None, None, None, 0.0, 0.0]),
    ],
)
def test_extreme_values(values, expected, path, inspect, monkeypatch):
    monkeypatch.setattr(tensor, "PIECE", 2)
    tercet.save(path, [np.array(values)])
    [row] = inspect("--json")["weights"]
    assert [row[key] for key in FIGURES] == expected
    assert inspect().splitlines()[-1].startswith("0 ")


def test_a_checkpoint_shows_its_optimizer_and_state(path, inspect):
    Run("bfloat16-master").train(3).save(path)
    report, table = inspect("--json"), inspect()
    assert (report["format"], report["metadata"]["best"]) == ("Tercet checkpoint, version 1", "inf")
    name = report["sections"]["optimizer"]["state"]["scale"]["residual"]
    assert [row["dtype"] for row in report["state"] if row["name"] == name] == ["int16"]
    assert '"optimizer": "AdamW", "steps": 3' in table and name in table


def test_text_from_a_file_cannot_control_the_terminal(path, inspect):
    text = "é\x1b[2J\x9b\r\n\u202e"
    tercet.save(path, {text: np.ones(1)}, metadata={text: [text, "\udc80"]})
    lines = inspect().split("\n")
    assert len(lines) == 8 and all(map(str.isprintable, lines)) and lines[-2].startswith(r"é\x1b[2J")
    assert inspect("--json")["weights"][0]["name"] == text


def test_a_terminal_without_unicode_gets_escapes(path, monkeypatch):
    tercet.save(path, {"é": np.ones(1)})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "ascii"))
    assert cli.main(["inspect", str(path)]) == 0
    assert b"\\xe9" in output.getvalue()


def test_a_damaged_file_shows_one_line_of_error_and_no_figures(path, capsys):
    tercet.save(path, {"\x1b": np.ones(1)})
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert cli.main(["inspect", str(path)]) == 1
    message = f"tercet: error: {path}: it is damaged: the checksum of '\\x1b' does not match its data\n"
    assert capsys.readouterr() == ("", message)
