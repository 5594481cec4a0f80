"""`python -m rcl_core` runs the `rcl` command."""

from rcl_core.cli import main

if __name__ == "__main__":
    main(prog_name="rcl")
