"""A study's variants and streams, and its hyperparameter trials."""

import pandas as pd
import pytest
import yaml

from rcl_core import RclError
from rcl_core.schema import flatten_mapping
from rcl_core.study.search import run_trial
from rcl_core.study.spec import StudyConfig
from tests.helpers import ROOT, TINY_SETTINGS, write_photos


def write_params(directory, overrides):
    """Write the repository's params.yaml with `overrides` into `directory`, and return its path."""
    params = flatten_mapping(yaml.safe_load((ROOT / "params.yaml").read_text())) | overrides
    path = directory / "params.yaml"
    path.write_text(yaml.safe_dump(params))
    return path


def write_trial_profile(directory, first_test_index=100):
    """Write a two-class data set and a tiny profile for it, and return the profile's path."""
    for split, first_index, image_count in (("train", 0, 12), ("val", 50, 4), ("test", first_test_index, 2)):
        write_photos(directory / "photos" / split, {"ant": image_count, "bee": image_count}, first_index)
    data_settings = {"data.kind": "own", "data.path": "photos", "data.shift": [], "data.ood": []}
    return str(write_params(directory, TINY_SETTINGS | data_settings))


@pytest.fixture
def study(tmp_path):
    overrides = {
        "methods": ["rcl", "rcl+replay+thin"],
        "streams": ["gradual"],
        "stream_methods": ["simclr+replay"],
        "variants": {"replay": {"memory.replay": 0.5}, "thin": {"model": {"depth": 1}}},
    }
    return StudyConfig.load(write_params(tmp_path, overrides))


def test_stream_job_is_named_by_its_variant_and_stream(study):
    (job,) = study.group_stream_jobs()["gradual"]
    assert job.name == "simclr+replay-gradual-vit_micro-0"


def test_stream_job_trains_on_the_balanced_set(study):
    (job,) = study.group_stream_jobs()["gradual"]
    assert job.get_dataset_name({"balanced"}) == "balanced"


def test_variant_overrides_the_settings_of_its_job(study):
    (job,) = study.group_stream_jobs()["gradual"]
    settings = study.resolve_settings(job)
    assert settings.method == "simclr"
    assert settings.memory.replay == 0.5


def test_finetuning_inherits_only_the_model_settings_of_a_variant(study):
    settings = study.resolve_settings(study.create_job("rcl+replay+thin", recipe="finetune"))
    assert settings.memory.replay == 0
    assert settings.model.depth == 1


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"methods": ["rcl", "simclr+replay"]}, r"variants\.replay"),
        ({"methods": ["rcl", "simcl"]}, "Did you mean 'simclr'"),
        ({"variants.a/b.train.lr": 1}, "letters, digits"),
        ({"variants.other.seed": 1}, r"\bseed\b"),
        ({"variants.wide.train.windw": 1}, "Did you mean 'train.window'"),
        ({"streams": ["sudden"]}, "stream_methods"),
    ],
)
def test_invalid_study_is_rejected_on_load(tmp_path, overrides, message_pattern):
    with pytest.raises(RclError, match=message_pattern):
        StudyConfig.load(write_params(tmp_path, overrides))


@pytest.fixture(scope="module")
def repeated_trial(tmp_path_factory):
    """Run one trial with two different test sets. Return the first returned row and the table of search.csv."""
    directory = tmp_path_factory.mktemp("trials")
    settings = {"method": "simclr", "train.lr": "0.01"}
    first_row = run_trial(write_trial_profile(directory, first_test_index=100), settings)
    run_trial(write_trial_profile(directory, first_test_index=200), settings)
    return first_row, pd.read_csv(directory / "reports/quick/results/search.csv")


def test_trial_accuracy_is_independent_of_the_test_set(repeated_trial):
    first_row, recorded_trials = repeated_trial
    assert recorded_trials["all"].tolist() == [first_row["all"]] * 2


def test_trial_records_its_settings(repeated_trial):
    _, recorded_trials = repeated_trial
    assert "train.lr=0.01" in recorded_trials["settings"][1]


@pytest.fixture(scope="module")
def finetuning_trials(tmp_path_factory):
    """Run a fine-tuning trial at two learning rates. Return their directory and the accuracy by learning rate."""
    directory = tmp_path_factory.mktemp("finetuning_trials")
    profile = write_trial_profile(directory)
    settings = {"recipe": "finetune", "train": {"window": 8, "steps": 40}}
    accuracies = {lr: run_trial(profile, settings | {"train.lr": lr})["all"] for lr in (0.3, 0)}
    return directory, accuracies


def test_finetuning_trial_evaluates_the_trained_classifier(finetuning_trials):
    _, accuracies = finetuning_trials
    assert accuracies[0.3] == 100
    assert accuracies[0] < 100


def test_finetuning_trial_publishes_no_model(finetuning_trials):
    directory, _ = finetuning_trials
    assert not (directory / "runs/quick/models").exists()
