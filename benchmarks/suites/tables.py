"""`tercet train --model table` beside scikit-learn's linear models, and reading CSV files beside pandas."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tercet import cli
from tercet.formats import read_dataset
from tercet.formats.datasets.choices import Choices
from tercet.formats.datasets.dataset import held_out_rows
from tercet.formats.datasets.labelled import read_labelled
from tercet.formats.datasets.record import Record

from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload

SETS = {"iris": "iris", "wine": "wine", "cancer": "breast_cancer", "diabetes": "diabetes"}
_SPLITS = 10
#: Time that grew with the square of the size would give 100.
_MOST_GROWTH = 15.0


def workloads(bench: Bench) -> dict[str, Workload]:
    return {
        **{name: partial(_beside_linear, bench, name) for name in SETS},
        "million-rows": partial(_large, bench),
        "csv-points": partial(_beside_pandas, bench, ",", "."),
        "csv-commas": partial(_beside_pandas, bench, ";", ","),
        "csv-growth": partial(_growth, bench),
    }


def _peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Missing(str(error)) from None


def _words(path: Path, device: str) -> list[str]:
    return ["train", "--data", str(path), "--model", "table", "--device", device, "--json"]


def scores(name: str, split: int, folder: Path, device: str) -> tuple[float, float]:
    """Tercet's accuracy or r2, and a standardised linear model's on the same rows. Each split shuffles the file."""
    x, y = getattr(_peer("sklearn.datasets"), f"load_{SETS[name]}")(return_X_y=True)
    order = np.random.default_rng(split).permutation(len(y))
    x, y, path = x[order], y[order], folder / f"{name}.csv"
    header = ",".join([*(f"feature{k}" for k in range(x.shape[1])), "target"])
    np.savetxt(path, np.column_stack([x, y]), "%.17g", ",", header=header, comments="")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as log:
        if cli.main(_words(path, device)):
            raise RuntimeError(log.getvalue())

    held, linear = held_out_rows(len(y), 0.2, name, lambda text: None), _peer("sklearn.linear_model")
    x = (x - x[~held].mean(axis=0)) / x[~held].std(axis=0)
    model, key = (linear.Ridge(), "r2") if name == "diabetes" else (linear.LogisticRegression(), "acc")
    return json.loads(out.getvalue())[key], model.fit(x[~held], y[~held]).score(x[held], y[held])


def _command(path: Path, device: str) -> tuple[float, dict[str, Any]]:
    """A new process, from its start to its end."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "tercet", *_words(path, device)], capture_output=True, check=True)
    return time.perf_counter() - start, json.loads(done.stdout)


def _beside_linear(bench: Bench, name: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        splits, device = range(1 if bench.is_quick else _SPLITS), bench.device.info.name
        ours, theirs = 100 * np.mean([scores(name, split, Path(folder), device) for split in splits], axis=0)
        seconds, _ = _command(Path(folder, f"{name}.csv"), device)
    return [
        Row("behind the linear model", float(theirs - ours), "points", most=3, note=f"{ours:.1f} against {theirs:.1f}"),
        Row("the command, warm", seconds, most=10),
    ]


def write_mixed(path: Path, rows: int, groups: int) -> None:
    """Each group has three numbers, one of them with gaps, and a category. The label depends on the first group."""
    random = np.random.default_rng(0)
    columns, label = {"id": np.arange(rows).astype(str), "remark": [f"see note {k}" for k in range(rows)]}, None
    for group in range(groups):
        (a, b, c, noise), kind = random.standard_normal((4, rows)), random.integers(8, size=rows)
        label = a * b + np.sin(2 * c) + kind % 3 + 0.3 * noise if label is None else label
        numbers = [(scale * values).round(4).astype(str) for scale, values in ((1, a), (500, b), (1, c))]
        numbers[2][random.random(rows) < 0.05] = "NA"
        columns |= dict(zip((f"{name}{group}" for name in "abck"), [*numbers, np.char.add("K", kind.astype(str))]))
    columns["target"] = np.round(label, 4).astype(str)  # type: ignore[arg-type]
    lines = map(",".join, zip(*(list(map(str, cells)) for cells in columns.values())))
    path.write_text("\n".join([",".join(columns), *lines]))


def _large(bench: Bench) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_mixed(path := Path(folder, "large.csv"), 1000 if bench.is_quick else 1_000_000, 3)
        seconds, result = _command(path, bench.device.info.name)
    note = f"{sum(result['epoch_seconds']):.1f} s of it train; r2 {result['r2']:.3f}, where noise and gaps allow 0.948"
    return [Row("the command", seconds, note=note)]


def _write_numbers(path: Path, rows: int, columns: int, separator: str = ",", mark: str = ".") -> None:
    values = np.random.default_rng(0).normal(size=(rows, columns)) * 100
    lines = [separator.join([*(f"c{k}" for k in range(columns)), "label"])]
    lines += [separator.join([*(f"{value:.4f}" for value in row), str(k % 3)]) for k, row in enumerate(values.tolist())]
    path.write_text("\n".join(lines).replace(".", mark))


def _beside_pandas(bench: Bench, separator: str, mark: str) -> list[Row]:
    pandas = _peer("pandas")
    with tempfile.TemporaryDirectory() as folder:
        _write_numbers(path := Path(folder, "numbers.csv"), 100 if bench.is_quick else 100_000, 20, separator, mark)
        ours, theirs = (
            partial(read_dataset, path, holdout=0),
            partial(pandas.read_csv, path, sep=separator, decimal=mark),
        )
        if not np.allclose(ours().train_x, theirs().to_numpy()[:, :-1], rtol=1e-6):
            raise Disagreement("pandas reads other numbers")
        return bench.compare({TERCET: Contender(ours), "pandas": Contender(theirs)}, {"pandas": 0.5})


def _write_empty(path: Path, rows: int, columns: int) -> None:
    lines = [f"{k / 7}{',' * (columns + 1)}{k % 2}" for k in range(rows)]
    path.write_text("\n".join([",".join(["a", *(f"c{k}" for k in range(columns)), "label"]), *lines]))


def _cost(read: Callable[[Path], object], path: Path) -> tuple[float, int]:
    seconds = []
    for _ in range(3):
        start = time.process_time()
        read(path)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    try:
        read(path)
        return min(seconds), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _growth(bench: Bench) -> list[Row]:
    def as_table(path: Path) -> object:
        return read_labelled(path, Choices(), 0.2, Record(), "table", lambda text: None)

    size, rows = 20 if bench.is_quick else 1000, []
    cases = {
        "numbers, rows": (_write_numbers, read_dataset, (20 * size, 20), (200 * size, 20)),
        "numbers, columns": (_write_numbers, read_dataset, (300, size), (300, 10 * size)),
        "empty columns": (_write_empty, read_dataset, (300, size), (300, 10 * size)),
        "table, rows": (write_mixed, as_table, (20 * size, 3), (200 * size, 3)),
        "table, columns": (write_mixed, as_table, (300, size // 4), (300, 10 * size // 4)),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read, *shapes) in cases.items():
            costs = []
            for shape in shapes:
                write(path := Path(folder, "growing.csv"), *shape)  # type: ignore[operator]
                costs.append(_cost(read, path))  # type: ignore[arg-type]
            (time_a, bytes_a), (time_b, bytes_b) = costs
            rows.append(Row(f"{name} x10: time", time_b / time_a, "x", most=_MOST_GROWTH, note=f"to {time_b:.2f} s"))
            note = f"to {bytes_b / path.stat().st_size:.1f} times the file"
            rows.append(Row(f"{name} x10: memory", bytes_b / bytes_a, "x", most=_MOST_GROWTH, note=note))
    return rows
