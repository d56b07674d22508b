"""The project's Markdown pages, and what is in them."""

import re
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


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))
