from xml.etree import ElementTree

from benchmarks import chart


def test_the_chart_shows_the_figures_of_the_page():
    drawn = chart.draw((chart.DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    ElementTree.fromstring(drawn)
    assert drawn == (chart.DOCS / "speed.svg").read_text(encoding="utf-8"), "run: python -m benchmarks.chart"


def test_a_rows_figures_are_jaxs_and_the_least_of_the_others():
    page = "\n## One\n| a | 9x |\n## Two\n| a, 3x | 5 ms | 7x | 10x | **0.5x** | 1 s, 0.1x |\n## Three\n"
    assert [chart.figures(page, section, "a") for section in ("One", "Two")] == [["9"], ["7", "0.5"]]
