"""Polynomial coefficients, worked out in decimal arithmetic when a kernel is traced, and so equal on every machine."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache

_PRECISE = Context(prec=70)
_NEGLIGIBLE = Decimal("1e-65")


@cache
def pi(bits: int = 256) -> Fraction:
    """To so many bits, by Machin's formula."""
    one = 1 << bits + 32

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(bits // 4 + 8))

    return Fraction(16 * arccot(5) - 4 * arccot(239), one)


def decimal_pi() -> Decimal:
    return Decimal(pi().numerator) / pi().denominator


def series(ratio: Callable[[int], Decimal]) -> Decimal:
    """1 + r(1) + r(1) r(2) + ..., to the end of the precision."""
    total = term = Decimal(1)
    for n in itertools.count(1):
        term *= ratio(n)
        total += term
        if abs(term) <= abs(total) * _NEGLIGIBLE:
            break
    return total


def cosine(square: Decimal) -> Decimal:
    """Of the angle with this square."""
    return series(lambda n: -square / ((2 * n - 1) * 2 * n))


@cache
def fit(function: Callable[[Decimal], Decimal], low: float, high: float, terms: int) -> tuple[float, ...]:
    """The polynomial that agrees with the function at Chebyshev's nodes. It is within a bit or two of the best one."""
    with localcontext(_PRECISE):
        middle, radius = (Decimal(high) + Decimal(low)) / 2, (Decimal(high) - Decimal(low)) / 2
        nodes = [middle + radius * cosine((decimal_pi() * (2 * k + 1) / (2 * terms)) ** 2) for k in range(terms)]
        differences = list(map(function, nodes))
        for order in range(1, terms):
            for k in reversed(range(order, terms)):
                differences[k] = (differences[k] - differences[k - 1]) / (nodes[k] - nodes[k - order])
        # Newton's form is multiplied out from the inside.
        coefficients: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences)):
            coefficients = [a - node * b for a, b in zip([difference, *coefficients], [*coefficients, Decimal(0)])]
        return tuple(map(float, coefficients))
