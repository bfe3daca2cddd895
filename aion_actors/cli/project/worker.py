"""``aion worker``."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from aion_actors.cli.options import Options, prints_aside
from aion_actors.cli.project.http import read_token
from aion_actors.cli.project.logs import LogLevel, claim_stdout, log_to_stderr
from aion_actors.cli.project.stopping import Stopped, StopSignals
from aion_actors.cli.project.user_code import naming_the_line
from aion_actors.config.imports import Importer, loaded_activities
from aion_actors.engine.worker import Worker, is_http
from aion_actors.model.errors import InvalidValue
from aion_actors.model.text import printable
from aion_actors.operations.json_values import dumps
from aion_actors.workflow.activity import Activity

logger = logging.getLogger("aion_actors")

_WATCH_SECONDS = 0.2


def worker(
    options: Options,
    queues: Annotated[
        list[str], typer.Option("--queue", metavar="NAME", help="A queue to serve. Repeatable.")
    ],
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODULE[:ACTIVITY]]...", help="In place of the config's modules."),
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Attempts at once.")] = 4,
    lifespan: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="What gives activities their deps.")
    ] = None,
    interceptor: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="In place of the config's. Repeatable."),
    ] = None,
    tracing: Annotated[
        bool, typer.Option("--tracing", help="Make each attempt's span current.")
    ] = False,
    token: Annotated[
        str | None,
        typer.Option("--token", metavar="TOKEN", help="Shows in ps; prefer AION_TOKEN or a file."),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file that holds the API's token.")
    ] = None,
    log_level: LogLevel = "info",
) -> None:
    """Run the activities of some queues until SIGTERM or Ctrl-C.

    Here --store may also be the http:// or https:// address of an engine's API.

    With no module named, it serves every activity that the config's modules load, with the config's
    lifespan, interceptors, tracing and shutdown_grace. It prints Ready once it is at work.
    """
    with contextlib.suppress(Stopped):
        signals = StopSignals()
        log_to_stderr(log_level, as_json=options.json)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        with naming_the_line(), prints_aside():
            given = _named(targets) if targets else _configured(options, queues)
            if lifespan is not None:
                given["lifespan"] = Importer(Path.cwd()).attribute(lifespan)
            if interceptor:
                given["interceptors"] = list(map(Importer(Path.cwd()).interceptor, interceptor))
            if tracing:
                given["tracing"] = True
        store = options.store_location()
        if is_http(store) or (token, token_file) != (None, None):
            given["token"] = read_token(token, token_file)
        if not any(each.queue in queues for each in given["activities"]):
            logger.warning(
                "No activity of this worker has queue= for %s. Is their module named?",
                " or ".join(map(repr, queues)),
            )
        with (
            claim_stdout() if options.json else contextlib.nullcontext(sys.stdout) as stdout,
            Worker(store, queues=queues, concurrency=concurrency, **given) as it,
        ):
            names = sorted({each.name for each in given["activities"]})
            form = {"name": it.name, "queues": queues, "activities": names, "os_pid": os.getpid()}
            line = printable(f"Ready: worker of {', '.join(queues)}, with {', '.join(names)}")
            stdout.write(f"{dumps({'event': 'ready', **form}) if options.json else line}\n")
            stdout.flush()
            with contextlib.suppress(Stopped):
                while True:
                    signals.check()
                    time.sleep(_WATCH_SECONDS)
            logger.info("Stopping. A second signal stops at once")
        logger.info("Stopped")


def _named(targets: list[str]) -> dict[str, Any]:
    importer, activities = Importer(Path.cwd()), []
    for target in targets:
        if ":" in target:
            activities.append(importer.attribute(target))
            continue
        values = vars(importer.module(target)).values()
        if not (
            found := [each for each in values if type(each) is Activity and not each.is_remote]
        ):
            raise InvalidValue(f"the module {target!r} has no activity")
        activities += found
    return {"activities": activities}


def _configured(options: Options, queues: list[str]) -> dict[str, Any]:
    """Any loaded activity may be put in a queue where it is run, so the worker has them all."""
    config, activities = options.load_config(), []
    for variants in loaded_activities().values():
        real = [each for each in variants if not each.is_remote]
        activities += [each for each in real if each.queue in queues] or real[:1]
    if not activities:
        raise InvalidValue("the config's modules have no activity; name the module that has them")
    return {
        "activities": activities,
        "lifespan": config.lifespan,
        "shutdown_grace": config.settings.shutdown_grace,
        "interceptors": config.interceptors.all,
        "tracing": config.settings.tracing,
    }
