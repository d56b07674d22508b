"""A parameter's entry in a PyTorch optimizer's `state`: tensors that PyTorch owns, laid out for Tercet's kernels."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, TypeAlias

import torch

from ...devices.interop.foreign import view_of
from ...devices.protocol import Buffer
from ...devices.runtime.checks import check_number
from ...devices.runtime.launch import launch
from ...devices.runtime.view import View
from ...kernels.dtypes import FLOAT32, INT8, DType
from ...kernels.ir.trace import BLOCK, Trace
from ...kernels.layout import Layout
from ...kernels.skeletons.map import Map
from ...kernels.update.precision import hold_state
from ...matrix.matrix import wrap
from ..optimizer import Optimizer
from ..options import options_of
from ..step.parameters import SCALES, ParameterEntry
from .groups import GroupReader

Entry: TypeAlias = dict[str, Any]
Groups: TypeAlias = Sequence[Mapping[str, Any]]

_MASTERS = ("master", "residual")
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def borrowed(tensor: torch.Tensor, label: str) -> View:
    """A view that does not keep the memory alive, so that moving a model or clearing its state frees it at once."""
    view = view_of(tensor, label)
    return view._replace(buffer=Buffer(None, view.buffer.address))


def track(tensor: torch.Tensor, position: int, name: str | None, reader: GroupReader) -> ParameterEntry:
    """The position keys the rounding noise: names are optional in PyTorch, and need not be distinct."""
    label = f"parameter {position}" if name is None else f"parameter {name!r}"
    parameter = ParameterEntry(str(position), wrap(borrowed(tensor, label)), reader.group)
    parameter.label = label
    return parameter


def is_shared(value: Any) -> bool:
    """Whether other processes may be using this tensor's memory. PyTorch says so of every CUDA tensor."""
    return isinstance(value, torch.Tensor) and value.is_cpu and value.is_shared()


def _unpacked(saved: Entry, label: str) -> Entry:
    """An entry with 8-bit state as two tensors, where a state dict has one dict of "codes" and "scales"."""
    entry: Entry = {}
    for name, value in saved.items():
        if not (isinstance(value, Mapping) and value.keys() == {"codes", "scales"}):
            entry[name] = value
        elif getattr(value["codes"], "dtype", None) is torch.int8:
            entry |= {name: value["codes"], name + SCALES: value["scales"]}
        else:
            raise TypeError(f"{name} of {label}: got codes that were cast, expected int8")
    return entry


def completed(
    rule: type[Optimizer],
    parameter: ParameterEntry,
    tensor: torch.Tensor,
    moments: Sequence[str],
    given: Entry,
    copy: bool,
) -> Entry:
    """The entry as a step needs it, with `step` as an int; `given` is left alone. What fits is shared unless `copy`."""
    # `ZeroRedundancyOptimizer` puts a state dict's entries straight into `state`, so a step can meet that form too.
    given = _unpacked(given, parameter.label)
    found = [name for name in moments if given.get(name) is not None]
    # AMSGrad may be switched on at any time, and PyTorch's SGD does not count its steps.
    optional = ("max_exp_avg_sq", "step") if rule.counts_from_state else ("max_exp_avg_sq",)
    if found and (missing := [n for n in ("step", *moments) if given.get(n) is None and n not in optional]):
        raise ValueError(f"the state of {parameter.label}: got {found[0]!r} without {missing[0]!r}, expected both")
    steps = check_number(given.get("step", len(found)), f"the step of {parameter.label}", high=2.0**53)
    if steps % 1:
        raise ValueError(f"the step of {parameter.label}: got {steps}, expected a whole number")

    entry: Entry = {"step": int(steps) if found or not moments else 0}
    layouts = parameter.state_layouts(moments, options_of(parameter.group))
    with torch.inference_mode(False), torch.no_grad():
        for name, layout in layouts.items():
            if name.endswith(SCALES):
                continue
            value: Any = given.get(name)
            # PyTorch's classes cast a residual to a float when they load it, and never update it.
            if name == "residual" and getattr(value, "dtype", None) is not torch.int16:
                value = None
            if value is not None:
                _check(value, given.get(name + SCALES), tensor, layout, name, f"{name} of {parameter.label}")
            is_square, was_coded = name in rule.squares, value is not None and value.dtype is torch.int8
            if layout.dtype == INT8:
                codes, scales = value, given.get(name + SCALES)
                if not was_coded:
                    codes, scales = (None, None) if value is None else _encode(value.to(tensor.device), is_square)
                entry[name] = _laid_out(codes, tensor, layout, copy)
                entry[name + SCALES] = _laid_out(scales, tensor, layouts[name + SCALES], copy, may_pair=False)
            else:
                if was_coded:
                    value = _decode(value.to(tensor.device), given[name + SCALES].to(tensor.device), is_square)
                entry[name] = _laid_out(value, tensor, layout, copy)
    for name in () if copy else layouts:
        if entry[name] is not given.get(name) and is_shared(given.get(name)):
            came, own = (f"{x.dtype} with strides {x.stride()}" for x in (given[name], entry[name]))
            warnings.warn(
                f"{name} of {parameter.label}: got shared memory of {came}, expected {own}; "
                f"this process goes on with a copy, which the others do not see",
                stacklevel=2,
            )
    replaced = {"step", *_MASTERS, *moments, *(name + SCALES for name in moments)}
    others = {name: value for name, value in given.items() if name not in replaced}
    return entry | (deepcopy(others) if copy else others)


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _check(value: Any, scales: Any, owner: torch.Tensor, layout: Layout, name: str, label: str) -> None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        came = f"a {value.layout} tensor on {value.device}" if torch.is_tensor(value) else type(value).__name__
        raise TypeError(f"{label}: got {came}, expected a dense tensor with values")
    if _reals(value).shape != layout.shape:
        raise ValueError(f"{label}: got shape {tuple(value.shape)}, expected {tuple(owner.shape)}")
    if value.dtype is torch.int8:
        blocks = -(-layout.size // BLOCK)
        if not (torch.is_tensor(scales) and scales.dtype is torch.float32 and scales.shape == (blocks,)):
            raise ValueError(f"{label}: got int8 codes without their scales, expected {blocks} in float32 beside them")
    elif name != "residual" and not _reals(value).is_floating_point():
        raise TypeError(f"{label}: got dtype {value.dtype}, expected floats")


def _laid_out(value: Any, owner: torch.Tensor, layout: Layout, copy: bool, may_pair: bool = True) -> torch.Tensor:
    """`value`, or zeros for None, in this layout on the owner's device. It is complex if the owner is and it can be."""
    dtype, shape, strides = getattr(torch, layout.dtype.name), layout.shape, layout.strides
    if may_pair and owner.is_complex() and dtype in _COMPLEX:
        dtype, shape, strides = _COMPLEX[dtype], shape[:-1], tuple(stride // 2 for stride in strides[:-1])
    may_share = value is not None and not (copy or value.is_conj() or value.is_neg())
    fits = may_share and (value.device, value.dtype, value.shape) == (owner.device, dtype, shape)
    # The stride of an axis with one element moves nothing.
    if fits and all(size == 1 or came == wanted for size, came, wanted in zip(shape, value.stride(), strides)):
        return value
    result = torch.empty_strided(shape, strides, dtype=dtype, device=owner.device)
    if value is None:
        return result.zero_()
    _reals(result).copy_(_reals(value))
    return result


@cache
def _recoding(source: DType, target: DType, is_square: bool) -> Map:
    trace = Trace()
    # Half of the noise's range rounds to nearest.
    halfway: Any = lambda bits: 1 << bits - 1  # noqa: E731
    old, new = (hold_state(trace, dtype, FLOAT32, is_square, halfway) for dtype in (source, target))
    new.store(old.value)
    return Map(trace)


def _encode(values: torch.Tensor, is_square: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values = _reals(values).float().contiguous()
    codes, scales = torch.empty_like(values, dtype=torch.int8), values.new_empty(-(-values.numel() // BLOCK))
    launch(_recoding(FLOAT32, INT8, is_square), [view_of(x, "state") for x in (values, codes, scales)])
    return codes, scales


def _decode(codes: torch.Tensor, scales: torch.Tensor, is_square: bool) -> torch.Tensor:
    values = codes.new_empty(codes.shape, dtype=torch.float32)
    arrays = codes.contiguous(), scales.contiguous(), values
    launch(_recoding(INT8, FLOAT32, is_square), [view_of(x, "state") for x in arrays])
    return values


def places(saved: Groups, own: Groups) -> dict[Any, tuple[int, torch.Tensor, str | None]]:
    """For each key of a state dict: the number of its group, its parameter, and that one's name."""
    return {
        key: (number, tensor, name)
        for number, (theirs, mine) in enumerate(zip(saved, own))
        for key, tensor, name in zip(theirs["params"], mine["params"], names_in(mine))
    }


def names_in(group: Mapping[str, Any]) -> Sequence[str | None]:
    names, count = group.get("param_names", ()), len(group["params"])
    return names if len(names) == count else [None] * count


def exported(tensor: torch.Tensor, live: Entry) -> Entry:
    """An entry that PyTorch's classes either read rightly or fail on."""
    entry = dict(live)
    if "step" in entry:
        steps = float(entry["step"])
        entry["step"] = torch.tensor(steps, dtype=torch.float32 if steps <= 2**24 else torch.float64, device="cpu")
        # Every step so far was skipped. PyTorch's SGD knows its first one by the missing buffer.
        if steps == 0 and torch.is_tensor(entry.get("momentum_buffer")) and not entry["momentum_buffer"].any():
            del entry["momentum_buffer"]
            entry.pop("momentum_buffer" + SCALES, None)
    for name, value in list(entry.items()):
        if not torch.is_tensor(value):
            continue
        if value.dtype is torch.int8 and f"{name}{SCALES}" in entry:
            # As a bare tensor, PyTorch would cast the codes to floats and take them for moments.
            entry[name] = {"codes": value, "scales": entry.pop(name + SCALES)}
        elif name != "step" and value.shape == tensor.shape and value.stride() != tensor.stride():
            # PyTorch's fused kernels take it for granted that state lies as its parameter does.
            entry[name] = torch.empty_like(tensor, dtype=value.dtype, device=value.device).copy_(value)
    return entry


def imported(rule: type[Optimizer], saved: Mapping[Any, Any], groups: Groups, own: Groups) -> dict[Any, Any]:
    """A checked copy of a state dict's "state", by parameter."""
    readers, known = [GroupReader(rule, group) for group in groups], places(groups, own)
    state = {key: value for key, value in saved.items() if key not in known}
    for position, (key, (number, tensor, name)) in enumerate(known.items()):
        if key not in saved:
            continue
        if not isinstance(saved[key], Mapping):
            raise TypeError(f"state_dict['state'][{key!r}]: got {type(saved[key]).__name__}, expected a dict")
        if given := saved[key]:
            reader = readers[number]
            entry = completed(rule, track(tensor, position, name, reader), tensor, reader.moments, given, copy=True)
            state[tensor] = entry | {"step": torch.tensor(entry["step"], dtype=torch.float64, device="cpu")}
    return state
