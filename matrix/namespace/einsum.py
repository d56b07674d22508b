"""Einstein's summation, as diagonals, sums and matrix products."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from typing import Any, NamedTuple

from ...kernels.dtypes import HALVES, arithmetic, as_dtype, promote
from ..matrix import Matrix, into, wrap
from ..ops import indexing
from .arguments import along, as_arrays, asarray, whole
from .products import contract

__all__ = ["einsum"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_MOST_OPERANDS = 64


class _Term(NamedTuple):
    array: Matrix
    #: A letter for each axis. Those that `...` stands for are negative numbers instead, as text.
    labels: list[str]

    def ordered(self, labels: list[str]) -> Matrix:
        return self.array.transpose([self.labels.index(label) for label in labels])


def _from_lists(operands: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def letter(label: Any) -> str:
        if label is not ... and not 0 <= whole(label, "a subscript") < len(_LETTERS):
            raise ValueError(f"einsum: got the subscript {label}, expected one from 0 to {len(_LETTERS) - 1}")
        return "..." if label is ... else _LETTERS[label]

    terms = ",".join("".join(map(letter, labels)) for labels in operands[1::2])
    return (
        (terms + "->" + "".join(map(letter, operands[-1])), operands[:-1:2])
        if len(operands) % 2
        else (terms, operands[::2])
    )


def _labels(text: str, rank: int) -> list[str]:
    before, dots, after = text.partition("...")
    return [*before, *(str(axis) for axis in range(len(before + after) - rank, 0) if dots), *after]


def _parse(subscripts: str, arrays: list[Matrix]) -> tuple[list[_Term], list[str]]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(arrays) or not all(map(_TERM.fullmatch, [*texts, output])):
        raise ValueError(
            f"subscripts: got {subscripts!r}, expected letters and at most one ... for each of {len(arrays)} operands"
        )
    terms = [_Term(array, _labels(text, array.ndim)) for array, text in zip(arrays, texts)]
    for text, term in zip(texts, terms):
        if len(term.labels) != term.array.ndim:
            raise ValueError(f"subscripts: got {text!r} for shape {term.array.shape}, expected a letter for each axis")
    counts = Counter(label for term in terms for label in term.labels)
    dotted = sum(not label.isalpha() for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    labels = _labels(output, len(output.replace("...", "")) + dotted)
    if len(set(labels)) < len(labels) or not set(labels) <= set(counts) or (dotted and "..." not in output):
        raise ValueError(
            f"subscripts: got {subscripts!r}, expected after -> only letters of the operands, each once, "
            f"and ... if they have axes under it"
        )
    return terms, labels


def _without_repeats(term: _Term) -> _Term:
    array, labels = term
    for label in dict.fromkeys(labels):
        while len(places := [at for at, each in enumerate(labels) if each == label][:2]) == 2:
            if array.shape[places[0]] != array.shape[places[1]]:
                raise ValueError(f"einsum: got shape {term.array.shape}, expected equal lengths where {label} repeats")
            array = wrap(indexing.diagonal(array._view, 0, *places))
            labels = [*(each for at, each in enumerate(labels) if at not in places), label]
    return _Term(array, labels)


def _without_broadcasts(terms: list[_Term]) -> tuple[list[_Term], dict[str, int]]:
    """An axis of length 1 that meets a longer one is simply left out. Also gives each label's length."""
    lengths: dict[str, int] = {}
    for array, labels in terms:
        for label, length in zip(labels, array.shape):
            if 1 != length != lengths.get(label, 1) != 1:
                name = label if label.isalpha() else "..."
                raise ValueError(f"einsum: got the lengths {lengths[label]} and {length} for {name}, expected one")
            lengths[label] = lengths.get(label, 1) if length == 1 else length
    results = []
    for array, labels in terms:
        kept = [label for label, length in zip(labels, array.shape) if length == lengths[label]]
        for axis in reversed(range(len(labels))):
            array = array if labels[axis] in kept else array[along(axis, 0)]
        results.append(_Term(array, kept))
    return results, lengths


def _needed(output: list[str], terms: list[_Term], *without: int) -> set[str]:
    return {*output, *(label for at, term in enumerate(terms) if at not in without for label in term.labels)}


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    labels = [label for label in term.labels if label in needed]
    dtype = term.array.dtype
    return _Term(term.array.sum(axes, arithmetic(dtype) if dtype in HALVES else dtype), labels) if axes else term


def _product(a: _Term, b: _Term, needed: set[str]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in x.labels if label not in batch + summed] for x in (a, b))
    product = contract(a.ordered(batch + rows + summed), b.ordered(batch + summed + columns), len(batch), len(summed))
    return _Term(product, batch + rows + columns)


def einsum(*operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Matrix:
    """A sum of products. Operands meet in pairs, the smallest result first, whatever `optimize` is."""
    if len(operands) < 2 or len(operands) > 2 * _MOST_OPERANDS + 1:
        raise ValueError(f"einsum: got {len(operands)} arguments, expected subscripts and 1 to {_MOST_OPERANDS} arrays")
    subscripts, given = (operands[0], operands[1:]) if isinstance(operands[0], str) else _from_lists(operands)
    arrays = as_arrays("einsum", given)
    result = promote(*(array.dtype for array in arrays)) if dtype is None else as_dtype(dtype)
    # With several steps, 16-bit floats would be rounded after each.
    computed = arithmetic(result) if result in HALVES and len(arrays) > 2 else result
    terms, output = _parse(subscripts, [asarray(array, computed) for array in arrays])
    terms, lengths = _without_broadcasts(list(map(_without_repeats, terms)))
    terms = [_summed(term, _needed(output, terms, at)) for at, term in enumerate(terms)]

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        labels = {label for at in pair for label in terms[at].labels}
        kept = labels & _needed(output, terms, *pair)
        return math.prod(map(lengths.__getitem__, kept)), math.prod(map(lengths.__getitem__, labels))

    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _product(terms[first], terms[second], _needed(output, terms, first, second))
        del terms[second]
    return into(asarray(terms[0].ordered(output), result, "C" if arrays[1:] else None), out)
