"""The sections of a run's settings: `model`, `augment`, `objective`, `stream`, `memory` and `train`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from rcl_core.preprocessing import ColorManagement, CropMode, IntensityRange, Preprocessing
from rcl_core.schema import (
    ConfigModel,
    PositiveInt,
    UnitInterval,
)

StreamName = Literal["sudden", "gradual", "recurring", "domain", "noise", "junk", "time"]


Precision = Literal["auto", "fp32", "bf16"]


def _parse_intensity_range(value: Any) -> Any:
    if value in ("auto", "dtype"):
        return value
    try:
        low, high = map(float, value.strip("[]()").split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError("expected auto, dtype or LOW,HIGH") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError("LOW must be less than HIGH, and both must be finite")
    return low, high


IntensityRangeSetting = Annotated[IntensityRange, BeforeValidator(_parse_intensity_range)]


class ModelConfig(ConfigModel):
    image_size: PositiveInt = Field(224, description="Side of the input, in pixels")
    crop_mode: CropMode = Field("squash", description="`squash` and `border` keep the whole image; `center` crops it")
    intensity_range: IntensityRangeSetting = Field(
        "auto", description="`LOW,HIGH`: black and white in files with over 8 bits; `auto` measures the data set"
    )
    color_management: ColorManagement = Field("apply", description="`ignore` skips ICC profiles and photometric tags")
    architecture: str | None = Field(None, description="A timm model's name; unset, the preset's network")
    norm_group_size: int | None = Field(None, ge=2, description="Images per BatchNorm group; unset, 64")
    norm_statistics: Literal["batch", "frozen"] | None = Field(
        None, description="BatchNorm in training; unset, `batch`. Required to pre-train from BatchNorm weights"
    )
    patch: PositiveInt = Field(16, description="Side of a patch, in pixels")
    width: PositiveInt = Field(384, description="Embedding dimension")
    depth: PositiveInt = Field(12, description="Number of transformer blocks")
    heads: PositiveInt = Field(6, description="Number of attention heads")
    head_hidden: PositiveInt = Field(4096, description="Hidden dimension of the projector and the predictor")
    head_out: PositiveInt = Field(1024, description="Output dimension d of the projector and the predictor")
    drop_path: float = Field(0.0, ge=0, lt=1, description="Stochastic depth rate of the last block")
    layer_scale: float | None = Field(None, gt=0, description="Initial LayerScale value; unset, there is no LayerScale")
    decoder_width: int = Field(512, ge=4, multiple_of=4, description="Embedding dimension of MAE's decoder")
    decoder_depth: PositiveInt = Field(8, description="Number of blocks in MAE's decoder")
    weights: str | None = Field(None, description="Initial weights: a run, a timm model's name or a weights file")

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if not self.backbone_name and self.image_size % self.patch:
            raise ValueError(f"image_size {self.image_size} is not a multiple of patch {self.patch}")
        if self.width % self.heads or self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4 and of heads ({self.heads})")
        return self

    @property
    def backbone_name(self) -> str | None:
        """`weights` or else `architecture`. It is None for a preset's ViT with random weights."""
        return self.weights or self.architecture

    @property
    def preprocessing(self) -> Preprocessing:
        """The center crop keeps 224 of 256 pixels, as in the paper, except at an image_size of 64 or less."""
        return Preprocessing(
            image_size=self.image_size,
            crop_mode=self.crop_mode,
            crop_pct=0.875 if self.crop_mode == "center" and self.image_size > 64 else 1.0,
            intensity_range=self.intensity_range,
            color_management=self.color_management,
        )


class AugmentationConfig(ConfigModel):
    crop_area: float = Field(0.6, gt=0, le=1, description="Minimum fraction of the image's area in a random crop")
    jitter: float = Field(1.0, ge=0, le=2.5, description="Multiplier of the color jitter (0.4, 0.4, 0.2, 0.1)")
    solarise: UnitInterval = Field(0.2, description="Probability of solarizing the second view")
    grayscale: UnitInterval = Field(0.2, description="Probability of converting a view to grayscale")
    rotation: float = Field(0.0, ge=0, le=180, description="Maximum rotation of a view, in degrees either way")
    vertical_flip: UnitInterval = Field(0.0, description="Probability of flipping a view vertically")
    mask: float = Field(0.25, ge=0, lt=1, description="Fraction of patches dropped from each view")
    rand_augment: float = Field(9, ge=0, le=10, description="Fine-tuning: RandAugment magnitude; 0 disables it")
    erase: UnitInterval = Field(0.25, description="Fine-tuning: probability of random erasing")
    mix: UnitInterval = Field(1.0, description="Fine-tuning: probability of mixup or CutMix in a step")


class ObjectiveConfig(ConfigModel):
    """A method's `MethodSpec.objective_settings` are additional attributes."""

    model_config = ConfigDict(extra="allow")

    temperature: float = Field(0.2, gt=0, description="Temperature T of the InfoNCE loss")
    momentum: UnitInterval = Field(0.99, description="Initial EMA momentum of the teacher; it rises to 1")
    attention_block: PositiveInt | None = Field(
        None, description="Restrict attention to blocks of this many images, as the authors' release does"
    )
    prototypes: int = Field(65_536, ge=2, description="Output dimension of DINO's head")
    teacher_temperature: float = Field(0.04, gt=0, description="DINO's teacher temperature, after a warm-up from 0.04")
    koleo: float = Field(0.1, ge=0, description="Weight of DINOv2's KoLeo loss")
    local_crops: PositiveInt = Field(8, description="Number of DINO's local crops per image")


class StreamConfig(ConfigModel):
    kind: Literal["shuffled", StreamName] = Field("shuffled", description="The order of the images: docs/drift.md")
    phases: int = Field(5, ge=2, description="Number of successive class groups, periods, corruptions or bursts")
    cycles: PositiveInt = Field(2, description="`recurring`: number of passes through the class groups")
    ratio: float = Field(100, ge=1, description="`gradual`: frequency of the most frequent class over the rarest")
    spoilt: UnitInterval = Field(0.75, description="`noise` and `junk`: fraction of images corrupted during a burst")
    snapshots: int | None = Field(
        None, ge=0, description="Number of backbones saved for evaluation over time; unset, 20, or 0 if shuffled"
    )

    @property
    def has_drift(self) -> bool:
        return self.kind != "shuffled"


class ReplayConfig(ConfigModel):
    replay: float = Field(0.0, ge=0, le=0.9, description="Fraction of each window sampled from the replay buffer")
    size: PositiveInt | None = Field(None, description="Capacity of the buffer; unset, a fifth of the training set")


class TrainingConfig(ConfigModel):
    window: int = Field(256, ge=2, description="Batch size: images in one optimizer step, over all processes")
    epochs: float = Field(800, gt=0, description="Number of passes over the data")
    steps: PositiveInt | None = Field(None, description="Number of optimizer steps; replaces `epochs` when set")
    optimizer: str | None = Field(None, description="A timm optimizer, such as adamw, muon or sgd; unset, the method's")
    lr: float = Field(1.5e-4, ge=0, description="Peak learning rate at a window of 256; scaled linearly")
    max_lr: float = Field(2.4e-3, gt=0, description="Upper limit of the scaled learning rate")
    warmup: UnitInterval = Field(0.05, description="Fraction of the steps spent in learning-rate warm-up")
    weight_decay: float = Field(0.05, ge=0, description="Weight decay of all parameters but biases and norms")
    last_weight_decay: float | None = Field(None, ge=0, description="If set, the end of a cosine weight-decay schedule")
    layer_decay: float = Field(1.0, gt=0, le=1, description="Fine-tuning: layer-wise learning-rate decay")
    clip: float | None = Field(None, gt=0, description="Maximum gradient norm")
    precision: Precision = Field("auto", description="`auto` is bf16 where the hardware supports it")
    compile: Literal["auto", "always", "never"] = Field(
        "auto", description="`torch.compile` for the backbone; `auto` enables it for long runs on a GPU"
    )
    chunk: PositiveInt | None = Field(None, description="Micro-batch size; unset, it is fitted to the device")
    processes: PositiveInt = Field(1, description="Number of processes on this machine, one per GPU")
    checkpoint_steps: PositiveInt | None = Field(None, description="Steps between checkpoints; unset, about a minute")
    check_steps: PositiveInt | None = Field(
        None, description="Steps between collapse checks; unset, a twentieth of the run, from 20 to 200"
    )

    @property
    def peak_learning_rate(self) -> float:
        """`lr` scaled with the window. `max_lr` limits the scaling, and never lowers the result below `lr`."""
        return min(self.lr * self.window / 256, max(self.max_lr, self.lr))
