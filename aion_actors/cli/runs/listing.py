"""``aion list``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from aion_actors.cli.exits import without_passwords
from aion_actors.cli.options import Options
from aion_actors.cli.output import (
    Cell,
    Styled,
    moment,
    note,
    on_terminal,
    print_json_array,
    print_table,
)
from aion_actors.cli.runs.common import print_outcome, styled_status
from aion_actors.cli.runs.filtering import FilterOptions
from aion_actors.model.choices import nearest
from aion_actors.model.misfits import brief
from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import ListedRun, RunSummary
from aion_actors.operations.json_values import dumps
from aion_actors.operations.listing import MAX_PAGE, count_runs, read_runs, stored_types
from aion_actors.stores.contract import Store

_RUNS_ON_A_TERMINAL = 50
_HEADINGS = ("id", "workflow", "version", "status", "started", "attributes")


def list_(
    options: Options,
    filters: FilterOptions,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help=f"By default all, or on a terminal {_RUNS_ON_A_TERMINAL}."
        ),
    ] = None,
    count: Annotated[bool, typer.Option("--count", help="Print only how many there are.")] = False,
) -> None:
    """List runs, newest first."""
    with options.opened_store() as store:
        if count:
            total = count_runs(store, filters, limit)
            print_outcome(options, total, str(total))
        elif options.json:
            print_json_array(_each(store, filters, limit))
        elif limit is None and on_terminal():
            page = read_runs(store, filters, _RUNS_ON_A_TERMINAL)
            print_runs(page.runs)
            if page.next is not None:
                note(f"these are the newest {_RUNS_ON_A_TERMINAL}; for more, give --limit")
        else:
            print_runs(_each(store, filters, limit))
        if filters.type:
            hint_at_type(store, filters.type)


def print_runs(runs: Iterable[RunSummary]) -> None:
    print_table(_HEADINGS, map(_row, runs), "no runs match")


def hint_at_type(store: Store, name: str) -> None:
    """It is no error, since a workflow may have had no run yet."""
    if not count_runs(store, Filters(name), 1):
        types = stored_types(store)
        hint = f"; {nearest(name, types)}" if types else ""
        note(without_passwords(f"the store has no run of {brief(name)}{hint}"))


def _each(store: Store, filters: Filters, limit: int | None) -> Iterator[RunSummary]:
    """A page is read only when the one before it has been printed."""
    cursor, given = None, 0
    while given != limit:
        size = MAX_PAGE if limit is None else min(limit - given, MAX_PAGE)
        page = read_runs(store, filters, size, cursor)
        yield from page.runs
        cursor, given = page.next, given + len(page.runs)
        if cursor is None:
            return


def _row(run: RunSummary) -> list[Cell]:
    return [
        run.id,
        run.workflow_type,
        str(run.version or "-"),
        _status(run),
        moment(run.started_at),
        dumps(run.attributes) if run.attributes else "",
    ]


def _status(run: RunSummary) -> Cell:
    """A script gets the status alone, and the rest from ``--json``."""
    if isinstance(run, ListedRun) and run.retrying is not None and on_terminal():
        return Styled(f"{run.status}, attempt {run.retrying.attempt:,} failed", "yellow")
    return styled_status(run.status)
