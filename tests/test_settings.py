"""The validation of settings at each entry point, the presets and the profiles."""

import subprocess
import sys

import pytest

from rcl_core import RclError, compare, pretrain
from rcl_core.config import resolve_settings
from rcl_core.study.spec import StudyConfig, list_profiles
from rcl_core.training.schedules import get_learning_rate, get_teacher_momentum
from tests.helpers import ROOT, invoke_cli

PROFILES = list_profiles(ROOT)
for_each_invalid_setting = pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("train.windw", 8, "Did you mean 'train.window'"),
        ("epochs", 8, "Did you mean 'train.epochs'"),
        ("trian.lr", 8, "Did you mean 'train.lr'"),
        ("preset", "vit_mni", "Did you mean 'vit_mini'"),
        ("train.precision", "bf61", "Did you mean 'bf16'"),
        ("train.window", "many", "train.window='many'.*integer"),
        ("train.epochs", True, "train.epochs"),
        ("train.lr", "nan", "train.lr.*finite"),
        ("train.chunk", 0, "train.chunk.*greater than or equal to 1"),
        ("model.patch", 5, "not a multiple of patch 5"),
    ],
)


@for_each_invalid_setting
@pytest.mark.parametrize("command", [pretrain, compare])
def test_api_rejects_invalid_setting_before_writing(command, key, value, expected_message, photos, tmp_path):
    with pytest.raises(RclError, match=expected_message) as error:
        command(photos, tmp_path / "run", {key: value})
    assert "Traceback" not in str(error.value)
    assert not (tmp_path / "run").exists()


@for_each_invalid_setting
def test_cli_rejects_invalid_setting_before_writing(key, value, expected_message, photos, tmp_path):
    result = invoke_cli("pretrain", photos, "--out", tmp_path / "run", f"{key}={value}")
    assert result.exit_code == 1
    assert key.partition(".")[0] in result.output
    assert not (tmp_path / "run").exists()


@for_each_invalid_setting
def test_study_rejects_invalid_override(key, value, expected_message):
    with pytest.raises(RclError, match=expected_message):
        StudyConfig.load(ROOT / "params.yaml", **{key: value})


@for_each_invalid_setting
def test_study_rejects_invalid_params_file(key, value, expected_message, tmp_path):
    (tmp_path / "params.yaml").write_text(f"{(ROOT / 'params.yaml').read_text()}\n{key}: {value}\n")
    with pytest.raises(RclError, match=expected_message):
        StudyConfig.load(tmp_path / "params.yaml")


def test_cli_errors_do_not_import_torch(photos, tmp_path):
    paths = [str(photos), "--out", str(tmp_path)]
    commands = [
        ["--help"],
        ["pretrain", *paths, "train.window=256"],
        ["compare", *paths, "train.windw=8"],
        ["compare", *paths, "objective.koleo=5"],
    ]
    script = f"""
import sys
from rcl_core.cli import main
for arguments in {commands!r}:
    try:
        main(arguments)
    except SystemExit:
        print("torch" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.split()[-len(commands) :] == ["False"] * len(commands)
    assert "train.window is 256, but there are only 48 images" in process.stderr
    assert "Did you mean 'train.window'" in process.stderr
    assert "objective.koleo=5 has no effect on method rcl, mocov3, simclr" in process.stderr


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(RclError, match="Found 0 images"):
        pretrain(tmp_path, tmp_path / "run")


def test_strings_are_converted_to_numbers():
    assert resolve_settings({"train": {"lr": "1e-4"}}).train.lr == 1e-4


def test_later_epochs_replace_earlier_steps():
    settings = resolve_settings({"train": {"steps": 5}}, {"train.epochs": "2"})
    assert settings.get_step_count(1280) == 10


@pytest.mark.parametrize(
    ("preset", "window", "head_count", "peak_learning_rate"),
    [("vit_s", 32_000, 6, 2.4e-3), ("vit_b", 9_600, 12, 2.4e-3), ("vit_l", 2_400, 16, 1.5e-4 * 2400 / 256)],
)
def test_preset_matches_paper(preset, window, head_count, peak_learning_rate):
    settings = resolve_settings({"preset": preset})
    assert settings.train.window == window
    assert settings.model.heads == head_count
    assert settings.train.peak_learning_rate == pytest.approx(peak_learning_rate)


@pytest.mark.parametrize("file", PROFILES.values(), ids=PROFILES)
def test_profile_paths_are_consistent(file):
    study = StudyConfig.load(file)
    assert study.root == ROOT.resolve()
    assert ROOT / study.params.params_file == file
    assert (file.parent / "dvc.yaml").is_file()
    for auxiliary_study in study.load_auxiliary_studies():
        assert auxiliary_study.report_directory.is_relative_to(study.get_result_path())


def test_learning_rate_schedule_matches_paper():
    train_config = resolve_settings({"preset": "vit_b"}).train
    learning_rates = [get_learning_rate(train_config, step, 800) for step in (0, 40, 420, 800)]
    assert learning_rates == pytest.approx([2e-5, 2.4e-3, (2.4e-3 + 1e-7) / 2, 1e-7])


def test_teacher_momentum_increases_to_one():
    assert [get_teacher_momentum(0.99, step, 800) for step in (0, 400, 800)] == pytest.approx([0.99, 0.995, 1])
