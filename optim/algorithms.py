"""The built-in optimizers: a rule from the kernels, with PyTorch's option names and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from ..kernels.rules import AdamRule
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
