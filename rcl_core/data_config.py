"""The settings of a data set, its split and the classifier that is fitted to it."""

from typing import Literal

from pydantic import Field

from rcl_core.schema import ConfigModel, DistinctList, PositiveInt

ShiftedSetName = Literal["line-drawing", "blur", "noise", "colour", "imagenet-v2", "imagenet-sketch", "imagenet-r"]
OodSetName = Literal["digits", "cifar10", "cifar100", "dtd", "texture", "inat-ood", "imagenet-o", "openimage-o"]
NearDuplicatePolicy = Literal["group", "ignore"]


class SplitConfig(ConfigModel):
    """The `data.*` settings of `rcl evaluate`."""

    near_duplicates: NearDuplicatePolicy = Field(
        "group", description="`group` keeps near-duplicates on one side of a split"
    )


class SampleConfig(SplitConfig):
    """The `data.*` settings of `rcl compare`."""

    samples: int = Field(
        10, ge=0, le=20, description="Number of training images shown in the report; 0 omits all images"
    )


# The values that apply to a stored comparison or evaluation whose settings lack these keys.
FORMAT_1_EVALUATION = {"data.near_duplicates": "ignore", "classifier.prior": "training"}


class ClassifierConfig(ConfigModel):
    """The `classifier.*` settings."""

    prior: Literal["balanced", "training"] = Field(
        "balanced", description="The class frequencies that `predict` assumes"
    )


class DatasetConfig(SampleConfig):
    """The `data.*` settings of a study."""

    kind: Literal["embedded", "cifar10", "cifar100", "imagenet-lt", "inat2018", "own"]
    name: str = Field(description="Display name in reports")
    path: str = Field(description="File or directory, relative to `root`")
    credit: str = Field("", description="Attribution of the images and labels")
    shift: DistinctList[ShiftedSetName] = Field([], description="Distribution-shift test sets (Table 3)")
    ood: DistinctList[OodSetName] = Field([], description="Out-of-distribution sets (Table 4)")
    head: PositiveInt = Field(500, description="CIFAR: number of training images in the largest class")
    ratio: float = Field(100, ge=1, description="CIFAR: size of the largest class divided by the smallest")
