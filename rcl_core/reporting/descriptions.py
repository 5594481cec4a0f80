"""The computed sentences of a report: its data, its training settings and its links."""

import os
from pathlib import Path

from rcl_core.config import Settings
from rcl_core.registry import get_method_spec
from rcl_core.reporting.blocks import ReportLink, Text
from rcl_core.reporting.drift import STREAM_DESCRIPTIONS
from rcl_core.reporting.labels import format_method_title
from rcl_core.reporting.study_results import StudyResults


def create_report_title(results: StudyResults) -> Text:
    """Return the top-level heading, which names the data set."""
    return Text(f"Self-supervised pre-training on {results.study.params.data.name}", "h1")


def _describe_dataset_sizes(results: StudyResults) -> str:
    sizes = results.dataset_sizes
    text = f"{sizes['long_tailed']:,} training images"
    if classes := results.classes:
        if sizes["labelled"] < sizes["long_tailed"]:
            text += f", {sizes['labelled']:,} of them labelled,"
        text += f" in {len(classes):,} classes, from {classes[0]['images']:,} down to {classes[-1]['images']:,} a class"
    if results.has_balanced_set:
        text += f"; a balanced training set of {sizes['balanced']:,}"
    if results.has_evaluation_labels:
        text += f"; {sizes['validation']:,} validation and {sizes['test']:,} test images"
    return f"{text}."


def _describe_duplicates(counts: dict[str, int]) -> str:
    text = (
        f"{counts['near_duplicate_images']:,} images are copies or near-duplicates of another, "
        f"in {counts['near_duplicate_groups']:,} groups."
    )
    if leaked_count := counts["test_images_leaked"]:
        text += (
            f" {leaked_count:,} test images have a near-duplicate in training (data.near_duplicates=ignore), "
            "so the scores are optimistic."
        )
    elif overlap_count := counts["test_images_with_training_duplicate"]:
        text += (
            f" {overlap_count:,} declared test images had a near-duplicate in training; those training images "
            "were left out."
        )
    return text


def describe_data(results: StudyResults) -> Text:
    """Return the sizes of the data sets, the near-duplicates among them and the credit for the images."""
    sentences = [_describe_dataset_sizes(results)]
    if results.duplicate_counts:
        sentences.append(_describe_duplicates(results.duplicate_counts))
    if credit := results.study.params.data.credit:
        sentences.append(credit)
    return Text(" ".join(sentences))


def _describe_setting_differences(results: StudyResults, baseline: Settings) -> list[str]:
    """Return a sentence for each method whose training settings differ from `baseline`."""
    baseline_fields = baseline.get_training_fields()
    sentences = {}
    for job in results.pretraining_runs:
        fields = results.study.resolve_settings(job).get_training_fields()
        differences = [
            f"{key}={value}"
            for key, value in fields.items()
            # Top-level keys identify the job, and each stream has its own section.
            if "." in key and key != "stream.kind" and value != baseline_fields.get(key)
        ]
        if differences:
            sentences[job.method] = f"{format_method_title(job.method)} has {', '.join(differences)}."
    return list(sentences.values())


def _describe_hardware(results: StudyResults) -> str:
    configurations = {
        f"{start['processes']} x {start['device']}, {start['precision']}, torch {start['versions']['torch']}"
        for metadata in results.pretraining_runs.values()
        for start in metadata["starts"]
    }
    return f"Hardware: {'; '.join(sorted(configurations))}."


def describe_pretraining(results: StudyResults) -> Text:
    """Return the settings of the first pre-training job, how the other methods differ, and the hardware."""
    job, metadata = next(iter(results.pretraining_runs.items()))
    settings = results.study.resolve_settings(job)
    model = settings.model
    train = settings.train
    augment = settings.augment
    backbone_name = Path(model.weights).name if model.weights else model.architecture or settings.preset
    vit_shape = "" if model.architecture else f", patch {model.patch}, width {model.width}, depth {model.depth}"
    sentences = [
        f"The backbone is {backbone_name}: {model.image_size} px{vit_shape}.",
        f"{format_method_title(job.method)} takes {metadata['steps']:,} steps with a window of {train.window:,} images "
        f"({results.compute_epoch_count(job):.3g} epochs), a peak learning rate of {train.peak_learning_rate:.2g} "
        f"(train.lr={train.lr:g}, scaled with the window), a temperature of {settings.objective.temperature:g}, "
        f"crops of {augment.crop_area:.0%} of the image or more, color jitter at {augment.jitter:.0%} of the paper's "
        f"and {augment.mask:.0%} of patches dropped.",
        "Unless stated, so does every method.",
        *_describe_setting_differences(results, settings),
        _describe_hardware(results),
    ]
    if settings.stream.has_drift:
        sentences.append(f"All runs see a stream. {STREAM_DESCRIPTIONS[settings.stream.kind]}")
    return Text(" ".join(sentences))


def _describe_schedule(settings: Settings) -> str:
    train = settings.train
    length = f"{train.steps:,} steps" if train.steps else f"{train.epochs:g} epochs"
    text = f"{length} with a window of {train.window:,}"
    augmentations = {"RandAugment": settings.augment.rand_augment, "mixing": settings.augment.mix}
    if disabled := [name for name, is_enabled in augmentations.items() if not is_enabled]:
        text += f", without {' or '.join(disabled)}"
    return text


def describe_finetuning(results: StudyResults) -> Text:
    """Return the schedule of each recipe that trains all parameters."""
    recipes_by_schedule: dict[str, list[str]] = {}
    for job in results.study.list_supervised_jobs():
        if get_method_spec(job.recipe).accuracy_metric == "finetune_top1":
            schedule = _describe_schedule(results.study.resolve_settings(job))
            recipes_by_schedule.setdefault(schedule, []).append(job.recipe)
    descriptions = [
        f"{', '.join(dict.fromkeys(recipes))}: {schedule}" for schedule, recipes in recipes_by_schedule.items()
    ]
    return Text(f"Schedule of {'; '.join(descriptions)}.")


def create_auxiliary_links(results: StudyResults) -> list[ReportLink]:
    """Return a link to the report of each auxiliary study."""
    links = []
    for auxiliary in results.auxiliary_results:
        directory = auxiliary.study.report_directory
        run_count = len(auxiliary.pretraining_runs) + len(auxiliary.study.list_scaling_jobs())
        relative_directory = os.path.relpath(directory, results.study.report_directory)
        links.append(ReportLink(f"{directory.name.capitalize()}: {run_count} pre-training runs", relative_directory))
    return links
