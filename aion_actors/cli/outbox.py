"""``aion outbox``. It imports the project's code, which alone knows the databases."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aion_actors.cli.commands import command, group
from aion_actors.cli.options import ConfigOption, JsonOption, Options, StoreOption
from aion_actors.cli.output import moment, print_json_array, print_table
from aion_actors.cli.runs.common import print_outcome
from aion_actors.model.errors import ConfigError, InvalidValue

if TYPE_CHECKING:
    from aion_actors.sql import Database

app = group("List, resend or discard the starts and signals from a database that were refused.")

Ids = Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="The messages' ids.")]
All = Annotated[bool, typer.Option("--all", help="Every refused message.")]
Place = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Which of the config's databases, from 1.")
]


@app.callback(invoke_without_command=True, no_args_is_help=False)
def _list_by_default(
    context: typer.Context,
    config: ConfigOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    context.obj = context.obj.then(config, store, json)
    if context.invoked_subcommand is None:
        list_(context.obj)


@command(app, "list")
def list_(
    options: Options,
    database: Place = None,
    after: Annotated[int, typer.Option(metavar="ID", min=0, help="Begin after this id.")] = 0,
) -> None:
    """Show the oldest 1,000 refused messages, each with its reason. This is the default.

    It imports the config's databases, and needs no engine. JSON: an array of id, workflow_id, what,
    created, reason.
    """
    db = _chosen(options, database)
    found = db._on_own_connection(db.refused, 1000, after)
    if options.json:
        print_json_array({**each._asdict(), "created": each.created.isoformat()} for each in found)
    else:
        rows = ([str(m.id), moment(m.created), m.workflow_id, m.what, m.reason] for m in found)
        print_table(("id", "created", "workflow", "what", "reason"), rows, "nothing is refused")


@command(app)
def resend(options: Options, ids: Ids = None, all: All = False, database: Place = None) -> None:
    """Have refused messages delivered again, in their order.

    JSON: resent.
    """
    _change(options, database, lambda db: db.resend, ids, all, "resent")


@command(app)
def discard(options: Options, ids: Ids = None, all: All = False, database: Place = None) -> None:
    """Delete refused messages for good.

    JSON: discarded.
    """
    _change(options, database, lambda db: db.discard, ids, all, "discarded")


def _change(
    options: Options,
    place: int | None,
    method_of: Callable[[Database], Callable[..., Any]],
    ids: list[int] | None,
    is_for_all: bool,
    done: str,
) -> None:
    if bool(ids) == is_for_all:
        raise typer.BadParameter("give either the ids that `aion outbox` shows, or --all")
    db = _chosen(options, place)
    count = db._on_own_connection(method_of(db), ids or None)
    if ids and not count:
        raise InvalidValue("no refused message has such an id")
    print_outcome(options, {done: count}, f"{done} {count}")


def _chosen(options: Options, place: int | None) -> Database:
    databases: tuple[Any, ...] = options.load_config().databases
    if not databases:
        raise ConfigError(
            'the config has no databases; list them as [engine] databases = ["app:db"]'
        )
    if (place is None and len(databases) > 1) or (place or 1) > len(databases):
        known = ", ".join(f"{at} for {each!r}" for at, each in enumerate(databases, 1))
        raise typer.BadParameter(f"give --database as {known}")
    chosen: Database = databases[(place or 1) - 1]
    return chosen
