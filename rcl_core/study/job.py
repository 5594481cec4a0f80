"""One unit of a study's work: a method, its data, a preset and a seed."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Self, get_args

from rcl_core.config_sections import StreamName
from rcl_core.registry import get_method_spec

# References are evaluated beside the methods, and are not pre-trained.
RANDOM_REFERENCE = "random"  # the backbone with its initial weights
PIXEL_REFERENCE = "pixels"  # no backbone
REFERENCES = (RANDOM_REFERENCE, PIXEL_REFERENCE)

STREAMS = get_args(StreamName)
PRETRAIN_DATA = ("long_tailed", "balanced", *STREAMS)


@dataclass(frozen=True)
class Job:
    """A pre-training run or a reference, or the supervised training that follows one.

    Attributes:
        method: A pre-training method with optional variants, as in "simclr+replay", or one of REFERENCES.
        pretrain_data: One of PRETRAIN_DATA.
        preset: The name of the model preset.
        seed: The seed of every run in the job.
        recipe: The supervised method, or "" for a pre-training run or a reference.
    """

    method: str
    pretrain_data: str
    preset: str
    seed: int
    recipe: str = ""

    @property
    def name(self) -> str:
        """The name of the job's directories and DVC stages."""
        return f"{self.method}-{self.recipe or self.pretrain_data}-{self.preset}-{self.seed}"

    @property
    def objective(self) -> str:
        """`method` without its variants."""
        return self.method.partition("+")[0]

    @property
    def variants(self) -> list[str]:
        return self.method.split("+")[1:]

    @property
    def is_trained(self) -> bool:
        """Whether the job's backbone is pre-trained."""
        return self.method not in REFERENCES

    @property
    def has_runs(self) -> bool:
        """Whether the job trains anything. Only a reference without a recipe does not."""
        return self.is_trained or bool(self.recipe)

    @property
    def stages(self) -> tuple[str, ...]:
        """The subdirectory of each run in the job's directory. A pre-training run is the directory itself: ""."""
        if not self.recipe:
            return ("",)
        return (self.recipe, *get_method_spec(self.recipe).follow_up_methods)

    @property
    def backbone_job(self) -> Self | None:
        """The pre-training job that a supervised job starts from, if there is one."""
        return replace(self, recipe="") if self.recipe and self.is_trained else None

    def get_dataset_name(self, dataset_names: Container[str]) -> str:
        """Return the name of the data set that the job trains on."""
        if self.pretrain_data not in STREAMS:
            return self.pretrain_data
        if self.pretrain_data == "gradual" and "balanced" in dataset_names:
            return "balanced"  # a gradual stream imposes its own class imbalance
        return "long_tailed"
