"""An optimizer's record of one parameter: its memory, and the state that is kept for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...devices.interop.foreign import view_of
from ...devices.protocol import Device
from ...devices.runtime import checks
from ...devices.runtime.memory import allocate_arena
from ...devices.runtime.overlap import find_overlap
from ...devices.runtime.view import View
from ...kernels.dtypes import FLOAT32, HALVES, INT8, INT16, DType, arithmetic, dtype_named, is_bfloat16
from ...kernels.ir.trace import BLOCK
from ...kernels.layout import Layout, Shape
from ...matrix.io.stored import StoredArray
from ...matrix.matrix import wrap
from ..options import Group
from .count import STOPPED, StepCount

#: Appended to the name of 8-bit state for its block scales.
SCALES = ".scales"


def as_reals(view: View) -> View:
    """Complex elements as pairs of reals along one more axis."""
    dtype, shape, strides = view.layout
    if dtype.kind != "c":
        return view
    real = np.dtype(f"f{dtype.itemsize // 2}")
    return view.reshaped(Layout(real, (*shape, 2), (*(2 * stride for stride in strides), 1)))


class ParameterEntry:
    __slots__ = (
        "_count",
        "_offset",
        "array",
        "first_block",
        "group",
        "label",
        "last_positions",
        "name",
        "original",
        "state",
        "view",
    )

    def __init__(self, name: str, array: Any, group: Group, near: Device | None = None) -> None:
        self.name = name
        self.label = f"parameter {name}" if name.isdecimal() else f"parameter {name!r}"
        self.array = array
        self.group = group
        #: The user's array, and what the kernels update: complex values as pairs, and with sharding this rank's part.
        self.original, self.view = self.views(near)
        #: The block of the whole parameter at which `view` starts.
        self.first_block = 0
        self.state: dict[str, View] = {}
        #: Scratch for finding repeated rows, from the first row gradient on. Nothing in it outlasts a step.
        self.last_positions: View | None = None
        self._count, self._offset = STOPPED, 0

    @property
    def steps(self) -> int:
        """The steps that have updated this parameter."""
        return self._count.applied() + self._offset

    @steps.setter
    def steps(self, steps: int) -> None:
        self._offset = steps - self._count.applied()

    def follow(self, count: StepCount) -> None:
        """From here on, `steps` rises with this count."""
        self._count, self._offset = count, self.steps - count.applied()

    def views(self, near: Device | None = None) -> tuple[View, View]:
        original = view_of(self.array, self.label, near)
        view = as_reals(original)
        checks.check_float(view, self.label)
        checks.check_writeable(view, self.label)
        return original, view

    def check_gradient(self, gradient: View) -> None:
        self.check_values(gradient, f"the gradient of {self.label}", self.original.layout.shape)

    def check_values(self, gradient: View, label: str, shape: Shape) -> None:
        checks.check_same_device(gradient, label, self.view, "the parameter")
        checks.check_shape(gradient, label, shape)
        if (gradient.layout.dtype.kind == "c") != (self.original.layout.dtype.kind == "c"):
            raise TypeError(f"{label}: got dtype {gradient.layout.dtype} for a {self.original.layout.dtype} parameter")
        checks.check_float(as_reals(gradient), label)

    def state_dtype(self, options: Mapping[str, Any]) -> DType:
        return dtype_named(options["state_dtype"]) if options["state_dtype"] else arithmetic(self.view.layout.dtype)

    def master_name(self, options: Mapping[str, Any]) -> str | None:
        """The name of the master weights of a 16-bit parameter: a float32 copy, or the bits that bfloat16 lacks."""
        dtype = self.view.layout.dtype
        if dtype not in HALVES or options["rounding"] != "master":
            return None
        return "residual" if is_bfloat16(dtype) else "master"

    def is_stochastic(self, options: Mapping[str, Any]) -> bool:
        return self.view.layout.dtype in HALVES and options["rounding"] == "stochastic"

    def state_layouts(self, names: Sequence[str], options: Mapping[str, Any]) -> dict[str, Layout]:
        """Every array that is kept for a rule with these state names, in the order in which its kernel takes them."""
        weight, stored, master = self.view.layout, self.state_dtype(options), self.master_name(options)
        # State has the weight's memory order, unless rounding noise or 8-bit blocks, which go by index, need C order.
        if self.is_stochastic(options) or stored.itemsize < 4 or weight.is_dense:
            like = Layout.dense(stored, weight.shape)
        else:
            like = weight.dense_like(stored)
        layouts = {} if master is None else {master: like._replace(dtype=INT16 if master == "residual" else FLOAT32)}
        for name in names:
            layouts[name] = like
            if stored == INT8:
                layouts[name + SCALES] = Layout.dense(FLOAT32, (-(-weight.size // BLOCK),))
        return layouts

    def saved_shape(self, name: str, layout: Layout) -> Shape:
        """The shape that state of this layout has in a state dict."""
        return layout.shape

    def fill_state(self, name: str, source: Any) -> None:
        if isinstance(source, StoredArray):
            source.copy_into(self.state[name])
        else:
            wrap(self.state[name]).copy_from(source)


def gradient_view(parameter: ParameterEntry, gradient: Any, label: str = "") -> View | None:
    if gradient is None:
        return None
    # Arithmetic on an array with no axes gives a scalar.
    array = np.asarray(gradient) if isinstance(gradient, np.generic | float) else gradient
    return view_of(array, label or f"the gradient of {parameter.label}", parameter.view.device)


def check_distinct(parameters: Sequence[ParameterEntry], views: Sequence[View]) -> None:
    if pair := find_overlap(views):
        first, second = (parameters[position].label for position in pair)
        raise ValueError(f"{first} and {second} share memory, so it would be updated twice; pass tied weights once")


def allocate_state(wanted: Sequence[tuple[ParameterEntry, Mapping[str, Layout]]]) -> list[dict[str, View]]:
    """Zeroed state, in one arena for each device and name."""
    arenas: dict[tuple[Device, str], list[tuple[int, Layout]]] = {}
    for position, (parameter, layouts) in enumerate(wanted):
        for name, layout in layouts.items():
            arenas.setdefault((parameter.view.device, name), []).append((position, layout))
    states: list[dict[str, View]] = [{} for _ in wanted]
    for (device, name), members in arenas.items():
        for (position, _), view in zip(members, allocate_arena(device, [layout for _, layout in members])):
            states[position][name] = view
    return states
