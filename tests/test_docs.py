"""The docs agree with the result files and the code, and their links resolve."""

import csv
import re

import pytest

from benchmarks import headline
from rcl_core import RclError
from rcl_core.config import format_settings_table
from rcl_core.pipeline.reports import list_documentation_pages, substitute_generated_tables
from rcl_core.results import read_results
from tests.helpers import ROOT

PAGES = list_documentation_pages(ROOT)
OTHER_PAGES = [ROOT / "benchmarks/README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def get_page_id(page):
    return str(page.relative_to(ROOT))


def list_anchors(page):
    """Return the anchors that GitHub gives the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_generated_tables_are_current(page):
    assert substitute_generated_tables(page, ROOT) == page.read_text(), "Run `make report`."


def test_stale_table_is_replaced(tmp_path):
    (tmp_path / "page.md").write_text("a\n<!-- t.md -->\nold\n<!-- end -->\nb\n")
    (tmp_path / "t.md").write_text("\\1 new\n")
    expected = "a\n<!-- t.md -->\n\\1 new\n<!-- end -->\nb\n"
    assert substitute_generated_tables(tmp_path / "page.md", tmp_path) == expected


def test_missing_table_is_named(tmp_path):
    (tmp_path / "page.md").write_text("<!-- t.md -->\n<!-- end -->\n")
    with pytest.raises(RclError, match=r"t\.md"):
        substitute_generated_tables(tmp_path / "page.md", tmp_path)


def test_readme_accuracy_is_the_mean_of_the_result_files():
    table_row = next(line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("| RCL+ |"))
    files = ROOT.glob("reports/cifar100-lt/results/frozen/rcl_plus-long_tailed-*/results.csv")
    runs = [read_results(file).query("metric == 'balanced_probe_top1'").set_index("group") for file in files]
    expected = [f"{sum(run['value'][group] for run in runs) / 3:.1f}" for group in ("few", "all")]
    assert re.findall(r"([\d.]+) ±", table_row) == expected


def test_readme_speed_table_is_current():
    assert headline.table() in (ROOT / "README.md").read_text(), "Run `make report`."


def test_settings_table_is_current():
    assert format_settings_table({}) in (ROOT / "docs/settings.md").read_text()


def test_example_method_is_current():
    assert (ROOT / "examples/barlow_twins.py").read_text() in (ROOT / "docs/extending.md").read_text()


def test_departures_from_the_paper_match_the_report():
    page = (ROOT / "docs/method.md").read_text().replace("`", "")
    _, *rows = csv.reader((ROOT / "rcl_core/reporting/departures.csv").read_text().splitlines())
    assert rows
    assert [row for row in rows if f"| {' | '.join(row)} |" not in page] == []


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
