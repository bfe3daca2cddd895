"""The command's entry point."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from aion_actors.cli.demo.show import run_demo
from aion_actors.model.errors import AionError
from aion_actors.model.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def aion() -> None:
    """Durable workflows for Python, with no server to run."""


@app.command()
def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(help="What to hash. By default, Python's standard library."),
    ] = None,
    output: Annotated[Path, typer.Option(help="Where the manifest goes.")] = Path(
        "aion-demo.sha256"
    ),
) -> None:
    """Build a SHA-256 manifest of a folder, through a kill -9 halfway."""
    run_demo(folder, output)


def main() -> None:
    try:
        app()
    except (AionError, OSError) as error:
        sys.exit(f"aion: {printable(str(error))}")
