"""The `rcl` command: argument parsing and output. Heavy modules are imported on use, so that `--help` is fast."""

import os
import signal
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

import rcl_core
from rcl_core.errors import RclError, TrainingInterrupted

if TYPE_CHECKING:
    import pandas as pd

_INTERRUPTED_EXIT_CODE = 128 + signal.SIGTERM.value


class CommandGroup(click.Group):
    """A group that prints an RclError or an OSError as a message, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        from rcl_core.signals import exit_when_processes_exit, is_distributed_worker

        if is_distributed_worker():
            exit_when_processes_exit(os.getppid())
        try:
            return super().invoke(context)
        except BrokenPipeError:  # as with `| head`; click exits silently
            raise
        except (RclError, OSError) as error:
            click_error = click.ClickException(str(error))
            if isinstance(error, TrainingInterrupted):
                click_error.exit_code = _INTERRUPTED_EXIT_CODE  # type: ignore[misc]
            raise click_error from error


def _parse_settings(_context: click.Context, _parameter: click.Parameter, arguments: tuple[str, ...]) -> dict[str, Any]:
    """Convert KEY=VALUE arguments to a dictionary. Values remain strings, except that "null" becomes None."""
    settings = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise click.BadParameter(f"{argument!r} is not of the form KEY=VALUE.")
        settings[key] = None if value == "null" else value
    return settings


def _print_csv(table: "pd.DataFrame") -> None:
    from rcl_core.results import format_csv

    click.echo(os.fsencode(format_csv(table)), nl=False)  # as bytes, because a path need not be valid UTF-8


def _format_result_summary(results: "pd.DataFrame") -> str:
    """Format a table of metrics by shot group. A metric that is measured per snapshot shows its last value."""
    table = results.pivot_table("value", "metric", "group", aggfunc="last", sort=False)
    table = table.reindex(columns=["many", "medium", "few", "all"])
    table = table.rename_axis(index=None, columns=None)
    return table.to_string(float_format="{:.1f}".format, na_rep="n/a")


settings_argument = click.argument("settings", nargs=-1, callback=_parse_settings, metavar="[KEY=VALUE]...")
processes_option = click.option(
    "--processes", default=1, type=click.IntRange(1), help="Number of processes, one per GPU."
)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rcl-core")
def main() -> None:
    """Self-supervised pre-training on long-tailed images.

    SOURCE is an image directory, a CSV or TSV table, a `path label` list, an iNaturalist or camera-trap JSON file, or
    an .npz file. MODEL is a run directory or the name of a timm model.
    """


@main.command("index")
@click.argument("source")
def run_index(source: str) -> None:
    """List the images in SOURCE as CSV.

    The columns are path, label, time, group and split.
    """
    with redirect_stdout(sys.stderr):  # stdout is reserved for the CSV
        table = rcl_core.index(source).to_table()
    _print_csv(table)


@main.command("pretrain")
@click.argument("source")
@click.option("--out", required=True, metavar="RUN", help="Run directory, for the backbone, log and checkpoints.")
@settings_argument
def run_pretrain(source: str, out: str, settings: dict[str, Any]) -> None:
    """Pre-train a backbone on SOURCE.

    Repeat the command to resume an interrupted run.

    Common settings: method=rcl preset=vit_mini seed=0 train.window=256 (the batch size) train.epochs=100
    train.processes=1. stream.kind=time orders the images by capture time. `rcl settings` lists all settings.
    """
    run_directory = rcl_core.pretrain(source, out, settings)
    click.echo(f"The backbone is in {run_directory}")


@main.command("compare")
@click.argument("source")
@click.option("--out", required=True, metavar="DIR", help="Output directory, for the report, runs and best backbone.")
@settings_argument
def run_compare(source: str, out: str, settings: dict[str, Any]) -> None:
    """Compare RCL with baselines on SOURCE, and write a report.

    Repeat the command to resume an interrupted comparison.

    Accepts any training setting, and: methods=rcl,mocov3,simclr seeds=0 minutes=30 (the time budget).
    model.weights=MODEL initializes from those weights. data.samples=0 omits sample images from the report.
    """
    report_file = rcl_core.compare(source, out, settings)
    click.echo(f"The report is in {report_file}")


@main.command("embed")
@click.argument("model")
@click.argument("source")
@click.option("--out", required=True, metavar="FILE.npz", help="Output file, with the arrays `paths` and `features`.")
@processes_option
@settings_argument
def run_embed(model: str, source: str, out: str, processes: int, settings: dict[str, Any]) -> None:
    """Save MODEL's features of each image in SOURCE.

    model.image_size, model.crop_mode, model.intensity_range and model.color_management override MODEL's preprocessing.
    """
    arrays = rcl_core.embed(model, source, out, processes, settings)
    image_count, feature_dim = arrays["features"].shape
    click.echo(f"{image_count:,} x {feature_dim:,} features are in {out}")


@main.command("evaluate")
@click.argument("model")
@click.option("--train", required=True, metavar="SOURCE", help="Labelled images for training and validation.")
@click.option("--test", required=True, metavar="SOURCE", help="Labelled images for the reported metrics.")
@click.option("--out", required=True, metavar="DIR", help="Output directory, for the results and the classifier.")
@processes_option
@settings_argument
def run_evaluate(model: str, train: str, test: str, out: str, processes: int, settings: dict[str, Any]) -> None:
    """Evaluate MODEL's frozen features with a linear probe and k-NN.

    Saves a classifier for `rcl predict`. The snapshots of a run on a stream are evaluated too.

    Accepts the settings of `rcl embed`, and: classifier.prior=balanced data.near_duplicates=group. By default MODEL
    receives the whole image; model.crop_mode=center crops it.
    """
    results = rcl_core.evaluate(model, train, test, out, processes, settings)
    click.echo(_format_result_summary(results))


@main.command("predict")
@click.argument("directory", metavar="DIR")
@click.argument("source")
@processes_option
@settings_argument
def run_predict(directory: str, source: str, processes: int, settings: dict[str, Any]) -> None:
    """Classify the images in SOURCE, and print the result as CSV.

    DIR is the output directory of `rcl evaluate` or `rcl compare`. The columns are path, class, confidence, ood (the
    out-of-distribution flag) and similarity (to the nearest training image).
    """
    with redirect_stdout(sys.stderr):  # stdout is reserved for the CSV
        table = rcl_core.predict(directory, source, processes, settings)
    _print_csv(table)


@main.command("settings")
@settings_argument
def list_settings(settings: dict[str, Any]) -> None:
    """List every training setting and its value, after overrides."""
    from rcl_core.config import format_settings_table

    click.echo(format_settings_table(settings))
