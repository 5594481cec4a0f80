"""The tour notebook, and the pre-trained backbones that the repository provides for it."""

import shutil
from unittest import mock

import nbformat
import pytest
import torch

from rcl_core import pretrain
from rcl_core.pipeline.tour import Tour, display_with_sliders, pack_runs
from rcl_core.reporting.blocks import Text
from tests.dvc_projects import create_project, start_module
from tests.helpers import ROOT, TINY_SETTINGS, wait_for_exit
from tests.studies import create_study


@pytest.fixture(scope="module")
def tour(finished_run, photos):
    return Tour(str(finished_run), str(photos))


def test_attention_is_softmax_over_window(tour):
    assert tour.attention_weights.shape == (48, 48)
    assert torch.allclose(tour.attention_weights.sum(dim=1), torch.ones(48))


def test_method_without_attention_shows_text(photos, tmp_path):
    run_directory = pretrain(photos, tmp_path / "run", TINY_SETTINGS, method="simclr")
    assert isinstance(Tour(str(run_directory), str(photos)).plot_attention(), Text)


def test_galleries_accept_last_index(tour):
    assert tour.plot_neighbors(47).png != tour.plot_neighbors(0).png
    assert "window of 48" in tour.plot_attention(47).caption


def test_packed_run_keeps_attention(tour, finished_run, photos, tmp_path):
    study = create_study(tmp_path, photos, {"methods": ["rcl"]})
    shutil.copytree(finished_run, study.get_model_directory(study.create_job("rcl")))
    packed_tour = Tour(str(pack_runs(study) / "rcl"), str(photos))
    torch.testing.assert_close(packed_tour.attention_weights, tour.attention_weights, atol=0.01, rtol=0)


def test_slider_updates_figure():
    with mock.patch("rcl_core.pipeline.tour.display") as display:
        display_with_sliders(lambda x=0.5, y=0.5: (x, y), x=(0.0, 1.0), y=(0.0, 1.0))
    figure_call, sliders_call = display.call_args_list
    _, y_slider = sliders_call.args
    y_slider.value = 0.25
    assert figure_call.args == ((0.5, 0.5),)
    display.return_value.update.assert_called_once_with((0.5, 0.25))


def test_notebook_runs_in_fresh_clone_without_training(tmp_path, photos):
    project = create_project(tmp_path, {})
    shutil.copy(ROOT / "pretrained.dvc", project)
    command = ["papermill", "notebooks/08_tour.ipynb", "out.ipynb", "-k", "python3", "--cwd", "notebooks"]
    # The source has few images, because tests run UMAP uncompiled.
    wait_for_exit(start_module(project, *command, "-p", "source", photos))
    cells = nbformat.read(project / "out.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert sum("<img" in output.get("data", {}).get("text/html", "") for output in outputs) == 3
    assert not (project / "runs").exists()
