"""Verdicts on the paper's claims, from synthetic results whose true accuracies are known."""

import numpy as np
import pandas as pd
import pytest

from rcl_core.reporting.descriptions import create_auxiliary_links
from rcl_core.reporting.intervals import Interval
from rcl_core.reporting.verdicts import build_claims_table, decide_verdict, evaluate_claims, summarize_claims
from rcl_core.reporting.writer import ReportWriter
from tests.synthetic_results import make_synthetic_results

PROBE_CLAIM = "RCL probes better"
TAIL_CLAIM = "RCL gains most on the tail"


def compute_verdicts(results):
    return {text: result.verdict for text, result in evaluate_claims(results).items() if result}


@pytest.mark.parametrize(
    ("rcl_accuracies", "probe_verdict", "tail_verdict"),
    [
        ((0.6, 0.6), "supported", "supported"),
        ((0.8, 0.4), "supported", "contradicted"),  # a gain on rare classes, but a larger one on frequent classes
        ((0.3, 0.2), "contradicted", "contradicted"),
        ((0.5, 0.3), "inconclusive", "inconclusive"),
    ],
)
def test_verdicts_follow_true_accuracies(tmp_path, rcl_accuracies, probe_verdict, tail_verdict):
    results = make_synthetic_results(tmp_path, {"rcl": rcl_accuracies, "mocov3": (0.5, 0.3)})
    assert compute_verdicts(results) == {PROBE_CLAIM: probe_verdict, TAIL_CLAIM: tail_verdict}


@pytest.fixture(scope="module")
def two_baseline_blocks(tmp_path_factory):
    """The summary and the table of a study in which RCL is above MoCo v3 and below BYOL."""
    accuracies = {"rcl": (0.5, 0.5), "mocov3": (0.3, 0.3), "byol": (0.7, 0.7)}
    results = make_synthetic_results(tmp_path_factory.mktemp("study"), accuracies)
    claim_results = evaluate_claims(results)
    return summarize_claims(claim_results), build_claims_table(results, claim_results)


def test_table_shows_least_favorable_baseline(two_baseline_blocks):
    _, table = two_baseline_blocks
    row = table.cells.set_index("Claim").loc[PROBE_CLAIM]
    assert row["Compared"] == "RCL against BYOL: probe top-1"
    assert row["Verdict at this scale"] == "contradicted"
    assert "(Table 2)" in row["The paper (quoted)"]
    assert row["Scale"] == "2 epochs, 3 seeds"


def test_summary_lists_untested_claims(two_baseline_blocks):
    summary, _ = two_baseline_blocks
    assert "no runs for the others: Long tails" in summary.text


def test_excerpt_contains_summary_and_table(two_baseline_blocks, tmp_path):
    ReportWriter(tmp_path).save_excerpt("verdicts", list(two_baseline_blocks))
    excerpt = (tmp_path / "tables/verdicts.md").read_text()
    assert "0 supported, 2 contradicted, 0 inconclusive" in excerpt
    assert "RCL against BYOL: probe top-1" in excerpt


def test_any_measure_against_any_baseline_can_contradict(tmp_path):
    results = make_synthetic_results(tmp_path, {"rcl": (0.5, 0.6), "mocov3": (0.5, 0.4), "byol": (0.1, 0.35)})
    assert compute_verdicts(results)[TAIL_CLAIM] == "contradicted"  # by BYOL, although it is the weakest on Few


def test_one_negative_difference_is_inconclusive_if_all_must_contradict():
    differences = [Interval(-5, -6, -4), Interval(5, 4, 6)]
    assert decide_verdict(differences, 3, is_above_chance=True, contradicted_by=all) == "inconclusive"


def test_one_interval_containing_zero_is_inconclusive():
    assert decide_verdict([Interval(5, 4, 6), Interval(1, -1, 3)], 3, is_above_chance=True) == "inconclusive"


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
def test_verdict_requires_three_seeds(tmp_path, seeds):
    results = make_synthetic_results(tmp_path, {"rcl": (0.9, 0.9), "mocov3": (0.2, 0.2)}, seeds=seeds)
    assert set(compute_verdicts(results).values()) == {"inconclusive: under 3 seeds"}


def test_accuracy_of_random_features_is_inconclusive(tmp_path):
    results = make_synthetic_results(tmp_path, {"rcl": (0.15, 0.15), "mocov3": (0.01, 0.01)})
    assert compute_verdicts(results)[PROBE_CLAIM] == "inconclusive: chance level"


@pytest.fixture(scope="module")
def results_with_auxiliary_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    variants = {"wide": {"train.window": 512}, "other": {"train.window": 1024, "train.lr": 1}}
    accuracies = {"rcl": (0.2, 0.2), "mocov3": (0.5, 0.5), "rcl+wide": (0.4, 0.4), "rcl+other": (0.1, 0.1)}
    make_synthetic_results(directory / "short", accuracies, seeds=[0], variants=variants)
    main_accuracies = {"rcl": (0.6, 0.6), "mocov3": (0.4, 0.4)}
    return make_synthetic_results(directory, main_accuracies, indicative=["short/params.yaml"])


def test_auxiliary_study_decides_only_untested_claims(results_with_auxiliary_study):
    claim_results = evaluate_claims(results_with_auxiliary_study)
    window_result = claim_results["A wider window helps"]
    assert claim_results[PROBE_CLAIM].verdict == "supported"
    assert window_result.contrast.name == "RCL with a window of 512 against 256"
    assert 15 < window_result.differences[0].value < 25


def test_auxiliary_link_is_relative(results_with_auxiliary_study):
    [link] = create_auxiliary_links(results_with_auxiliary_study)
    assert 'href="short/report.html"' in link._repr_html_()


def test_results_without_few_mask_skip_only_tail_claim(tmp_path):
    results = make_synthetic_results(tmp_path, {"rcl": (0.6, 0.6), "mocov3": (0.4, 0.4)})
    for path in tmp_path.rglob("correct.npz"):
        arrays = dict(np.load(path))
        del arrays["few"]
        np.savez(path, **arrays)
    assert compute_verdicts(results) == {PROBE_CLAIM: "supported"}


@pytest.fixture(scope="module")
def tail_claim(tmp_path_factory):
    results = make_synthetic_results(tmp_path_factory.mktemp("study"), {"rcl": (0.6, 0.6), "mocov3": (0.5, 0.3)})
    return results, evaluate_claims(results)[TAIL_CLAIM]


def test_claim_intervals_are_corrected_for_multiple_comparisons(tail_claim):
    results, claim_result = tail_claim
    contrast = claim_result.contrast
    for measure, corrected in zip(claim_result.claim.measures, claim_result.differences, strict=True):
        uncorrected = measure.compute_difference(results, contrast.first, contrast.second)
        assert corrected.low < uncorrected.low < uncorrected.high < corrected.high


def test_tail_estimates_match_result_rows(tail_claim):
    results, claim_result = tail_claim
    first = pd.concat(map(results.read_uncorrected_rows, claim_result.contrast.first))
    second = pd.concat(map(results.read_uncorrected_rows, claim_result.contrast.second))
    expected = [measure.compute_value(first) - measure.compute_value(second) for measure in claim_result.claim.measures]
    assert [difference.value for difference in claim_result.differences] == pytest.approx(expected, abs=1e-3)
