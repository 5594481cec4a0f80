"""`rcl compare`. A comparison is slow, so the tests of each scenario share one through a fixture."""

import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import rcl_core
from rcl_core import RclError
from rcl_core.file_io import read_json
from rcl_core.results import read_results
from tests.evaluation_helpers import SPECIAL_CLASS_COUNTS, get_overall_accuracy, write_edge_defects
from tests.helpers import ROOT, TINY_SETTINGS, format_overrides, invoke_cli, save_image, write_photos

pytestmark = pytest.mark.usefixtures("skip_umap")


@dataclass(frozen=True)
class Comparison:
    source: Path
    output_directory: Path
    console_output: str
    sample_file_names: set[str]  # when the command ended


def run_comparison(source, output_directory, settings):
    result = invoke_cli("compare", source, "--out", output_directory, *format_overrides(settings))
    assert result.exit_code == 0, result.output
    sample_file_names = {path.name for path in output_directory.rglob("views.*")}
    return Comparison(source, output_directory, result.output, sample_file_names)


@pytest.fixture(scope="module")
def pretrained_comparison(finished_run, tmp_path_factory):
    """Two methods that continue from `finished_run`, on partly labelled images."""
    directory = tmp_path_factory.mktemp("pretrained_comparison")
    source = write_photos(directory / "photos", SPECIAL_CLASS_COUNTS | {"unlabelled": 20})
    settings = {"model.weights": finished_run, "methods": "rcl,simclr", "minutes": 0.1, "model.head_hidden": 32}
    return run_comparison(source, directory / "out", settings)


def test_output_estimates_the_duration(pretrained_comparison):
    assert re.search(r"\d+ minutes?", pretrained_comparison.console_output)


def test_output_ends_with_the_report_path(pretrained_comparison):
    assert pretrained_comparison.console_output.endswith(f"{pretrained_comparison.output_directory / 'report.html'}\n")


def test_initial_weights_are_a_baseline(pretrained_comparison):
    results = read_results(pretrained_comparison.output_directory / "results.csv")
    assert set(results["method"]) == {"start", "pixels", "rcl", "simclr"}
    assert re.search("(Starting|Initial) weights", (pretrained_comparison.output_directory / "report.html").read_text())


def test_report_has_confidence_intervals(pretrained_comparison):
    assert re.search("95% (confidence )?interval", (pretrained_comparison.output_directory / "report.html").read_text())


def test_report_quotes_no_published_results(pretrained_comparison):
    assert "Quoted" not in (pretrained_comparison.output_directory / "report.html").read_text()


def test_exported_backbone_has_the_highest_validation_accuracy(pretrained_comparison, finished_run):
    output_directory = pretrained_comparison.output_directory
    accuracies = {}
    for method in ("random", "rcl", "simclr"):
        job_name = f"{method}-long_tailed-continued-0"
        model_directory = finished_run if method == "random" else output_directory / "work/models" / job_name
        selections = read_json(output_directory / "results/frozen" / job_name / "chosen.json")
        accuracies[model_directory] = selections["probe_top1"]["validation"]
    expected_weights = (max(accuracies, key=accuracies.get) / "model.safetensors").read_bytes()
    assert (output_directory / "backbone/model.safetensors").read_bytes() == expected_weights


def test_predict_accepts_a_comparison(pretrained_comparison):
    predictions = rcl_core.predict(pretrained_comparison.output_directory, pretrained_comparison.source)
    assert set(predictions["class"]) == set(SPECIAL_CLASS_COUNTS)


def test_pretraining_uses_only_the_training_split(pretrained_comparison):
    output_directory = pretrained_comparison.output_directory
    splits = pd.read_csv(output_directory / "splits.csv", keep_default_na=False)
    metadata = read_json(output_directory / "work/models/rcl-long_tailed-continued-0/run.json")
    assert metadata["data"]["images"] == (splits["split"] == "train").sum() == 95


def test_changed_setting_is_rejected(pretrained_comparison):
    with pytest.raises(RclError, match=r"train\.lr: was"):
        rcl_core.compare(pretrained_comparison.source, pretrained_comparison.output_directory, {"train.lr": 0.5})


def test_changed_images_are_rejected(pretrained_comparison):
    write_photos(pretrained_comparison.source, {"NA": 1}, first=77)
    try:
        with pytest.raises(RclError, match="images, labels"):
            rcl_core.compare(pretrained_comparison.source, pretrained_comparison.output_directory)
    finally:
        (pretrained_comparison.source / "NA/077.png").unlink()


def test_output_directory_inside_the_source_is_rejected(tmp_path):
    write_photos(tmp_path, {"ant": 2})
    with pytest.raises(RclError, match="inside"):
        rcl_core.compare(tmp_path, tmp_path / "out")


def test_misspelled_method_is_rejected(photos, tmp_path):
    with pytest.raises(RclError, match="Did you mean 'mocov3'"):
        rcl_core.compare(photos, tmp_path, methods="rcl,moco3")


@pytest.fixture(scope="module")
def unlabelled_report_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabelled_comparison")
    source = write_photos(directory / "photos", {"site/day1": 12, "site/day2": 12})
    return rcl_core.compare(source, directory / "out", TINY_SETTINGS, methods=["rcl"])


def test_unlabelled_comparison_has_no_verdict(unlabelled_report_file):
    assert "no verdict" in unlabelled_report_file.read_text().lower()


def test_unlabelled_comparison_trains_without_selecting_a_backbone(unlabelled_report_file):
    output_directory = unlabelled_report_file.parent
    assert len(list(output_directory.glob("work/models/*/model.safetensors"))) == 1
    assert not (output_directory / "backbone").exists()


def test_report_names_the_stream(photos, tmp_path):
    settings = TINY_SETTINGS | {"stream.kind": "sudden", "stream.phases": 3, "stream.snapshots": 3}
    report = rcl_core.compare(photos, tmp_path, settings, methods="simclr,rcl_plus").read_text()
    assert re.search(r"<h\d[^>]*>[^<]*sudden stream", report)  # the heading of the drift section
    assert "on the sudden stream" in report
    assert "Shuffled" not in report


@pytest.fixture(scope="module")
def initial_comparison(tmp_path_factory):
    """One method and one seed, on images that include a near-duplicate pair."""
    directory = tmp_path_factory.mktemp("extended_comparison")
    source = write_edge_defects(directory / "photos", 1)
    save_image(Image.open(source / "intact/0.png"), source / "intact/resaved.jpg", quality=95)
    return run_comparison(source, directory / "out", TINY_SETTINGS | {"methods": "rcl"})


@pytest.fixture(scope="module")
def extended_comparison(initial_comparison):
    """`initial_comparison`, repeated with another method, another seed and no sample images."""
    settings = {"methods": "simclr", "seeds": 1, "data.samples": 0}
    return run_comparison(initial_comparison.source, initial_comparison.output_directory, settings)


def test_output_says_how_to_remove_sample_images(initial_comparison):
    assert "views.png" in initial_comparison.sample_file_names
    assert "data.samples=0" in initial_comparison.console_output


def test_zero_samples_removes_the_sample_images(extended_comparison):
    assert extended_comparison.sample_file_names == {"views.json"}  # settings, not pixels
    assert "data.samples=0" not in extended_comparison.console_output


def test_repeated_comparison_adds_methods_and_seeds(extended_comparison):
    results = read_results(extended_comparison.output_directory / "results.csv").query("method in ('rcl', 'simclr')")
    assert set(zip(results["method"], results["seed"], strict=True)) == set(product(["rcl", "simclr"], ["0", "1"]))


def test_comparison_uses_the_whole_image_by_default(extended_comparison):
    results = read_results(extended_comparison.output_directory / "results.csv")
    assert get_overall_accuracy(results.query("method == 'pixels'")) == 100


def test_report_counts_near_duplicates(extended_comparison):
    report = (extended_comparison.output_directory / "README.md").read_text()
    assert re.search(r"\b2 images [^.]*near-duplicates", report)


def test_wheel_contains_the_files_that_compare_reads(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_paths = set(wheel.namelist())
    assert {"rcl_core/notebooks/11_comparison_report.ipynb", "rcl_core/data/store.py"} <= wheel_paths
    assert {"report.html.j2", "published.csv"} <= {Path(path).name for path in wheel_paths}
