"""Sessions and commands that write each kind of archive, and the released files of those.

`python -m tests.formats.archives` writes the files of the current format version that do not exist yet.
"""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import tercet
from tercet import cli, nn
from tercet.formats.weights.checkpoint import VERSION
from tercet.optim import SGD, AdamW, LossScaler
from tercet.optim.schedules import Exponential, StepDecay
from tests.formats.runs import RELEASED, values

DATA = "--data data.csv --device cpu"
BATCHES = {
    "layers": (values(1, (4, 6, 7, 2), "float32"), np.array([0, 2, 1, 2])),
    "regression": (values(1, (4, 3), "float32"), values(2, (4, 2), "float32")),
}


def every_layer(seed, device="numpy"):
    last = {"layout": "NHWC"}
    image = nn.Conv2d(2, 3, (3, 2), (1, 2), (2, 1), (2, 1), **last), nn.BatchNorm(3, 0.01, 0.25, **last)
    pooled = nn.LeakyReLU(0.125), nn.MaxPool2d(2, 1, **last), nn.AvgPool2d(2, padding=1, **last), nn.Flatten()
    inner = nn.Sequential(fc=nn.Linear(18, 5, bias=False), tanh=nn.Tanh(), dropout=nn.Dropout(0.25), relu=nn.ReLU())
    head = nn.Sigmoid(), nn.Softmax(1), nn.Linear(5, 3), nn.LogSoftmax()
    return nn.Sequential(*image, *pooled, inner, *head).to(device).initialize(seed)


def session(name):
    if name == "layers":
        model = every_layer(0, "cpu")
        first, *others = model.parameters().values()
        optimizer = AdamW([{"params": [first], "lr": 0.1}, {"params": others}], lr=0.01, schedule=StepDecay(2, 0.5))
        return tercet.TrainingSession(model, nn.NLLLoss(), optimizer, batch_size=2, seed=3, labels=["a", "b", "ç"])
    model = nn.Linear(3, 2, device="cpu").initialize(0)
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.5, nesterov=True, schedule=Exponential(0.75))
    return tercet.TrainingSession(model, nn.HuberLoss(0.25), optimizer)


def write_table(order=(0, 1, 2)):
    rows = [[*map(str, row), "red" if row[0] > 0 else "white"] for row in values(0, (30, 3), "float64")]
    lines = (",".join(row[k] for k in (*order, 3)) for row in [["acid", "sugar", "salt", "kind"], *rows])
    Path("data.csv").write_text("\n".join(lines))


#: The options with which each file was trained on `write_mixed_table`'s data.
TABLES = {
    "table.safetensors": "--label-column kind --category-columns code --number-columns size --header 1",
    "table.npz": "--label-column price --drop-columns size --decimal comma",
    "columns.npz": "--label-column kind --drop-columns size,town --model mlp",
}


def write_mixed_table(order=1):
    def row(k):
        size = "NA" if k % 9 == 4 else "big 1" if k == 6 else f"{k * k % 17},5"
        return f"{k};{size};{['Köln', 'Ulm', ''][k % 3]};{10 * (k % 4)};{k * 7 % 23},25;{['=a', 'b'][k * k % 17 > 8]}"

    lines = ["id;size;town;code;price;kind", *map(row, range(40)[::order])]
    Path("mixed.csv").write_text("\n".join(lines), encoding="utf-8")


def answers(path):
    """A digest of the predictions."""
    found = tercet.predict(path, "mixed.csv", device="cpu", report=print)
    return hashlib.sha256(repr([x.tolist() for x in vars(found).values() if x is not None]).encode()).hexdigest()[:16]


def command(line):
    assert cli.main(line.split()) == 0


def digest(weights):
    """Of the names and the bits."""
    arrays = {name: array.numpy() if isinstance(array, tercet.Matrix) else array for name, array in weights.items()}
    return hashlib.sha256(b"".join(name.encode() + x.tobytes() for name, x in arrays.items())).hexdigest()[:16]


def _write_all():
    for name, batch in BATCHES.items():
        (run := session(name)).run([batch] * 3)
        run.save(f"{name}.safetensors", {"scaler": LossScaler(512.0).state_dict()})
        run.run([batch] * 3)
        print(name, "continues to", digest(run.model.state_dict()))
    tercet.save("layers.json", every_layer(0))
    write_table()
    line = f"{DATA} --label-column kind --holdout 0.3 --optimizer adam --batch-size 4 --seed 5 --splits 2"
    for out, options in (("train.safetensors", "0 --epochs 1"), ("train.npz", "1 --epochs 1"), ("on", "0 --epochs 2")):
        command(f"train {out} {line} --split {options}")
    print("train continues to", digest(tercet.read_weights("on")))
    for out in ("average.safetensors", "average.npz"):
        command(f"average train.safetensors train.npz -o {out}")
    write_mixed_table()
    for out, options in TABLES.items():
        command(f"train {out} --data mixed.csv --device cpu --epochs 5 {options}")
        print(out, "answers", answers(out))
    command("train table.safetensors longer --resume --epochs 8 --device cpu")
    print("table continues to", digest(tercet.read_weights("longer")))


if __name__ == "__main__":
    (folder := RELEASED.resolve() / f"v{VERSION}").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write_all()
        for path in sorted(Path().glob("*.*")):
            if path.suffix != ".csv" and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
                print(path, digest(tercet.read_weights(path)))
