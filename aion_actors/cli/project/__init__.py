"""The commands that work on a whole project or store."""

import typer


def register(app: typer.Typer) -> None:
    """Add them to the command."""
