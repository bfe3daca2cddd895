"""``aion nodes``."""

from __future__ import annotations

import itertools
from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import Cell, Styled, note, print_json, print_table, span
from aion_actors.operations.forms import NodeSummary

_HEADINGS = ("node", "shards", "count", "age", "last heard", "also runs")
_NOBODY = Styled("(no owner)", "bold red")


def nodes(
    options: Options,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Only the owner of this workflow id.")
    ] = None,
) -> None:
    """Show the running engines, and the shards that each owns.

    A folder has one shard, and its standbys are not listed.
    """
    with options.operations() as operations:
        found = complete(operations.overview.nodes(id))
    if options.json:
        print_json(found)
    elif (run := found.run) is not None:
        owner = _NOBODY if run.node is None else _name(run.node)
        print_table(("id", "shard", "node"), [(run.id, str(run.shard), owner)])
    else:
        table = list(map(_row, found.nodes))
        if unowned := found.unowned_shards:
            table.append((_NOBODY, ranges(unowned), str(len(unowned)), "", "", ""))
        print_table(_HEADINGS, table)
        if not found.nodes:
            note("no engine is running")


def ranges(numbers: list[int]) -> str:
    """Such as ``0-20,33``."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _name(node: NodeSummary) -> str:
    return node.label or "(not answering)"


def _row(node: NodeSummary) -> tuple[Cell, ...]:
    return (
        _name(node),
        ranges(node.shards) or "none",
        str(len(node.shards)),
        "" if node.age_seconds is None else span(node.age_seconds),
        "" if node.silent_seconds is None else f"{span(node.silent_seconds)} ago",
        _duties(node),
    )


def _duties(node: NodeSummary) -> str:
    if node.lacks:
        return f"nothing: a client, as it lacks {', '.join(node.lacks)}"
    return "schedules, retention, trees" if node.runs_schedules else ""
