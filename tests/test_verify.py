"""`make verify`: a rerun must match the committed results, within the variation between seeds."""

import pandas as pd
import pytest

from rcl_core import RclError
from rcl_core.results import read_results, write_csv
from rcl_core.study.verify import SEEDS_FILE, add_seed, compare_metrics, rerun_study, verify_study
from tests.studies import create_study


def make_metrics(**values_by_method):
    """Return a table of overall metrics, where a value's index is its seed."""
    rows = [
        {"method": method, "seed": str(seed), "value": value}
        for method, values in values_by_method.items()
        for seed, value in enumerate(values)
    ]
    return pd.DataFrame(rows).assign(variant="", backbone="", pretrain_data="", metric="top1")


@pytest.fixture(scope="module")
def comparison():
    # The standard deviations 1 and 7 pool to 5. A constant metric is not pooled.
    committed_metrics = make_metrics(a=[10, 11, 12], b=[50, 57, 64], pixels=[30, 30, 30])
    return compare_metrics(make_metrics(a=[24.9], b=[34.9], new=[1]), committed_metrics).set_index("method")


@pytest.fixture(scope="module")
def committed_study(tmp_path_factory, photos):
    """A study with committed results for seeds 0 and 1."""
    study = create_study(tmp_path_factory.mktemp("study"), photos)
    write_csv(rerun_study(study, 0).assign(group="all"), study.report_directory / "results.csv")
    add_seed(study, 1)
    return study


def test_tolerance_is_three_pooled_standard_deviations(comparison):
    assert comparison["tolerance"].tolist() == [15] * 4
    assert comparison.loc[["a", "b"], "agrees"].tolist() == [True, False]


def test_metric_missing_on_either_side_fails(comparison):
    assert not comparison.loc[["new", "pixels"], "agrees"].any()


def test_verify_requires_two_seeds(tmp_path, photos):
    with pytest.raises(RclError, match="needs seed 0 and at least one other"):
        verify_study(create_study(tmp_path, photos))


def test_rerun_equals_committed_results(committed_study):
    table = verify_study(committed_study)
    assert table["agrees"].all()
    assert table["committed"].tolist() == table["rerun"].tolist()


def test_rerun_leaves_no_checkpoints(committed_study):
    assert not list(committed_study.root.rglob("*.pt"))


def test_rerun_disagrees_with_altered_results(committed_study, tmp_path, photos):
    study = create_study(tmp_path, photos)
    metrics = read_results(committed_study.report_directory / SEEDS_FILE)
    write_csv(metrics.assign(value=metrics["value"] + 100), study.report_directory / SEEDS_FILE)
    assert not verify_study(study)["agrees"].any()
