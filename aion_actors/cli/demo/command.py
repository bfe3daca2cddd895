"""``aion demo``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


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
    from aion_actors.cli.demo.show import run_demo

    run_demo(folder, output)
