"""From the labels in a file to classes that count from 0."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...kernels.dtypes import Array
from ...matrix.io.names import listed, shown
from .samples import Report, Samples

MAX_CLASSES = 65_536
#: Whole-number labels below this are their own class, so that files which lack some classes still agree.
SMALL = 1000
MISSING = frozenset({"", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "inf", "-inf", "#value!", "#ref!", "#div/0!"})
#: The minus sign, and the full-width characters of East Asian keyboards.
AS_ASCII = {0x2212: ord("-"), **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}}
# Three zeros after the mark may be thousands, except after a 0.
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:[.,](?!000$)0*)?|(0)[.,]000")
# Without a sign in its exponent, 1E3 is more likely a code than a number.
_FRACTION = re.compile(r"[+-]?([0-9]*[.,][0-9]+|[0-9]+(?=[eE][+-]))([eE][+-]?[0-9]+)?")


def name_of(label: object) -> str:
    """One spelling for each whole number: 7, 07, 7.0 and NumPy's 7.000e+00 are the same class."""
    text = unicodedata.normalize("NFC", str(label)).translate(AS_ASCII).strip()
    if whole := _WHOLE.fullmatch(text):
        return str(int(whole[1] or whole[2]))
    if _FRACTION.fullmatch(text) and not text.endswith(",000") and (value := float(text.replace(",", "."))) % 1 == 0:
        return str(int(value))
    return text


def is_whole(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", name) is not None


class _Census:
    """The names that the sets use, how often, and where first."""

    def __init__(self, sets: Sequence[Samples]) -> None:
        self.counts: Counter[str] = Counter()
        self.columns: list[tuple[list[str], Array]] = []
        self._first: dict[str, tuple[Samples, int]] = {}
        for samples in sets:
            values, first, inverse, counts = np.unique(samples.y, True, True, True)
            if len(values) > MAX_CLASSES:
                raise ValueError(f"{samples.name}: got {len(values):,} classes, expected at most {MAX_CLASSES:,}")
            names = [name_of(value) for value in values.tolist()]
            self.columns.append((names, inverse))
            for k in np.argsort(first):
                self.counts[names[k]] += int(counts[k])
                self._first.setdefault(names[k], (samples, int(first[k])))

    def place(self, name: str) -> str:
        samples, index = self._first[name]
        return samples.place(index)

    def refuse(self, name: str, expected: str) -> ValueError:
        got = f"the label {shown(name)}" if name else "no label"
        return ValueError(f"{self.place(name)}: got {got}, expected {expected}")


def _check(census: _Census) -> None:
    """A slip would otherwise become a class of its own, and could renumber the others."""
    counts, total = census.counts, census.counts.total()
    for name in counts:
        if name.lower() in MISSING or _FRACTION.fullmatch(name):
            raise census.refuse(name, "a whole number or the name of a class")
    spellings: dict[str, str] = {}
    for name, _ in counts.most_common():
        # Letters and chemical symbols do differ by case alone.
        if len(name) > 2 and (usual_name := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            raise census.refuse(name, f"one spelling for each class, and others have {shown(usual_name)}")
    if len(counts) > max(100, total / 2):
        raise ValueError(
            f"{census.place(next(iter(counts)))}: got {len(counts):,} different labels for {total:,} samples, "
            "expected classes that recur"
        )
    numbers = sorted(int(name) for name in counts if is_whole(name) and name[0] != "-")
    if len(numbers) < 2:
        return
    if counts[str(numbers[-1])] == 1 and numbers[-1] > 2 * numbers[-2] + 10 and total > 2 * len(numbers):
        numbers.pop()
    usual = set(map(str, numbers))
    odd = [name for name in counts if name not in usual]
    if odd and ((rows := sum(counts[name] for name in odd)) * 100 < total or (rows == 1 and total > len(counts))):
        raise census.refuse(odd[0], f"a whole number from {numbers[0]} to {numbers[-1]}, as the other labels are")


def _order(names: Sequence[str], fills_gaps: bool) -> tuple[str, ...]:
    if not all(map(is_whole, names)):
        return tuple(sorted(names))
    numbers = sorted(map(int, names))
    is_own_index = fills_gaps and numbers[0] >= 0 and numbers[-1] < SMALL
    return tuple(map(str, range(numbers[-1] + 1) if is_own_index else numbers))


def _remark(census: _Census, report: Report) -> None:
    trained = set(census.columns[0][0])
    remarks = []
    for name, count in census.counts.items():
        if name not in trained:
            remarks.append((name, "is not in the training set"))
        elif count == 1:
            remarks.append((name, "occurs only once"))
    for name, remark in remarks[:5]:
        report(f"{census.place(name)}: the label {shown(name)} {remark}")


def classify(
    sets: Sequence[Samples],
    labels: Sequence[str] | None,
    report: Report,
    *,
    checks: bool = True,
    fills_gaps: bool = True,
) -> tuple[tuple[str, ...], list[Array]]:
    """The names of the classes, and each set's labels as indices into them."""
    census = _Census(sets)
    if labels is None:
        if checks:
            _check(census)
        _remark(census, report)
    classes = _order(list(census.counts), fills_gaps) if labels is None else tuple(map(str, labels))
    index = {name_of(name): k for k, name in enumerate(classes)}
    if len(index) < len(classes) or not classes:
        raise ValueError(f"labels: got {listed(classes)}, expected one or more names, each once")
    for name in census.counts:
        if name not in index:
            raise census.refuse(name, f"one of the model's classes: {listed(classes)}")
    return classes, [np.array([index[name] for name in names], np.int64)[rows] for names, rows in census.columns]
