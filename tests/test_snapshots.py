"""`evaluate` on the snapshots of a run that was trained on a stream."""

import pytest

from rcl_core import evaluate, pretrain
from tests.helpers import TINY_SETTINGS, invoke_cli, write_photos


@pytest.fixture(scope="module", params=["sudden", "domain"])
def directory(request, photos, tmp_path_factory):
    """A directory with a `run` that has snapshots at steps 0, 2, 4 and 6, and with `test` images."""
    directory = tmp_path_factory.mktemp(request.param)
    stream = {"kind": request.param, "phases": 3, "snapshots": 3}
    pretrain(photos, directory / "run", TINY_SETTINGS | {"stream": stream, "memory.replay": 0.25, "train.lr": 0.05})
    write_photos(directory / "test", {"ant": 4, "bee": 4, "cat": 4}, first=100)
    return directory


@pytest.fixture(scope="module")
def values(directory, photos):
    """The results of `evaluate`, indexed by metric, group and step."""
    results = evaluate(directory / "run", photos, directory / "test", directory / "out")
    return results.set_index(["metric", "group", "step"])["value"].sort_index()


def test_accuracy_is_measured_at_each_snapshot(values):
    accuracies = values["lda_top1", "all"]
    assert accuracies.index.tolist() == [0, 2, 4, 6]
    assert accuracies.min() > 50


def test_teacher_gap_grows_from_zero(values):
    assert values["teacher_gap_deg", "all", 0] == 0
    assert values["teacher_gap_deg", "all", 6] > 0


def test_first_partition_initially_fills_the_replay_buffer(values):
    assert values["memory_share", "part-1", 2] == 100
    assert values["memory_share", "part-1", 6] < 100


def test_forgetting_covers_all_partitions_but_the_last(values):
    assert set(values["forgetting"].index.get_level_values("group")) == {"part-1", "part-2", "all"}


def test_cli_prints_the_last_snapshot(values, directory, photos):
    options = ["--train", photos, "--test", directory / "test", "--out", directory / "out"]
    output = invoke_cli("evaluate", directory / "run", *options).output
    gap_line = next(line for line in output.splitlines() if line.startswith("teacher_gap_deg"))
    assert gap_line.split()[-1] == f"{values['teacher_gap_deg', 'all', 6]:.1f}"
