"""``aion schedule``."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from aion_actors.cli.arguments import Arguments
from aion_actors.cli.commands import command, group
from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import (
    Cell,
    Styled,
    moment,
    note,
    print_json,
    print_json_array,
    print_line,
    print_table,
    span,
)
from aion_actors.cli.runs.common import print_outcome, reader_for
from aion_actors.cli.runs.events import Full, print_events
from aion_actors.cli.runs.finding import WORKFLOW_HELP, WorkflowWord, find_workflow
from aion_actors.operations.forms import ScheduleSummary
from aion_actors.operations.json_values import dumps

app = group("Start runs by the clock. Changes need a running engine.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]
Cron = Annotated[str | None, typer.Option(metavar="EXPRESSION", help="Such as '0 9 * * mon-fri'.")]
Every = Annotated[str | None, typer.Option(metavar="DURATION", help="An interval, such as 15m.")]
Timezone = Annotated[str | None, typer.Option(metavar="ZONE", help="Of --cron. By default, UTC.")]
Overlap = Annotated[
    str | None,
    typer.Option(
        metavar="POLICY",
        help="If the last run is still open: skip (the default), buffer_one, cancel_previous "
        "or allow.",
    ),
]
CatchUp = Annotated[
    str | None,
    typer.Option(metavar="POLICY", help="Of missed ticks, run one (the default), all, or skip."),
]


@command(app, "list")
def list_(options: Options) -> None:
    """List the schedules."""
    with options.operations() as operations:
        found = complete(operations.schedules.list())
    if options.json:
        print_json_array(found)
    else:
        headings = ("name", "workflow", "when", "next", "last run", "args")
        print_table(headings, map(_row, found), "there are no schedules")


@command(app)
def create(
    options: Options,
    name: Name,
    workflow: WorkflowWord,
    args: Arguments = None,
    cron: Cron = None,
    every: Every = None,
    timezone: Timezone = None,
    overlap: Overlap = None,
    catch_up: CatchUp = None,
) -> None:
    """Create a schedule, with either --cron or --every."""
    given = _given(cron=cron, every=every, timezone=timezone, overlap=overlap, catch_up=catch_up)
    with options.operations() as operations:
        values = reader_for(operations).arguments(args)
        code = find_workflow(options, operations, workflow)
        made = complete(operations.schedules.create(name, code, values, **given))
    _print_change(options, made, "created")


@command(app)
def update(
    options: Options,
    name: Name,
    workflow: Annotated[str | None, typer.Argument(metavar="WORKFLOW", help=WORKFLOW_HELP)] = None,
    args: Arguments = None,
    cron: Cron = None,
    every: Every = None,
    timezone: Timezone = None,
    overlap: Overlap = None,
    catch_up: CatchUp = None,
) -> None:
    """Change what is given. The arguments are replaced together with the workflow."""
    given = _given(cron=cron, every=every, timezone=timezone, overlap=overlap, catch_up=catch_up)
    if workflow is None and not given:
        raise typer.BadParameter("give a workflow, or an option to change")
    with options.operations() as operations:
        values = reader_for(operations).arguments(args)
        code = None if workflow is None else find_workflow(options, operations, workflow)
        changed = complete(operations.schedules.update(name, code, values, **given))
    _print_change(options, changed, "updated")


@command(app)
def pause(options: Options, name: Name) -> None:
    """Stop a schedule's ticks. Those that fall meanwhile are never run."""
    with options.operations() as operations:
        _print_change(options, complete(operations.schedules.pause(name)), "paused")


@command(app)
def resume(options: Options, name: Name) -> None:
    """Let a paused schedule tick again."""
    with options.operations() as operations:
        _print_change(options, complete(operations.schedules.resume(name)), "resumed")


@command(app)
def trigger(options: Options, name: Name) -> None:
    """Tick now, and print the id of the run.

    JSON: outcome, which is started, buffered or skipped; and id, which is null unless it started.
    """
    with options.operations() as operations:
        tick = complete(operations.schedules.trigger(name))
    if tick.outcome == "buffered":
        note("queued: it starts once the schedule's last run has ended")
    elif tick.outcome == "skipped":
        note("skipped: its last run is still open, and its overlap policy has no room for this one")
    if options.json:
        print_json(tick)
    elif tick.id is not None:
        print_line(tick.id)


@command(app)
def delete(options: Options, name: Name) -> None:
    """Remove a schedule. The runs that it has started are left alone."""
    with options.operations() as operations:
        known = complete(operations.schedules.list())
        complete(operations.schedules.delete(name))
    was = next((each for each in known if each.name == name), None)
    print_outcome(options, was, f"deleted {name}")


@command(app)
def history(options: Options, name: Name, full: Full = False) -> None:
    """Print a schedule's latest events, oldest first."""
    with options.operations() as operations:
        print_events(options, complete(operations.schedules.history(name)), full=full)


def _given(**options: str | None) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _print_change(options: Options, schedule: ScheduleSummary, done: str) -> None:
    tick = "" if schedule.next_at is None else f"; its next tick is at {moment(schedule.next_at)}"
    print_outcome(options, schedule, f"{done} {schedule.name}{tick}")


def _row(schedule: ScheduleSummary) -> list[Cell]:
    if schedule.every_seconds is None:
        when = f"{schedule.cron} {schedule.timezone or 'UTC'}"
    else:
        when = f"every {span(schedule.every_seconds, exact=True)}"
    return [
        schedule.name,
        schedule.workflow,
        when,
        Styled("paused", "yellow") if schedule.paused else moment(schedule.next_at),
        schedule.last_id or "",
        dumps(schedule.args) if schedule.args else "",
    ]
