"""Finds what is public: the names in each public module's `__all__`, their members, the flags and the variables."""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

#: Each public module, and the pages that explain it.
MODULES = {
    "tercet": ("matrix", "gradients", "jit", "devices", "files", "training"),
    "tercet.numpy": ("numpy",),
    "tercet.numpy.linalg": ("numpy",),
    "tercet.optim": ("optimizers", "precision"),
    "tercet.optim.schedules": ("optimizers",),
    "tercet.optim.pytorch": ("pytorch",),
    "tercet.nn": ("layers",),
    "tercet.nn.functional": ("layers",),
    "tercet.train": ("training", "mpi"),
    "tercet.formats": ("data",),
    "tercet.devices": ("backends",),
    "tercet.conformance": ("conformance",),
}
VARIABLES = {
    "TERCET_DEVICE": 'The device that `"auto"` names.',
    "TERCET_NUM_THREADS": "The threads of the `cpu` device.",
    "TERCET_VECTOR_BITS": "128, 256 or 512: the width that the `cpu` device's kernels are laid out for.",
    "TERCET_CACHE_DIR": "Where compiled kernels are kept.",
    "TERCET_DATA_DIR": "Where downloaded data sets are kept.",
    "TERCET_DATA_MIRROR": "A URL to download them from.",
    "CC": "The C compiler.",
    "XDG_CACHE_HOME": "The parent of the default cache folder.",
    "DATA_DIR": "The default of `--data`.",
    "N_SPLITS": "The default of `--splits`.",
    "SPLIT": "The default of `--split`.",
}

#: Public, but kept from `import *`.
_BESIDE_ALL = {"tercet": ("__version__", "abs", "numpy"), "tercet.numpy": ("bfloat16",)}
#: For names that can have no docstring.
_MEANINGS = {
    "__version__": "The release, as text.",
    "ndarray": "The same as `tercet.Matrix`.",
    "bfloat16": "The dtype, from `ml_dtypes`.",
    "erf": "The error function.",
    "lgamma": "The logarithm of the magnitude of the gamma function.",
    "sigmoid": "1 / (1 + exp(-x)).",
    "Command": "The type of bound work: a function of no arguments that queues it each time it is called.",
}
#: Classes that calls return. Their members are public, and their names cannot be imported.
_RETURNED = {
    "tercet": (
        "tercet.devices.adam.AdamKernel",
        "tercet.matrix.user_kernel.FusedKernel",
        "tercet.matrix.ops.reductions.Stats",
        "tercet.transforms.jit.function.Jitted",
        "tercet.transforms.jit.report.JitReport",
    ),
    "tercet.numpy": ("tercet.matrix.namespace.ufuncs.Ufunc",),
    "tercet.optim": ("tercet.optim.options.Group",),
}
#: Classes whose instances only Tercet makes, so that their constructors are internal.
_NOT_CALLED = {"AdamKernel", "Case", "Dataset", "FusedKernel", "Group", "Launch", "Result", "Stats", "StepResult"} | {
    "Ufunc",
    "Jitted",
    "JitReport",
}
#: Members that other parts of Tercet use, and that are internal although they have no underscore.
_INTERNAL = {
    "Case": "quick",
    "Kernel": "programs",
    "Launch": "jobs",
    "Layout": "broadcast dense_like extent may_repeat_elements memory_order permuted walk",
    "Optimizer": "counts_from_state",
}
#: The special methods that give a class syntax or a protocol.
_SPECIAL = re.compile(
    r"__([ri]?(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift|matmul)|neg|pos|abs|invert|eq|ne|lt|le|gt|ge"
    r"|bool|int|float|index|round|len|iter|contains|getitem|setitem|enter|exit|array|array_(ufunc|function|namespace)|dlpack"
    r"|dlpack_device|cuda_array_interface)__"
)


class Item(NamedTuple):
    name: str
    #: "(a, b=1)" for what is called, " = 1" for an option's default, and else nothing.
    detail: str = ""
    summary: str = ""
    members: tuple["Item", ...] = ()
    #: A class's nearest public base, which lists the members that they share.
    base: str = ""


class _Text(str):
    __repr__ = str.__str__


def _signature(function: Any, skip: int = 0) -> str:
    """Without annotations. A default that only marks an argument as left out shows as `...`."""
    parameters = [
        p.replace(annotation=p.empty, default=_Text("...") if type(p.default) is object else p.default)
        for p in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return str(inspect.Signature(parameters))


def _summary(thing: Any) -> str:
    return " ".join(inspect.cleandoc(thing.__doc__ or "").partition("\n\n")[0].split())


@cache
def _attributes(owner: type) -> dict[str, str]:
    """What the class's body declares or its methods assign to `self`, each with its `#:` comment."""
    source = textwrap.dedent(inspect.getsource(owner))
    lines, tree, found = source.splitlines(), ast.parse(source).body[0], {}
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            above = lines[statement.lineno - 2].strip()
            for node in ast.walk(statement):
                if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                    name = ast.unparse(node)
                    if re.fullmatch(r"self\.\w+", name) or statement in tree.body:
                        name = name.removeprefix("self.")
                        found[name] = found.get(name) or (above[3:] if above.startswith("#: ") else "")
    return found


def _members(kind: type, base: type | None) -> Iterator[Item]:
    """Those that `base` lacks. One that it has is listed there, though a subclass may give it a new signature."""
    seen = set(_INTERNAL.get(kind.__name__, "").split())
    for owner in kind.__mro__:
        if not owner.__module__.startswith("tercet") or (base and owner in base.__mro__):
            continue
        attributes = _attributes(owner)
        for name in dict.fromkeys([*attributes, *vars(owner)]):
            if name in seen or (name[0] == "_" and name != "__call__" and not _SPECIAL.fullmatch(name)):
                continue
            seen.add(name)
            value = vars(owner).get(name)
            is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            # Such a method passes its arguments to the function of that name in `tercet.numpy`.
            is_forwarded = getattr(value, "__module__", "") == "tercet.matrix.dispatch"
            if is_method and not _SPECIAL.fullmatch(name) and not is_forwarded:
                detail = _method_signature(owner, name)
                if not hasattr(base, name) or _method_signature(base, name) != detail:
                    yield Item(name, detail, _summary(getattr(owner, name)))
            elif not (base and hasattr(base, name)):
                is_described = isinstance(value, property) and name[0] != "_"
                yield Item(name, "", _summary(value) if is_described else attributes.get(name, ""))


def _method_signature(owner: Any, name: str) -> str:
    return _signature(getattr(owner, name), skip=inspect.isfunction(inspect.getattr_static(owner, name)))


def _class_item(kind: type, public: list[Any]) -> Item:
    base = next((parent for parent in kind.__mro__[1:] if any(parent is other for other in public)), None)
    is_called = kind.__name__ not in _NOT_CALLED and not issubclass(kind, enum.Enum | Exception)
    detail = _signature(kind) if is_called and not inspect.isabstract(kind) else ""
    parent = base or (kind.__base__ if issubclass(kind, Exception) else None)
    return Item(kind.__name__, detail, _summary(kind), tuple(_members(kind, base)), parent.__name__ if parent else "")


def public_names(module_name: str) -> list[str]:
    return [*importlib.import_module(module_name).__all__, *_BESIDE_ALL.get(module_name, ())]


@cache
def names(module_name: str) -> tuple[Item, ...]:
    """What a module offers, in the order of the alphabet."""
    module, items = importlib.import_module(module_name), []
    things = {name: getattr(module, name) for name in sorted(public_names(module_name), key=str.lower)}
    for name, thing in things.items():
        if inspect.ismodule(thing):
            assert thing.__name__ in MODULES, f"{module_name}.__all__ has the internal module {name}"
        elif home := _other_home(module_name, name, thing):
            items.append(Item(name, summary=f"The same as `{home}.{name}`."))
        elif module_name == "tercet.numpy" and not inspect.isfunction(thing):
            items.append(Item(name, summary=_MEANINGS.get(name, "")))
        elif inspect.isclass(thing) and thing.__module__.startswith("tercet"):
            items.append(_class_item(thing, list(things.values())))
        elif inspect.isfunction(thing):
            items.append(Item(name, _signature(thing), _summary(thing)))
        else:
            items.append(Item(name, summary=_MEANINGS[name]))
    return tuple(items)


def _other_home(module_name: str, name: str, thing: Any) -> str | None:
    """The protocol is described once, beside what a back end needs."""
    devices = importlib.import_module("tercet.devices")
    is_shared = module_name == "tercet" and name in devices.__all__ and getattr(devices, name) is thing
    return devices.__name__ if is_shared else None


def returned(module_name: str) -> list[Item]:
    places = (path.rpartition(".") for path in _RETURNED.get(module_name, ()))
    return [_class_item(getattr(importlib.import_module(module), name), []) for module, _, name in places]


def optimizer_options() -> list[Item]:
    """The options in each built-in optimizer's groups, which checkpoints store by name."""
    import tercet

    items = []
    for name in sorted(tercet.optim.__all__):
        kind = getattr(tercet.optim, name)
        if tercet.optim.Optimizer in getattr(kind, "__mro__", ())[1:]:
            [group] = kind([tercet.Matrix.empty(1, device="numpy")]).groups
            items += [Item(f"{name} {option}", f" = {group[option]!r}") for option in sorted(group)]
    return items


def commands() -> list[Item]:
    """Each subcommand, with its arguments as members, and their choices as members of those."""
    from tercet.cli import _parser
    from tercet.cli.settings import Settings

    [subcommands] = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    items = [Item("--version")]
    for name, parser in subcommands.choices.items():
        # `train` leaves its flags unset, so that a resumed run can fill them in.
        defaults = dataclasses.asdict(Settings()) if name == "train" else {}
        arguments = [item for action in parser._actions for item in _arguments(action, defaults)]
        items.append(Item(name, members=tuple(arguments)))
    return items


def _arguments(action: argparse.Action, defaults: dict[str, Any]) -> Iterator[Item]:
    if not action.option_strings:
        yield Item({"?": "[{}]", "+": "{}..."}.get(action.nargs, "{}").format(action.metavar))
    elif action.dest != "help":
        default = defaults.get(action.dest, action.default)
        detail = "" if action.nargs == 0 else " VALUE" if default in (None, "", []) else f" VALUE = {default!r}"
        choices = tuple(Item(str(choice)) for choice in action.choices or ())
        yield from (Item(flag, detail, members=choices) for flag in action.option_strings)


def variables() -> list[Item]:
    """Tercet's own that the source names, and those of VARIABLES that it still reads."""
    root, found = Path(__file__).resolve().parents[2], set()
    folders = [path.parent for path in root.glob("*/__init__.py") if path.parent.name not in ("tests", "benchmarks")]
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        if "environ" in (source := path.read_text(encoding="utf-8")):
            found.update(re.findall(r'"([A-Z][A-Z_0-9]+)"', source))
    undescribed = sorted(name for name in found if name.startswith("TERCET_") and name not in VARIABLES)
    assert not undescribed, f"describe {undescribed} in VARIABLES of scripts/public/surface.py"
    return [Item(name, summary=summary) for name, summary in VARIABLES.items() if name in found]
