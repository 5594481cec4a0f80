"""The stages of `rcl compare`, from the data summary to the report."""

from pathlib import Path

from rcl_core.console import logger
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.evaluation.classifier_export import fit_and_save_classifier, write_splits
from rcl_core.pipeline.notebooks import run_report
from rcl_core.reporting.summary import describe_outcome
from rcl_core.run_directory import RunDirectory
from rcl_core.study.fingerprints import write_fingerprints
from rcl_core.study.runner import StudyRunner
from rcl_core.study.spec import StudyConfig
from rcl_core.training.pretrain import pretrain_images


def run_comparison(study: StudyConfig, datasets: StudyDatasets) -> Path:
    """Train and evaluate the unfinished jobs, export the best backbone, and return the path of `report.html`."""
    write_fingerprints(study, datasets)
    write_splits(datasets, study.report_directory)
    runner = StudyRunner(study, "pipeline", datasets)
    runner.write_data_summary()
    for job in study.list_frozen_evaluation_jobs():
        if job.is_trained:
            # Without DVC, nothing deletes the model directory, so the run needs no working copy.
            run = RunDirectory(study.get_model_directory(job))
            pretrain_images(datasets.long_tailed, run, study.resolve_settings(job))
            runner.write_training_summary(job, run.directory)
        is_evaluated = study.get_result_path("frozen", job.name, "results.csv").exists()
        if datasets.has_evaluation_labels and not is_evaluated:
            logger.info(f"Evaluating {job.name}.")
            runner.evaluate_job(job)

    logger.info("Rendering the report.")
    runner.write_projections()
    if datasets.has_evaluation_labels:
        _export_classifier(runner)
    report_file = run_report(study, study.work_directory / "report.ipynb")
    logger.info(describe_outcome(study))
    if study.params.data.samples:
        logger.info("The report contains some of your images. To remove them, repeat the command with data.samples=0.")
    return report_file


def _export_classifier(runner: StudyRunner) -> None:
    """Fit and save the classifier for `rcl predict`, on the backbone that is best on the validation set."""
    study = runner.config
    backbone = runner.load_backbone(runner.select_backbone())
    process_count = study.resolve_settings().train.processes
    results = fit_and_save_classifier(
        backbone, runner.datasets, study.report_directory, process_count, study.params.classifier
    )
    row = next(row for row in results.rows if row["metric"] == "classifier_top1" and row["group"] == "all")
    logger.info(f"The classifier for `rcl predict` has a mean class accuracy of {row['value']:.1f}% on the test set.")
