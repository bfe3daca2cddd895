"""``aion fork``."""

from __future__ import annotations

from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.runs.common import Id, print_outcome


def fork(
    options: Options,
    id: Id,
    from_seq: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Inherit the steps before this event.")
    ] = None,
    fork_id: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="ID", help="The fork's id. The same again gives the same fork."
        ),
    ] = None,
) -> None:
    """Start a new id that inherits a run's steps, and print it. The run is untouched."""
    with options.operations() as operations:
        run = complete(operations.runs.fork(id, from_seq, fork_id))
        print_outcome(options, run, run.id)
