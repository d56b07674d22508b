"""The role and the encoding that the `table` model gives each column."""

import csv
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.formats.datasets.choices import Choices
from tercet.formats.datasets.csv import columns as module
from tercet.formats.datasets.encoding import Number
from tercet.formats.datasets.labelled import read_labelled
from tercet.formats.datasets.record import Record

N = 60
FRACTIONS = [round(math.sin(k) * 9, 2) for k in range(N)]
CLASSES = ["no", "yes"] * (N // 2)


def read_table(path, columns, notes=None, separator=",", **choices):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([list(columns), *zip(*columns.values())])
    return read_labelled(path, Choices(**choices), 0, Record(), "table", ([] if notes is None else notes).append)


@pytest.fixture
def read(tmp_path):
    return lambda columns, *notes, **options: read_table(tmp_path / "data.csv", columns, *notes, **options)


def cycle(*cells):
    return (list(cells) * N)[:N]


ROLES = {
    "gaps": ("c", ["", "NA", "?", "#N/A", "nan", *FRACTIONS[5:]], "number"),
    "a word among numbers": ("c", ["unknown", *FRACTIONS[1:]], "number"),
    "truth": ("c", cycle("TRUE", "False"), "number"),
    "nitric oxide": ("NO", FRACTIONS, "number"),
    "codes": ("c", cycle("SI2", "VS1", "I1"), ("I1", "SI2", "VS1")),
    "doors": ("c", cycle(2, "2.0", 4, "5more"), ("2", "4", "5more")),
    "spellings": ("c", ["RED", *cycle("Red", " Red ", "AA", "Aa")[1:]], ("AA", "Aa", "Red")),
    "dollars": ("c", [f"${abs(x) * 500:,.2f}" for x in FRACTIONS], "number"),
    "dearness": ("c", cycle("$", "$$"), ("$", "$$")),
    "two currencies": ("c", [f"{'$€'[k % 2]}{k}" for k in range(N)], "free text"),
    "whole nitric oxide": ("NO", cycle(3, 40, 17), "number"),
    "years": ("c", list(range(1950, 1950 + N)), "number"),
    "copies of rows": ("", [f"{k}.1" for k in range(N)], "looks like an id"),
    "months": ("c", cycle(*range(1, 13)), "number"),
    "counter with repeats": ("X", cycle(*range(40)), "counts through the rows"),
    "ticked": ("c", cycle("x", ""), ("x",)),
    "rare": ("c", ["once", *cycle("a", "b")[1:]], ("a", "b")),
    "underscores": ("c", cycle("2019_01", "2019_02"), ("2019_01", "2019_02")),
    "names": ("c", [f"Smith, {k}" for k in range(N)], "free text"),
    "constant": ("c", cycle(0.1), "one value"),
    "constant word": ("c", cycle("a"), "one value"),
    "empty": ("c", cycle("", "NA"), "is empty"),
    "id": ("user_id", cycle(5, 9), "looks like an id"),
    "index with a repeat": ("", cycle(*range(40)), "looks like an id"),
    "second index": ("Unnamed: 0.1", cycle(*range(40)), "looks like an id"),
    "counter": ("c", list(range(1000, 1000 + N))[::-1], "counts through the rows"),
}


@pytest.mark.parametrize("case", ROLES)
def test_the_role_of_a_column(read, case):
    (name, cells, expected), notes = ROLES[case], []
    *found, _ = read({name: cells, "x": FRACTIONS, "label": CLASSES}, notes).record.table.columns
    if expected == "number":
        assert isinstance(found[0], Number)
    elif isinstance(expected, tuple):
        assert found[0].levels == expected
    else:
        assert not found and any("left out" in note and expected in note for note in notes)
    assert any(note.startswith("warning") for note in notes) == (case == "a word among numbers")


def test_flags_override_each_guess(read):
    columns = {
        "id": range(N),
        "zip": cycle(1010, 8020),
        "kg": ["12 kg", *FRACTIONS[1:]],
        "x": FRACTIONS,
        "y": cycle(1, 2),
    }
    with pytest.raises(ValueError, match=r"line 2, column 3 .* got '12 kg', expected a number; .*--number-columns"):
        read(columns, label="y")
    table = read(columns, label="y", numbers=("id", "kg", "y"), categories=("zip",), dropped=("x",)).record.table
    assert [column.name for column in table.columns] == ["id", "zip", "kg"]
    assert table.columns[1].levels == ("1010", "8020") and table.columns[2].indicator and table.quantity.mean == 1.5
    assert read({"x": FRACTIONS, "label": cycle(0.5, 1.5)}, categories=("label",)).dataset.labels == ("0.5", "1.5")


def test_only_the_commonest_levels_are_kept(read, monkeypatch):
    monkeypatch.setattr(module, "MAX_LEVELS", 2)
    assert read({"c": cycle(*"zzzyyx"), "label": CLASSES}).record.table.columns[0].levels == ("y", "z")
    assert len(read({"c": [f"k{k // 2}" for k in range(N)], "label": CLASSES}).record.table.columns[0].levels) == 2


LABELS = {
    "measured": (FRACTIONS, None),
    "whole and many": ([151 + 7 * (k % 25) for k in range(N)], None),
    "half stars": (cycle(3, 3.5, 4), None),
    "a count": ([0, *(k // 5 + 1 for k in range(45)), *range(10, 24)], None),
    "quality": (cycle(3, 5, 8), ("3", "5", "8")),
    "numbered classes": (cycle(*range(20)), tuple(map(str, range(20)))),
}


@pytest.mark.parametrize("case", LABELS)
def test_a_label_is_a_quantity_or_classes(read, case):
    cells, classes = LABELS[case]
    found = read({"x": FRACTIONS, "target": cells})
    assert (found.dataset.labels or None) == classes and (found.record.quantity is None) == bool(classes)


def test_many_numbered_classes_stay_classes(read):
    assert len(read({"x": FRACTIONS * 2, "target": list(range(30)) * 4}).dataset.labels) == 30


def test_rows_without_a_label_are_skipped_and_counted(read):
    found = read({"x": FRACTIONS, "label": ["", "NA", *CLASSES[2:]]}, notes := [])
    assert (
        found.record.table.columns[0].mean == pytest.approx(np.mean(FRACTIONS[2:])) and len(found.dataset.train_y) == 58
    )
    assert any("skipping 2 row(s) with no label" in note for note in notes)


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"age": cycle(1, 2, 3), "x": FRACTIONS, "variety": CLASSES}, "variety"),
        ({"id": range(N), "diagnosis": CLASSES, "x": FRACTIONS, "name": [f"n{k}" for k in range(N)]}, "diagnosis"),
        ({"x": FRACTIONS, "sick": cycle(0, 1)}, "sick"),
    ],
)
def test_an_unnamed_label_is_found_at_an_end(read, columns, label):
    assert read(columns, notes := []).record.layout.label_name == label
    assert any("could also be a quantity" in note for note in notes) == (label == "diagnosis")


REFUSED = {
    "two categories": ({"sex": cycle("m", "f"), "x": FRACTIONS, "variety": CLASSES}, "the labels could be in"),
    "a category inside": ({"x": FRACTIONS, "cut": CLASSES, "price": FRACTIONS}, "the labels could be in"),
    "either end": ({"sex": CLASSES, "x": FRACTIONS, "sick": cycle(0, 1)}, "the labels could be in"),
    "no label": ({"a": FRACTIONS, "b": FRACTIONS}, "found no label column"),
    "one class": ({"x": FRACTIONS, "label": cycle("a")}, "in every row"),
    "no labels": ({"x": FRACTIONS, "label": cycle("NA")}, "got no label in column 2"),
    "a slip": ({"x": FRACTIONS, "label": [2.5, *cycle(0, 1)[1:]]}, "line 2, .* got the label '2.5'"),
    "a total": ({"who": [*CLASSES[1:], "Total"], "x": FRACTIONS, "target": FRACTIONS}, "line 61, .* got 'Total'"),
    "two marks": ({"x": ["1,5", *FRACTIONS[1:]], "label": CLASSES}, "one decimal mark"),
    "too large": ({"x": [1e99, *FRACTIONS[1:]], "label": CLASSES}, "fits float32"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_table_in_doubt_is_refused(read, case):
    with pytest.raises(ValueError, match=rf"data\.csv: .*{REFUSED[case][1]}"):
        read(REFUSED[case][0])


def test_a_table_of_words_has_its_header_first(read):
    found = read({"shop": ["Target", *cycle("Aldi", "Target")[1:]], "bought": CLASSES}, label="bought")
    assert len(found.dataset.train_y) == N and found.record.names == ["shop"]


@pytest.mark.parametrize(("separator", "first"), [(";", cycle("0,5", "1,25")), (",", cycle("a|b", "c|d"))])
def test_the_separator_of_a_table_of_mostly_words(read, separator, first):
    found = read({"x": first, **dict.fromkeys("abcdefg", CLASSES), "label": CLASSES}, [], separator)
    assert found.record.names == list("xabcdefg")


def test_a_first_row_without_numbers_is_not_the_header(read):
    found = read({"a": ["NA", *FRACTIONS[1:]], "b": ["?", *FRACTIONS[1:]], "kind": ["rare", *CLASSES[1:]]})
    assert len(found.dataset.train_y) == N and found.record.names == ["a", "b"]


@given(
    st.lists(st.tuples(st.none() | st.floats(-1e9, 1e9), st.sampled_from(["", "a,b", "c;d", "é"])), max_size=20),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", ".")]),
)
def test_the_inputs_are_the_standardised_numbers_their_gaps_and_the_levels(tmp_path_factory, rows, style):
    numbers, words = zip(*[(0.5, "a,b"), (7.25, "c;d"), (None, "é")] * 2, *rows)
    cells = ["" if value is None else repr(value).replace(".", style[1]) for value in numbers]
    columns = {"n": cells, "w": words, "label": (CLASSES * 2)[: len(cells)]}
    found = read_table(tmp_path_factory.mktemp("table") / "data.csv", columns, None, style[0])
    values = np.array(numbers, float)
    standardised = np.nan_to_num((values - np.nanmean(values)) / np.nanstd(values))
    expected = np.column_stack([standardised, np.isnan(values), np.equal.outer(words, ["a,b", "c;d", "é"])])
    np.testing.assert_allclose(found.record.table.widened(found.dataset.train_x), expected, rtol=1e-6, atol=1e-6)


def test_a_flag_makes_a_class_of_na_among_words_only(read):
    for cells, classes in ((cycle("NA", "EU", ""), ("EU", "NA")), (cycle(1, 2, "NA"), ("1", "2"))):
        assert read({"x": FRACTIONS, "label": cells}, categories=("label",)).dataset.labels == classes


def test_amounts_of_money_are_their_numbers(read):
    euros = [f"{x * 500:,.2f} €".translate(str.maketrans(",.", ".,")) for x in FRACTIONS]
    found = read({"x": euros, "target": euros}, [], ";").record.table
    assert found.columns[0].mean == found.quantity.mean == pytest.approx(500 * np.mean(FRACTIONS))


def test_rows_are_encoded_with_the_decimal_mark_that_they_were_fitted_with(read):
    """Only a column that is left out shows the mark."""
    found = read({"rate": cycle("0,5"), "x": cycle("1.200", "3.400"), "label": CLASSES}, [], "\t")
    assert found.record.table.columns[0].mean == 2300 and found.record.layout.decimal == "comma"
    assert found.dataset.train_x[:2].tolist() == [[-1], [1]]
