"""``aion history`` and ``aion watch``."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import (
    Cell,
    Styled,
    moment,
    note,
    on_terminal,
    print_json_array,
    print_json_line,
    print_line,
    print_table,
)
from aion_actors.cli.runs.common import Id, MaxValueBytes
from aion_actors.operations.forms import EventRecord, Gap
from aion_actors.operations.histories import Histories
from aion_actors.operations.json_values import dumps
from aion_actors.operations.listing import MAX_PAGE

_ABRIDGED = re.compile(r"…$|<[\d,]+ bytes>")
_TROUBLE = re.compile("Failed|Stalled|TimedOut|Terminated|Crashed|Rejected")
_EVENT_WIDTH = 22

Full = Annotated[
    bool, typer.Option("--full", help="Show all of each event's data, in place of the gist.")
]


def history(
    options: Options,
    id: Id,
    run_id: Annotated[
        str | None, typer.Option(metavar="ID", help="An earlier run of the workflow id.")
    ] = None,
    from_seq: Annotated[int, typer.Option(metavar="N", min=1, help="The first event.")] = 1,
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="At most so many.")] = None,
    full: Full = False,
    max_value_bytes: MaxValueBytes = None,
) -> None:
    """Print a run's events, oldest first.

    For the runs before a continue-as-new or a retry too, use `aion watch ID --after 0`. Its --json
    gives each run_id.
    """
    with options.operations() as operations:
        found = _each(operations.histories, id, run_id, from_seq, limit, max_value_bytes)
        print_events(options, found, full=full)


def watch(
    options: Options,
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Without one, every workflow.")
    ] = None,
    after: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Begin after the id's event N.")
    ] = None,
    family: Annotated[
        list[str] | None,
        typer.Option("--family", metavar="FAMILY", help="Such as activity, or timer,signal."),
    ] = None,
    full: Full = False,
    max_value_bytes: MaxValueBytes = None,
) -> None:
    """Print events as they happen: a run's until it ends, or everything.

    JSON Lines: an event a line. {"skipped": 7, "event": "Lagged"} stands for events that were
    missed.
    """
    if id is None and after is not None:
        raise typer.BadParameter("--after needs an ID, since each workflow numbers its own events")
    families = [word for each in family or () for word in each.split(",")]
    with options.operations() as operations:

        async def show(items: AsyncGenerator[EventRecord | Gap | None, None]) -> None:
            async with contextlib.aclosing(items):
                async for item in items:
                    if item is not None:
                        _print_live(options, item, with_id=id is None, full=full)
                    elif id is None or not (await operations.runs.get(id)).status.ended:
                        idle = "" if operations.has_engine() else ", but no engine is running"
                        note(f"watching {id or 'every workflow'}{idle}; Ctrl-C stops")

        if id is None:
            complete(show(operations.histories.follow_all(families, max_value_bytes)))
        else:
            complete(show(operations.histories.follow(id, after, families, max_value_bytes)))


def print_events(options: Options, events: Iterable[EventRecord], *, full: bool) -> None:
    if options.json:
        print_json_array(events)
        return
    rows = (
        (str(each.seq), moment(each.recorded_at), _name(each), _details(each, full))
        for each in events
    )
    print_table(("seq", "time", "event", "details"), rows, "there are no such events")


def _each(
    histories: Histories,
    id: str,
    run_id: str | None,
    from_seq: int,
    limit: int | None,
    max_bytes: int | None,
) -> Iterator[EventRecord]:
    given = 0
    while given != limit:
        size = MAX_PAGE if limit is None else min(limit - given, MAX_PAGE)
        page = complete(
            histories.page(id, run_id, from_seq=from_seq, limit=size, max_value_bytes=max_bytes)
        )
        yield from page.events
        if page.next is None:
            return
        # The id may go on to another run between two pages.
        run_id, from_seq, given = page.events[0].run_id, page.next, given + len(page.events)


def _print_live(options: Options, item: EventRecord | Gap, *, with_id: bool, full: bool) -> None:
    if options.json:
        print_json_line(item)
        return
    if isinstance(item, Gap):
        note(f"{item.skipped:,} events were missed, or are no longer kept")
        return
    name, seq, time = _name(item), str(item.seq), moment(item.recorded_at)
    whose: list[Cell] = [Styled(item.workflow_id, "cyan")] if with_id else []
    if on_terminal():
        padded = Styled(name.text.ljust(_EVENT_WIDTH), name.style)
        cells = [seq.rjust(4), Styled(time, "dim"), padded, *whose, _details(item, full)]
        print_line(*(part for cell in cells for part in (cell, "  ")))
    else:
        print_table((), [[seq, time, name, *whose, _details(item, full)]])
    sys.stdout.flush()


def _name(event: EventRecord) -> Styled:
    if _TROUBLE.search(event.event):
        return Styled(event.event, "red")
    return Styled(event.event, "green" if event.event.endswith("Completed") else "")


def _details(event: EventRecord, full: bool) -> str:
    """What goes to a pipe is never cut short."""
    whole = full or (_ABRIDGED.search(event.summary) and not on_terminal())
    return dumps(event.data) if whole else event.summary
