"""A callback that detects collapsed or constant features. The loss alone does not show either."""

from typing import Any

import numpy as np
from torch import Tensor

from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.samplers import sample_shuffled_indices
from rcl_core.metrics.features import compute_effective_rank, compute_feature_spread
from rcl_core.metrics.knn import compute_leave_one_out_accuracy
from rcl_core.training.callbacks import Callback
from rcl_core.training.inference import extract_features
from rcl_core.training.trainer import StepOutput, Trainer, create_divergence_error

_MIN_MONITORED_IMAGES = 256
_MAX_MONITORED_IMAGES = 1024
_MIN_FEATURE_SPREAD = 0.01
_MIN_FEATURE_CHANGE = 1e-6


class CollapseMonitor(Callback):
    """Logs "feature_spread", "effective_rank" and "knn_top1" on a fixed sample of the training `images`.

    It runs at the first step, the last step and every `train.check_steps`, unless the backbone is frozen.
    """

    runs_on_all_processes = True  # feature extraction is distributed

    def __init__(self, images: ImageDataset) -> None:
        self.training_images = images
        self.previous_features: Tensor | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        train = trainer.settings.train
        self.trainer = trainer
        self.is_enabled = trainer.method.backbone.is_trainable
        self.step_interval = train.check_steps or min(200, max(20, trainer.total_steps // 20))
        image_count = len(self.training_images)
        sample_size = min(max(_MIN_MONITORED_IMAGES, 4 * train.window), _MAX_MONITORED_IMAGES, image_count)
        indices = sample_shuffled_indices(0, 0, sample_size, image_count)
        self.images = self.training_images.select_subset(np.sort(indices))

    def on_step_end(self, output: StepOutput) -> dict[str, Any]:
        is_check_due = output.step % self.step_interval == 0 or output.step in (1, self.trainer.total_steps)
        if not (self.is_enabled and is_check_due):
            return {}
        features = self._extract_features()  # (sample_size, feature_dim)
        if not features.isfinite().all():
            raise create_divergence_error(output.step, "the features are not finite")

        spread = compute_feature_spread(features)
        effective_rank = compute_effective_rank(features)
        metrics: dict[str, Any] = {"feature_spread": spread, "effective_rank": effective_rank}
        is_labelled = self.images.labels != ""
        labels = self.images.labels[is_labelled]
        if len(set(labels)) > 1:
            metrics["knn_top1"] = compute_leave_one_out_accuracy(features[is_labelled], labels)

        if spread < _MIN_FEATURE_SPREAD or effective_rank < min(2, len(features) / 4):
            metrics["warning"] = (
                f"the features have collapsed (spread {spread:.3f}, effective rank {effective_rank:.1f}). "
                "Try a lower train.lr."
            )
        elif self._is_stalled(features, output.step):
            metrics["warning"] = "the features have not changed since the last check. Is train.lr 0?"
        self.previous_features = features
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"previous_features": self.previous_features}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.previous_features = state["previous_features"]

    def _extract_features(self) -> Tensor:
        trainer = self.trainer
        image_size = trainer.settings.model.image_size
        with trainer.gradient.autocast():
            return extract_features(trainer.method.backbone, self.images, image_size, trainer.context)

    def _is_stalled(self, features: Tensor, step: int) -> bool:
        """Return whether `features` equal the previous check's. Late in a run, the small learning rate explains it."""
        if self.previous_features is None or step > max(self.step_interval, self.trainer.total_steps / 2):
            return False
        return bool((features - self.previous_features).abs().max() < _MIN_FEATURE_CHANGE)
