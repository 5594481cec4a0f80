"""Finds the settings that a run does not read, so that an override without effect is an error."""

from collections.abc import Sequence

from rcl_core.config import OPTIONAL_SETTINGS, VIT_SHAPE_KEYS, Settings, reads_setting
from rcl_core.errors import RclError
from rcl_core.schema import flatten_mapping, get_schema_fields
from rcl_core.study.job import PIXEL_REFERENCE, Job
from rcl_core.study.spec import StudyConfig

_STREAMS_BY_KEY = {"stream.cycles": {"recurring"}, "stream.ratio": {"gradual"}, "stream.spoilt": {"noise", "junk"}}


def find_unused_settings(settings: Settings) -> dict[str, str]:
    """Return the dotted keys that a training run with `settings` does not read, each with the cause."""
    unused = {}
    for key in OPTIONAL_SETTINGS:
        if not reads_setting(settings.method_spec, key):
            unused[key] = f"method={settings.method!r}"
    for key, stream_kinds in _STREAMS_BY_KEY.items():
        if settings.stream.kind not in stream_kinds:
            unused[key] = f"stream.kind={settings.stream.kind!r}"
    if not settings.stream.has_drift:
        unused["stream.phases"] = f"stream.kind={settings.stream.kind!r}"
    if not settings.memory.replay:
        unused["memory.size"] = "memory.replay=0"
    if settings.train.steps:
        unused["train.epochs"] = f"train.steps={settings.train.steps}"
    return unused


def check_overrides(study: StudyConfig, jobs: Sequence[Job]) -> None:
    """Raise an RclError if one of `study.overrides` has no effect on any of `jobs`."""
    unused_by_job = [_find_unused_overrides(study, job) for job in jobs]
    for key in study.overrides:
        if all(key in unused for unused in unused_by_job):
            causes = dict.fromkeys(unused[key] for unused in unused_by_job)
            raise RclError(f"{key} has no effect with {' or '.join(causes)}. Remove it from the parameters.")


def _find_unused_overrides(study: StudyConfig, job: Job) -> dict[str, str]:
    settings = study.resolve_settings(job)
    if job.has_runs:
        # The overrides may include `objective.*` settings that another method declares.
        unread_keys = [key for key in study.overrides if not reads_setting(settings.method_spec, key)]
        unused = dict.fromkeys(unread_keys, f"method={settings.method!r}") | find_unused_settings(settings)
    else:
        unread_keys = [key for key in study.overrides if key not in _list_reference_keys(job.method)]
        unused = dict.fromkeys(unread_keys, f"method={job.method!r}, which is not trained")
    if study.overrides.get("stream.kind", settings.stream.kind) != settings.stream.kind:
        unused["stream.kind"] = f"the stream {job.pretrain_data!r}, which another parameter selects"
    if settings.model.weights:
        cause = f"model.weights={settings.model.weights!r}, which determines the architecture"
        unused |= dict.fromkeys(_list_keys_replaced_by_weights(settings, settings.model.weights), cause)
    return unused


def _list_reference_keys(reference: str) -> set[str]:
    """Return the keys that affect the evaluation of the untrained `reference`."""
    keys = {key for key in get_schema_fields(Settings) if key.startswith("model.")}
    keys -= {*OPTIONAL_SETTINGS, "model.drop_path", "model.norm_group_size", "model.norm_statistics"}
    if reference == PIXEL_REFERENCE:
        keys -= {*VIT_SHAPE_KEYS, "model.architecture", "model.weights"}
    return keys | {"train.processes", "model.patch"}  # model.image_size must be a multiple of model.patch


def _list_keys_replaced_by_weights(settings: Settings, weights: str) -> list[str]:
    """Return the architecture keys whose value in `settings` differs from that of the model `weights`."""
    from rcl_core.models.weights import infer_model_settings  # imports torch

    weights_values = flatten_mapping(infer_model_settings(weights))
    if not weights_values:  # a bare state dict takes its architecture from the settings
        return []
    values = flatten_mapping(settings.model_dump())
    return [key for key in VIT_SHAPE_KEYS if weights_values.get(key) != values[key]]
