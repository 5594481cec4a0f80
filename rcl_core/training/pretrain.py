"""The entry points of training. torch and timm are imported late, so that invalid input is reported quickly."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcl_core.config import (
    PAPER_PREPROCESSING,
    Settings,
    check_bare_weights,
    check_objective_overrides,
    resolve_settings,
)
from rcl_core.config_sections import ModelConfig
from rcl_core.console import logger
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.readers.source import Source, index, read_source
from rcl_core.data.store import load_images
from rcl_core.data.streams import ChronologicalStream, create_stream
from rcl_core.preprocessing import Preprocessing
from rcl_core.run_directory import RunDirectory
from rcl_core.schema import flatten_mapping

if TYPE_CHECKING:
    from rcl_core.training.callbacks import Callback


def pretrain(
    source: Source,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence["Callback"] = (),
    **keyword_settings: Any,
) -> Path:
    """Pre-train a backbone, or resume the run in `out`.

    Example: `pretrain("photos", "run", {"train.window": 128}, method="mocov3")`.

    Args:
        source: The images, in any form that `index` reads. Its validation and test splits are excluded.
        out: The run directory. It must be new, empty, or contain a run with the same settings and data.
        settings: Dotted or nested settings.
        callbacks: Instances of `Callback`. Pass the same list to resume, so that their state is restored.
        **keyword_settings: More settings, which take precedence over `settings`.

    Returns:
        The run directory, which timm can load as a model.
    """
    if callbacks:
        from rcl_core.training.callbacks import check_callbacks

        check_callbacks(callbacks)
    run = RunDirectory(Path(out).expanduser())
    run_settings = _resolve_run_settings(run, settings or {}, keyword_settings)
    run.check_resume_compatibility(run_settings)
    if not run.is_finished:
        check_timm_settings(run_settings)
    read_manifest = index if run_settings.stream.kind == "time" else read_source  # `index` also reads EXIF times
    manifest = read_manifest(source).select_training_rows()
    run_settings.check_window(len(manifest))
    images = load_images(manifest, resolve_preprocessing(run_settings.model), skip_unreadable=True)
    return pretrain_images(images, run, run_settings, callbacks)


def _resolve_run_settings(run: RunDirectory, *layers: Mapping[str, Any]) -> Settings:
    """Resolve the user's `layers`. Only a new run is checked: a stored run's original command must stay valid."""
    overrides: dict[str, Any] = {}
    for layer in layers:
        overrides |= flatten_mapping(layer)
    if run.exists:
        stored_fields = run.read_settings().get_training_fields()
        defaults = {key: stored_fields[key] for key in PAPER_PREPROCESSING}
        settings = resolve_settings(defaults, *layers)
    else:
        check_bare_weights(overrides)
        defaults = {}
        settings = resolve_settings(*layers)
        check_objective_overrides(overrides, [settings.method])
    if not settings.model.weights:
        return settings
    from rcl_core.models.weights import infer_model_settings

    inferred = infer_model_settings(settings.model.weights, names_architecture=bool(settings.model.architecture))
    return resolve_settings(defaults, inferred, *layers)


def check_timm_settings(settings: Settings) -> None:
    """Raise an RclError if the timm model or optimizer that `settings` name cannot be used. It decodes no image."""
    if settings.train.optimizer is not None:
        from rcl_core.training.optimizers import check_optimizer_name

        check_optimizer_name(settings.train.optimizer)
    if settings.model.backbone_name:
        from rcl_core.methods.base import check_backbone

        check_backbone(settings)


def resolve_preprocessing(model: ModelConfig) -> Preprocessing:
    """Return the preprocessing of `model`. As in timm, a border has the mean color of the initial weights."""
    if model.crop_mode != "border" or not model.backbone_name:
        return model.preprocessing
    from rcl_core.models.inputs import get_preprocessing
    from rcl_core.models.weights import create_timm_model

    return get_preprocessing(create_timm_model(model))


def pretrain_images(
    images: ImageDataset, run: RunDirectory, settings: Settings, callbacks: Sequence["Callback"] = ()
) -> Path:
    """Train on decoded `images` with `settings.train.processes` processes, and return the run directory."""
    if settings.is_supervised:
        images = images.select_labelled()
    settings.check_window(len(images))
    stream = create_stream(images, settings)
    if isinstance(stream, ChronologicalStream) and len(stream.indices_sorted_by_time) < len(images):
        untimed_count = len(images) - len(stream.indices_sorted_by_time)
        logger.warning(f"{untimed_count:,} of {len(images):,} images have no time, so the stream leaves them out.")
    from rcl_core.training.launcher import launch_processes
    from rcl_core.training.loop import run_training

    process_count = 1 if run.is_finished else settings.train.processes
    launch_processes(run_training, process_count, images, settings, run, callbacks)
    return run.directory
