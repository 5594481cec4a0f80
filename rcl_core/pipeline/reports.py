"""Renders the reports of finished studies from their result files, and copies their tables into the docs."""

import re
import tempfile
from pathlib import Path

from rcl_core.console import logger
from rcl_core.errors import RclError
from rcl_core.pipeline.dvc_metrics import write_study_metrics
from rcl_core.pipeline.notebooks import run_report
from rcl_core.study.spec import StudyConfig, list_profiles

_GENERATED_BLOCK = re.compile(r"^<!-- (?P<path>\S+\.md) -->\n.*?^<!-- end -->", re.DOTALL | re.MULTILINE)


def list_documentation_pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def substitute_generated_tables(page: Path, root: Path) -> str:
    """Return the text of `page`, with the content of `root/PATH` between each `<!-- PATH -->` and `<!-- end -->`."""

    def format_block(match: re.Match[str]) -> str:
        table_path = root / match["path"]
        if not table_path.is_file():
            raise RclError(f"{page} shows {match['path']}, which does not exist.")
        table = table_path.read_text(encoding="utf-8")
        return f"<!-- {match['path']} -->\n{table}<!-- end -->"

    return _GENERATED_BLOCK.sub(format_block, page.read_text(encoding="utf-8"))


def render_all_reports(root: Path) -> None:
    """Render each study whose report directory has a `README.md`, then update the docs. Needs no data or model."""
    for params_path in list_profiles(root).values():
        study = StudyConfig.load(params_path)
        if not (study.report_directory / "README.md").exists():
            continue
        write_study_metrics(study)
        with tempfile.TemporaryDirectory() as temporary_directory:
            html_path = run_report(study, Path(temporary_directory) / "report.ipynb")
        logger.info(f"Rendered {html_path}")
    for page in list_documentation_pages(root):
        page.write_text(substitute_generated_tables(page, root), encoding="utf-8")
