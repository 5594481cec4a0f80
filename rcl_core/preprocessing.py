"""How an image file becomes a model's input. The same values apply in training, evaluation and prediction."""

from dataclasses import dataclass
from typing import Literal

CropMode = Literal["center", "squash", "border"]
ColorManagement = Literal["apply", "ignore"]
# "auto" is measured on the data set. "dtype" is 0 to 65,535 for integers and 0 to 1 for floats.
IntensityRange = Literal["auto", "dtype"] | tuple[float, float]

IMAGENET_MEAN_COLOR = (124, 116, 104)


@dataclass(frozen=True)
class Preprocessing:
    """The parameters of decoding and resizing. The geometry follows timm's evaluation transform.

    Attributes:
        image_size: Side of the model's square input, in pixels.
        crop_mode: "center" resizes the shorter side, "squash" both sides, and "border" the longer side with padding.
        crop_pct: `image_size` as a fraction of the resized side. With 1, "squash" and "border" crop nothing.
            Above 1, the resized image is padded: with `border_color` in mode "border", and otherwise with black.
        border_color: RGB value of the padding.
        intensity_range: The sample values that map to black and white, in files with more than 8 bits per sample.
        color_management: Whether ICC profiles and TIFF's photometric tag are applied.
        interpolation: timm's name of Pillow's resampling filter.
    """

    image_size: int
    crop_mode: CropMode = "center"
    crop_pct: float = 1.0
    border_color: tuple[int, ...] = IMAGENET_MEAN_COLOR
    intensity_range: IntensityRange = "auto"
    color_management: ColorManagement = "apply"
    interpolation: str = "bicubic"

    @property
    def resize_size(self) -> int:
        """The side length in pixels after resizing and before the center crop."""
        return int(self.image_size / self.crop_pct)
