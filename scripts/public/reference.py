"""The text of docs/api.md, from signatures and the first paragraphs of docstrings."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from . import surface
from .pins import ROOT
from .surface import Item

PAGE = ROOT / "docs" / "api.md"
SECTIONS = (*surface.MODULES, "Command line", "Environment variables")

_HEAD = """\
# API reference

<!-- Written by `make api` from the source. Edit the docstrings, not this page. -->

**What this page lists is public, and [stays supported](../CONTRIBUTING.md#compatibility). All else is internal**, with
or without an underscore, and may change in any release. Import a name from the module that it is listed under.

A class has the members of the one that it extends too. Where no arguments are shown for it, its constructor is
internal. A `device` is a `Device` or a name, a `dtype` is a name or a NumPy dtype, and a `file` is a path or a binary
stream.
"""


def _wrapped(text: str) -> str:
    """No line ends inside code."""
    joined = re.sub("`.*?`", lambda code: code[0].replace(" ", "\0"), text)
    return textwrap.fill(joined, 120, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


def _code(item: Item) -> str:
    return f"`{item.name}{item.detail}`".replace("'", '"')


def _table(heads: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---|---|", *lines[1:]])


def _listed(members: Iterable[Item]) -> str:
    """Special methods come last, and an operator stands for its reflected and in-place forms."""
    by_name = {one.name: one for one in sorted(members, key=lambda one: one.name.startswith("__"))}
    kept = [one for name, one in by_name.items() if not (re.match("__[ri]", name) and "__" + name[3:] in by_name)]
    return ", ".join(map(_code, kept)) + (
        ". Operators have their reflected and in-place forms." if len(kept) < len(by_name) else "."
    )


def _fits_a_row(item: Item) -> bool:
    return not any(member.summary for member in item.members)


def _about(item: Item) -> str:
    parts = [item.summary, item.base and f"Extends `{item.base}`."]
    if _fits_a_row(item) and item.members:
        parts.append(f"Has {_listed(item.members)}")
    return " ".join(filter(None, parts))


def _class(item: Item, note: str = "") -> Iterator[str]:
    yield f"### {item.name}"
    if item.detail:
        yield _code(item)
    yield _wrapped(f"{_about(item)} {note}")
    if not _fits_a_row(item):
        yield _table(("Member", "Meaning"), ((_code(one), one.summary) for one in item.members if one.summary))
        if plain := [one for one in item.members if not one.summary]:
            yield _wrapped(f"Also {_listed(plain)}")


def _module(name: str) -> Iterator[str]:
    yield f"See {', '.join(f'[{page}.md]({page}.md)' for page in surface.MODULES[name])}."
    items, owners = [], {}
    for item in surface.names(name):
        if not _fits_a_row(item) and (first := owners.setdefault(item.members, item.name)) != item.name:
            item = item._replace(members=(), summary=f"{item.summary} It has the members of `{first}`.")
        items.append(item)
    if rows := [(_code(item), _about(item)) for item in items if _fits_a_row(item) and _about(item)]:
        yield _table(("Name", "Meaning"), rows)
    if plain := [item for item in items if not _about(item) and not item.members]:
        yield _wrapped(f"{'As in NumPy:' if 'numpy' in name else 'Also'} {_listed(plain)}")
    for item in items:
        if not _fits_a_row(item):
            yield from _class(item)
    for item in surface.returned(name):
        yield from _class(item, "Calls return it; the class is not imported by name.")
    if name == "tercet.optim":
        yield "### Options"
        yield "The options of a group, which `**options`, `add_group` and attributes of an optimizer also take:"
        yield _table(("Optimizer", "Options"), _options())


def _options() -> Iterator[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for item in surface.optimizer_options():
        optimizer, option = item.name.split()
        names.setdefault(optimizer, []).append(option)
    common = set.intersection(*map(set, names.values()))
    yield "All", ", ".join(f"`{option}`" for option in sorted(common))
    for optimizer, options in names.items():
        yield f"`{optimizer}`", ", ".join(f"`{option}`" for option in options if option not in common)


def _usage(command: Item) -> str:
    return " ".join(
        "`" + one.name + (" " + "|".join(choice.name for choice in one.members) if one.members else "") + "`"
        for one in command.members
    )


def section(name: str) -> str:
    if name in surface.MODULES:
        parts = list(_module(name))
    elif name == "Command line":
        rows = [(f"`tercet {command.name}`", _usage(command)) for command in surface.commands()]
        parts = ["See [command-line.md](command-line.md).", _table(("Command", "Arguments"), rows)]
    else:
        parts = [_table(("Variable", "Meaning"), ((_code(item), item.summary) for item in surface.variables()))]
    return "\n\n".join([f"## {name}", *parts]) + "\n"


def head() -> str:
    links = (f"[{name}](#{name.lower().replace('.', '').replace(' ', '-')})" for name in SECTIONS)
    return _HEAD + "\n" + "\n".join(f"- {link}" for link in links) + "\n"


def text() -> str:
    return "\n".join([head(), *map(section, SECTIONS)])
