"""The command `python -m benchmarks [SECTION ...]`."""

from importlib import import_module

import click

SECTIONS = ("training", "methods", "chunks", "windows", "views", "store", "evaluation", "scale", "commands", "cost")


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
def main(sections: tuple[str, ...]) -> None:
    """Run the benchmarks of SECTIONS, or of all sections, and rewrite their results."""
    for section in sections or SECTIONS:
        import_module(f"benchmarks.{section}").main()


if __name__ == "__main__":
    main()
