from xml.etree import ElementTree

from benchmarks import chart


def test_the_chart_shows_the_figures_of_the_page():
    drawn = chart.draw((chart.DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    ElementTree.fromstring(drawn)
    assert drawn == (chart.DOCS / "speed.svg").read_text(encoding="utf-8"), "run: python -m benchmarks.chart"


def test_a_figure_is_found_by_its_section_its_row_and_its_place():
    page = "\n## One\n| a | 9x |\n## Two\n| a, 3x | 5 ms | **0.5x** | 1x |\n\n| a | 7x, at best | 2.5x |\n## Three\n"
    cells = [chart.Cell("Two", "a", table, ratio) for table in (0, 1) for ratio in (0, -1)]
    assert [chart.figure(page, cell) for cell in cells] == ["0.5", "1", "7", "2.5"]
