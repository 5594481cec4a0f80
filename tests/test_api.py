"""`embed`, `evaluate` and `predict`, from Python and from the command line."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import rcl_core
from rcl_core import RclError
from rcl_core.models.weights import export_timm_model
from rcl_core.results import read_results
from tests.evaluation_helpers import SPECIAL_CLASS_COUNTS, get_directory_labels, get_overall_accuracy
from tests.helpers import invoke_cli, save_image, write_photos


def compute_timm_features(model_directory, paths):
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    with torch.no_grad():
        return model(batch).numpy()


@pytest.fixture
def resnet_directory(tmp_path):
    resnet = timm.create_model("test_resnet")
    resnet.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.9, "interpolation": "bicubic"}
    export_timm_model(resnet, tmp_path / "resnet")
    return tmp_path / "resnet"


@pytest.mark.parametrize("model_fixture", ["finished_run", "resnet_directory"])
def test_embed_matches_timm(request, model_fixture, photos, tmp_path):
    model_directory = request.getfixturevalue(model_fixture)
    assert invoke_cli("embed", model_directory, photos, "--out", tmp_path / "features.npz").exit_code == 0
    with np.load(tmp_path / "features.npz") as arrays:
        assert len(arrays["paths"]) == 48
        expected = compute_timm_features(model_directory, arrays["paths"])
        np.testing.assert_allclose(arrays["features"], expected, atol=1e-4)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("crop_pct", "interpolation"), [(1.15, "bicubic"), (1.0, "bilinear")])
def test_embed_follows_timms_padding_and_interpolation(photos, tmp_path, crop_mode, crop_pct, interpolation):
    model = timm.create_model("test_resnet")
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "test_input_size": None, "test_crop_pct": None}
    model.pretrained_cfg |= {"crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": interpolation}
    export_timm_model(model, tmp_path)
    arrays = rcl_core.embed(tmp_path, photos / "cat")
    np.testing.assert_allclose(arrays["features"], compute_timm_features(tmp_path, arrays["paths"]), atol=1e-5)


def test_format_1_classifier_backbone_stays_bicubic(resnet_directory, photos):
    (resnet_directory.parent / "classifier.safetensors").touch()
    expected = rcl_core.embed(resnet_directory, photos / "cat")["features"]
    config_file = resnet_directory / "config.json"
    config_file.write_text(config_file.read_text().replace("bicubic", "bilinear"))
    np.testing.assert_array_equal(rcl_core.embed(resnet_directory, photos / "cat")["features"], expected)


def test_embed_replaces_an_earlier_feature_file(finished_run, photos, tmp_path):
    np.savez(tmp_path / "features.npz", paths=["earlier.png"], features=np.zeros((1, 4)))
    rcl_core.embed(finished_run, photos / "cat", tmp_path / "features.npz")
    with np.load(tmp_path / "features.npz") as arrays:
        assert len(arrays["paths"]) == 8


def test_embed_does_not_overwrite_other_data(finished_run, tmp_path):
    np.savez(tmp_path / "images.npz", images=np.zeros((2, 16, 16), np.uint8))
    with pytest.raises(RclError, match="was not written by `rcl embed`"):
        rcl_core.embed(finished_run, tmp_path / "images.npz", tmp_path / "images.npz")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `train`, `test` and `new` images. The last include an OOD image and an unreadable file."""
    directory = tmp_path_factory.mktemp("evaluation")
    write_photos(directory / "train", SPECIAL_CLASS_COUNTS)
    write_photos(directory / "test", {"<b>": 4, "NA": 3}, first=900)
    write_photos(directory / "new", dict.fromkeys(SPECIAL_CLASS_COUNTS, 30), first=500)
    is_white = np.indices((16, 16)).sum(axis=0) // 4 % 2
    save_image(Image.fromarray((255 * is_white).astype(np.uint8)), directory / "new/stripes.png")
    (directory / "new/broken.jpg").touch()
    return directory


@pytest.fixture(scope="module")
def evaluate_output(finished_run, directory):
    """Run `rcl evaluate` into `directory/out`, and then delete the run, which `predict` must not need."""
    run_directory = shutil.copytree(finished_run, directory / "run")
    options = ["--train", directory / "train", "--test", directory / "test", "--out", directory / "out"]
    output = invoke_cli("evaluate", run_directory, *options).output
    shutil.rmtree(run_directory)
    return output


@pytest.fixture(scope="module")
def output_directory(directory, evaluate_output):
    return directory / "out"


@pytest.fixture(scope="module")
def predict_result(directory, output_directory):
    return invoke_cli("predict", output_directory, directory / "new")


@pytest.fixture(scope="module")
def printed_predictions(predict_result):
    return pd.read_csv(io.StringIO(predict_result.stdout), keep_default_na=False).set_index("path")


@pytest.fixture(scope="module")
def in_distribution_predictions(directory, output_directory):
    predictions = rcl_core.predict(output_directory, directory / "new").iloc[:90]
    return predictions.assign(is_correct=predictions["class"] == get_directory_labels(predictions))


def test_evaluate_prints_the_probe_accuracy(evaluate_output):
    assert "probe_top1" in evaluate_output


def test_evaluate_writes_the_probe_accuracy(output_directory):
    assert get_overall_accuracy(read_results(output_directory / "results.csv")) > 80


def test_evaluate_rejects_the_output_directory_of_another_model(finished_run, directory, output_directory):
    with pytest.raises(RclError, match="holds another evaluation"):
        rcl_core.evaluate(finished_run, directory / "train", directory / "test", output_directory)


def test_predict_reports_an_unreadable_image(directory, predict_result, printed_predictions):
    assert "broken.jpg" in predict_result.stderr
    assert set(printed_predictions.loc[str(directory / "new/broken.jpg")]) == {""}


def test_predict_flags_an_ood_image(directory, printed_predictions):
    assert printed_predictions.loc[str(directory / "new/stripes.png"), "ood"] == "True"


def test_predict_escapes_a_class_name_that_is_a_formula(printed_predictions):
    assert "'=1+1" in set(printed_predictions["class"])


def test_predict_classifies_new_images(in_distribution_predictions):
    assert in_distribution_predictions["is_correct"].mean() > 0.9


def test_predict_flags_few_in_distribution_images(in_distribution_predictions):
    assert in_distribution_predictions["ood"].mean() < 0.2


def test_predict_confidence_matches_accuracy(in_distribution_predictions):
    accuracy = in_distribution_predictions["is_correct"].mean()
    assert in_distribution_predictions["confidence"].mean() == pytest.approx(accuracy, abs=0.1)
