"""Federated averaging: the weighted mean of models, which are read one at a time. See docs/federated.md."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...kernels.dtypes import FLOAT64, Array, DType
from ...matrix.io.names import listed, shown
from ...matrix.ops.values import convert_on_host
from ..io.refusal import Refusal
from ..io.streams import is_path, label_of
from . import files, layouts, plain
from .contents import GOCUNETS, OPTIMIZER, SESSION, Contents
from .tensor import Tensor, check_fit

#: float64 holds every whole number up to this.
_EXACT = 2**53
_LARGEST = float(np.finfo(FLOAT64).max)
_OVERRIDE = "give weights (--weights or --plain) to ignore the counts"

_EXAMPLES = "examples"
#: Keys of the session's section, and of the metadata, that hold for the average though only some files state them.
_OF_NETWORK = ("network", "loss", "input_shape", "input_size", "output_size")
_OF_DATA = ("labels", "features", "label_column", "holdout", "divisor", "table_encoding")
_MUST_AGREE = ("network", "loss", "labels", "features", "table_encoding", GOCUNETS)
#: Metadata that would be false of the average even where all files agree.
_OF_ONE_RUN = (_EXAMPLES, "test_loss", "test_acc", "test_r2", "run", "data_scale", "data_split")


class Summary(NamedTuple):
    #: The sum of the counts, if the files were weighted by them.
    examples: int | None
    had_optimizer: bool


def _widened(piece: Array, name: str) -> Array:
    """A new float64 array. Complex numbers become pairs."""
    if piece.dtype.kind in "iu":
        if (extreme := max(int(piece.min()), int(piece.max()), key=abs)) not in range(-_EXACT, _EXACT + 1):
            raise Refusal(f"{name} differs between the files and holds {extreme}, expected at most 2**53 to average")
    elif piece.itemsize == 1:
        raise Refusal(f"{name} differs between the files, expected it equal: {piece.dtype} values are not averaged")
    return (piece.view(piece.real.dtype) if piece.dtype.kind == "c" else piece).astype(FLOAT64)


def _narrowed(mean: Array, dtype: DType) -> Array:
    if dtype.kind == "c":
        return mean.astype(f"f{dtype.itemsize // 2}").view(dtype)
    return np.rint(mean).astype(dtype) if dtype.kind in "iu" else convert_on_host(mean, dtype)


def _unit(total: float) -> float:
    """A power of two over twice the total. Dividing by it rounds nothing, and keeps any sum from overflowing."""
    return math.ldexp(1, math.frexp(total)[1] + 1)


class _Mean:
    """One tensor's running mean.

    A piece is kept as it came for as long as all files agree on it, so frozen layers keep their bits whatever their
    dtype. From then on it is the weighted sum, divided by `_unit` of the total weight.
    """

    def __init__(self, name: str, first: Tensor) -> None:
        self._name, self._stored, self._total = shown(name), replace(first, pieces=lambda: iter(())), 0.0
        self.like = layouts.standard(self._stored)
        self._pieces: list[Array] = []
        self._summed: set[int] = set()

    def add(self, tensor: Tensor, weight: float) -> None:
        before, self._total = self._total, self._total + weight
        unit, start = _unit(self._total), 0
        for number, piece in enumerate(tensor.pieces()):
            if not (is_finite := np.isfinite(piece)).all():
                at = int(is_finite.argmin())
                index = [int(n) for n in np.unravel_index(start + at, self.like.shape)]
                raise Refusal(f"{self._name} has {piece[at]} at {index}, expected finite values")
            start += piece.size
            if not weight:
                continue
            if not before:
                self._pieces.append(piece)
                continue
            held = self._pieces[number]
            if number in self._summed:
                held *= _unit(before) / unit
            elif np.array_equal(held, piece):
                continue
            else:
                self._pieces[number] = held = _widened(held, self._name)
                self._summed.add(number)
                held *= before / unit
            term = _widened(piece, self._name)
            term *= weight / unit
            held += term

    def _results(self) -> Iterator[Array]:
        for number, piece in enumerate(self._pieces):
            if number in self._summed:
                with np.errstate(over="ignore", under="ignore"):
                    mean = piece / (self._total / _unit(self._total))
                    # Rounding alone can carry a mean of the largest values past them.
                    piece = _narrowed(np.clip(mean, -_LARGEST, _LARGEST, out=mean), self.like.dtype)
            yield piece

    def result(self, keeps_layout: bool) -> Tensor:
        layout = self._stored.layout if keeps_layout else None
        tensor = Tensor(self.like.dtype, self.like.shape, self._results, layout and layouts.NCHW)
        if layout == layouts.VECTORED:
            return layouts.vectored(tensor, self._stored.shape[-1], self._name)
        return layouts.channels_last(tensor) if layout == layouts.NHWC else tensor


def _count(value: Any) -> int | None:
    if value is None:
        return None
    # A plain safetensors file has only strings for metadata.
    count = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,20}", value) else value
    if type(count) not in (int, float) or not 0 <= count <= _EXACT or count % 1:
        raise Refusal(
            f"its count of {_EXAMPLES}: got {shown(value)}, expected a whole number from 0 to 2**53; or {_OVERRIDE}"
        )
    return int(count)


def _check_counted_alike(count: int | None, first_count: int | None, first: str) -> None:
    if (count is None) != (first_count is None):
        own, other = ("none" if n is None else f"{n:,}" for n in (count, first_count))
        raise Refusal(
            f"its count of {_EXAMPLES}: got {own}, but {first} has {other}; "
            f"expected one in every file or in none, or {_OVERRIDE}"
        )


def checked_weights(weights: Any, count: int, argument: str = "weights") -> list[float]:
    """In the same ratios, and at most 1, so that their sum is finite."""
    if isinstance(weights, str | bytes) or not isinstance(weights, Iterable):
        raise TypeError(f"{argument}: got {type(weights).__name__}, expected a list with a number for each file")
    values = []
    for weight in weights:
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"{argument}: got {shown(weight)}, expected a number for each file")
        try:
            values.append(float(weight))
        except OverflowError:
            values.append(math.inf)
        if not 0 <= values[-1] < math.inf:
            raise ValueError(f"{argument}: got {shown(weight)}, expected finite numbers, none negative")
    if len(values) != count:
        raise ValueError(f"{argument}: got {len(values):,} for {count:,} file(s), expected one for each")
    if not any(values):
        raise ValueError(f"{argument}: got only zeros, expected at least one above zero")
    exponent = math.frexp(max(values))[1]
    return [math.ldexp(value, -exponent) for value in values]


class _Description:
    """What the files say of their model, and how much of that is true of the average."""

    def __init__(self) -> None:
        self._shared: dict[str, Any] | None = None
        #: The distinct values of each fact, with the first file that gave each. None is no statement.
        self._stated: dict[str, list[tuple[Any, str]]] = {}
        self._has_session = False

    def add(self, contents: Contents, label: str) -> None:
        metadata, session = contents.metadata, contents.session
        self._has_session |= bool(session)
        facts = {key: session.get(key) for key in _OF_NETWORK} | {key: metadata.get(key) for key in _OF_DATA}
        facts |= {"labels": session.get("labels") or facts["labels"], GOCUNETS: contents.sections.get(GOCUNETS)}
        plain.tagged(facts, _refuse_tensor)
        for key, value in facts.items():
            seen = self._stated.setdefault(key, [])
            if value is None or any(value == earlier for earlier, _ in seen):
                continue
            if seen and key in _MUST_AGREE:
                earlier, source = seen[0]
                # The command line calls the class 3 "3".
                if not (difference := _difference(*(_as_text(x) if key == "labels" else x for x in (value, earlier)))):
                    continue
                raise Refusal(f"its {key}{difference} as in {source}")
            seen.append((value, label))
        shared = metadata if self._shared is None else self._shared
        self._shared = {key: value for key, value in shared.items() if key in metadata and metadata[key] == value}

    def result(self, format: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """The metadata and the sections. As from `tercet train`, only a checkpoint describes a network."""
        facts = {key: seen[0][0] for key, seen in self._stated.items() if len(seen) == 1}
        # A smaller share holds out a subset of a larger one's rows, so no client has trained on those.
        if shares := [share for share, _ in self._stated["holdout"] if isinstance(share, float)]:
            facts["holdout"] = min(shares)
        sections = {GOCUNETS: facts[GOCUNETS]} if GOCUNETS in facts else {}
        if format == GOCUNETS:
            return {}, sections
        if self._has_session and format != "npz":
            described = {key: facts[key] for key in (*_OF_NETWORK, "labels") if key in facts}
            sections[SESSION] = {"step": 0, "seed": 0} | described
        metadata = {key: value for key, value in (self._shared or {}).items() if key not in _OF_ONE_RUN}
        return metadata | {key: facts[key] for key in _OF_DATA if key in facts}, sections


def _refuse_tensor(_: object, path: plain.Path) -> NoReturn:
    raise Refusal(f"its {path[0]}: got a tensor, expected plain data")


def _as_text(labels: Any) -> Any:
    return list(map(str, labels)) if isinstance(labels, list) else labels


def _difference(got: Any, expected: Any) -> str:
    """The first place at which they differ, since a whole network would not fit in a message."""
    if got == expected:
        return ""
    keys: Iterable[Any] = ()
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        keys = got
    elif isinstance(got, list) and isinstance(expected, list):
        if len(got) != len(expected):
            return f": got {len(got):,} entries, expected {len(expected):,}"
        keys = range(len(got))
    inner = (f"[{shown(key)}]{found}" for key in keys if (found := _difference(got[key], expected[key])))
    return next(inner, f": got {shown(got)}, expected {shown(expected)}")


class _Average:
    def __init__(self) -> None:
        self.means: dict[str, _Mean] = {}
        self.description, self.had_optimizer, self._first = _Description(), False, ""
        self.counts: list[int | None] = []

    def add(self, contents: Contents, label: str, weight: float | None) -> None:
        if not contents.weights:
            raise Refusal("it holds no weights, expected a model")
        if not self.means:
            self.means, self._first = {name: _Mean(name, x) for name, x in contents.weights.items()}, label
        tensors = {name: layouts.standard(tensor) for name, tensor in contents.weights.items()}
        check_fit(tensors, {name: mean.like for name, mean in self.means.items()}, f"it does not match {self._first}")
        self.description.add(contents, label)
        self.had_optimizer |= OPTIMIZER in contents.sections
        if weight is None:
            self.counts.append(count := _count(contents.metadata.get(_EXAMPLES)))
            _check_counted_alike(count, self.counts[0], self._first)
            weight = 1 if count is None else count
        contents.verify()
        with np.errstate(invalid="ignore", under="ignore"):
            for name, tensor in tensors.items():
                self.means[name].add(tensor, weight)


def average(inputs: Any, out: Any, weights: Any = None) -> Summary:
    if is_path(inputs) or isinstance(inputs, bytes) or hasattr(inputs, "read") or not isinstance(inputs, Iterable):
        raise TypeError(f"files: got {type(inputs).__name__}, expected a list of paths or binary streams")
    if not (inputs := list(inputs)):
        raise ValueError("files: got none, expected at least one")
    labels = [label_of(file, "read") for file in inputs]
    label_of(out, "write")
    files.check_is_no_index(out)
    given = [None] * len(inputs) if weights is None else checked_weights(weights, len(inputs))

    result = _Average()
    for number, (file, label, weight) in enumerate(zip(inputs, labels, given)):
        # Streams with no name would all be called the same.
        name = label if is_path(file) or is_path(getattr(file, "name", None)) else f"files[{number}]"
        try:
            with files.opened(file) as contents:
                result.add(contents, name, weight)
        except ValueError as error:
            raise ValueError(f"{name}: {str(error).removeprefix(f'{label}: ')}") from None
    counts = [count for count in result.counts if count is not None]
    if counts and not any(counts):
        raise ValueError(f"{listed(labels, str)}: got counts of 0 {_EXAMPLES} only, expected some; or {_OVERRIDE}")

    examples, format = sum(counts) or None, files.format_by_suffix(out)
    metadata, sections = result.description.result(format)
    if examples and format != GOCUNETS:
        metadata[_EXAMPLES] = examples
    tensors = {name: mean.result(keeps_layout=format != "npz") for name, mean in result.means.items()}
    files.write(out, Contents(tensors, metadata, sections))
    return Summary(examples, result.had_optimizer)
