"""The indices that each kind of stream samples, its validation, and resuming a run on a stream."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcl_core import RclError, pretrain
from rcl_core.config import resolve_settings
from rcl_core.data.samplers import sample_shuffled_indices
from rcl_core.data.streams import create_stream
from rcl_core.run_directory import RunDirectory
from rcl_core.study.spec import STREAMS
from tests.helpers import TINY_SETTINGS, interrupt_at_step, invoke_cli, make_image, save_image_with_exif

STREAM_SETTINGS = TINY_SETTINGS | {"stream.phases": 3, "train.steps": 12, "stream.snapshots": 3}
IMAGE_COUNT = 48  # in the `images` fixture
SEEDS = st.integers(0, 99)
PHASE_COUNTS = st.integers(2, 6)


def make_stream(images, kind, overrides=None):
    return create_stream(images, resolve_settings(STREAM_SETTINGS, {"stream.kind": kind}, overrides or {}))


def replace_columns(images, **columns):
    return replace(images, rows=images.rows.assign(**columns))


def add_decreasing_timestamps(images):
    return replace_columns(images, time=[f"{2100 - row}-01-01" for row in range(len(images))])


def sample_all_windows(stream, window=16):
    """Return the indices of every step, of shape (steps, window)."""
    return np.array([stream.sample_indices(step, window) for step in range(stream.step_count)])


def make_sudden_stream(images, seed, phase_count):
    """The head classes a to f have 6 images each, and the tail classes g to l have 2."""
    labels = np.repeat(list("abcdefghijkl"), [6] * 6 + [2] * 6)
    return make_stream(replace_columns(images, label=labels), "sudden", {"seed": seed, "stream.phases": phase_count})


@given(kind=st.sampled_from(STREAMS), seed=SEEDS, window=st.integers(1, 60), step=st.integers(0, 11))
def test_window_independent_of_earlier_calls(images, kind, seed, window, step):
    images = add_decreasing_timestamps(images)
    expected = sample_all_windows(make_stream(images, kind, {"seed": seed}), window)[step]
    stream = make_stream(images, kind, {"seed": seed})
    indices = stream.sample_indices(step, window)
    assert indices.tolist() == expected.tolist()
    assert len(stream.images.get_images(indices)) == window


def test_shuffled_stream_matches_shuffled_sampler(images):
    indices = make_stream(images, "shuffled").sample_indices(5, 16)
    assert indices.tolist() == sample_shuffled_indices(0, 5, 16, IMAGE_COUNT).tolist()


@given(seed=SEEDS, phase_count=PHASE_COUNTS)
def test_sudden_stream_samples_each_class_in_one_phase(images, seed, phase_count):
    stream = make_sudden_stream(images, seed, phase_count)
    class_partitions = stream.get_class_partitions()
    windows = sample_all_windows(stream, 24)
    assert set(windows.ravel()) == set(range(IMAGE_COUNT))
    assert (np.diff(stream.partition_schedule) >= 0).all()
    for partition, indices in zip(stream.partition_schedule, windows, strict=True):
        assert {class_partitions[label] for label in stream.images.labels[indices]} == {partition}


@given(seed=SEEDS, phase_count=PHASE_COUNTS)
def test_sudden_stream_has_head_class_in_each_partition(images, seed, phase_count):
    class_partitions = make_sudden_stream(images, seed, phase_count).get_class_partitions()
    assert {class_partitions[label] for label in "abcdef"} == set(range(phase_count))


def test_recurring_stream_repeats_schedule(images):
    stream = make_stream(images, "recurring")
    assert stream.partition_schedule.tolist() == [0, 0, 1, 1, 2, 2] * 2
    assert stream.get_change_points().tolist() == [2, 4, 6, 8, 10]


def test_recurring_stream_continues_epoch_across_cycles(images):
    stream = make_stream(images, "recurring")
    is_ant_step = stream.partition_schedule == stream.get_class_partitions()["ant"]
    ant_indices = sample_all_windows(stream, 6)[is_ant_step]
    assert sorted(ant_indices.ravel()) == list(range(24))


def test_gradual_stream_moves_mode_at_constant_ratio(images):
    stream = make_stream(images, "gradual", {"stream.ratio": 9, "train.steps": 11})

    def count_classes(step):
        labels = images.labels[stream.sample_indices(step, 13_000)]
        return np.unique(labels, return_counts=True)[1]

    np.testing.assert_allclose(count_classes(0), [9000, 3000, 1000], rtol=0.1)
    assert count_classes(5).argmax() == 1
    np.testing.assert_allclose(count_classes(10), [1000, 3000, 9000], rtol=0.1)


def test_domain_stream_keeps_shuffled_order(images):
    windows = sample_all_windows(make_stream(images, "domain"))
    assert (windows % IMAGE_COUNT == sample_all_windows(make_stream(images, "shuffled"))).all()


def test_domain_stream_changes_partition_in_each_phase(images):
    stream = make_stream(images, "domain")
    partitions = stream.get_partition_indices(sample_all_windows(stream))
    assert partitions[:, 0].tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_domain_partitions_are_original_then_distinct_corruptions(images):
    stream = make_stream(images, "domain")
    versions = stream.images.get_images(7 + IMAGE_COUNT * np.arange(3))
    assert np.array_equal(versions[0], images.get_images(np.array([7]))[0])
    assert len({pixels.tobytes() for pixels in versions}) == 3


@pytest.mark.parametrize("kind", ["noise", "junk"])
def test_burst_stream_corrupts_configured_fraction_during_bursts(images, kind):
    stream = make_stream(images, kind)
    corrupted_fractions = stream.get_partition_indices(sample_all_windows(stream, 2000)).mean(axis=1)
    np.testing.assert_allclose(corrupted_fractions, [0, 0.75, 0, 0] * 3, atol=0.04)
    assert stream.get_change_points().tolist() == [1, 5, 9]


@pytest.mark.parametrize("kind", ["noise", "junk"])
def test_burst_corruption_changes_pixels_and_keeps_shape(images, kind):
    original, corrupted = make_stream(images, kind).images.get_images(np.array([3, 3 + IMAGE_COUNT]))
    assert corrupted.shape == original.shape
    assert np.abs(original.astype(int) - corrupted).mean() > 5


def test_time_stream_orders_periods_by_timestamp(images):
    stream = make_stream(add_decreasing_timestamps(images), "time")
    first_windows = sample_all_windows(stream)[::4]  # of each period
    expected = [list(range(start, start + 16)) for start in (32, 16, 0)]
    assert np.sort(first_windows).tolist() == expected


def test_time_stream_content_hash_depends_on_time_order(images):
    images = add_decreasing_timestamps(images)
    reversed_images = replace_columns(images, time=images.rows["time"].to_numpy()[::-1])
    content_hash = make_stream(images, "time").compute_content_hash(with_labels=False)
    assert make_stream(reversed_images, "time").compute_content_hash(with_labels=False) != content_hash


def test_time_stream_uses_exif_and_reports_missing_timestamps(tmp_path, capsys):
    photo_directory = tmp_path / "photos"
    for index in range(20):
        timestamp = f"{2040 - index}:01:01 10:00:00" if index < 18 else ""
        save_image_with_exif(make_image("ant", index), photo_directory / f"{index:02}.jpg", timestamp, "camera")
    run = RunDirectory(pretrain(photo_directory, tmp_path / "run", STREAM_SETTINGS | {"stream.kind": "time"}))
    assert "2 of 20 images have no time" in capsys.readouterr().out
    assert run.read_stream()["arrivals"][::4] == (1000 * np.eye(3)).tolist()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["stream.kind=suden"], "Did you mean 'sudden'"),
        (["stream.kind=sudden"], "stream.phases=5 exceeds the number of classes, 3"),
        (["stream.kind=time"], "requires at least 10 images with a timestamp, got 0 of 48"),
        (["stream.kind=junk", "train.steps=19"], "requires at least 20 steps, got 19"),
        (["stream.kind=domain", "method=vit"], "vit is supervised"),
    ],
)
def test_invalid_stream_rejected_before_run_directory_is_created(photos, tmp_path, overrides, expected_message):
    result = invoke_cli("pretrain", photos, "--out", tmp_path / "run", "train.window=16", *overrides)
    assert result.exit_code == 1
    assert expected_message in result.output
    assert not (tmp_path / "run").exists()


def test_class_stream_rejects_unlabelled_images(images):
    with pytest.raises(RclError, match="1 of 48 images have no label"):
        make_stream(replace_columns(images, label=["", *images.labels[1:]]), "sudden")


@pytest.fixture(
    scope="module",
    params=[("rcl_plus", "sudden"), ("rcl_plus", "junk"), ("mocov3", "gradual"), ("dino", "domain")],
    ids="-".join,
)
def resumed_run(request, photos, tmp_path_factory):
    """The directory and the settings of a run that was interrupted after step 6 and then resumed."""
    method, kind = request.param
    settings = STREAM_SETTINGS | {"method": method, "stream.kind": kind, "memory.replay": 0.5, "memory.size": 20}
    run_directory = tmp_path_factory.mktemp("resumed") / "run"
    interrupt_at_step(6, photos, run_directory, settings)
    return pretrain(photos, run_directory, settings), settings


def read_model_and_buffer_files(run_directory):
    paths = [path for path in run_directory.rglob("*") if path.stem in ("model", "memory")]
    return {path.relative_to(run_directory): path.read_bytes() for path in paths}


def test_resumed_run_matches_uninterrupted_run(resumed_run, photos, tmp_path):
    run_directory, settings = resumed_run
    uninterrupted_directory = pretrain(photos, tmp_path / "run", settings)
    assert read_model_and_buffer_files(run_directory) == read_model_and_buffer_files(uninterrupted_directory)


def test_resumed_run_has_snapshots_up_to_final_model(resumed_run):
    run_directory, _ = resumed_run
    run = RunDirectory(run_directory)
    assert list(run.list_snapshots()) == [0, 4, 8, 12]
    last_snapshot_file = run.get_snapshot_directory(12) / "model.safetensors"
    assert last_snapshot_file.read_bytes() == (run_directory / "model.safetensors").read_bytes()
