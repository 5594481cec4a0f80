"""The data sets of one study or evaluation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from rcl_core.data.image_dataset import ImageDataset

SET_NAMES = {"train": "long_tailed", "val": "validation", "test": "test"}  # each split's key in StudyDatasets


@dataclass(frozen=True, eq=False)
class StudyDatasets(Mapping[str, ImageDataset]):
    """The training, validation and test sets of a study.

    As a mapping, it has the keys that result files use: "long_tailed", "validation", "test", "balanced", "ood/NAME"
    and "shift/NAME". Sets that are None have no key.

    Attributes:
        long_tailed: The training set, which may include unlabelled images.
        validation: Labelled images for choosing hyperparameters, if any can be held out.
        test: Labelled images for the final scores, if any can be held out.
        balanced: A class-balanced training set of about the same size, if the benchmark has one.
        shifted: Test sets under distribution shift, by name.
        ood: Out-of-distribution sets, by name.
    """

    long_tailed: ImageDataset
    validation: ImageDataset | None = None
    test: ImageDataset | None = None
    balanced: ImageDataset | None = None
    shifted: dict[str, ImageDataset] = field(default_factory=dict)
    ood: dict[str, ImageDataset] = field(default_factory=dict)

    @classmethod
    def from_mapping(cls, datasets: Mapping[str, ImageDataset]) -> Self:
        """Invert `dict(study_datasets)`."""
        return cls(
            long_tailed=datasets["long_tailed"],
            validation=datasets.get("validation"),
            test=datasets.get("test"),
            balanced=datasets.get("balanced"),
            shifted=filter_by_prefix("shift", datasets),
            ood=filter_by_prefix("ood", datasets),
        )

    @property
    def has_evaluation_labels(self) -> bool:
        """Whether a classifier of two or more classes can be fitted, tuned and tested."""
        has_held_out_sets = self.validation is not None and self.test is not None
        return has_held_out_sets and len(set(self.long_tailed.labels) - {""}) > 1

    def _to_dict(self) -> dict[str, ImageDataset]:
        splits = {
            "long_tailed": self.long_tailed,
            "validation": self.validation,
            "test": self.test,
            "balanced": self.balanced,
        }
        datasets = {name: images for name, images in splits.items() if images is not None}
        datasets |= {f"ood/{name}": images for name, images in self.ood.items()}
        return datasets | {f"shift/{name}": images for name, images in self.shifted.items()}

    def __getitem__(self, name: str) -> ImageDataset:
        return self._to_dict()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._to_dict())

    def __len__(self) -> int:
        return len(self._to_dict())


def filter_by_prefix[Value](prefix: str, values: Mapping[str, Value]) -> dict[str, Value]:
    """Return the values whose key is "PREFIX/NAME", by NAME."""
    return {key.partition("/")[2]: value for key, value in values.items() if key.startswith(f"{prefix}/")}
