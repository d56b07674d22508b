"""The project's Markdown pages, and what is in them."""

import re
import shlex
import textwrap

from tests.project.checkout import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^[ \t]*```(\w*).*\n((?:.*\n)*?)[ \t]*```", re.MULTILINE)


def code_of(page, languages="python"):
    """The page's blocks as one script, each line under its number in the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in _BLOCK.finditer(text):
        if re.fullmatch(languages, block[1]):
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


def script_of(page):
    """The Python blocks, and among them each command of a `console` block, which must print the lines below it."""
    lines = code_of(page, "python|console").split("\n")
    for k, line in enumerate(code_of(page, "console").split("\n")):
        if line.startswith("$ "):
            lines[k] = f"import subprocess, sys; _run = [sys.executable, '-m', *{shlex.split(line[2:])}]"
            lines[k] += "; _printed = subprocess.check_output(_run, stderr=subprocess.STDOUT, text=True)"
        elif line:
            lines[k] = f"assert {line!r} in _printed, _printed"
    return "\n".join(lines)


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))
