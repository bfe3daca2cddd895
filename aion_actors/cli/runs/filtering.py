"""The options that choose runs, for ``aion list`` and for the commands that act on many."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from aion_actors.cli.commands import MadeBy
from aion_actors.operations.filters import Filters

PANEL = "Filters"


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel=PANEL)


_TIME = "Such as 2030-01-31T12:00Z, or 2h for two hours ago."
_CONDITION = "On an attribute: name=value, name~item or name>=10. May be repeated."


def _filters(
    type: Annotated[str | None, _option("--type", "NAME", "The workflow's name.")] = None,
    version: Annotated[int | None, _option("--version", "N", "Its version.")] = None,
    status: Annotated[
        list[str] | None, _option("--status", "STATUS", "Such as running, or failed,stalled.")
    ] = None,
    where: Annotated[list[str] | None, _option("--where", "CONDITION", _CONDITION)] = None,
    started_after: Annotated[str | None, _option("--started-after", "TIME", _TIME)] = None,
    started_before: Annotated[str | None, _option("--started-before", "TIME", _TIME)] = None,
    parent: Annotated[str | None, _option("--parent", "ID", "Their parent's id.")] = None,
    queue: Annotated[str | None, _option("--queue", "NAME", "The queue they started in.")] = None,
) -> Filters:
    return Filters(
        type, version, status or (), where or (), started_after, started_before, parent, queue
    )


FilterOptions = Annotated[Filters, MadeBy(_filters)]
