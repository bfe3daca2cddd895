"""``aion migrate``."""

from __future__ import annotations

from typing import Annotated

import attrs
import typer

import aion_actors
from aion_actors.cli.options import Options
from aion_actors.cli.output import Styled, note, print_json, print_line, progress
from aion_actors.cli.project.stopping import stoppable
from aion_actors.model.errors import InvalidValue
from aion_actors.stores.opening import is_url, shown


def migrate(
    options: Options,
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="[SOURCE] URL",
            help="The store's folder, by default the project's, and a postgresql:// URL.",
        ),
    ],
) -> None:
    """Copy the store to PostgreSQL, and verify the copy. No engine may be running.

    Stop the clients too. A missing target is created, and a migration that was cut off can be
    repeated. Afterwards the file aion-migrated in the folder keeps anything from writing there.

    JSON: source, target, verified, and the counts.
    """
    *given, url = places
    if len(given) > 1:
        raise typer.BadParameter("give one URL, after at most one SOURCE")
    if given and options.store is not None:
        raise typer.BadParameter("give the source as SOURCE or as --store, not both")
    source = given[0] if given else options.store_location()
    if not given and options.store is None and is_url(source):
        raise InvalidValue(
            "the project's store is a URL already, in AION_STORE or the config; name the folder "
            "to copy, as in `aion migrate FOLDER URL`"
        )
    try:
        with stoppable(), progress("Migrating") as advance:
            done = aion_actors.migrate_store(source, url, advance)
    except typer.Exit:
        note("stopped before the copy was verified. The source is unchanged; migrate again")
        raise
    old, new = shown(source), shown(url)
    if options.json:
        print_json({"source": old, "target": new, **attrs.asdict(done), "verified": True})
        return
    print_line(Styled(f"Copied {old} to {new}, and verified the copy.", "green"))
    print_line(_counts(done))
    print_line()
    print_line("Next:")
    print_line(
        "  1. Make the URL the store of every engine and client: in AION_STORE or aion.toml."
    )
    print_line("  2. Start `aion serve` on each machine. `aion nodes` shows who owns what.")
    print_line(f"  3. Keep {old} as a backup. Engines and clients can no longer write to it.")


def _counts(done: aion_actors.Migration) -> str:
    return (
        f"Workflow ids: {done.workflow_ids:,} ({done.open_runs:,} open). Timers: {done.timers:,}. "
        f"Schedules: {done.schedules:,}. Queued requests: {done.queued_requests:,}. "
        f"Shards: {done.shards:,}."
    )
