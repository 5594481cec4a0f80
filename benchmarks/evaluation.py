"""The time of indexing, embedding and evaluation, against the libraries that a user would otherwise call.

Each `prepare_*` function takes a temporary directory and a problem size, creates the inputs, and returns the two
functions to time.
"""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.features import create_features
from benchmarks.harness import Metrics, Row, measure_in_subprocess, measure_seconds, record_table
from benchmarks.images import CIFAR_PNG, IMAGENET_JPEG, ImageFormat, write_images
from rcl_core.api import embed
from rcl_core.config import resolve_settings
from rcl_core.data.readers.source import index, read_source
from rcl_core.evaluation.linear_probe import MAX_ITERATIONS, PENALTIES, fit_probe_grid
from rcl_core.evaluation.projection import project_features
from rcl_core.metrics.features import compute_class_angles
from rcl_core.metrics.knn import find_nearest_neighbors, predict_knn_labels
from rcl_core.metrics.ood import fit_ood_scores
from rcl_core.models.weights import create_timm_model, export_timm_model

QUERY_COUNT = 5000
NEIGHBOR_COUNT = 20


class Implementations(NamedTuple):
    baseline: Callable[[], Any]
    ours: Callable[[], Any]


class Case(NamedTuple):
    baseline_library: str
    prepare: Callable[..., Implementations]
    arguments: tuple[Any, ...]  # of `prepare`, after the directory


def prepare_file_listing(directory: Path, image_count: int) -> Implementations:
    write_images(directory, image_count, CIFAR_PNG)
    return Implementations(lambda: ImageFolder(directory), lambda: read_source(directory))


def prepare_exif_reading(directory: Path, image_count: int) -> Implementations:
    write_images(directory, image_count, ImageFormat(128, 96, "jpg"))

    def run_baseline() -> None:
        for path, _ in ImageFolder(directory).samples:
            with Image.open(path) as image:
                image.getexif()

    return Implementations(run_baseline, lambda: index(directory))


def prepare_embedding(directory: Path, preset: str, image_count: int, image_format: ImageFormat) -> Implementations:
    image_directory = write_images(directory / "images", image_count, image_format)
    model_directory = directory / "run"
    export_timm_model(create_timm_model(resolve_settings({"preset": preset}).model), model_directory)

    @torch.inference_mode()
    def run_baseline() -> None:
        model = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        loader = DataLoader(ImageFolder(image_directory, transform), batch_size=64)
        torch.cat([model(images) for images, _ in loader])

    return Implementations(run_baseline, lambda: embed(model_directory, image_directory))


def prepare_linear_probe(_directory: Path, image_count: int, feature_dim: int, class_count: int) -> Implementations:
    features, labels = create_features(image_count, feature_dim, class_count)

    def run_baseline() -> None:
        centered = (features - features.mean(dim=0)).numpy()
        for inputs in (centered / centered.std(axis=0), centered / centered.std()):
            model = LogisticRegression(max_iter=MAX_ITERATIONS, warm_start=True)
            for penalty in PENALTIES:
                model.set_params(alpha=penalty * len(inputs))
                model.fit(inputs, labels.numpy())

    return Implementations(run_baseline, lambda: list(fit_probe_grid(features, labels)))


def classify_with_knn(queries: Tensor, train_features: Tensor, train_labels: Tensor) -> None:
    similarities, neighbor_indices = find_nearest_neighbors(queries, train_features, NEIGHBOR_COUNT)
    predict_knn_labels(similarities, train_labels[neighbor_indices])


def prepare_knn(_directory: Path, image_count: int, feature_dim: int, class_count: int) -> Implementations:
    features, labels = create_features(image_count, feature_dim, class_count)
    queries, _ = create_features(QUERY_COUNT, feature_dim, class_count, seed=1)
    # With unit vectors, scikit-learn's fast Euclidean kernel finds the same neighbors as the cosine distance.
    normalized_features = F.normalize(features).numpy()
    normalized_queries = F.normalize(queries).numpy()

    def run_baseline() -> None:
        model = KNeighborsClassifier(NEIGHBOR_COUNT, algorithm="brute")
        model.fit(normalized_features, labels.numpy())
        model.predict(normalized_queries)

    return Implementations(run_baseline, lambda: classify_with_knn(queries, features, labels))


def prepare_ood_scores(_directory: Path, image_count: int, feature_dim: int, class_count: int) -> Implementations:
    from pytorch_ood import detector  # a development dependency that only this case needs

    features, labels = create_features(image_count, feature_dim, class_count)
    queries, _ = create_features(QUERY_COUNT, feature_dim, class_count, seed=1)
    head = next(fit_probe_grid(features, labels))

    def run_baseline() -> None:
        logits = head.compute_logits(queries)
        for detector_class in (detector.MaxSoftmax, detector.MaxLogit, detector.EnergyBased):
            detector_class.score(logits)
        clipped_queries = queries.clip(max=np.quantile(features, 0.99))  # ReAct
        detector.EnergyBased.score(head.compute_logits(clipped_queries))
        vim = detector.ViM(None, feature_dim // 2, head.weight, head.bias)
        vim.fit_features(features, labels).predict_features(queries)
        detector.Mahalanobis(None).fit_features(features, labels).predict_features(queries)
        detector.KLMatching(None).fit_logits(head.compute_logits(features), labels).predict_logits(logits)

    def run_ours() -> None:
        for compute_score in fit_ood_scores(features, labels, head).values():
            compute_score(queries)

    return Implementations(run_baseline, run_ours)


def prepare_class_angles(_directory: Path, image_count: int, feature_dim: int, class_count: int) -> Implementations:
    features, labels = create_features(image_count, feature_dim, class_count, seed=1)
    ood_features, _ = create_features(image_count, feature_dim, class_count, seed=2)

    def run_baseline() -> None:
        normalized_features = F.normalize(features).numpy()
        label_array = labels.numpy()
        class_features = [normalized_features[label_array == label] for label in np.unique(label_array)]
        centers = np.stack([members.mean(axis=0) for members in class_features])
        intra_class_pairs = zip(centers[:, None], class_features, strict=True)
        for pair in (*intra_class_pairs, (centers, centers), (centers, ood_features.numpy())):
            cosines = cosine_similarity(*pair).clip(-1, 1)
            np.degrees(np.arccos(cosines)).mean(axis=1)

    return Implementations(run_baseline, lambda: compute_class_angles(features, labels, [ood_features]))


def prepare_umap(_directory: Path, image_count: int, feature_dim: int, class_count: int) -> Implementations:
    features = create_features(image_count, feature_dim, class_count)[0].numpy()

    def run_baseline() -> None:
        import umap  # timed, because project_features also imports it when called

        umap.UMAP(15, metric="cosine", random_state=0).fit_transform(features)

    return Implementations(run_baseline, lambda: project_features(features))


CASES = {
    "List 10,000 files": Case("torchvision", prepare_file_listing, (10_000,)),
    "List 10,000 JPEGs with their EXIF times": Case("Pillow", prepare_exif_reading, (10_000,)),
    "Embed 8,000 PNGs, `vit_mini`": Case("timm", prepare_embedding, ("vit_mini", 8000, CIFAR_PNG)),
    "Embed 128 JPEGs, `vit_s`": Case("timm", prepare_embedding, ("vit_s", 128, IMAGENET_JPEG)),
    "Probe, 3,000 x 192, 10 classes": Case("scikit-learn", prepare_linear_probe, (3000, 192, 10)),
    "Probe, 10,000 x 384, 100 classes": Case("scikit-learn", prepare_linear_probe, (10_000, 384, 100)),
    "k-NN, 3,000 x 192": Case("scikit-learn", prepare_knn, (3000, 192, 10)),
    "k-NN, 100,000 x 384": Case("scikit-learn", prepare_knn, (100_000, 384, 1000)),
    "OOD scores, 3,000 x 192, 10 classes": Case("pytorch-ood", prepare_ood_scores, (3000, 192, 10)),
    "OOD scores, 20,000 x 384, 200 classes": Case("pytorch-ood", prepare_ood_scores, (20_000, 384, 200)),
    "Angles, 50,000 x 768, 1,000 classes": Case("scikit-learn", prepare_class_angles, (50_000, 768, 1000)),
    "UMAP, 3,000 x 192, with its import": Case("umap-learn", prepare_umap, (3000, 192, 10)),
}


def _measure_implementation(case: Case, implementation_name: str) -> Metrics:
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        implementations = case.prepare(Path(directory), *case.arguments)
        return {"seconds": measure_seconds(getattr(implementations, implementation_name))}


def measure_rows(cases: dict[str, Case]) -> list[Row]:
    rows = []
    for title, case in cases.items():
        # Separate processes, so that neither implementation warms a cache for the other.
        baseline_seconds = measure_in_subprocess(_measure_implementation, case, "baseline")["seconds"]
        our_seconds = measure_in_subprocess(_measure_implementation, case, "ours")["seconds"]
        rows.append(
            {
                "task": title,
                "baseline": case.baseline_library,
                "baseline seconds": f"{baseline_seconds:.2f}",
                "our seconds": f"{our_seconds:.2f}",
                "speedup": f"{baseline_seconds / our_seconds:.1f}",
            }
        )
    return rows


def main() -> None:
    record_table("evaluation", measure_rows(CASES))
