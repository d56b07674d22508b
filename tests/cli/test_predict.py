import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tercet
from tercet import nn
from tests.backends import need
from tests.cli.tables import KINDS, NAMES, PRICES, QUICK, birds, by_hand, predicted, write
from tests.cli.training import DATA, SIDE, TEST, images
from tests.formats.test_idx import encode

NEW = birds(12, seed=5)
FEATURES = ["mass", "depth", "island"]


@pytest.fixture
def kinds(command):
    write("birds.csv", birds())
    write("new.csv", NEW)
    command(f"train kinds.safetensors {KINDS} {QUICK}")
    return predicted(command, "kinds.safetensors --data new.csv")


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


def test_classes_and_their_probabilities_are_those_worked_out_by_hand(command, kinds):
    expected, (header, *rows) = softmax(by_hand("kinds.safetensors", NEW)), kinds
    assert header == ["prediction", "probability"]
    assert [row[0] for row in rows] == [["auk", "gull", "tern"][k] for k in expected.argmax(axis=1)]
    np.testing.assert_allclose([float(row[1]) for row in rows], expected.max(axis=1), rtol=1e-5)
    printed = command.out
    assert not predicted(command, "kinds.safetensors --data new.csv -o out.csv")
    assert Path("out.csv").read_text() == printed


def test_values_are_in_the_labels_unit_and_keep_their_digits(command):
    write("birds.csv", [row | {"price": row["price"] + 1e12} for row in birds()])
    write("new.csv", NEW, ["kind", *FEATURES])
    command(f"train out.npz {PRICES} {QUICK}")
    header, *rows = predicted(command, "out.npz --data new.csv")
    answers = tercet.predict("out.npz", "new.csv")
    assert header == ["prediction"] and answers.probability is None
    assert [float(value) for [value] in rows] == answers.prediction.tolist()
    np.testing.assert_allclose(answers.prediction, by_hand("out.npz", NEW), rtol=0, atol=0.01)


FORMS = {
    "reversed": (NAMES[::-1], {}),
    "features alone": (FEATURES[::-1], {"delimiter": ";"}),
    "no header": (NAMES, {"header": False}),
    "no header or label": ([name for name in NAMES if name != "kind"], {"header": False}),
    "no header, features alone": (FEATURES, {"header": False}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, len(NEW)])
def test_every_form_of_the_rows_gives_the_same_answers(command, kinds, form, count):
    write("other.csv", NEW[:count], FORMS[form][0], **FORMS[form][1])
    assert predicted(command, "kinds.safetensors --data other.csv") == kinds[: count + 1]
    assert "warning" not in command.log


def test_python_takes_columns_a_data_frame_and_rows(kinds):
    columns = {name: [None if row[name] == "NA" else row[name] for row in NEW] for name in FEATURES[::-1]}
    rows = [[row[name] for name in FEATURES] for row in NEW]
    expected = tercet.predict("kinds.safetensors", Path("new.csv"))
    assert expected.prediction.tolist() == [row[0] for row in kinds[1:]]
    for data in (columns, rows, NEW, frame := need("pandas").read_csv("new.csv")):
        answers = tercet.predict("kinds.safetensors", data)
        np.testing.assert_array_equal(answers.prediction, expected.prediction)
        np.testing.assert_array_equal(answers.probability, expected.probability, strict=True)
    for row, options in ((NEW[0], {}), (NEW[0], {"decimal": "comma"}), (frame.iloc[0], {})):
        assert tercet.predict("kinds.safetensors", row, **options).probability.tolist() == [expected.probability[0]]


def test_an_unseen_category_counts_as_missing_with_a_remark(command, kinds):
    write("other.csv", [NEW[0] | {"island": island} for island in ("Mars", "", " DREAM", "Dream")])
    _, unseen, missing, shouted, known = predicted(command, "kinds.safetensors --data other.csv")
    assert unseen == missing != shouted == known
    assert "line 2, column 4 ('island'): 'Mars' is a category that is unseen" in command.log
    with pytest.warns(UserWarning, match="'Mars'"):
        tercet.predict("kinds.safetensors", "other.csv")


def test_a_row_of_empty_cells_keeps_its_place(command, kinds):
    write("other.csv", [{}, NEW[0], {}, NEW[1]], FEATURES)
    _, empty, first, again, second = predicted(command, "kinds.safetensors --data other.csv")
    assert [first, second] == kinds[1:3] and empty == again


def test_a_column_with_no_values_is_pointed_out(command, kinds):
    write("other.csv", [row | {"depth": ""} for row in NEW])
    predicted(command, "kinds.safetensors --data other.csv")
    assert "every cell is missing in column 3 ('depth')" in command.log


def test_one_column_is_enough(command):
    write("line.csv", [{"x": k / 4, "target": k / 2} for k in range(60)])
    command("train out.npz --data line.csv")
    Path("new.csv").write_text('x\n2\n""\n10.5\n')
    np.testing.assert_allclose(tercet.predict("out.npz", "new.csv").prediction[::2], [4, 21], atol=1)


def test_a_label_stays_text_in_a_spreadsheet(command):
    labels = ["=1+1", "@x", "+a", "-b", "-1", "a;=b", 'say "c", d']
    write("data.csv", [{"code": f"k{k}", "label": label} for k, label in enumerate(labels)] * 10)
    command("train out.npz --data data.csv")
    rows = predicted(command, "out.npz --data data.csv")[1:8]
    assert [row[0] for row in rows] == ["'=1+1", "'@x", "'+a", "'-b", *labels[4:]] and '"a;=b"' in command.out
    assert tercet.predict("out.npz", "data.csv").prediction[:7].tolist() == labels


def mlp_by_hand(path, x):
    weights, x = tercet.read_weights(path), x.reshape(len(x), -1)
    for layer in "123":
        x = x @ weights[f"fc{layer}.weight"].T + weights[f"fc{layer}.bias"]
        x = x if layer == "3" else np.maximum(x, 0)
    return softmax(x)


@pytest.mark.parametrize(("out", "model"), [("out.safetensors", "mlp"), ("out.npz", "cnn"), ("out.json", "mlp")])
def test_images_in_every_form_give_what_evaluate_scores(command, out, model):
    accuracy = command(f"train {out} {DATA} --model {model} --epochs 2")["acc"]
    x, y = images(TEST, 99)
    expected, flat = tercet.predict(out, "data.npz"), x.reshape(TEST, -1)
    assert np.mean(expected.prediction == y) == accuracy

    np.save("images.npy", x)
    np.savez("images.npz", x)
    os.mkdir("set")
    Path("set/t10k-images-idx3-ubyte").write_bytes(encode(x))
    np.savetxt("bare.csv", flat, "%d", ",")
    np.savetxt("labelled.csv", np.column_stack([y, flat]), "%d", ",")
    names = ["label", *(f"pixel{k}" for k in range(SIDE * SIDE))]
    write("named.csv", [dict(zip(names, row)) for row in np.column_stack([y, flat]).tolist()], sorted(names))
    files = "images.npy", "images.npz", "set", "bare.csv", "labelled.csv", "named.csv"
    for data in (*files, x, flat, x[..., None], x.astype("f4") / 255):
        np.testing.assert_array_equal(tercet.predict(out, data).probability, expected.probability)


def test_dropout_is_off_and_a_dark_image_is_divided_as_in_training(command):
    command(f"train out.npz {DATA} --epochs 1")
    x = np.stack([images(1, 0)[0][0], np.eye(SIDE, dtype=np.uint8)])
    for rows in (x, x[1:]):
        answers = tercet.predict("out.npz", rows, report=print)
        np.testing.assert_allclose(answers.probability, mlp_by_hand("out.npz", rows / 255).max(axis=1), rtol=1e-5)


def test_mlp_matches_columns_by_name_and_ignores_others(command):
    write("data.csv", birds(), ["id", "depth", "price", "kind"])
    command("train out.npz --data data.csv --epochs 1 --lr 1e-7")
    expected = mlp_by_hand("out.npz", np.array([[row["depth"], row["price"]] for row in NEW])).max(axis=1)
    for names, header in ((NAMES[::-1], True), (["id", "depth", "price", "kind"], False), (["depth", "price"], False)):
        write("new.csv", NEW, names, header=header)
        np.testing.assert_allclose(tercet.predict("out.npz", "new.csv").probability, expected, rtol=1e-4)


def test_one_column_too_many_could_be_an_id_or_the_label(command):
    write("data.csv", birds(), ["id", "depth", "price", "kind"])
    command(f"train out.npz --data data.csv {QUICK}")
    expected = tercet.predict("out.npz", "data.csv").probability
    for names, column in ((["id", "depth", "price"], 1), (["depth", "price", "kind"], 3)):
        rows = [[row[name] for name in names] for row in birds()]
        with pytest.raises(ValueError, match="could be an id or the label"):
            tercet.predict("out.npz", rows)
        np.testing.assert_array_equal(tercet.predict("out.npz", rows, label_column=column).probability, expected)


def test_no_row_is_lost_where_neither_file_has_a_header(command):
    rows = [{"a": k / 7, "b": k % 5, "c": k % 3, "d": "xy"[k % 2], "e": k / 3} for k in range(40)]
    write("data.csv", rows, header=False)
    command(f"train out.npz --data data.csv --label-column 5 {QUICK}")
    for first in ("1,,,x", "1,,,", ",,,", "1,,2,y", "?,?,?,y"):
        Path("new.csv").write_text(f"{first}\n1,2,0,x\n2,2,1,x\n")
        assert len(tercet.predict("out.npz", "new.csv").prediction) == 3
    write("words.csv", [{"a": "pq"[k % 2], "b": "rst"[k % 3], "c": "uv"[k % 2]} for k in range(40)], header=False)
    assert "--header none" in command.error("train --data words.csv --label-column 3")
    command(f"train out.npz --data words.csv --label-column 3 --header none {QUICK}")
    Path("new.csv").write_text("p,r\nq,s\n")
    assert len(tercet.predict("out.npz", "new.csv").prediction) == 2


def test_the_training_files_decimal_mark_holds_for_a_file_like_it(command):
    write("data.csv", [{"x": f"{300 * k},5", "z": k % 3, "target": k} for k in range(40)], delimiter="\t")
    command(f"train out.npz --data data.csv {QUICK}")
    for text, value in (("x\tz\n8.000\t1\n", 8000), ("x,z\n8.000,1\n", 8)):
        Path("new.csv").write_text(text)
        assert tercet.predict("out.npz", "new.csv").prediction == tercet.predict("out.npz", [[value, 1]]).prediction


@pytest.mark.parametrize(
    ("cells", "text", "values"),
    [
        (["0,5", "1,5", "2,5"], "x\n1,9\n\n2,9\n", [1.9, None, 2.9]),
        (["0,5", "1,5", "2,5"], "1,9\n2,9\n", [1.9, 2.9]),
        (["New York", "San Jose", "Oslo"], "x\nNew York\nSan Jose\n", ["New York", "San Jose"]),
    ],
)
def test_a_single_column_is_not_split(command, cells, text, values):
    write("data.csv", [{"x": cell, "target": k} for k, cell in enumerate(cells)] * 9, delimiter=";")
    command(f"train out.npz --data data.csv {QUICK}")
    Path("new.csv").write_text(text)
    np.testing.assert_array_equal(*(tercet.predict("out.npz", data).prediction for data in ("new.csv", {"x": values})))


def test_values_in_memory_are_what_their_file_would_hold(command):
    pandas, k = need("pandas"), np.arange(60)
    frame = pandas.DataFrame(
        {"day": pandas.to_datetime(k % 3, unit="D"), "dose": np.float32(k % 4 / 10), "target": k / 7}
    )
    frame.to_csv("data.csv", index=False)
    command(f"train out.npz --data data.csv --category-columns dose {QUICK}")
    expected = tercet.predict("out.npz", "data.csv").prediction
    for data in (frame, frame.set_axis(range(3), axis=1)):
        np.testing.assert_array_equal(tercet.predict("out.npz", data).prediction, expected)
    masked, missing = ({"day": ["1970-01-01"], "dose": dose} for dose in (np.ma.masked_equal([0.1], 0.1), [None]))
    assert tercet.predict("out.npz", masked).prediction == tercet.predict("out.npz", missing).prediction


def save_archive(path, loss, outputs, **options):
    model = nn.Sequential(nn.Linear(2, outputs)).initialize(0)
    tercet.TrainingSession(model, loss, tercet.optim.SGD(model.parameters()), **options).save(path)
    weight, bias = tercet.read_weights(path).values()
    return lambda x: x @ weight.T + bias


def test_an_archive_of_ones_own(command):
    x = np.random.default_rng(0).normal(size=(1500, 2))
    scores = save_archive("classes.safetensors", nn.CrossEntropyLoss(), 2, labels=["no", "yes"])(x)
    assert tercet.predict("classes.safetensors", x).prediction.tolist() == [["no", "yes"][k] for k in scores.argmax(1)]
    values = save_archive("values.safetensors", nn.L1Loss(), 1)(x)
    np.testing.assert_allclose(tercet.predict("values.safetensors", x).prediction, values[:, 0], atol=1e-6)
    weights = {name: np.full_like(weight, 3e38) for name, weight in tercet.read_weights("values.safetensors").items()}
    tercet.save("huge.npz", weights)
    with pytest.raises(ValueError, match="got the output inf for row 2 of data"):
        tercet.predict("huge.npz", [[0, 0], [1, 1]], model="values.safetensors")
    save_archive("two.safetensors", nn.MSELoss(), 2)
    with pytest.raises(ValueError, match="and 2 output"):
        tercet.predict("two.safetensors", x)


def test_an_archive_named_table_is_still_an_archive(command):
    save_archive("table", nn.CrossEntropyLoss(), 3)
    write("data.csv", birds(), ["depth", "price", "kind"])
    command("train out.npz --data data.csv --model table --epochs 1")
    assert list(tercet.read_weights("out.npz")) == ["0.weight", "0.bias"]


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        ("mass,depth\n1,2\n", "", "got no column 'island'"),
        ("mass,depth,island,depth\n1,2,a,3\n", "", "names that repeat"),
        ("1,2\n3,4\n", "", "got 2 column(s), and no names to match them by; expected 3, 6, 7"),
        ("mass,depth,island\n4 kg,2,Dream\n", "", "line 2, column 1 ('mass'): got '4 kg', expected a number"),
        ("mass,depth,island\n", "", "found no rows"),
        ("mass,depth,island\n1,2,Dream\n", "-o other.csv", "which is the data"),
        ("mass,depth,island\n1,2,Dream\n", "-o kinds.safetensors", "which is the model"),
        ("mass,depth,island\n1,2,Dream\n", "-o absent/out.csv", "absent"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(command, kinds, text, options, reason):
    Path("other.csv").write_text(text)
    shutil.copy("new.csv", "out.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert reason in command.error(f"predict kinds.safetensors --data other.csv {options or '-o out.csv'}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("data", "error", "reason"),
    [
        (None, TypeError, "data: got NoneType"),
        ({"mass": [1, 2], "depth": [1]}, ValueError, "data: got columns of the shapes"),
        ({}, ValueError, "data: got columns of the shapes"),
        ([1, 2, "Dream"], ValueError, r"data: got an array of shape \(3,\)"),
    ],
)
def test_bad_data_in_python(kinds, data, error, reason):
    with pytest.raises(error, match=reason):
        tercet.predict("kinds.safetensors", data)
