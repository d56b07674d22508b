"""Drop-in replacements for `torch.optim.Adam`, `AdamW` and `SGD`, over CPU and CUDA tensors."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from traceback import walk_stack
from typing import Any, ClassVar

import numpy as np

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "tercet.optim.pytorch needs PyTorch: pip install torch. The optimizers in tercet.optim work without it",
        name="torch",
    ) from None
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ...devices.interop.foreign import is_instance
from ...devices.runtime.checks import check_number
from ...devices.runtime.signals import Interrupts
from .. import algorithms
from ..optimizer import GRAD_SCALES, Optimizer
from ..result import StepResult
from . import state as torch_state
from .groups import SHARED, UNSUPPORTED, GroupReader, check_arguments, conditions_of, plain
from .link import Link

__all__ = ["SGD", "Adam", "AdamW"]

_FLOATS = float, np.floating


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's wrapper for hooks and the profiler takes half as long as a small step, so it is used only on demand."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def watched(self: _DropIn, *args: Any, **kwargs: Any) -> Any:
        # PyTorch has put the hooks around a subclass's own `step` already.
        return (hooked if type(self).step is wrapper else step)(self, *args, **kwargs)

    is_profiling, is_compiling = torch.autograd._profiler_enabled, torch.compiler.is_compiling
    # `torch.compile` may run this frame as it is, and still trace those that it calls.
    is_tracing_calls = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)

    @wraps(step)
    def wrapper(self: _DropIn, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            is_compiling()
            or is_tracing_calls()
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or is_profiling()
        )
        return (watched if is_watched else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper


def _shared_option(name: str) -> Any:
    def assign(self: _DropIn, value: Any) -> None:
        conditions_of([{**self.param_groups[0], name: value}])
        for group in (self.defaults, *self.param_groups):
            group[name] = value

    return property(lambda self: self.param_groups[0][name], assign, doc=f"The {name} of every group.")


def _warn_if_sharded(groups: torch_state.Groups) -> None:
    """`ZeroRedundancyOptimizer` does not tell the optimizer that it wraps, so it is looked for among the callers."""
    if "torch.distributed.optim" not in sys.modules or not conditions_of(groups).limits.need_norm:
        return
    for frame, _ in walk_stack(sys._getframe()):
        caller: Any = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if is_instance(caller, "torch.distributed.optim", "ZeroRedundancyOptimizer") and caller.world_size > 1:
            warnings.warn(
                "max_grad_norm and skip_nonfinite see only this rank's share of the gradients under "
                "ZeroRedundancyOptimizer; call torch.nn.utils.clip_grad_norm_ on the whole model instead",
                stacklevel=2,
            )
            return


class _DropIn(torch.optim.Optimizer):  # type: ignore[misc]
    """`param_groups` and `state` are the only record, as in PyTorch. A `Link` is made anew whenever they change."""

    _rule: ClassVar[type[Optimizer]]
    #: Options that a loaded state dict cannot change.
    _forced: ClassVar[Mapping[str, Any]] = {}
    _link: Link | None = None
    #: The `grad_norm` and `skipped` of the last call of `step`, or None before the first.
    last_step: StepResult | None = None

    max_grad_norm, skip_nonfinite, seed = map(_shared_option, ("max_grad_norm", "skip_nonfinite", "seed"))

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        check_arguments(self._rule, defaults)
        defaults["state_dtype"] = GroupReader(self._rule, defaults).group["state_dtype"]
        if "betas" in defaults:
            # A copy, as in PyTorch, so that the optimizer does not hang on to a configuration library's container.
            defaults["betas"] = (list if type(defaults["betas"]) is list else tuple)(defaults["betas"])
        super().__init__(params, defaults)

    @property
    def state(self) -> Any:
        """Each parameter's `step` and the tensors that the kernels work on. Edits hold from the next step."""
        if self._link is not None:
            self._link.settle()
        return self.__dict__["state"]

    @state.setter
    def state(self, value: Any) -> None:
        self.__dict__["state"] = value

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a `GradScaler` leaves the unscaling to `step`. It refuses to unscale float16 gradients itself."""
        return bool(self.defaults["fused"]) or any(
            parameter.dtype is torch.float16 and parameter.grad is not None
            for group in self.param_groups
            for parameter in group["params"]
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._complete_groups()
            shared = {name: self.param_groups[0][name] for name in SHARED if self.param_groups}
            options = self.defaults | shared | param_group
            reader = GroupReader(self._rule, options)
            conditions_of([*self.param_groups, options])
            super().add_param_group(param_group)
            param_group.update({name: options[name] for name in SHARED}, state_dtype=reader.group["state_dtype"])
        else:
            super().add_param_group(param_group)

    def _complete_groups(self) -> None:
        """A group that was put straight into `param_groups`, such as one of PyTorch's, lacks Tercet's options."""
        for group in self.param_groups:
            if not group.keys() >= self.defaults.keys():
                shared = {name: other[name] for other in self.param_groups for name in SHARED if name in other}
                group.update(self.defaults | shared | group)

    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        own, grad_scale = self.__dict__, 1.0
        # A GradScaler sets these two for the length of the call.
        if own.get("found_inf") is not None and own["found_inf"].item():
            self.last_step = StepResult(skipped=True)
            return loss
        if own.get("grad_scale") is not None:
            grad_scale = check_number(own["grad_scale"], "grad_scale", *GRAD_SCALES, below=False)
        link, state = self._link, own["state"]
        if link is not None:
            link.settle()
        # Taken out while it is checked, since an error leaves it half up to date.
        self._link = None
        if link is not None and link.follow(self.param_groups, state):
            self._link = link
            self.last_step = link.step(grad_scale)
        else:
            self._complete_groups()
            _warn_if_sharded(self.param_groups)
            link = Link(self._rule, self.param_groups, state)
            with Interrupts():
                self.last_step = link.first_step(grad_scale, state)
                self._link = link
        return loss

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's format. As there, the moments are not copies: the next step changes them."""

        def export(_: object, saved: dict[str, Any]) -> None:
            for key, (_, parameter, _) in torch_state.places(saved["param_groups"], self.param_groups).items():
                if key in saved["state"]:
                    saved["state"][key] = torch_state.exported(parameter, saved["state"][key])
            for group in saved["param_groups"]:
                # Schedulers keep copies of the rate under names of their own.
                options = [name for name, x in group.items() if name in self.defaults or isinstance(x, _FLOATS)]
                group.update({name: plain(group[name]) for name in options})

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy the state of this class or of PyTorch's, or raise and change nothing.

        Options that were not saved, such as Tercet's in a state dict from PyTorch, stay as they are.
        """
        state: dict[Any, Any] = {}

        # PyTorch would cast the state to each parameter's dtype, so it is led past that, inside the user's hooks.
        def take(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._loaded_groups(saved)
            state.update(torch_state.imported(self._rule, saved["state"], groups, self.param_groups))
            return {"state": {}, "param_groups": groups}

        with (
            Interrupts(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError(f"state_dict: got the keys {list(saved)}, expected 'state' and 'param_groups'")
        came, own = ([len(g["params"]) for g in groups] for groups in (saved["param_groups"], self.param_groups))
        if came != own:
            raise ValueError(f"state_dict: got parameter groups of sizes {came}, expected {own}")
        # Early versions of PyTorch lack some of the flags, so only the numbers tell which algorithm was saved.
        needed = [name for name, default in self._rule.defaults.items() if not isinstance(default, bool)]
        groups = []
        for group, mine in zip(saved["param_groups"], self.param_groups):
            if missing := [name for name in needed if name not in group]:
                raise ValueError(f"state_dict: got a group without {missing[0]!r}, expected {self._rule.__name__}'s")
            # These two say how PyTorch ran its step, not what it computed.
            switched_off = {name: False for name in UNSUPPORTED if name in group}
            unsaved = {name: mine.get(name, default) for name, default in self.defaults.items()}
            groups.append(unsaved | group | switched_off | self._forced)
            GroupReader(self._rule, groups[-1])
        conditions_of(groups)
        return groups

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._link = None
        super().__setstate__(state)


class Adam(_DropIn):
    """`torch.optim.Adam`, with the options of `tercet.optim.Adam` from `l1_penalty` on."""

    _rule: ClassVar[type[Optimizer]] = algorithms.Adam

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        l1_penalty: float = 0.0,
        rounding: str = "master",
        state_dtype: str | torch.dtype | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(params, _options(locals()))


class AdamW(Adam):
    """`torch.optim.AdamW`, with the options of `tercet.optim.AdamW` from `l1_penalty` on."""

    _rule: ClassVar[type[Optimizer]] = algorithms.AdamW
    _forced: ClassVar[Mapping[str, Any]] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        l1_penalty: float = 0.0,
        rounding: str = "master",
        state_dtype: str | torch.dtype | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(params, **_options(locals()), **self._forced)


class SGD(_DropIn):
    """`torch.optim.SGD`, with the options of `tercet.optim.SGD` from `l1_penalty` on."""

    _rule: ClassVar[type[Optimizer]] = algorithms.SGD

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        l1_penalty: float = 0.0,
        rounding: str = "master",
        state_dtype: str | torch.dtype | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(params, _options(locals()))


def _options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
