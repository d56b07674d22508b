"""The optimizers and options that are tried together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

from ..kernels.dtypes import Array
from ..optim import SGD, Adagrad, Adam, AdamW, Lion, Optimizer, RMSprop
from . import formulas
from .formulas import Options, Reference


class Rule(NamedTuple):
    optimizer: type[Optimizer]
    formula: Callable[[Reference, Array, Options], Array]
    #: Far enough from the defaults that each one shows within a few steps.
    options: Options


RULES = {
    "Adam": Rule(Adam, formulas.adam, {"betas": (0.9, 0.999), "eps": 1e-8}),
    "Adam-amsgrad": Rule(Adam, formulas.adam, {"betas": (0.4, 0.6), "eps": 0.1, "amsgrad": True}),
    "AdamW": Rule(AdamW, formulas.adam, {"betas": (0.8, 0.9), "eps": 1e-3, "decoupled_weight_decay": True}),
    "SGD": Rule(SGD, formulas.sgd, {}),
    "SGD-momentum": Rule(SGD, formulas.sgd, {"momentum": 0.7, "dampening": 0.2}),
    "SGD-nesterov": Rule(SGD, formulas.sgd, {"momentum": 0.6, "nesterov": True}),
    "RMSprop": Rule(RMSprop, formulas.rmsprop, {"alpha": 0.8, "eps": 1e-8}),
    "RMSprop-momentum": Rule(RMSprop, formulas.rmsprop, {"alpha": 0.7, "eps": 0.1, "momentum": 0.5}),
    "RMSprop-centered": Rule(RMSprop, formulas.rmsprop, {"alpha": 0.8, "eps": 1e-3, "centered": True}),
    "Adagrad": Rule(Adagrad, formulas.adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 0.01}),
    "Lion": Rule(Lion, formulas.lion, {"betas": (0.6, 0.7), "decoupled_weight_decay": True}),
}


class Setup(NamedTuple):
    rule: str
    #: A dtype, and for 16 bits a rounding, as in "float16-master".
    weights: str
    gradients: str = "float32"
    state: str | None = None
    decay: bool = False
    l1: bool = False
    maximize: bool = False
    clip: bool = False
    skip: bool = False
    scale: bool = False
    strided: bool = False

    def __str__(self) -> str:
        flags = [name for name, value in self._asdict().items() if value is True]
        state = [f"{self.state}-state"] if self.state else []
        return "-".join([self.rule, self.weights, f"{self.gradients}-gradients", *state, *flags])


_WEIGHTS = ("float64", "float32", *map("-".join, product(("float16", "bfloat16"), ("master", "stochastic", "nearest"))))
#: The values that each field of a `Setup` takes.
LEVELS: tuple[tuple[Any, ...], ...] = (
    tuple(RULES),
    _WEIGHTS,
    ("float32", "bfloat16", "float16", "float64"),
    (None, "float32", "bfloat16", "int8"),
    *[(False, True)] * 7,
)
#: The one pairing that an optimizer refuses.
REFUSED = {("RMSprop-centered", "bfloat16"), ("RMSprop-centered", "int8")}

QUICK = (
    Setup("Adam", "float32", decay=True, maximize=True, scale=True),
    Setup("AdamW", "bfloat16-master", "bfloat16", decay=True),
    Setup("Adam-amsgrad", "float32", state="int8", l1=True),
    Setup("SGD-nesterov", "float32", decay=True, clip=True, skip=True, scale=True),
    Setup("RMSprop-momentum", "bfloat16-stochastic", "bfloat16", "bfloat16"),
    Setup("Adagrad", "float64", "float64", l1=True),
    Setup("Lion", "float16-nearest", decay=True),
)


def pairwise() -> Iterator[Setup]:
    """Every rule with every kind of weight, and the other fields chosen so that any two values meet somewhere."""
    met: dict[tuple[tuple[int, Any], ...], int] = {}
    for rule, weights in product(*LEVELS[:2]):
        chosen: list[tuple[int, Any]] = [(0, rule), (1, weights)]
        for field, levels in enumerate(LEVELS[2:], 2):
            allowed = [(field, level) for level in levels if field != 3 or (rule, level) not in REFUSED]
            chosen.append(max(allowed, key=lambda new: sum(8.0 ** -met.get((old, new), 0) for old in chosen)))
        for pair in combinations(chosen, 2):
            met[pair] = met.get(pair, 0) + 1
        yield Setup(*(level for _, level in chosen))
