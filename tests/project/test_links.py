"""Every link between the pages leads to a file that exists, and to a heading in it."""

import re
from collections import Counter

import pytest

from tests.project.checkout import ROOT
from tests.project.pages import PAGES, prose_of


def anchors_of(page):
    """As GitHub makes them: a repeated heading gets a number."""
    headings = re.findall(r"^#+ +(.+)$", prose_of(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{anchor}-{number}" if number else anchor for anchor, count in counts.items() for number in range(count)}


def links_of(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    links = ["".join(forms) for forms in re.findall(r'\]\(([^)\s]+)\)|(?:src|srcset|href)="([^"]+)"', prose)]
    for link in links:
        if not re.match("[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def dead_links(page):
    return [link for link, to, anchor in links_of(page) if not to.exists() or (anchor and anchor not in anchors_of(to))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert dead_links(page) == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {target for _, target, _ in links_of(page) if target in PAGES and target not in reached}
    assert set(reached) == set(PAGES)


def test_a_dead_link_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# The `.npz` form\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n[a](other.md#the-npz-form) [b](other.md#twice-1) [`c`](#top) [d](https://example.com/x) `f[0](x)`\n"
        "[e](gone.md) [f](other.md#comment) [g](#twice) ![h](chart.svg)\n"
    )
    assert dead_links(page) == ["gone.md", "other.md#comment", "#twice", "chart.svg"]
