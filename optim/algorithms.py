"""The built-in optimizers, with PyTorch's option names and defaults.

Each has the hooks of a user's own. `@same_switches` is optional, and only saves a check at each step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from ..devices.runtime.checks import check_number
from ..kernels.ir.graph import Value, sqrt, where
from ..kernels.math.functions import sign
from ..kernels.update.rules import AdamRule, lerp, same_switches
from .optimizer import Optimizer, built_in


@built_in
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


@built_in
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


@built_in
class SGD(Optimizer):
    """Gradient descent, with `torch.optim.SGD`'s momentum, dampening and Nesterov option.

    The momentum is Polyak's (1964) or Nesterov's, as Sutskever and others (2013) write it.
    """

    defaults: ClassVar[Mapping[str, Any]] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False}
    # The first buffer is the gradient, undamped, whenever momentum is switched on.
    counts_from_state = True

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

    @staticmethod
    @same_switches
    def coefficients(options: Mapping[str, Any], step: int) -> Mapping[str, float | bool]:
        return {
            "lr": options["lr"],
            "momentum": options["momentum"],
            "gain": 1.0 if step == 1 else 1 - options["dampening"],
            "has_momentum": options["momentum"] != 0,
            "nesterov": options["nesterov"],
        }

    @staticmethod
    def update(p: Value, g: Value, state: Any, c: Any) -> Any:
        if c.has_momentum:
            state.momentum_buffer = c.momentum * state.momentum_buffer + c.gain * g
            g = g + c.momentum * state.momentum_buffer if c.nesterov else state.momentum_buffer
        return p - c.lr * g


@built_in
class RMSprop(Optimizer):
    """RMSprop, with `torch.optim.RMSprop`'s formulas.

    From Tieleman and Hinton (2012), with the centred form of Graves (2013).
    """

    defaults: ClassVar[Mapping[str, Any]] = {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False}
    squares = ("square_avg",)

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

    @staticmethod
    @same_switches
    def coefficients(options: Mapping[str, Any], step: int) -> Mapping[str, float | bool]:
        given = {name: options[name] for name in ("lr", "alpha", "eps", "momentum", "centered")}
        return given | {"gain": 1 - options["alpha"], "has_momentum": options["momentum"] != 0}

    @staticmethod
    def update(p: Value, g: Value, state: Any, c: Any) -> Any:
        state.square_avg = variance = c.alpha * state.square_avg + c.gain * g * g
        if c.centered:
            state.grad_avg = mean = lerp(state.grad_avg, g, c.gain)
            variance = variance - mean * mean
        direction = g / (sqrt(variance) + c.eps)
        if c.has_momentum:
            state.momentum_buffer = direction = c.momentum * state.momentum_buffer + direction
        return p - c.lr * direction


@built_in
class Adagrad(Optimizer):
    """Adagrad, with `torch.optim.Adagrad`'s formulas.

    From Duchi, Hazan and Singer (2011).
    """

    defaults: ClassVar[Mapping[str, Any]] = {"lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10}
    squares = ("sum",)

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

    @staticmethod
    @same_switches
    def coefficients(options: Mapping[str, Any], step: int) -> Mapping[str, float | bool]:
        return {
            "lr": options["lr"] / (1 + (step - 1) * options["lr_decay"]),
            "initial": options["initial_accumulator_value"],
            "eps": options["eps"],
        }

    @staticmethod
    def update(p: Value, g: Value, state: Any, c: Any) -> Any:
        # A sum starts when it is first used, which for a row of a table may be at any step.
        state.sum = where(state.sum == 0, c.initial, state.sum) + g * g
        return p - g / (sqrt(state.sum) + c.eps) * c.lr


@built_in
class Lion(Optimizer):
    """Lion, which steps by the sign of its momentum. Its weight decay is decoupled.

    From Chen and others (2023).
    """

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

    @staticmethod
    @same_switches
    def coefficients(options: Mapping[str, Any], step: int) -> Mapping[str, float | bool]:
        return {"lr": options["lr"], "gain1": 1 - options["betas"][0], "gain2": 1 - options["betas"][1]}

    @staticmethod
    def update(p: Value, g: Value, state: Any, c: Any) -> Any:
        direction = sign(lerp(state.exp_avg, g, c.gain1))
        state.exp_avg = lerp(state.exp_avg, g, c.gain2)
        return p - c.lr * direction
