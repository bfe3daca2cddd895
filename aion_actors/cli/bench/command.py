"""``aion bench``: its options."""

from __future__ import annotations

from typing import Annotated

import typer

from aion_actors.cli.arguments import Reader
from aion_actors.cli.bench import catalog
from aion_actors.cli.options import Options, absolute, not_a_url
from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue

_MAX_SCALE = 10
_ANSWER_SECONDS = 10
_MEASUREMENT_SECONDS = 60
_OWN = "Your own class"
_ONLY = (
    "Workloads, with commas between: mailbox, durable, "
    f"{', '.join(each.name for each in catalog.BUILT_IN)}. With --server: calls, casts."
)
_TIMEOUT = (
    f"The limit for one measurement ({_MEASUREMENT_SECONDS}s, more at a larger scale), or with "
    f"--server for one answer ({_ANSWER_SECONDS}s)."
)


def bench(
    options: Options,
    only: Annotated[list[str] | None, typer.Option(metavar="NAMES", help=_ONLY)] = None,
    scale: Annotated[
        float, typer.Option(metavar="X", help=f"Multiplies the work, by at most {_MAX_SCALE}.")
    ] = 1.0,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=1, help="Give the median of so many measurements.")
    ] = 1,
    folder: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="A folder on the disk to measure, in place of the temporary one."
        ),
    ] = None,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help=_TIMEOUT)] = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:CLASS", help="A Server, Entity or pykka actor.", rich_help_panel=_OWN
        ),
    ] = None,
    message: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help="What to send it: JSON, a plain word, @file, or - for stdin.",
            rich_help_panel=_OWN,
        ),
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="JSON",
            help="An argument of its init or constructor, or an entity's key. Repeat it for more.",
            rich_help_panel=_OWN,
        ),
    ] = None,
) -> None:
    """Measure messages and workflows beside asyncio and pykka, or a class of your own.

    It takes about half a minute, in a new folder that it removes, and never opens your store. It
    names the folder's file system and the time of a sync, and on Linux warns of a folder in memory,
    where syncs are free. If one measurement fails the others are still printed, and the exit code
    is 1, or 5 for a timeout.

    --server sends --message to your class for two seconds as calls, and to a new instance for two
    seconds as casts. It gives their rates, and the calls' latency. A Server is called by another
    process of its runtime, a pykka actor by another thread, and an Entity from asyncio, also 50
    calls at once. A handler that is missing, or that the message does not fit, is left out. A
    Server or an actor gets the same object each time, and must not change it.

    Your code really runs, thousands of times, with its activities and whatever they touch. What it
    prints is discarded. An entity gets the config's modules, settings, lifespan and executors, but
    a new store and no trees, schedules or tracing. A handler that raises gives exit code 3, or 4 if
    it stalls an entity.

    JSON: rows (workload, figure, unit, values), store (folder, file_system, sync_ms; or null),
    scale, repeats, method, errors.
    """
    if options.store is not None:
        raise typer.BadParameter("bench makes its own store; --folder chooses the disk")
    if not 0 < scale <= _MAX_SCALE:
        raise typer.BadParameter(f"--scale must be above 0 and at most {_MAX_SCALE}")
    if (server is None) != (message is None):
        raise typer.BadParameter("--server and --message go together")
    if server is None and (arg or options.config is not None):
        raise typer.BadParameter("--arg and --config need --server")
    workloads = catalog.select(catalog.BUILT_IN if server is None else catalog.OWN_CLASS, only)
    seconds = _MEASUREMENT_SECONDS * max(1, scale) if server is None else _ANSWER_SECONDS
    if timeout is not None and not (seconds := to_seconds(timeout, "--timeout")):
        raise InvalidValue("--timeout must be above zero")

    from aion_actors.cli.bench.measuring import Plan, measure
    from aion_actors.cli.bench.subject import Subject
    from aion_actors.cli.bench.table import show
    from aion_actors.cli.project.stopping import stoppable

    subject = None
    if server is not None and message is not None:
        if "://" in server or not all(server.rpartition(":")):
            raise InvalidValue(f"--server takes MODULE:CLASS, as in shop:Cart, not {server!r}")
        reader = Reader()
        values = reader.value(message, "--message"), reader.arguments(arg)
        subject = Subject(server, *values, options.config_file(), seconds)
    path = None if folder is None else absolute(not_a_url(folder, "--folder"))
    with stoppable():
        results = measure(Plan(workloads, scale, repeats, seconds, path, subject))
    show(results, as_json=options.json)
    if results.problems:
        raise typer.Exit(results.problems[0].code)
