"""Tiny runs of the real DVC pipeline and its notebooks, in copies of the project."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from dataclasses import dataclass

import nbformat
import psutil
import pytest

from rcl_core import RclError, pretrain
from rcl_core.file_io import read_json
from rcl_core.results import RESULT_COLUMNS, read_results
from rcl_core.run_directory import RunDirectory
from rcl_core.study.pinned_data import require_pinned_data
from rcl_core.study.spec import StudyConfig
from tests.dvc_projects import (
    PROJECT_PATHS,
    copy_paths,
    create_project,
    list_executed_stages,
    run_dvc,
    shrink_data,
    start_module,
    write_params,
)
from tests.helpers import ROOT, TINY_SETTINGS, get_tiny_supervised_params, have_all_exited, wait_for_exit, wait_until

TINY_STUDY = TINY_SETTINGS | {"methods": ["rcl"], "balanced_methods": [], "from_scratch": [], "sizes": []}
RESUMED_STUDY = TINY_STUDY | get_tiny_supervised_params() | {"train.steps": 120}
STREAM_STUDY = TINY_STUDY | {
    "methods": ["rcl_plus"],
    "streams": ["sudden"],
    "stream_methods": ["rcl_plus", "mocov3+replay", "barlow_twins"],
    "per_method.barlow_twins.objective.redundancy_weight": 0.5,
    "variants.replay.memory.replay": 0.5,
    "recipes": [],
    "train.steps": 10,
    "stream.snapshots": 5,
    "data.samples": 0,
    "data.ood": [],
}
RCL_JOB = "rcl-long_tailed-vit_micro-0"


@dataclass
class FinishedPipeline:
    study: StudyConfig
    dvc_output: str


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A study outside git whose first `dvc repro` was killed during pre-training, and whose second finished."""
    project = create_project(tmp_path_factory.mktemp("resumed"), RESUMED_STUDY | {"train.checkpoint_steps": 1})
    shrink_data(project)

    def has_trained_five_steps():
        return any(len(RunDirectory(path).read_log()) > 5 for path in project.glob("runs/quick/scratch/rcl-*"))

    dvc = start_module(project, "dvc", "repro")
    wait_until(has_trained_five_steps, dvc)
    descendants = psutil.Process(dvc.pid).children(recursive=True)
    dvc.kill()
    wait_until(lambda: have_all_exited(descendants))
    wait_for_exit(dvc, -signal.SIGKILL)

    write_params(project, RESUMED_STUDY)
    dvc_output = run_dvc(project, "repro")
    return FinishedPipeline(StudyConfig.load(project / "params.yaml"), dvc_output)


@pytest.fixture
def finished_project(resumed, tmp_path):
    """A copy of that study which a test may modify."""
    return shutil.copytree(resumed.study.root, tmp_path / "project")


def get_overall_accuracy(study, method, metric):
    results = read_results(study.report_directory / "results.csv").query("group == 'all' and variant == ''")
    return results.set_index(["method", "metric"])["value"].to_dict()[method, metric]


def test_killed_pipeline_resumes_from_its_checkpoint(resumed):
    assert "Continuing from step" in resumed.dvc_output


def test_resumed_model_equals_an_uninterrupted_run(resumed, tmp_path):
    study = resumed.study
    job = study.create_job("rcl")
    settings = study.resolve_settings(job).get_training_fields()
    uninterrupted = pretrain(study.root / "data/long_tailed.npz", tmp_path / "uninterrupted", settings)
    expected = (uninterrupted / "model.safetensors").read_bytes()
    assert (study.get_model_directory(job) / "model.safetensors").read_bytes() == expected


def test_results_cover_the_methods_and_references(resumed):
    results = read_results(resumed.study.report_directory / "results.csv")
    assert list(results) == RESULT_COLUMNS
    assert set(results["method"]) == {"random", "pixels", "rcl"}


def test_html_report_is_self_contained(resumed):
    page = (resumed.study.report_directory / "report.html").read_text()
    assert not re.search(r"<script|<link|src=\"(?!data:)", page)
    assert str(resumed.study.root) not in page


def test_html_report_shows_the_measured_accuracy(resumed):
    accuracy = get_overall_accuracy(resumed.study, "pixels", "probe_top1")
    assert accuracy > 30
    assert f"{accuracy:.1f}" in (resumed.study.report_directory / "report.html").read_text()


def test_html_report_quotes_each_table_of_the_paper(resumed):
    page = (resumed.study.report_directory / "report.html").read_text()
    assert re.findall(r"<h2>Table (\d)", page) == list("12345")
    assert page.count('class="quoted"') == 5


def test_linked_figures_exist_as_png_and_pdf(resumed):
    report_directory = resumed.study.report_directory
    relative_paths = re.findall(r"\]\((figures/.+?)\)", (report_directory / "README.md").read_text())
    assert relative_paths
    for relative_path in relative_paths:
        assert (report_directory / relative_path).exists()
        assert (report_directory / relative_path).with_suffix(".pdf").exists()


def test_feature_space_is_projected_to_two_dimensions(resumed):
    layouts = read_json(resumed.study.get_result_path("feature_space", "umap.json"))["layouts"]
    assert len(layouts[RCL_JOB]) == 2


def test_training_metrics_are_written(resumed):
    assert "attention_entropy" in read_json(resumed.study.get_result_path("training", RCL_JOB, "metrics.json"))


def test_dvc_metrics_are_the_probe_and_finetuning_accuracy(resumed):
    header, row = (line.split() for line in run_dvc(resumed.study.root, "metrics", "show").strip().splitlines())
    assert header == ["Path", "finetune.rcl", "probe.rcl"]
    expected = [get_overall_accuracy(resumed.study, "rcl", metric) for metric in ("finetune_top1", "probe_top1")]
    assert list(map(float, row[1:])) == pytest.approx(expected, abs=0.01)


def test_edits_that_change_no_result_rerun_no_stage(finished_project):
    write_params(finished_project, RESUMED_STUDY | {"train.chunk": 3, "objective.koleo": 5})
    notebook_path = finished_project / "notebooks/02_pretrain.ipynb"
    notebook = nbformat.read(notebook_path, 4)
    notebook.cells[0].source += " More prose."
    notebook.cells.append(nbformat.v4.new_code_cell("print('More code.')"))
    nbformat.write(notebook, notebook_path)
    for package in ("data", "methods", "training", "evaluation"):
        with (finished_project / "rcl_core" / package / "__init__.py").open("a") as source_file:
            source_file.write("# A comment.\n")
    (finished_project / "reports/quick/figures/curves.pdf").unlink()
    assert list_executed_stages(run_dvc(finished_project, "repro")) == ["prepare"]


def test_new_method_and_seed_leave_finished_jobs_current(finished_project):
    write_params(finished_project, RESUMED_STUDY | {"methods": ["rcl", "simclr"], "seeds": [0, 1]})
    run_dvc(finished_project, "repro", "prepare")
    status = run_dvc(finished_project, "status", "--json")
    assert "pretrain@simclr-long_tailed-vit_micro-0" in status
    assert "pretrain@rcl-long_tailed-vit_micro-1" in status
    assert f"@{RCL_JOB}" not in status
    assert "@rcl-finetune-vit_micro-0" not in status


def run_git(repository, *arguments):
    subprocess.run(["git", *arguments], cwd=repository, check=True, capture_output=True)


def set_git_identity(repository):
    run_git(repository, "config", "user.name", "Test")
    run_git(repository, "config", "user.email", "test@example.com")


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """A fresh git clone in which `dvc exp run -S` has changed the committed default study into STREAM_STUDY."""
    origin = tmp_path_factory.mktemp("origin")
    committed_results = ("dvc.lock", "reports/quick/metrics.json", "reports/quick/results/training")
    copy_paths(origin, (*PROJECT_PATHS, *committed_results, "profiles/cifar100-lt-gpu"))  # that profile has not run
    run_git(origin, "init")
    set_git_identity(origin)
    run_git(origin, "add", ".")
    run_git(origin, "commit", "--message", "Baseline")

    project = tmp_path_factory.mktemp("clone")
    run_git(project, "clone", str(origin), ".")
    set_git_identity(project)
    shrink_data(project)
    options = [f"-S++{key}={json.dumps(value)}" for key, value in STREAM_STUDY.items()]
    run_dvc(project, "exp", "run", "--name", "streams", *options)
    return project


def test_stream_is_evaluated_at_each_snapshot(experiment):
    results = read_results(experiment / "reports/quick/results.csv")
    rows = results.query("pretrain_data == 'sudden' and group == 'all' and metric == 'teacher_gap_deg'")
    assert rows["step"].tolist() == ["0", "2", "4", "6", "8", "10"]


def test_report_compares_a_method_with_a_variant(experiment):
    results = read_results(experiment / "reports/quick/results.csv")
    rows = results.query("pretrain_data == 'sudden' and group == 'all' and metric == 'balanced_probe_top1'")
    accuracies = rows.set_index("method")["value"]
    gain = accuracies["rcl_plus"] - accuracies["mocov3+replay"]
    assert f"| RCL+ against MoCo v3, replay | {gain:+z.1f} |" in (experiment / "reports/quick/README.md").read_text()


def test_plugin_method_runs_through_dvc_and_papermill(experiment):
    metadata = read_json(experiment / "reports/quick/results/training/barlow_twins-sudden-vit_micro-0/run.json")
    assert metadata["settings"]["objective"]["redundancy_weight"] == 0.5
    assert "| RCL+ against Barlow Twins |" in (experiment / "reports/quick/README.md").read_text()


def test_report_has_the_stream_figures(experiment):
    figure_names = {path.stem for path in experiment.glob("reports/quick/figures/*.png")}
    assert figure_names >= {"sudden_arrivals", "sudden_course", "sudden_moments"}


def test_zero_samples_store_no_images(experiment):
    assert not list(experiment.glob("reports/**/views.*"))


def test_probe_table_excludes_stream_runs(experiment):
    assert "stream" not in (experiment / "reports/quick/tables/probe.md").read_text()


def test_metrics_diff_compares_the_experiment_with_the_commit(experiment):
    diff = json.loads(run_dvc(experiment, "metrics", "diff", "--json"))  # a warning would be invalid JSON
    changes = diff["reports/quick/metrics.json"]
    assert changes["probe.rcl"]["old"] == read_json(ROOT / "reports/quick/metrics.json")["probe"]["rcl"]
    assert changes["probe.rcl_plus"]["new"] == read_json(experiment / "reports/quick/metrics.json")["probe"]["rcl_plus"]


def test_exp_show_lists_the_accuracy_of_the_experiment_and_the_commit(experiment):
    make_arguments = re.search(r'/dvc" (exp show .*)', (ROOT / "Makefile").read_text())[1]
    header, *lines = run_dvc(experiment, *shlex.split(make_arguments), "--csv").strip().splitlines()
    _, commit_line, experiment_line = lines
    assert "/" not in header
    assert "train.steps" in header.split(",")
    committed_accuracy = read_json(ROOT / "reports/quick/metrics.json")["finetune"]["rcl"]
    assert f",{committed_accuracy}," in commit_line
    accuracy = read_json(experiment / "reports/quick/metrics.json")["probe"]["rcl_plus"]
    assert experiment_line.startswith("streams,")
    assert f",{accuracy}," in experiment_line


def test_plots_diff_reads_the_curves_of_the_experiment_and_the_commit(experiment):
    plots = json.loads(run_dvc(experiment, "plots", "diff", "--json"))
    assert not plots.get("errors")
    revisions = {path.split("/")[-2]: renderers[0]["revisions"] for path, renderers in plots["data"].items()}
    assert revisions[RCL_JOB] == ["HEAD"]
    assert revisions["rcl_plus-sudden-vit_micro-0"] == ["workspace"]


def start_pretrain_notebook(project, parameters):
    options = [argument for name, value in parameters.items() for argument in ("-p", name, value)]
    return start_module(project, "papermill", "notebooks/02_pretrain.ipynb", "out.ipynb", "-k", "python3", *options)


def test_papermill_rejects_a_misspelled_parameter(tmp_path):
    project = create_project(tmp_path, TINY_SETTINGS)
    assert "Did you mean 'method'" in wait_for_exit(start_pretrain_notebook(project, {"metod": "simclr"}), 1)


def test_papermill_without_dvc_trains_in_scratch_with_its_parameters(tmp_path):
    project = create_project(tmp_path, TINY_SETTINGS)
    wait_for_exit(start_pretrain_notebook(project, {"method": "simclr", "train.window": "8", "train.lr": "1e-4"}))
    (run,) = map(RunDirectory, project.glob("runs/quick/scratch/simclr-*"))
    assert run.is_finished
    assert run.read_settings().train.window == 8
    assert run.read_settings().train.lr == 1e-4
    assert not (project / "reports").exists()


def test_data_that_differs_from_its_dvc_file_is_rejected(tmp_path):
    project = create_project(tmp_path, TINY_SETTINGS)
    require_pinned_data(project / "data")
    assert sum(path.stat().st_size for path in (project / "data").iterdir()) < 8e6
    (project / "data/test.npz").unlink()
    shutil.copy(project / "data/validation.npz", project / "data/test.npz")
    with pytest.raises(RclError, match=r"does not match data\.dvc"):
        require_pinned_data(project / "data")
    assert (project / "data.dvc").read_bytes() == (ROOT / "data.dvc").read_bytes()


def read_code_cells(notebook_path):
    return [cell for cell in nbformat.read(notebook_path, 4).cells if cell.cell_type == "code"]


def test_notebooks_have_one_parameters_cell():
    for path in ROOT.glob("notebooks/*.ipynb"):
        assert sum("parameters" in cell.metadata.get("tags", ()) for cell in read_code_cells(path)) == 1, path


def test_notebooks_are_committed_without_outputs():
    for path in ROOT.glob("notebooks/*.ipynb"):
        assert not any(cell.outputs for cell in read_code_cells(path)), path


def test_notebooks_run_no_shell_commands():
    for path in ROOT.glob("notebooks/*.ipynb"):
        assert not any(re.search(r"^\s*!", cell.source, re.MULTILINE) for cell in read_code_cells(path)), path


def test_dvc_analytics_and_update_checks_are_disabled():
    config = run_dvc(ROOT, "config", "--list", "--project").lower()
    assert "core.analytics=false" in config
    assert "core.check_update=false" in config
