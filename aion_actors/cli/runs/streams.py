"""``aion stream``."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator
from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import (
    Styled,
    note,
    print_json,
    print_json_line,
    print_line,
    print_running_text,
    print_table,
)
from aion_actors.cli.runs.common import Id, MaxValueBytes, explain_wait
from aion_actors.model.status import Status
from aion_actors.operations.forms import ItemRecord, ResetRecord
from aion_actors.operations.json_values import dumps
from aion_actors.operations.streams import Entries
from aion_actors.operations.verbs import Operations


def stream(
    options: Options,
    id: Id,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Without one, list the id's streams.")
    ] = None,
    after: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Begin after offset N.")
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Stop if nothing comes for this long, such as 30s."),
    ] = None,
    max_value_bytes: MaxValueBytes = None,
) -> None:
    """Print what a run writes to a stream, until the run ends.

    Strings are printed as running text, and any other value as a line of JSON. A line tells of text
    that is taken back, so a script should read --json. --timeout 0 prints what is there, and exits
    with 5 if the run is open.

    JSON Lines: offset and value for an item, offset and discard for a reset. Without a name, an
    object of each stream's last offset.
    """
    if name is None and (after, timeout, max_value_bytes) != (None, None, None):
        raise typer.BadParameter("--after, --timeout and --max-value-bytes need a stream's NAME")
    with options.operations() as operations:
        if name is None:
            _list(options, complete(operations.streams.last_offsets(id)))
            return
        batches = operations.streams.follow(id, name, after or 0, max_value_bytes, timeout)
        _explain_silence(operations, id, name, timeout)
        complete(_print_as_json(batches) if options.json else _print_as_text(batches))


def _list(options: Options, last_offsets: dict[str, int]) -> None:
    if options.json:
        print_json(last_offsets)
    else:
        rows = ((name, str(offset)) for name, offset in last_offsets.items())
        print_table(("stream", "last offset"), rows, "it has written to no stream")


def _explain_silence(operations: Operations, id: str, name: str, timeout: str | None) -> None:
    status = complete(operations.runs.get(id)).status
    if not complete(operations.streams.last_offset(id, name)):
        yet = "" if status.ended else " yet"
        note(f"{id} has written nothing to {name}{yet}; leave out the name to list its streams")
    if status in (Status.PAUSED, Status.STALLED):
        note(f"{id} is {status.value}; waiting for it to go on")
    elif not status.ended:
        if status is Status.QUEUED:
            note(f"{id} is queued; waiting for it to begin")
        explain_wait(operations, timeout)


async def _print_as_json(batches: AsyncIterator[Entries]) -> None:
    async for batch in batches:
        print_json_line(*batch)


async def _print_as_text(batches: AsyncIterator[Entries]) -> None:
    """Strings run on. Any other value, and a reset, has a line of its own."""
    is_mid_line = False
    try:
        async for batch in batches:
            for entry in batch:
                if isinstance(entry, ItemRecord) and isinstance(entry.value, str):
                    print_running_text(entry.value)
                    is_mid_line = entry.value[-1] != "\n" if entry.value else is_mid_line
                    continue
                if is_mid_line:
                    print()
                is_mid_line = False
                print_line(dumps(entry.value) if isinstance(entry, ItemRecord) else _notice(entry))
            sys.stdout.flush()
    finally:
        if is_mid_line:
            print()


def _notice(reset: ResetRecord) -> Styled:
    """What has been printed cannot be unprinted, so this says which of it no longer stands."""
    first, last, count = reset.discard[0], reset.discard[-1], len(reset.discard)
    which = f"item {first}" if count == 1 else f"items {first} to {last}"
    if count <= last - first:
        which = f"{count:,} of {which}"
    return Styled(f"[taken back, because the writer runs again: {which}]", "yellow")
