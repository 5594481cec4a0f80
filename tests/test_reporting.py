"""Tables, figures, the ranking of methods and the rendering of reports."""

import io
import re

import nbformat
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from rcl_core import registry
from rcl_core.file_io import write_json
from rcl_core.registry import MethodSpec, register_method
from rcl_core.reporting.blocks import ReportFigure, Table
from rcl_core.reporting.comparison import Comparison
from rcl_core.reporting.figures import plot_class_histogram, plot_feature_space
from rcl_core.reporting.labels import assign_line_styles, format_method_title
from rcl_core.reporting.render import render_report
from rcl_core.reporting.summary import describe_outcome, summarize_results
from rcl_core.reporting.tables import build_frozen_table, build_pivot_table, create_shot_group_columns
from rcl_core.reporting.writer import ReportWriter
from rcl_core.results import format_csv, unescape_formulas
from tests.synthetic_results import make_synthetic_results

SPECIAL_NAMES = ["<b>", "=1+1", "a_b$", "no", "NA", "$x^$"]
CLASS_SIZES = dict(zip(SPECIAL_NAMES, [9, 8, 7, 6, 5, 4], strict=True))
PNG_SIGNATURE = b"\x89PNG"


@pytest.fixture(scope="module")
def saved_table(tmp_path_factory):
    """By file extension, a table with markup in its cells, headers and caption."""
    directory = tmp_path_factory.mktemp("report")
    cells = pd.DataFrame({"Class": SPECIAL_NAMES, "<u>: <s>": "-1.5"})
    ReportWriter(directory).save_table(Table("names", "<i>", cells))
    return {path.suffix: path.read_text() for path in directory.glob("tables/names.*")}


@pytest.mark.parametrize("extension", [".html", ".md"])
@pytest.mark.parametrize("tag", ["b", "i", "u", "s"])
def test_table_escapes_html_tags(saved_table, extension, tag):
    assert f"&lt;{tag}&gt;" in saved_table[extension]
    assert f"<{tag}>" not in saved_table[extension]


@pytest.mark.parametrize("extension", [".md", ".tex"])
def test_table_escapes_math_characters(saved_table, extension):
    assert r"a\_b\$" in saved_table[extension]


@pytest.mark.parametrize("tag", ["b", "i", "u", "s"])
def test_latex_table_escapes_angle_brackets(saved_table, tag):
    assert rf"\textless{{}}{tag}\textgreater{{}}" in saved_table[".tex"]


def test_csv_table_escapes_only_formulas(saved_table):
    assert saved_table[".csv"].splitlines()[1:6] == ["<b>,-1.5", "'=1+1,-1.5", "a_b$,-1.5", "no,-1.5", "NA,-1.5"]


@given(st.lists(st.text("=+-@'\t1.a,\"", min_size=1), min_size=1))
def test_formula_escaping_round_trips(cells):
    text = format_csv(pd.DataFrame({"text": cells, "number": 1}))
    column = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)["text"]
    assert not column.str.match("[=@\t]").any()
    assert unescape_formulas(column).tolist() == cells


def test_histogram_draws_class_names_literally():
    figure = plot_class_histogram(
        pd.DataFrame({"label": SPECIAL_NAMES, "images": CLASS_SIZES.values(), "group": "few"})
    )
    # "$x^$" is invalid mathtext, so parsing it would raise.
    assert ReportFigure.from_figure(figure, "classes", "").png.startswith(PNG_SIGNATURE)
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == SPECIAL_NAMES


def test_feature_space_shows_reason_for_missing_projection():
    figure = plot_feature_space({"A": [list(range(6))] * 2, "B": "Too few."}, SPECIAL_NAMES, CLASS_SIZES)
    assert ReportFigure.from_figure(figure, "feature_space", "").png.startswith(PNG_SIGNATURE)
    assert [text.get_text() for text in figure.axes[1].texts] == ["Too few."]


@pytest.fixture(scope="module")
def pivot_table():
    values = [
        ("A", 0, "many", 10),
        ("A", 1, "many", 20),
        ("B", 0, "many", 30),
        ("B", 1, "many", 32),
        ("B", 0, "all", 0),
    ]
    rows = pd.DataFrame(values, columns=["title", "seed", "group", "value"]).assign(metric="top1")
    return build_pivot_table("top1", "Accuracy.", rows, create_shot_group_columns("Probe", metric="top1"))


def test_pivot_table_averages_available_seeds(pivot_table):
    assert pivot_table.cells.to_numpy().tolist() == [
        ["A", "15.0 ± 7.1", "n/a", "n/a", "n/a"],
        ["B", "31.0 ± 1.4", "n/a", "n/a", "0.0"],
    ]
    assert pivot_table.caption == "Accuracy. Mean ± standard deviation over 2 seeds."


def test_best_value_is_bold_in_every_format(pivot_table):
    assert re.findall("<b>(.*?)</b>", pivot_table.to_html()) == ["31.0 ± 1.4", "0.0"]
    assert re.findall(r"\*\*(.*?)\*\*", pivot_table.to_markdown()) == ["31.0 ± 1.4", "0.0"]
    assert re.findall(r"\\textbf{(.*?)}", pivot_table.to_latex()) == [r"31.0 $\pm$ 1.4", "0.0"]


def test_shared_column_prefix_becomes_spanning_header(pivot_table):
    assert re.search(r'<th\s+colspan="4">Probe</th>', pivot_table.to_html())
    assert r"\multicolumn{4}{c}{Probe}" in pivot_table.to_latex()


def make_comparison(seed_count):
    rng = np.random.default_rng(0)
    correctness = {
        "Weak": rng.random((seed_count, 400)) < 0.3,
        "Strong": rng.random((seed_count, 400)) < 0.8,
        "Pixels": rng.random((1, 400)) < 0.1,
    }
    indices = np.arange(400)
    return Comparison(correctness, indices % 4, indices, ("Pixels",))


@pytest.mark.parametrize("seed_count", [1, 2])
def test_ranking_requires_three_seeds(seed_count):
    comparison = make_comparison(seed_count)
    verdict = comparison.describe_verdict()
    cells = comparison.build_table().cells
    assert verdict.index("Weak") < verdict.index("Strong") < verdict.index("not ranked")
    assert "highest" not in verdict
    assert "above" not in verdict
    assert cells["Pair"][0] == "Weak against Strong"
    assert set(cells["The first is"]) == {"not ranked: under 3 seeds"}


def test_seed_independent_reference_does_not_prevent_ranking():
    cells = make_comparison(3).build_table().cells
    assert cells["Pair"].tolist() == ["Strong against Weak", "Strong against Pixels", "Weak against Pixels"]
    assert set(cells["The first is"]) == {"higher"}


def test_best_method_interval_is_corrected_for_selection():
    comparison = make_comparison(3)
    verdict = comparison.describe_verdict()
    assert comparison.compute_accuracy("Strong", comparison_count=2).format_limits() in verdict
    assert comparison.compute_accuracy("Strong").format_limits() not in verdict


def describe_verdict_against_start(**correctness):
    indices = np.arange(2000)
    return Comparison(correctness, indices % 4, indices, ("Start",)).describe_verdict()


def test_verdict_reports_only_significant_margins():
    rcl, other, start = np.random.default_rng(0).random((3, 3, 2000))
    verdict = describe_verdict_against_start(RCL=rcl < 0.5, Other=other < 0.7, Start=start < 0.7)
    assert verdict.startswith("Other scores highest")
    assert "above RCL" in verdict
    assert "no clear difference from Start" in verdict


def test_verdict_reports_tie():
    other, start = np.random.default_rng(0).random((2, 3, 2000)) < 0.7
    verdict = describe_verdict_against_start(RCL=other[:, ::-1], Other=other, Start=start)
    assert verdict.startswith("RCL scores joint highest")


def test_reading_results_writes_no_file(tmp_path):
    results = make_synthetic_results(tmp_path, {"rcl": (0.6, 0.6)}, seeds=[0])
    paths = set(tmp_path.rglob("*"))
    describe_outcome(results.study)
    build_frozen_table(results.main_rows, "probe")
    assert set(tmp_path.rglob("*")) == paths


def test_summary_names_selected_backbone(tmp_path):
    study = make_synthetic_results(tmp_path, {"rcl": (0.6, 0.6), "mocov3": (0.4, 0.4)}, seeds=[0, 1]).study
    assert "best on validation" not in describe_outcome(study)
    write_json(study.get_result_path("selected_backbone.json"), {"job": study.create_job("mocov3", seed=1).name})
    assert "best on validation: MoCo v3, seed 1." in describe_outcome(study)


@pytest.fixture
def register_label(monkeypatch):
    """A function that registers a method with a label, until the test ends."""
    monkeypatch.setattr(registry, "_external_specs", {})
    return lambda name, label: register_method(MethodSpec(name, None, label=label))


def test_registered_label_is_escaped(tmp_path, register_label):
    register_label("custom", "<i>Custom</i>")
    results = make_synthetic_results(tmp_path, {"custom": (0.6, 0.6)}, seeds=[0])
    for block in (summarize_results(results), build_frozen_table(results.main_rows, "probe")):
        assert "&lt;i&gt;Custom" in block._repr_html_()
        assert "&lt;i&gt;Custom" in block._repr_markdown_()


def test_duplicate_label_gets_distinct_title(register_label):
    register_label("custom", "RCL")
    assert format_method_title("custom") == "RCL (custom)"
    assert format_method_title("rcl") == "RCL"


def test_methods_of_one_color_get_distinct_line_styles(register_label):
    register_label("first", "First")
    register_label("second", "Second")
    styles = assign_line_styles(["first", "second", "first+variant"])
    assert len({style["linestyle"] for style in styles.values()}) == 3


def test_section_without_output_is_omitted(tmp_path):
    output = new_output("display_data", {"text/html": "<p>A table</p>", "text/markdown": "A table"})
    cells = [
        new_markdown_cell("## Measured"),
        new_code_cell("display(table)", outputs=[output]),
        new_markdown_cell("## Unmeasured"),
        new_code_cell("pass"),
        new_markdown_cell("Unmeasured remark"),
        new_markdown_cell("## Prose only"),
    ]
    nbformat.write(new_notebook(cells=cells), tmp_path / "executed.ipynb")
    page = render_report(tmp_path / "executed.ipynb", tmp_path).read_text()
    assert re.findall("<h2>(.*)</h2>", page) == ["Measured", "Prose only"]
    assert "Unmeasured" not in page
    assert (tmp_path / "README.md").read_text() == "## Measured\n\nA table\n\n## Prose only\n"
