"""BYOL: each view's prediction regresses the teacher's projection of the other view, without negatives."""

from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
from torch import Tensor, nn

from rcl_core.methods.base import Features, PredictorMethod


class Byol(PredictorMethod):
    def build_projector(self) -> nn.Module:
        config = self.settings.model
        return BYOLProjectionHead(self.backbone.feature_dim, config.head_hidden, config.head_out)

    def build_predictor(self) -> nn.Module:
        config = self.settings.model
        return BYOLPredictionHead(config.head_out, config.head_hidden, config.head_out)

    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        _, _, q1, q2, k1, k2 = self.apply_heads(features)
        criterion = NegativeCosineSimilarity()
        negative_cosine_sum = criterion(q1, k2) + criterion(q2, k1)
        # The sum of two squared distances between unit vectors, each 2 - 2 cos.
        return 4 + 2 * negative_cosine_sum, {}
