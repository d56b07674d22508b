import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.formats import read_dataset
from tercet.formats.datasets.csv import cells, delimited

PLAIN = "length,weight,label\n1.5,1200,rosé\n-0.25,3,red\n2,45.5,rosé\n4,5,red\n"
X = np.array([[1.5, 1200], [-0.25, 3], [2, 45.5], [4, 5]], np.float32)
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
LINES = PLAIN.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / "data.csv", holdout=0, **options)

    return read


def each_line(form):
    return "".join(form.format(line, k or "", *line.split(",")) + "\n" for k, line in enumerate(LINES))


FORMS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "spaces": PLAIN.replace(",", "   "),
    "padded": PLAIN.replace(",", " , "),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": each_line('"{2}","{3}",{4}').replace(".", ","),
    "thousands": PLAIN.replace("1200", '"1,200"'),
    "European thousands": EUROPEAN.replace("1200", "1.200"),
    "spaced thousands": EUROPEAN.replace("1200", "1\u00a0200"),
    "percent and minus sign": PLAIN.replace("-0.25", "\u221225%"),
    "sep line": "sep=:\n" + PLAIN.replace(",", ":"),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-be"),
    "Windows-1252": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": PLAIN.replace("\n", "\r"),
    "gzip": gzip.compress(PLAIN.encode()),
    "title": "Wines of 2024\nExported on Monday, by Ann, in Porto\n\n" + PLAIN,
    "padded title": "Wines;;\n;;\n" + EUROPEAN,
    "blank rows": "\n" + PLAIN.replace("\n", "\n,,\n \n"),
    "empty columns": each_line(",{},,"),
    "named empty column": PLAIN.replace("label", "label,notes"),
    "quoted": each_line('"{2}","{3}","{4}"').replace("length", 'length,\n""cm""'),
    "remarks": each_line("{},").replace("label,", "label,remarks").replace("3,red,", "3,red,checked"),
    "decomposed accent": PLAIN.replace("é", "e\u0301", 1),
    "full-width": PLAIN.replace("3,red", "\uff13,\uff52ed"),
    "index": each_line("{1},{0}"),
    "id": "PassengerId" + each_line("{1},{0}"),
    "label first": each_line("{4},{2},{3}"),
    "label of another name": PLAIN.replace("label", "wine"),
    "numbers as names": PLAIN.replace("length,weight", "0,1"),
    "no header": "\n".join(LINES[1:]),
    "savetxt": "# " + PLAIN,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_save_a_table_gives_the_same_data(form, read):
    data = read(FORMS[form])
    np.testing.assert_array_equal(data.train_x, X, strict=True)
    assert (data.train_y.tolist(), data.labels, data.divisor) == ([1, 0, 1, 0], ("red", "rosé"), 1)


@given(
    st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 3, st.integers(0, 2)), min_size=1, max_size=12),
    st.permutations(["a", "b", "c", "label"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([[], [["Résultats"], []]]),
)
def test_what_a_csv_writer_wrote_is_read(tmp_path_factory, rows, names, separator, mark, quoting, encoding, title):
    # The last row settles the decimal mark.
    rows, kinds = [*rows, (0.5, 0.5, 0.5, 0)], ["a;b", 'say "c"', "d, é"]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([*title, names])
    for *values, kind in rows:
        row = dict(zip("abc", (repr(value).replace(".", mark) for value in values)), label=kinds[kind])
        writer.writerow(row[name] for name in names)
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    data = read_dataset(path, holdout=0)
    order = ["abc".index(name) for name in names if name != "label"]
    np.testing.assert_array_equal(data.train_x, np.array(rows, np.float32)[:, order], strict=True)
    assert [data.labels[k] for k in data.train_y] == [kinds[row[3]] for row in rows]


@given(st.lists(st.tuples(st.integers(0, len(PLAIN)), st.sampled_from([*',;"\n\r\t .e-#1', "", "\0"])), max_size=5))
def test_a_damaged_table_is_read_or_refused_by_name(tmp_path_factory, edits):
    text, path = PLAIN, tmp_path_factory.mktemp("csv") / "data.csv"
    for at, new in edits:
        text = text[:at] + new + text[at + 1 :]
    path.write_bytes(text.encode())
    try:
        data = read_dataset(path)
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        assert np.isfinite(data.train_x).all() and data.train_y.max() < len(data.labels)


BAD = {
    "empty": ("\n\n", "got an empty file"),
    "header only": (LINES[0], "found no rows of numbers"),
    "one column": ("1\n2\n", "got one column, '1' on line 1"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0", "got binary data"),
    "word": (PLAIN.replace("45.5", "heavy"), r"line 4, column 2 \('weight'\): got 'heavy', expected a number"),
    "bad first row": (PLAIN.replace("1.5,1200", "x,y"), "line 2, column 1 .*: got 'x'"),
    "bad first row, no header": ("x,?,red\n" + "\n".join(LINES[1:]), "line 1, column 1.*: got 'x'"),
    "short first row": ("1,2\n" + "1,2,3,4,5,x\n" * 3, "line 1: got 2 cells"),
    "units": ("a,b,label\n1,2 kg,x\n3,4 kg,z\n", "line 2, column 2 .*: got '2 kg'"),
    "empty pixel": ("label,pixel0,pixel1\n0,1,\n1,2,\n", "line 2, column 3 .*: got an empty cell"),
    "spelling": (PLAIN + "1,2,Red.\n", r"line 6, column 3 .*: got the label 'Red\.', .* others have 'red'"),
    "hole": (PLAIN.replace("-0.25", ""), "line 3, column 1 .*: got an empty cell"),
    "NaN": (PLAIN.replace("45.5", "NaN"), "line 4, column 2 .*: got 'NaN', expected a finite number"),
    "overflow": (PLAIN.replace("45.5", "1e99"), "line 4, column 2 .* fits float32"),
    "short row": (PLAIN + "\n\n1,2\n", "line 8: got 2 cells, expected 3"),
    "bare decimal comma": (PLAIN.replace("45.5", "45,5"), "line 4: got 4 cells.*decimal comma needs quotes"),
    "open quote": (PLAIN.replace("45.5", '"45.5'), "line 4: got a quotation mark that is never closed"),
    "two marks": (EUROPEAN.replace("45,5", "45.5"), "line 2, .* decimal comma, '1,5', and line 4, .* decimal point"),
    "unsure comma": ("a;label\n7;x\n1,234;z\n", "line 3, column 1 .*'1,234', and no cell tells"),
    "unsure point": ("a;label\n7;x\n1.234;z\n", "line 3, column 1 .*'1.234', and no cell tells"),
    "no label": ("label,a\n1,2\n,3\n", r"line 3, column 1 \('label'\): got no label"),
    "fraction": ("label,a\n1,2\n2.5,3\n", "line 3, column 1 .*: got the label '2.5'"),
    "slip": ("label,a\n1,2\n0,3\nl,4\n1,5\n", "line 4, column 1 .*: got the label 'l', expected a whole number"),
    "total": (PLAIN + "7.25,1253.5,Total\n", "line 6, column 3 .*: got 'Total'"),
    "two label columns": ("class,a,target\n0,1,2\n", "the labels could be in column 1 .*, column 3 .*--label-column"),
    "either end": ("0,1.5,1\n1,2.5,0\n", "the labels could be in column 1, column 3"),
    "no label column": ("a,b\n1.5,2.5\n3.5,4.5\n", "found no label column among 'a', 'b'"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_or_ambiguous_table_is_refused_with_the_place(case, read):
    with pytest.raises(ValueError, match=f"data.csv: {BAD[case][1]}"):
        read(BAD[case][0])


@pytest.mark.parametrize("choice", ["kind", "KIND", 2, "2", -2])
def test_the_label_column_can_be_chosen(choice, read):
    data = read("label,kind,a\n5,1.0,7\n6,0E+00,8\n", label_column=choice)
    assert (data.train_x.tolist(), data.train_y.tolist()) == ([[5, 7], [6, 8]], [1, 0])


@pytest.mark.parametrize("choice", ["sort", 0, 4])
def test_a_column_that_is_not_there_is_refused(choice, read):
    with pytest.raises(ValueError, match="expected one of 'length', 'weight', 'label', or a number from 1 to 3"):
        read(PLAIN, label_column=choice)


def test_what_is_left_out_or_inferred_is_said(read):
    notes = []
    read("Wines\nid" + each_line("{1},{0}").replace("label", "wine").replace("5,red", "5,white"), report=notes.append)
    for words in ("above line 2: 'Wines'", "taking column 4 ('wine')", "not training on column 1", "occurs only once"):
        assert any(words in note for note in notes), notes


def test_chunks_join_and_a_late_cell_is_placed(read, monkeypatch):
    monkeypatch.setattr(cells, "_CELLS_AT_ONCE", 2)
    for text in (PLAIN, EUROPEAN):
        np.testing.assert_array_equal(read(text).train_x, X, strict=True)
    assert read("a;label\n1.200;x\n0,5;x\n").train_x.tolist() == [[1200], [0.5]]
    with pytest.raises(ValueError, match="line 5, column 2"):
        read(PLAIN.replace("4,5", "4,x"))


@pytest.mark.parametrize("limit", ["MAX_TEXT", "MAX_COLUMNS", "MAX_LINES"])
def test_a_file_past_a_limit_is_refused(limit, read, monkeypatch):
    monkeypatch.setattr(delimited, limit, 2)
    with pytest.raises(ValueError, match=r"more than 2 bytes|expected at most 2$"):
        read(gzip.compress(PLAIN.encode()))


IMAGES = np.random.default_rng(0).integers(0, 256, (20, 1, 28, 28), np.uint8)
DIGITS = np.arange(20) % 10
ROWS = np.column_stack([DIGITS, IMAGES.reshape(20, -1)])
HEADERS = {
    "Kaggle": ["label", *(f"pixel{k}" for k in range(784))],
    "rows and columns": ["label", *(f"{k // 28 + 1}x{k % 28 + 1}" for k in range(784))],
    "pandas": [str(k) for k in range(785)],
    "none": [],
}


def save(path, rows, names):
    np.savetxt(path, rows, "%d", ",", header=",".join(names), comments="")


@pytest.mark.parametrize("header", HEADERS)
def test_mnist_in_two_files(header, tmp_path):
    save(tmp_path / "mnist_train.csv", ROWS, HEADERS[header])
    save(tmp_path / "mnist_test.csv.gz", ROWS[:3], HEADERS[header])
    for source in (tmp_path, tmp_path / "mnist_train.csv"):
        data = read_dataset(source)
        np.testing.assert_array_equal(data.train_x, IMAGES, strict=True)
        np.testing.assert_array_equal(data.test_x, IMAGES[:3], strict=True)
        assert (data.train_y.tolist(), data.test_y.tolist(), data.divisor) == (DIGITS.tolist(), [0, 1, 2], 255)


def test_pixels_go_by_their_numbers(tmp_path):
    order = np.argsort(HEADERS["Kaggle"])
    save(tmp_path / "digits.csv", ROWS[:, order], sorted(HEADERS["Kaggle"]))
    np.testing.assert_array_equal(read_dataset(tmp_path, holdout=0).train_x, IMAGES)


def test_kaggles_test_file_has_no_labels_so_a_share_is_held_out(tmp_path):
    save(tmp_path / "train.csv", ROWS, HEADERS["Kaggle"])
    save(tmp_path / "test.csv", ROWS[:, 1:], HEADERS["Kaggle"][1:])
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    notes = []
    data = read_dataset(tmp_path, report=notes.append)
    assert (data.train_x.shape, data.test_x.shape, data.held_out) == ((16, 1, 28, 28), (4, 1, 28, 28), 0.2)
    assert "test.csv has no labels" in notes[0]
    with pytest.raises(ValueError, match=r"test\.csv: found no label column"):
        read_dataset(tmp_path / "test.csv")


def test_a_test_files_columns_are_matched_by_name(tmp_path):
    (tmp_path / "train.csv").write_bytes(PLAIN.encode())
    (tmp_path / "test.csv").write_bytes(each_line("{4},{3},{2}").encode())
    np.testing.assert_array_equal(read_dataset(tmp_path).test_x, X)
    (tmp_path / "test.csv").write_text("length,label\n1,red\n")
    with pytest.raises(ValueError, match=r"test\.csv: got no column 'weight'"):
        read_dataset(tmp_path)


MEASURED = "".join(f"{k / 4},{k % 7},{k / 3:.2f},{k % 5},{k % 2}\n" for k in range(12))
VARIETIES = "".join(f"{k / 4},{k % 7},{k / 3:.2f},{'ab'[k % 2]}\n" for k in range(12))
#: The text, the rows that are read with a warning, and those with each setting of the header.
DOUBTS = {
    "a row that counts": (
        "1,2,3,4,5\n" + MEASURED.replace(",0\n", ",5\n").replace(",1\n", ",4\n"),
        12,
        {1: 12, "none": 13},
    ),
    "a header of numbers": ("400,410,420,variety\n" + VARIETIES, 13, {1: 12, "none": 13}),
    "labels like comments": ("label,a\n" + "# 1,0.5\nplain,2\nother,3\n" * 4, 8, {1: 12}),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_a_doubt_is_named_with_the_flag_that_settles_it(case, read):
    text, guessed, settled = DOUBTS[case]
    with pytest.warns(UserWarning, match=r"data\.csv: .*line [12].*--header none"):
        assert len(read(text).train_y) == guessed
    assert {header: len(read(text, header=header).train_y) for header in settled} == settled


def test_what_leaves_no_doubt_needs_no_flag(read):
    assert len(read(DOUBTS["a header of numbers"][0], label_column="variety").train_y) == 12
    assert read('label,a\n"# 1",0.5\n# a comment\nplain,2\n').labels == ("# 1", "plain")
    assert read("label,a\n# 1,0.5\n# 2,2\n").labels == ("# 1", "# 2")


def test_the_header_may_be_far_down_and_the_decimal_mark_chosen(read):
    text = "a, b, c\n" * 100 + "a;label\n7;x\n1.234;z\n"
    assert read(text, header=101, decimal="comma").train_x.tolist() == [[7], [1234]]
    assert read(text, header=101, decimal="point").train_x[1] == np.float32(1.234)
    for options in ({"header": 0}, {"header": True}, {"decimal": ","}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}: got"):
            read(text, **options)


@pytest.mark.parametrize("name", ["", "Unnamed: 0.1", "RowNumber"])
def test_the_number_of_a_row_is_no_feature_even_with_a_repeat(name, read):
    data = read("".join(f"{first},{line}\n" for first, line in zip([name, 0, 1, 1, 2], LINES)))
    np.testing.assert_array_equal(data.train_x, X)


def test_a_first_row_with_gaps_is_not_taken_for_the_header(read):
    with pytest.raises(ValueError, match=r"line 2, column 1 \('a'\): got 'NA'"):
        read("a,b,kind\nNA,?,rare\n" + "1.5,2,x\n2.5,3,z\n" * 3)


def test_a_file_with_no_header_keeps_its_first_rows(read):
    assert len(read("1.5,2,Target\n" * 2 + "2.5,3,Aldi\n3.5,1,Target\n" * 3).train_y) == 8
    with pytest.warns(UserWarning, match="line 1 could be a title or a row with gaps"):
        read("7,,,,\n" + MEASURED)


def test_an_index_with_a_repeat_is_no_feature_without_a_header_either(read):
    assert read("".join(f"{min(k, 30)},{k / 7},{'ab'[k % 2]}\n" for k in range(32))).train_x.shape == (32, 1)
    assert read("".join(f"{k},{k / 7},{'ab'[k % 2]}\n" for k in range(10, 42))).train_x.shape == (32, 2)
