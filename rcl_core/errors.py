"""The exceptions that report a user's mistake, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class RclError(Exception):
    """An error whose message names the cause. The command line and IPython show it without a traceback."""

    def _render_traceback_(self) -> list[str]:  # IPython calls this in place of formatting a traceback
        return [f"{type(self).__name__}: {self}"]


class TrainingInterrupted(RclError):
    """SIGINT or SIGTERM ended training, after a checkpoint was saved."""


def format_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> str:
    """Return the message for a `name` that is not a valid `kind`, with the closest of `valid_names` as a hint."""
    choices = list(valid_names)
    matches = get_close_matches(str(name), choices, n=1, cutoff=0.5)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {format_truncated_list(choices, 12)}."
    return f"Unknown {kind} {name!r}. {hint}"


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and append the number of omitted items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
