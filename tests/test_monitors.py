"""CollapseMonitor and the metrics that it logs."""

import numpy as np
import pytest
import torch

from rcl_core import pretrain
from rcl_core.metrics.features import compute_effective_rank, compute_feature_spread
from rcl_core.metrics.knn import compute_leave_one_out_accuracy
from rcl_core.run_directory import RunDirectory
from tests.helpers import TINY_SETTINGS, call_before_step, interrupt_at_step


def test_zero_learning_rate_warns_at_first_check(photos, tmp_path, capsys):
    settings = TINY_SETTINGS | {"train.lr": 0, "train.check_steps": 2}
    interrupt_at_step(1, photos, tmp_path, settings)  # the features of step 1 must survive the resume
    pretrain(photos, tmp_path, settings)
    assert "Warning at step 2: the features have not changed" in capsys.readouterr().out


def test_collapse_warns_despite_finite_loss(photos, tmp_path, capsys):
    with call_before_step(2, lambda trainer: trainer.method.backbone.vit.norm.bias.data.fill_(1000)):
        pretrain(photos, tmp_path, TINY_SETTINGS | {"train.check_steps": 2})
    assert "Warning at step 2: the features have collapsed" in capsys.readouterr().out
    record = RunDirectory(tmp_path).read_log()[1]
    assert record["warning"].startswith("the features have collapsed")
    assert record["loss"] < 3


def test_identical_features_have_zero_spread():
    assert compute_feature_spread(torch.ones(5, 3)) == pytest.approx(0, abs=1e-6)


def test_isotropic_features_maximize_both_metrics():
    features = torch.cat([torch.eye(4), -torch.eye(4)])
    assert compute_feature_spread(features) == pytest.approx(1)
    assert compute_effective_rank(features) == pytest.approx(4)


def test_leave_one_out_accuracy_of_separated_classes():
    assert compute_leave_one_out_accuracy(torch.eye(2).repeat(4, 1), np.array(["a", "b"] * 4)) == 100


def test_leave_one_out_accuracy_excludes_the_query():
    assert compute_leave_one_out_accuracy(torch.eye(4), np.array(list("abcd"))) == 0
