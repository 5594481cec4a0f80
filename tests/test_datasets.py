"""The paper's data sets and profiles, on miniature copies in the real directory layouts."""

import hashlib
import io
import os
import pickle
import tarfile

import numpy as np
import pytest
import yaml
from PIL import Image
from torchvision.datasets import CIFAR100

from rcl_core import RclError
from rcl_core.data.datasets.loading import load_datasets
from rcl_core.data.long_tail import compute_long_tail_counts, get_shot_group
from rcl_core.data_config import DatasetConfig
from rcl_core.preprocessing import Preprocessing
from rcl_core.schema import flatten_mapping
from rcl_core.study.runner import StudyRunner
from rcl_core.study.spec import StudyConfig
from tests.helpers import ROOT, TINY_SETTINGS, get_tiny_supervised_params
from tests.miniatures import WORDNET_IDS, write_cifar, write_imagenet, write_inaturalist

CIFAR_CONFIG = DatasetConfig(kind="cifar100", name="c", path=".", head=20, ratio=10)


def load_profile(name):
    return StudyConfig.load(ROOT / f"profiles/{name}/params.yaml")


def load_profile_datasets(name, root):
    return load_datasets(load_profile(name).params.data, root, Preprocessing(16))


@pytest.fixture(scope="module", params=["has_flat_val_directory", "has_flat_test_list"])
def imagenet_datasets(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    write_imagenet(root / "datasets", **{request.param: True})
    return load_profile_datasets("imagenet-lt", root)


def test_imagenet_lt_sets_have_expected_sizes(imagenet_datasets):
    assert {name: len(images) for name, images in imagenet_datasets.items()} == {
        "long_tailed": 44,
        "validation": 11,
        "test": 11,
        "shift/imagenet-v2": 11,
        "shift/imagenet-sketch": 11,
        "shift/imagenet-r": 2,
        "ood/texture": 3,
        "ood/inat-ood": 3,
        "ood/imagenet-o": 2,
        "ood/openimage-o": 2,
    }


def test_imagenet_lt_labels_are_wordnet_ids(imagenet_datasets):
    assert imagenet_datasets.test.labels.tolist() == WORDNET_IDS
    assert imagenet_datasets.shifted["imagenet-r"].labels.tolist() == WORDNET_IDS[3:5]
    rows = imagenet_datasets.shifted["imagenet-v2"].rows
    class_indices = [int(path.partition("/")[0]) for path in rows["path"]]
    assert rows["label"].tolist() == [WORDNET_IDS[class_index] for class_index in class_indices]


def test_list_with_another_class_order_is_rejected(tmp_path):
    directory = write_imagenet(tmp_path / "datasets")
    (directory / "ImageNet_LT_test.txt").write_text(f"val/{WORDNET_IDS[0]}/ILSVRC2012_val_00000099.JPEG 4\n")
    with pytest.raises(RclError, match=f"line 1: class 4 is {WORDNET_IDS[4]}"):
        load_profile_datasets("imagenet-lt", tmp_path)


def test_error_lists_every_missing_path_with_its_origin(tmp_path):
    with pytest.raises(RclError, match=r"(?s)image-net\.org.*ImageNet_LT_train\.txt.*imagenet-r\.tar.*openimage_o"):
        load_profile_datasets("imagenet-lt", tmp_path)


@pytest.fixture(scope="module")
def inaturalist_datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("inaturalist")
    write_inaturalist(root / "datasets")
    return load_profile_datasets("inat2018", root)


def test_inaturalist_validation_set_preserves_shot_groups(inaturalist_datasets):
    assert inaturalist_datasets.long_tailed.rows["label"].value_counts().to_dict() == {"0": 21, "10": 20, "2": 3}


def test_inaturalist_splits_partition_the_images(inaturalist_datasets):
    paths = [path for name in ("long_tailed", "validation", "test") for path in inaturalist_datasets[name].rows["path"]]
    assert len(set(paths)) == len(paths) == 55


def test_inaturalist_labels_are_matched_by_image_id(inaturalist_datasets):
    for path, label in inaturalist_datasets.test.rows[["path", "label"]].to_numpy():
        assert f"/{label}/" in path


@pytest.mark.parametrize(
    ("class_count", "max_count", "min_count", "expected"),
    [(100, 500, 5, 10_847), (10, 5000, 50, 12_406), (100, 500, 10, 12_608)],
)
def test_cifar_lt_has_the_published_image_count(class_count, max_count, min_count, expected):
    assert sum(compute_long_tail_counts(class_count, max_count, min_count)) == expected


def test_cifar100_lt_has_the_published_shot_groups():
    shot_groups = [get_shot_group(count) for count in compute_long_tail_counts(100, 500, 5)]
    assert [shot_groups.count(group) for group in ("many", "medium", "few")] == [35, 35, 30]


@pytest.fixture(scope="module")
def cifar_png_root(tmp_path_factory):
    return write_cifar(tmp_path_factory.mktemp("cifar"))


def write_cifar_archive(directory, png_root, metadata=None):
    """Write the PNG copy in the official format, in another order. Return each member's MD5 digest."""
    class_names = ["apple", "bear", "cloud"]
    contents = {"meta": metadata or {"fine_label_names": class_names}}
    for split in ("train", "test"):
        files = sorted(png_root.glob(f"cifar100/{split}/*/*"), key=lambda file: file.name, reverse=True)
        pixels = np.array([np.asarray(Image.open(file)).transpose(2, 0, 1).ravel() for file in files])  # (n, 3072)
        labels = [class_names.index(file.parent.name) for file in files]
        contents[split] = {"data": pixels, "fine_labels": labels, "coarse_labels": [0] * len(files)}
    checksums = {}
    with tarfile.open(directory / "cifar-100-python.tar.gz", "w:gz") as archive:
        for name, content in contents.items():
            data = pickle.dumps(content, protocol=4)
            checksums[name] = hashlib.md5(data).hexdigest()
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return checksums


def patch_cifar_checksums(monkeypatch, checksums):
    monkeypatch.setattr(CIFAR100, "train_list", [["train", checksums["train"]]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", checksums["test"]]])
    monkeypatch.setitem(CIFAR100.meta, "md5", checksums["meta"])


def load_cifar(root):
    return load_datasets(CIFAR_CONFIG, root, Preprocessing(32))


def test_cifar_lt_class_sizes_follow_head_and_ratio(cifar_png_root):
    assert load_cifar(cifar_png_root).long_tailed.rows["label"].value_counts().tolist() == [20, 6, 2]


def test_cifar_lt_validation_set_is_disjoint_from_both_training_sets(cifar_png_root):
    datasets = load_cifar(cifar_png_root)
    assert set(datasets.validation.digests).isdisjoint(datasets.long_tailed.digests + datasets.balanced.digests)


def test_cifar_archive_matches_png_copy(tmp_path, cifar_png_root, monkeypatch):
    patch_cifar_checksums(monkeypatch, write_cifar_archive(tmp_path, cifar_png_root))
    archive_datasets = load_cifar(tmp_path)
    png_datasets = load_cifar(cifar_png_root)
    for name in ("long_tailed", "balanced", "validation"):
        expected = png_datasets[name].compute_content_hash(with_labels=True)
        assert archive_datasets[name].compute_content_hash(with_labels=True) == expected


def test_cifar_archive_with_wrong_checksum_is_rejected(tmp_path, cifar_png_root):
    write_cifar_archive(tmp_path, cifar_png_root)
    with pytest.raises(RclError, match="fail their MD5 check"):
        load_cifar(tmp_path)


def test_cifar_archive_with_pickled_function_is_rejected(tmp_path, cifar_png_root, monkeypatch):
    patch_cifar_checksums(monkeypatch, write_cifar_archive(tmp_path, cifar_png_root, metadata=os.getcwd))
    with pytest.raises(RclError, match="getcwd, but only NumPy arrays are allowed"):
        load_cifar(tmp_path)


@pytest.mark.parametrize("profile", ["imagenet-lt", "inat2018"])
def test_profile_hyperparameters_match_tables_7_and_8(profile):
    # By recipe, for ViT-S, B and L: window, epochs, warmup epochs, learning rate and weight decay.
    expected_by_recipe = {
        "": [(window, 800, 40, 1.5e-4, 0.05) for window in (32_000, 9_600, 2_400)],
        "finetune": [(1024, 100, 5, 5e-4, 0.05)] * 2 + [(1024, 50, 5, 1e-3, 0.05)],
        "linear": [(8192, 90, 10, 0.1, 0)] * 2 + [(1024, 50, 10, 0.1, 0)],
    }
    study = load_profile(profile)
    for recipe, expected_rows in expected_by_recipe.items():
        for preset, expected in zip(("vit_s", "vit_b", "vit_l"), expected_rows, strict=True):
            train = study.resolve_settings(study.create_job("rcl", preset=preset, recipe=recipe)).train
            warmup_epochs = round(train.warmup * train.epochs)
            assert (train.window, train.epochs, warmup_epochs, train.lr, train.weight_decay) == expected


@pytest.mark.parametrize(
    ("profile", "write_datasets"),
    [
        ("imagenet-lt", write_imagenet),
        ("inat2018", write_inaturalist),
        ("cifar100-lt", write_cifar),
        ("cifar100-lt-gpu", write_cifar),
    ],
)
def test_profile_produces_every_metric_from_its_files(tmp_path, profile, write_datasets):
    write_datasets(tmp_path / "datasets")
    params = flatten_mapping(yaml.safe_load((ROOT / f"profiles/{profile}/params.yaml").read_text()))
    overrides = TINY_SETTINGS | get_tiny_supervised_params() | {"root": ".", "data.head": 20, "data.ratio": 10}
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(params | overrides))
    study = StudyConfig.load(tmp_path / "params.yaml")
    datasets = load_datasets(study.params.data, study.root, Preprocessing(16))

    runner = StudyRunner(study, datasets=datasets)
    finetuning_job = study.create_job("rcl", recipe="finetune")
    runner.train_missing_jobs([finetuning_job])

    frozen_results = runner.evaluate_job(study.create_job("rcl"))
    assert {"probe_top1", "separability_deg", "ood_separability_deg"} <= set(frozen_results["metric"])

    finetuned_results = runner.evaluate_job(finetuning_job)
    assert set(finetuned_results.query("metric == 'shift_top1'")["dataset"]) == set(study.params.data.shift)
    assert set(finetuned_results.query("metric == 'ood_auroc'")["dataset"]) == set(study.params.data.ood)
    assert set(finetuned_results["variant"]) == {"", "crt", "lws"}
    assert finetuned_results["value"].between(0, 100).all()
