"""The public surface as text with one promise on each line, and the changes to it that break a program."""

import ast
import configparser
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import surface
from .surface import Item

ROOT = Path(__file__).resolve().parents[2]
PINNED = ROOT / "tests" / "project" / "public_surface.txt"
SECTIONS = (*surface.MODULES, "optimizer options", "command line", "environment", "packaging")

_HEAD = "# What every later release must keep. `make api` records additions; see CONTRIBUTING.md.\n"


def _flat(items: Iterable[Item], prefix: str, joint: str) -> Iterator[str]:
    for item in items:
        yield prefix + item.name + item.detail
        if item.base:
            yield f"{prefix}{item.name} is a {item.base}"
        yield from _flat(item.members, prefix + item.name + joint, joint)


def current(section: str) -> list[str]:
    if section in surface.MODULES:
        return [*_flat(surface.names(section), "", "."), *_flat(surface.returned(section), "returned ", ".")]
    if section == "optimizer options":
        return list(_flat(surface.optimizer_options(), "", " "))
    if section == "command line":
        return list(_flat(surface.commands(), "tercet ", " "))
    if section == "environment":
        return [item.name for item in surface.variables()]
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    return [f"extra {name}" for name in config["options.extras_require"] if name not in ("test", "dev", "bench")]


def pinned() -> dict[str, list[str]]:
    _, *parts = re.split(r"^\[(.+)\]$", PINNED.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {section: body.strip().splitlines() for section, body in zip(parts[::2], parts[1::2])}


def text() -> str:
    return _HEAD + "".join(f"\n[{section}]\n" + "\n".join(current(section)) + "\n" for section in SECTIONS)


def _parameters(line: str) -> dict[str, tuple[int | None, bool, str | None]]:
    """Each one's position if it has one, whether it can be named, and its default."""
    arguments = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    found = {
        one.arg: (place if one in ordered else None, one not in arguments.posonlyargs, default and ast.unparse(default))
        for place, (one, default) in enumerate(zip([*ordered, *arguments.kwonlyargs], defaults))
    }
    rest = {"*": arguments.vararg and (len(ordered), False, "()"), "**": arguments.kwarg and (None, True, "{}")}
    return found | {stars: form for stars, form in rest.items() if form}


def _keeps(old: str, new: str) -> bool:
    """Whether `new` takes every call that `old` took, with the same meaning."""
    name, bracket, _ = old.partition("(")
    if old == new or not bracket or " = " in name or not new.startswith(name + "("):
        return old == new
    before, after = _parameters(old), _parameters(new)
    if after.keys() == {"*", "**"}:
        # It takes any call, so only the tests can say what it means.
        return True
    for parameter, (place, is_named, default) in before.items():
        if parameter not in after:
            return False
        new_place, is_still_named, new_default = after[parameter]
        if place not in (None, new_place) or is_named > is_still_named or default not in (None, new_default):
            return False
    return all(default is not None for parameter, (*_, default) in after.items() if parameter not in before)


def broken(before: list[str], after: list[str]) -> list[str]:
    """The promises of `before` that `after` does not keep."""
    return [old for old in before if not any(_keeps(old, new) for new in after)]
