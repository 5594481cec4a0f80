"""Methods that are defined outside rcl_core. test_pipeline.py runs the example through DVC and papermill."""

import os
import runpy
import shutil

import pytest

import rcl_core
from rcl_core import MethodSpec, RclError, register_method, registry
from rcl_core.config import check_objective_overrides, resolve_settings
from rcl_core.run_directory import RunDirectory
from tests.helpers import ROOT, TINY_SETTINGS, format_overrides, start_process, wait_for_exit

EXAMPLE_FILE = ROOT / "examples/barlow_twins.py"
SETTINGS = TINY_SETTINGS | {"objective.redundancy_weight": "0.5"}


@pytest.fixture(autouse=True)
def example_method(monkeypatch):
    """Register the example as a notebook cell would, for one test."""
    monkeypatch.setattr(registry, "_external_specs", {})
    runpy.run_path(str(EXAMPLE_FILE))


def read_losses(directory):
    return [line["loss"] for line in RunDirectory(directory).read_log()]


def test_example_is_under_40_lines():
    assert len(EXAMPLE_FILE.read_text().splitlines()) < 40


def test_example_lowers_its_loss(photos, tmp_path):
    losses = read_losses(
        rcl_core.pretrain(photos, tmp_path, TINY_SETTINGS, method="barlow_twins", train={"steps": 100, "lr": 0.03})
    )
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])


def test_entry_point_method_trains_on_two_processes_from_the_command_line(photos, tmp_path):
    site_directory = tmp_path / "site"
    metadata_directory = site_directory / "my_methods-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: my-methods\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[rcl_core.methods]\nbarlow_twins = my_methods\n")
    shutil.copy(EXAMPLE_FILE, site_directory / "my_methods.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site_directory), str(ROOT)])}
    arguments = format_overrides(SETTINGS | {"method": "barlow_twins", "train.processes": 2})
    wait_for_exit(start_process("rcl_core", "pretrain", photos, "--out", tmp_path / "two", *arguments, env=environment))
    expected = read_losses(rcl_core.pretrain(photos, tmp_path / "one", SETTINGS, method="barlow_twins"))
    assert read_losses(tmp_path / "two") == pytest.approx(expected, rel=1e-3)


def test_compare_reports_a_registered_method(photos, tmp_path, skip_umap):
    report = rcl_core.compare(photos, tmp_path, SETTINGS, methods="simclr,barlow_twins")
    assert "Barlow Twins" in report.read_text()


def test_declared_setting_takes_the_type_of_its_default():
    assert resolve_settings(SETTINGS, {"method": "barlow_twins"}).objective.redundancy_weight == 0.5
    with pytest.raises(RclError, match="expected float"):
        resolve_settings({"method": "barlow_twins", "objective.redundancy_weight": "high"})


def test_misspelt_declared_setting_is_named():
    with pytest.raises(RclError, match=r"Did you mean 'objective\.redundancy_weight'"):
        resolve_settings({"method": "barlow_twins", "objective.redundancy_wieght": 1})


@pytest.mark.parametrize("key", ["objective.redundancy_weight", "objective.koleo"])
def test_setting_of_another_method_is_not_in_the_fingerprint(key):
    expected = resolve_settings({"method": "rcl"}).get_fingerprint_fields()
    assert resolve_settings({"method": "rcl", key: 5}).get_fingerprint_fields() == expected


@pytest.mark.parametrize(
    ("key", "method"), [("objective.redundancy_weight", "barlow_twins"), ("objective.koleo", "dinov2")]
)
def test_objective_setting_that_no_method_reads_is_rejected(key, method):
    check_objective_overrides({key: 5}, ["simclr", method])
    with pytest.raises(RclError, match="has no effect on method simclr"):
        check_objective_overrides({key: 5}, ["simclr"])


@pytest.mark.parametrize("name", ["rcl", "pixels", "My-Method"])
def test_reserved_or_invalid_name_is_rejected(name):
    with pytest.raises(RclError, match=r"MethodSpec\.name"):
        register_method(MethodSpec(name, None))


def test_missing_plugin_is_named(monkeypatch):
    monkeypatch.setattr(registry, "_are_plugins_loaded", False)
    monkeypatch.setenv("RCL_PLUGINS", "absent_plugin.py")
    with pytest.raises(RclError, match=r"absent_plugin\.py"):
        registry.list_method_names()


def test_documented_teacher_method_trains(photos, tmp_path):
    section = (ROOT / "docs/extending.md").read_text().partition("### With an EMA teacher")[2]
    namespace = {}
    exec(section.partition("```python")[2].partition("```")[0], namespace)
    register_method(MethodSpec("dropout_moco", namespace["DropoutMoco"]))
    expected = read_losses(rcl_core.pretrain(photos, tmp_path / "whole", TINY_SETTINGS, method="dropout_moco"))
    chunked = rcl_core.pretrain(photos, tmp_path / "chunked", TINY_SETTINGS, method="dropout_moco", train={"chunk": 5})
    assert read_losses(chunked) == pytest.approx(expected, rel=1e-3)
