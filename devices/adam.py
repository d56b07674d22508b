"""The bare Adam kernel that every device supplies."""

from __future__ import annotations

from typing import Any

from ..kernels.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT64, arithmetic, as_dtype
from ..kernels.layout import Layout
from ..kernels.update.fused import Update, coefficient_row, row_packer, update_map
from ..kernels.update.rules import AdamRule
from .interop.foreign import is_instance, mark_written, view_of
from .protocol import STANDARD_KERNELS, Device
from .runtime import checks, recording
from .runtime.launch import launch
from .runtime.overlap import find_overlap, overlaps, same_elements
from .runtime.view import View, allocate, no_float64

_DEFAULTS = {
    "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "decoupled_weight_decay": False,
    "maximize": False, "amsgrad": False, "l1_penalty": 0.0,
}  # fmt: skip


class AdamKernel:
    """One Adam step on arrays that the caller keeps, for one device and one parameter dtype."""

    def __init__(self, device: Device, dtype: object) -> None:
        self.device = device
        self.dtype = as_dtype(dtype, FLOATS)
        if self.dtype == FLOAT64 and not device.info.float64:
            raise no_float64(device, "adam_kernel('float64')")
        signature, _ = coefficient_row(AdamRule, _DEFAULTS, 1)
        self._spec = Update(AdamRule, signature, self.dtype, self.dtype, arithmetic(self.dtype))

    @property
    def source(self) -> str:
        """The generated source for contiguous arrays. The numpy device, which compiles nothing, shows the C."""
        return update_map(self._spec).kernel().source(self.device.info.dialect, self.device.info.schedule)

    def __call__(
        self,
        p: Any,
        g: Any,
        m: Any,
        v: Any,
        *,
        step: int,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        master: Any = None,
    ) -> None:
        """Update `p` and the moments `m` and `v` in place from the gradient `g`; `step` counts from 1.

        For a 16-bit `p` the moments are float32, and `master` may give a float32 array (zeros at first) that keeps
        updates too small for `p` to hold.
        """
        recording.forbid("the bare Adam kernel")
        options = _DEFAULTS | {
            "lr": checks.check_number(lr, "lr"),
            "betas": checks.check_betas(betas, "betas"),
            "eps": checks.check_number(eps, "eps"),
            "weight_decay": checks.check_number(weight_decay, "weight_decay"),
            "decoupled_weight_decay": checks.check_flag(decoupled_weight_decay, "decoupled_weight_decay"),
            "maximize": checks.check_flag(maximize, "maximize"),
        }
        signature, row = coefficient_row(AdamRule, options, checks.check_count(step, "step", 1))
        if master is not None and self.dtype not in HALVES:
            raise ValueError(f"master: got an array for a {self.dtype} kernel, expected one only for 16-bit dtypes")
        written = {"p": p} | ({} if master is None else {"master": master}) | {"m": m, "v": v}
        weight, *others = outputs = [view_of(array, name, self.device) for name, array in written.items()]
        gradient = view_of(g, "g", self.device)
        self._check(dict(zip(written, outputs)), gradient)

        spec = self._spec._replace(
            signature=signature, gradient=gradient.layout.dtype, master=None if master is None else "master"
        )
        table = allocate(self.device, Layout.dense(INT64, (len(row),)))
        self.device.write(table.buffer, row_packer(spec.state, len(row))(row))
        launch(update_map(spec), [weight, gradient, table, *others], settings=(0, 0))
        mark_written([array for array in written.values() if is_instance(array, "torch", "Tensor")])

    def _check(self, outputs: dict[str, View], gradient: View) -> None:
        for name, view in (outputs | {"g": gradient}).items():
            if view.device.info is not self.device.info:
                raise ValueError(f"{name}: got an array on device {view.device}, expected one on {self.device}")
            checks.check_shape(view, name, outputs["p"].layout.shape)
        checks.check_float(gradient, "g")
        for name, view in outputs.items():
            expected = self.dtype if name == "p" else FLOAT32 if name == "master" else self._spec.state
            if view.layout.dtype != expected:
                raise TypeError(f"{name}: got dtype {view.layout.dtype}, expected {expected} for a {self.dtype} kernel")
            checks.check_writeable(view, name)
            if overlaps(view, gradient) and not (name == "p" and same_elements(view, gradient)):
                raise ValueError(f"g and {name} share memory, expected separate arrays")
        if pair := find_overlap(list(outputs.values())):
            raise ValueError(f"{' and '.join(list(outputs)[i] for i in pair)} share memory, expected separate arrays")

    def __repr__(self) -> str:
        return f"<Adam kernel for {self.dtype} on {self.device}>"


STANDARD_KERNELS["adam"] = AdamKernel
