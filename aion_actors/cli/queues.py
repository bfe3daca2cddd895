"""``aion queues``."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from aion_actors.cli.commands import command, group
from aion_actors.cli.loop import complete
from aion_actors.cli.options import ConfigOption, JsonOption, Options, StoreOption
from aion_actors.cli.output import Cell, Styled, note, print_json_array, print_table, span
from aion_actors.cli.runs.common import print_outcome
from aion_actors.model.queues import QueueLimits
from aion_actors.operations.forms import QueueSummary

app = group("List the queues, pause them, or change their limits.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The queue's name.")]
Places = Annotated[str | None, typer.Option(metavar="N", help="How many at once, or none.")]
Rate = Annotated[str | None, typer.Option(metavar="N/PERIOD", help="Such as 100/1m, or none.")]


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
def list_(options: Options) -> None:
    """Show each queue's depth, oldest wait, limits and workers. This is the default."""
    with options.operations() as operations:
        found = complete(operations.queues.list())
    if options.json:
        print_json_array(found)
    else:
        headings = ("name", "state", "waiting", "oldest", "running", "limits", "workers")
        print_table(headings, map(_row, found), "there are no queues")
    for queue in found:
        if queue.unserved:
            note(
                f"work waits in {queue.name}, and no worker has {' or '.join(queue.unserved)}; "
                "start one with `aion worker`"
            )


@command(app)
def pause(options: Options, name: Name) -> None:
    """Have a queue admit nothing more. Whatever has a place goes on."""
    with options.operations() as operations:
        print_outcome(options, complete(operations.queues.pause(name)), f"paused {name}")


@command(app)
def resume(options: Options, name: Name) -> None:
    """Let a paused queue admit work again."""
    with options.operations() as operations:
        print_outcome(options, complete(operations.queues.resume(name)), f"resumed {name}")


@command(app)
def update(
    options: Options,
    name: Name,
    concurrency: Places = None,
    rate: Rate = None,
    group_concurrency: Places = None,
    group_rate: Rate = None,
) -> None:
    """Change the limits that are given, across restarts too."""
    words = zip(
        QueueLimits._fields, (concurrency, rate, group_concurrency, group_rate), strict=True
    )
    limits = {key: _limit(key, word) for key, word in words if word is not None}
    if not limits:
        raise typer.BadParameter("give a limit to change, such as --concurrency 10")
    with options.operations() as operations:
        changed = complete(operations.queues.update(name, **limits))
    print_outcome(options, changed, f"updated {name}: {_limits(changed)}")


def _limit(key: str, word: str) -> Any:
    if word.strip().lower() == "none":
        return None
    try:
        return word if key.endswith("rate") else int(word)
    except ValueError:
        raise typer.BadParameter(f"{key} must be a whole number or none, not {word!r}") from None


def _limits(queue: QueueSummary) -> str:
    limits = ((key, getattr(queue, key)) for key in QueueLimits._fields)
    return " ".join(f"{key}={value}" for key, value in limits if value is not None) or "no limits"


def _row(queue: QueueSummary) -> list[Cell]:
    return [
        queue.name,
        Styled("paused", "yellow") if queue.paused else "open",
        str(queue.depth),
        "" if queue.oldest_wait_seconds is None else span(queue.oldest_wait_seconds),
        str(queue.running),
        _limits(queue),
        "" if queue.workers is None else str(len(queue.workers)),
    ]
