"""The built-in optimizers: a rule from the kernels, with PyTorch's option names and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from ..devices.runtime.checks import check_number
from ..kernels.update.rules import AdagradRule, AdamRule, LionRule, RMSpropRule, SGDRule
from .optimizer import Optimizer


class Adam(AdamRule, Optimizer):
    """Adam, with `torch.optim.Adam`'s formulas. Its weight decay is added to the gradient."""

    defaults: ClassVar[Mapping[str, Any]] = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, **options)


class AdamW(Adam):
    """Adam with weight decay applied to the parameter directly (Loshchilov and Hutter, 2019)."""

    defaults: ClassVar[Mapping[str, Any]] = {**Adam.defaults, "decoupled_weight_decay": True}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class SGD(SGDRule, Optimizer):
    """Gradient descent, with `torch.optim.SGD`'s momentum, dampening and Nesterov option."""

    defaults: ClassVar[Mapping[str, Any]] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, lr, weight_decay=weight_decay, **options)

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        if options["nesterov"] and (options["momentum"] == 0 or options["dampening"] != 0):
            raise ValueError(
                f"nesterov: got momentum={options['momentum']} and dampening={options['dampening']}, "
                f"expected a momentum above 0 and no dampening"
            )


class RMSprop(RMSpropRule, Optimizer):
    """RMSprop, with `torch.optim.RMSprop`'s formulas."""

    defaults: ClassVar[Mapping[str, Any]] = {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        options |= {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, lr, weight_decay=weight_decay, **options)

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        check_number(options["alpha"], "alpha", high=1.0, below=False)
        if options["centered"] and options["state_dtype"] in ("bfloat16", "int8"):
            raise ValueError(
                f"centered: got state_dtype={options['state_dtype']!r}, expected None or 'float32'; "
                f"the variance is a difference of two moments, which rounding can make negative"
            )


class Adagrad(AdagradRule, Optimizer):
    """Adagrad, with `torch.optim.Adagrad`'s formulas."""

    defaults: ClassVar[Mapping[str, Any]] = {"lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        options |= {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, lr, weight_decay=weight_decay, **options)


class Lion(LionRule, Optimizer):
    """Lion, which steps by the sign of its momentum. Its weight decay is decoupled."""

    defaults: ClassVar[Mapping[str, Any]] = {"betas": (0.9, 0.99), "decoupled_weight_decay": True}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas=betas, weight_decay=weight_decay, **options)
