"""The package's logger and progress bars, for a terminal, a notebook or a log file.

Use `logger.info` for status and `logger.warning` for problems. Both print the bare message to stdout.
"""

import io
import logging
import sys

from tqdm import tqdm


class _ConsoleHandler(logging.Handler):
    """Prints each message to the current `sys.stdout`, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stdout)
        sys.stdout.flush()


logger = logging.getLogger("rcl_core")
logger.setLevel(logging.INFO)
logger.addHandler(_ConsoleHandler())
logger.propagate = False  # an application's root handler would print each message again


class _LineWriter(io.TextIOBase):
    """Prints each distinct update of a progress bar as a line, because batch logs show_progress only complete lines."""

    previous_line = ""

    def write(self, text: str) -> int:
        line = text.strip()
        if line and line != self.previous_line:
            self.previous_line = line
            print(line, flush=True)
        return len(text)


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0, show_progress: bool = True) -> tqdm:
    """Return a bar that counts from `initial` to `total`. With `show_progress`, it appears after 2 seconds."""
    is_terminal = sys.stdout.isatty()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        disable=not show_progress,
        delay=2,
        smoothing=0.1,
        file=sys.stdout if is_terminal else _LineWriter(),
        mininterval=0.5 if is_terminal else 10,
        miniters=1,
        bar_format="{desc}: {n_fmt}/{total_fmt} {unit}, {elapsed} elapsed, {remaining} left{postfix}",
    )
