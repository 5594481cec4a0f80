"""`Method`, the interface between a training objective and the training step, and its common base classes."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from rcl_core.config import Settings
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.replay_buffer import ReplayBuffer
from rcl_core.data.rng import StepRng
from rcl_core.data.streams import Stream
from rcl_core.data.transforms.views import create_view_pair
from rcl_core.errors import RclError
from rcl_core.models.backbone import Backbone
from rcl_core.models.factory import create_backbone, seed_initialization
from rcl_core.models.heads import MlpHead
from rcl_core.models.inputs import set_preprocessing

Batch = dict[str, Tensor]  # the inputs of one chunk
Features = dict[str, Tensor]  # each tensor has one row per image


@dataclass(frozen=True)
class ActivationSize:
    """What the student computes for one image. The automatic chunk size is derived from it."""

    view_count: int  # views of model.image_size pixels
    local_view_sizes: tuple[int, ...] = ()  # the side of each smaller view, in pixels
    extra_value_count: int = 0  # floats that `forward_student` retains outside the backbone


class Method(nn.Module):
    """A training objective. Subclass it, and pass the class to `register_method` in a `MethodSpec`.

    The *window* is the N = `train.window` images of one optimizer step, over all processes. A *chunk* is the n of them
    that pass through the backbone at once. A method on two augmented views overrides only `compute_window_loss`:

        class MyMethod(Method):
            def __init__(self, settings):
                super().__init__(settings)
                self.projector = self.build_projector()

            def compute_window_loss(self, features):
                view1, view2 = features["student"].unbind(1)  # each (N, backbone.feature_dim)
                return my_loss(self.projector(view1), self.projector(view2)), {}

    Each step calls these hooks in order, on every process:

    1. `update_teacher`, then `sample_window_indices`.
    2. For each of the process's chunks: `build_batch`, `forward_teacher` and `forward_student`.
    3. `compute_window_loss`, on the features of the whole window, and its backward pass.
    4. For each chunk, the backward pass through `forward_student`. If the chunk's activations were not cached,
       `build_batch` and `forward_student` are called again first.
    5. `get_frozen_parameters`, then the optimizer step.

    These rules make the result independent of the chunk size, the process count and interruptions:

    - Take every random choice from the `StepRng`, with its own key: `rng.sample_uniform("my noise", 3)` is (n, 3).
      Never use torch's or NumPy's global generator, as nn.Dropout does. Only `__init__` may use torch's: it is seeded.
    - The per-chunk hooks treat each image independently and change no state. Whatever combines images, such as
      BatchNorm or negatives, belongs in `compute_window_loss`. `backbone.encode_views` handles its own BatchNorm.
    - Every trainable parameter must receive a gradient in every step, as must every student feature that requires
      one. Call `requires_grad_(False)` on parameters that are not trained.
    - Keep state in parameters, buffers or submodules, because a checkpoint stores `state_dict()`.

    A method whose `MethodSpec.kind` is not "pretraining" is constructed with `(settings, labels)`: see
    `supervised.SupervisedMethod`.

    Attributes:
        settings: The run's settings. Those of `MethodSpec.objective_settings` are attributes of `settings.objective`.
        backbone: The student encoder, which a finished run exports.
        memory: The replay buffer, or None if `memory.replay` is 0.
        progress: The fraction of the run's steps that is complete, for schedules. It is set before each step.
        has_separable_loss: Set it to True if the loss is the mean of per-image losses, which `forward_student` returns
            as "loss", of shape (n,). The backward pass then follows each chunk's forward pass, nothing is recomputed,
            and the result of `compute_window_loss` is only logged.
        adam_betas: The betas of the default optimizer.
    """

    has_separable_loss = False
    adam_betas = (0.9, 0.95)
    progress = 0.0

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = create_backbone(settings)
        if self.backbone.ghost_norm:
            _check_loaded_statistics(settings)
        self.memory = ReplayBuffer(settings) if settings.memory.replay else None

    def update_teacher(self, momentum: float) -> dict[str, float]:
        """Update state that the optimizer does not, once per step and before the forward pass. Return values to log.

        `momentum` is this step's EMA momentum, which rises from `objective.momentum` to 1.
        """
        return {}

    def sample_window_indices(self, step: int, stream: Stream) -> np.ndarray:
        """Return the data set indices of the window of `step`, as (N,). Every process must return the same."""
        if self.memory is not None:
            return self.memory.sample_window_indices(step, stream)
        return stream.sample_indices(step, self.settings.train.window)

    def build_batch(self, images: ImageDataset, window: np.ndarray, rng: StepRng, device: torch.device) -> Batch:
        """Load and augment one chunk.

        Args:
            images: The training set.
            window: The result of `sample_window_indices`. `rng.select_rows(window)` selects the chunk's n indices.
            rng: The random numbers of the chunk's rows.
            device: The device of the result.

        Returns:
            By default {"views": (2, n, channels, image_size, image_size)}, in [0, 1], with 1 or 3 channels.
        """
        indices = rng.select_rows(window)
        image_size = self.settings.model.image_size
        return {"views": create_view_pair(images, indices, image_size, self.settings.augment, rng, device)}

    def forward_teacher(self, batch: Batch, rng: StepRng) -> Features:
        """Return the features that need no gradient, each (n, ...). It runs under `torch.no_grad()` and autocast."""
        return {}

    def forward_student(self, batch: Batch, rng: StepRng) -> Features:
        """Return the features that the loss is differentiated through, each (n, ...). It runs under autocast.

        By default {"student": (n, 2, backbone.feature_dim)}: the backbone's pooled output for each view, before any
        head, with `augment.mask` and `model.drop_path` applied.
        """
        return {"student": self.backbone.encode_views(batch["views"], rng, "student")}

    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the loss of the whole window. It runs under autocast, with the same input on every process.

        Args:
            features: The results of `forward_student` and `forward_teacher`, concatenated over all chunks and
                processes. By default `features["student"]` is (N, 2, backbone.feature_dim).

        Returns:
            The scalar loss, and detached scalar tensors to log, by name. The default is the mean of `features["loss"]`.
        """
        if "loss" not in features:
            raise RclError(
                f"{type(self).__name__} defines no loss. Override compute_window_loss, or return per-image losses as "
                f'"loss" from forward_student. The features are {list(features)}.'
            )
        return features["loss"].mean(), {}

    def get_frozen_parameters(self) -> list[Tensor]:
        """Return the trainable parameters that this step's optimizer update skips."""
        return []

    def build_projector(self) -> nn.Module:
        """Return a new 3-layer MLP with BatchNorm, from (N, backbone.feature_dim) to (N, `model.head_out`)."""
        config = self.settings.model
        return MlpHead(self.backbone.feature_dim, config.head_hidden, config.head_hidden, config.head_out)

    def get_parameter_groups(self) -> list[dict]:
        """Return the optimizer's groups: matrices with weight decay, then biases and norms without.

        Each step sets a group's learning rate to the schedule's value times the group's optional "lr_scale".
        """
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        return [
            {"params": matrices, "weight_decay": self.settings.train.weight_decay},
            {"params": vectors, "weight_decay": 0},
        ]

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer, by default AdamW. It is called once, after the method is moved to its device."""
        return torch.optim.AdamW(self.get_parameter_groups(), betas=self.adam_betas, fused=True)

    def estimate_activation_size(self) -> ActivationSize:
        """Describe `forward_student`'s memory use. Override it if the student encodes other views or has a decoder."""
        return ActivationSize(view_count=2)

    def get_export_model(self) -> nn.Module:
        """Return the timm model that the finished run stores. It is called once, after the last step."""
        return self.backbone.get_timm_model()


class MomentumMethod(Method):
    """A backbone and a projector as the student, and their exponential moving average (EMA) as the teacher.

    `features["teacher"]` is the output of `teacher_backbone`, with the shape of `features["student"]`.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.projector = self.build_projector()
        self.teacher_backbone = copy.deepcopy(self.backbone).requires_grad_(False)
        self.teacher_projector = copy.deepcopy(self.projector).requires_grad_(False)

    def forward_teacher(self, batch: Batch, rng: StepRng) -> Features:
        return {"teacher": self.teacher_backbone.encode_views(batch["views"], rng, "teacher")}

    def update_teacher(self, momentum: float) -> dict[str, float]:
        teacher_parameters = [*self.teacher_backbone.parameters(), *self.teacher_projector.parameters()]
        student_parameters = [*self.backbone.parameters(), *self.projector.parameters()]
        update_average = get_ema_multi_avg_fn(momentum)
        update_average(teacher_parameters, student_parameters, None)
        return {"momentum": momentum}


class PredictorMethod(MomentumMethod):
    """The networks of BYOL and MoCo v3: a MomentumMethod whose student also has a predictor."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.predictor = self.build_predictor()

    def build_predictor(self) -> nn.Module:
        """Return a new 2-layer MLP with BatchNorm, whose input and output are (N, `model.head_out`)."""
        config = self.settings.model
        return MlpHead(config.head_out, config.head_hidden, config.head_out)

    def apply_heads(self, features: Features) -> list[Tensor]:
        """Apply the heads to the window. Each view has its own BatchNorm statistics.

        Returns:
            v1, v2, q1, q2, k1, k2, each (N, `model.head_out`): for views 1 and 2, the student's projection v, the
            prediction q from it, and the teacher's projection k.
        """
        projections = [self.projector(view) for view in features["student"].unbind(1)]
        predictions = [self.predictor(projection) for projection in projections]
        keys = [self.teacher_projector(view) for view in features["teacher"].unbind(1)]
        return [output.to(features["student"].dtype) for output in (*projections, *predictions, *keys)]


def _check_loaded_statistics(settings: Settings) -> None:
    """Reject pre-training from BatchNorm weights unless the user chose the statistics: see docs/backbones.md."""
    config = settings.model
    if config.weights and not config.norm_statistics and not settings.is_supervised:
        raise RclError(
            f"model.weights={config.weights} has BatchNorm, and pre-training can leave it less accurate than it is. "
            "To proceed, set model.norm_statistics=frozen, and compare the result with the initial weights. "
            "model.norm_statistics=batch replaces the statistics, which can cost 10 points or more in a short run."
        )


def check_backbone(settings: Settings) -> None:
    """Raise an RclError if the method cannot train the backbone that `settings` name. It needs no images."""
    if settings.is_supervised:
        with seed_initialization(settings.seed):
            create_backbone(settings).reset_classifier(["first", "second"])
    else:
        create_method(settings)


def create_method(settings: Settings, images: ImageDataset | None = None) -> Method:
    """Construct the method that `settings` name. For a given seed, every method has the same initial backbone.

    Args:
        settings: The run's settings.
        images: The training set. Its preprocessing is stored with each backbone, and only a supervised method receives
            its labels.
    """
    method_class = settings.method_spec.load_class()
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise RclError(
            f"MethodSpec.method_class of method={settings.method} must be a subclass of rcl_core.Method, "
            f"got {method_class!r}."
        )
    label_arguments = [images.labels] if images is not None and settings.is_supervised else []
    with seed_initialization(settings.seed):
        method = method_class(settings, *label_arguments)
    if images is not None:  # unlike the settings, the data set has the measured intensity range
        for module in method.children():
            if isinstance(module, Backbone):
                set_preprocessing(module.get_timm_model(), images.preprocessing)
    return method
