"""Small tables as people save them, and the `table` model worked out by hand from what its file stores."""

import csv
import io

import numpy as np

import tercet

ROWS = 150
NAMES = ["id", "mass", "depth", "island", "remark", "kind", "price"]
#: A few epochs are enough where the score does not matter.
QUICK = "--model table --epochs 3"
KINDS = "--data birds.csv --label-column kind --drop-columns price"
PRICES = "--data birds.csv --label-column price"


def birds(count=ROWS, seed=0):
    """Rows as dicts. The kind follows the mass, and the price follows the depth and the island."""
    random, rows = np.random.default_rng(seed), []
    for k in range(count):
        kind, island, depth = k % 3, int(random.integers(3)), round(random.uniform(0.3, 0.9), 4)
        mass = "NA" if k % 29 == 7 else round(3000 + 1000 * kind + random.normal(0, 120))
        price = round(5000 * depth + 700 * island + random.normal(0, 30), 2)
        cells = (
            k + 1,
            mass,
            depth,
            ["Dream", "Biscoe", "SI2"][island],
            f"seen, on day {k}",
            ["gull", "tern", "auk"][kind],
        )
        rows.append(dict(zip(NAMES, [*cells, price])))
    return rows


def write(path, rows, names=None, *, header=True, **dialect):
    names = names or list(rows[0])
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(
            [names] * header + [[row.get(name, "") for name in names] for row in rows]
        )


def held_out(count=ROWS):
    """A mask, from the public reader."""
    np.savez("rows.npz", x=np.arange(count)[:, None], y=np.arange(count) % 2)
    return np.isin(np.arange(count), tercet.formats.read_dataset("rows.npz").test_x)


def roles(path):
    """Each feature's stored form, by its name."""
    return {column["name"]: column for column in tercet.load(path)["table_encoding"]["columns"]}


def by_hand(path, rows):
    """The outputs in float64, as docs/files.md describes the encoding."""
    columns, inputs = roles(path).values(), []
    for row in rows:
        numbers = [(own, row[own["name"]]) for own in columns if "mean" in own]
        x = [0 if cell in ("NA", "") else (cell - own["mean"]) / own["scale"] for own, cell in numbers]
        x += [cell in ("NA", "") for own, cell in numbers if own["indicator"]]
        x += [row[own["name"]] == level for own in columns for level in own.get("levels", ())]
        inputs.append(x)
    x, weights = np.array(inputs, np.float64), tercet.read_weights(path)
    for layer in "123":
        x = x @ weights[f"table_fc{layer}.weight"].T + weights[f"table_fc{layer}.bias"]
        x = x if layer == "3" else np.tanh(x)
    quantity = tercet.load(path)["table_encoding"]["quantity"]
    return x if quantity is None else x[:, 0] * quantity["scale"] + quantity["mean"]


def predicted(command, line):
    """The rows that `tercet predict` prints, under their header."""
    assert command.status(f"predict {line}") == 0, command.log
    return list(csv.reader(io.StringIO(command.out)))
