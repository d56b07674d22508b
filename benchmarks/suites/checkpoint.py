"""Saving and loading float32 weights, beside the safetensors library with the same sync and checksums.

The files lie in the temporary folder, which TMPDIR chooses. Loads are served by the page cache.
"""

from __future__ import annotations

import os
import tempfile
import tracemalloc
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tercet
from tercet import Matrix

from ..adams import peer
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload
from ..models import GPT2, Array, Shapes, count, values

LIBRARY = "safetensors, synced, checksums"
#: GPT-2's tensors, each with a tenth of its rows.
TENTH: Shapes = [(round(shape[0] / 10), *shape[1:]) for shape in GPT2]
_MOST_TIME = 1.5
_MOST_BYTES = 1 << 24

Model = Mapping[str, Matrix]


def workloads(bench: Bench) -> dict[str, Workload]:
    return {
        f"{verb}-{size}": partial(measure, bench, shapes, verb)
        for size, shapes in (("12m", TENTH), ("124m", GPT2))
        for verb in ("save", "load")
    }


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _checksums(arrays: Mapping[str, Array]) -> dict[str, str]:
    return {name: str(zlib.crc32(array.data)) for name, array in arrays.items()}


def _library_save(path: Path, model: Model) -> None:
    arrays = {name: np.asarray(x) if x.device.info.memory == "host" else x.numpy() for name, x in model.items()}
    peer("safetensors.numpy").save_file(arrays, temporary := path.with_suffix(".partial"), _checksums(arrays))
    _sync(temporary)
    os.replace(temporary, path)
    _sync(path.parent)


def _library_load(path: Path, model: Model) -> None:
    """To verify before it changes anything, it has to hold the whole file."""
    with peer("safetensors").safe_open(path, "np") as file:
        arrays, expected = {name: file.get_tensor(name) for name in model}, file.metadata()
    if _checksums(arrays) != expected:
        raise Disagreement(f"{LIBRARY} found other checksums than it saved")
    for name, array in arrays.items():
        model[name].copy_from(array)


def _peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(bench: Bench, shapes: Shapes, verb: str) -> list[Row]:
    arrays = {f"w{number}": array for number, array in enumerate(values(shapes, seed=0))}
    model = {name: Matrix(array, device=bench.device) for name, array in arrays.items()}
    calls: dict[str, tuple[Any, Any]] = {TERCET: (tercet.save, tercet.load), LIBRARY: (_library_save, _library_load)}
    contenders: dict[str, Contender | Missing] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (subject, (save, load)) in enumerate(calls.items()):
            try:
                save(path := Path(folder, f"{number}.safetensors"), model)
            except Missing as error:
                contenders[subject] = error
                continue
            for matrix in model.values():
                matrix[...] = 0
            load(path, model)
            if not all(np.array_equal(model[name].numpy(), array) for name, array in arrays.items()):
                raise Disagreement(f"{subject} loaded other values than it saved")
            contenders[subject] = Contender(
                partial(save if verb == "save" else load, path, model), bench.device.synchronize
            )
        rows = bench.compare(contenders, {LIBRARY: round(1 / _MOST_TIME, 3)})
        for row in rows:
            if row.value:
                row.note = f"{4 * count(shapes) / row.value / 1e9:.2f} GB/s on {count(shapes):,} values"
        for subject, contender in contenders.items():
            if isinstance(contender, Contender):
                most = _MOST_BYTES if subject == TERCET else None
                name = f"{subject.partition(',')[0]}, peak extra memory"
                rows.append(Row(name, _peak_bytes(contender.run), "B", most=most, note="on the host's heap"))
    return rows
