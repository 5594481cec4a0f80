"""Result files of a study whose true accuracies are known."""

import numpy as np
import pandas as pd
import yaml

from rcl_core.file_io import write_json
from rcl_core.reporting.study_results import StudyResults
from rcl_core.results import RESULT_COLUMNS, write_csv
from rcl_core.study.spec import StudyConfig

CLASSES = np.repeat(np.arange(10), 300)
IS_FEW = CLASSES >= 7
REFERENCE_ACCURACIES = (0.15, 0.15)


def write_job_results(study, job, frequent_accuracy, rare_accuracy):
    probabilities = np.where(IS_FEW, rare_accuracy, frequent_accuracy)
    correct = np.random.default_rng(job.seed).random(len(CLASSES)) < probabilities
    rows = pd.DataFrame({"group": ["all", "few"], "value": [100 * correct.mean(), 100 * correct[IS_FEW].mean()]})
    rows = rows.assign(method=job.method, seed=job.seed, metric="probe_top1")
    write_csv(
        rows.reindex(columns=RESULT_COLUMNS, fill_value=""), study.get_result_path("frozen", job.name, "results.csv")
    )
    np.savez(
        study.get_result_path("frozen", job.name, "correct.npz"),
        classes=CLASSES,
        clusters=np.arange(len(CLASSES)),
        few=IS_FEW,
        probe_top1=correct,
    )
    metadata = {"steps": 10, "settings": {"train": {"window": 10}}, "data": {"images": 50}, "warnings": []}
    write_json(study.get_result_path("training", job.name, "run.json"), metadata)


def make_synthetic_results(directory, accuracies, seeds=(0, 1, 2), **params):
    """Write a study in `directory`. `accuracies` maps each method to its accuracy on frequent and on rare classes."""
    params |= {
        "root": ".",
        "work": "work",
        "reports": ".",
        "data": {"kind": "embedded", "name": "Toy", "path": "."},
        "methods": list(accuracies),
        "seeds": list(seeds),
    }
    directory.mkdir(exist_ok=True)
    (directory / "params.yaml").write_text(yaml.safe_dump(params))
    study = StudyConfig.load(directory / "params.yaml")
    write_json(study.get_result_path("data", "sizes.json"), {"scorable": True})
    write_json(study.get_result_path("data", "classes.json"), list(range(10)))
    for job in study.list_frozen_evaluation_jobs():
        write_job_results(study, job, *accuracies.get(job.method, REFERENCE_ACCURACIES))
    return StudyResults(study)
