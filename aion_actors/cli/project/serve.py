"""``aion serve``."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import sys
import time
from pathlib import Path
from typing import IO, Annotated

import typer

from aion_actors.cli.options import Options
from aion_actors.cli.project.http import MAX_PORT, Http, address, read_token
from aion_actors.cli.project.logs import LogLevel, claim_stdout, log_to_stderr
from aion_actors.cli.project.stopping import Stopped, StopSignals
from aion_actors.cli.project.user_code import naming_the_line, open_engine
from aion_actors.engine.engine import Engine
from aion_actors.engine.opened import Opened
from aion_actors.model.errors import AionError, Closed
from aion_actors.model.text import printable
from aion_actors.operations.json_values import dumps
from aion_actors.stores.opening import MEMORY, shown

logger = logging.getLogger("aion_actors")

_PANEL = "HTTP"
_WATCH_SECONDS = 0.2
# At Python's own threshold, the collector takes about a tenth of a busy engine's time.
_YOUNG_OBJECTS = 20_000
_ROLES = {
    "owner": "owner of",
    "standby": "standing by for",
    "client": "client of",
    "node": "node of",
}


def _option(name: str, metavar: str | None, help: str) -> object:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel=_PANEL)


def serve(
    options: Options,
    log_level: LogLevel = "info",
    http: Annotated[
        str | None,
        _option("--http", "[[HOST:]PORT]", "Serve the API and dashboard; alone, on port 8642."),
    ] = None,
    host: Annotated[
        str | None, _option("--host", "HOST", "Any but a loopback address needs a token.")
    ] = None,
    port: Annotated[int | None, _option("--port", "PORT", "0 picks a free one.")] = None,
    allowed_hosts: Annotated[
        list[str] | None, _option("--allow-host", "NAME", "Also accept this Host. Repeatable.")
    ] = None,
    token: Annotated[
        str | None, _option("--token", "TOKEN", "Shows in ps; prefer AION_TOKEN or a file.")
    ] = None,
    token_file: Annotated[
        Path | None, _option("--token-file", "FILE", "A file that holds the token.")
    ] = None,
    no_engine: Annotated[
        bool, _option("--no-engine", None, "Serve HTTP only, and run no workflows.")
    ] = False,
) -> None:
    """Run the engine until SIGTERM or Ctrl-C.

    If another engine owns the folder, this one stands by. On PostgreSQL it joins as a node. Once it
    is up it prints one Ready line. Logs go to stderr. After importing your modules it calls
    gc.freeze(), and raises the collector's first threshold to 20,000.

    A signal stops HTTP, gives running activities shutdown_grace (10s) to finish, cancels no run,
    and exits with 0, during start-up too. Give a service manager a longer stop timeout than that. A
    second signal exits at once, which is as safe as a crash. If the engine stops by itself, the
    exit code is 1.

    --http needs the web extra, and listens on 127.0.0.1 by default. IPv6 goes in brackets. --host
    and --port imply it. --store with no config implies --no-engine.

    JSON: event, role (owner, standby, client or node), store, url, os_pid. Each log record is then
    a line with time, level, logger, message and, where they apply, workflow_id, run_id and
    traceback. What your code prints then goes to stderr.
    """
    with contextlib.suppress(Stopped):
        signals, web = StopSignals(), None
        if port is not None and not 0 <= port <= MAX_PORT:
            raise typer.BadParameter(f"{port} is not from 0 to {MAX_PORT}", param_hint="--port")
        if (http, host, port) != (None, None, None):
            web = Http(
                *address(http, host, port), allowed_hosts or (), read_token(token, token_file)
            )
            no_engine |= options.config_file() is None and options.given_store() is not None
        elif no_engine or allowed_hosts or (token, token_file) != (None, None):
            raise typer.BadParameter("--no-engine, --allow-host and a token need --http")
        log_to_stderr(log_level, as_json=options.json)
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Under a service manager, an activity's prints would otherwise come hours late.
            sys.stdout.reconfigure(line_buffering=True)
        with claim_stdout() if options.json else contextlib.nullcontext(sys.stdout) as stdout:
            _Service(options, signals, stdout).run(web, no_engine)


def _role(opened: Opened) -> str:
    if not isinstance(opened, Engine):
        return "client"
    if opened._endpoint.store.is_cluster:
        return "node"
    return "owner" if opened.is_owner else "standby"


class _Service:
    def __init__(self, options: Options, signals: StopSignals, stdout: IO[str]) -> None:
        self._options = options
        self._signals = signals
        self._stdout = stdout
        self._opened: Opened | None = None

    def run(self, web: Http | None, no_engine: bool) -> None:
        with contextlib.ExitStack() as closed_last, contextlib.ExitStack() as closed_first:
            # It binds first, so that no workflow runs in a process that is about to be refused.
            url = closed_first.enter_context(web.server(self._source)).url if web else None
            opened, store = self._open(no_engine)
            self._opened = closed_last.enter_context(opened)
            self._signals.check()
            self._announce(opened, shown(store), url)
            try:
                self._wait_for_death(opened)
            except Stopped:
                logger.info("Stopping. A second signal stops at once")
            else:
                closed_first.close()
                # What is left of it may not close cleanly, and that would hide the cause.
                with contextlib.suppress(Exception):
                    closed_last.close()
                raise AionError("the engine has stopped by itself. No run is lost; start it again")
        logger.info("Stopped")

    def _source(self) -> Opened:
        if self._opened is None:
            raise Closed("the engine is still starting")
        return self._opened

    def _open(self, no_engine: bool) -> tuple[Opened, object]:
        if no_engine:
            return self._options.client(), self._options.store_location()
        with naming_the_line():
            config = self._options.load_config()
        self._signals.check()
        if not config.registry.names and not config.trees:
            logger.warning("No workflow is loaded; name their modules in the config's modules")
        if config.store == MEMORY:
            logger.warning("The store is in memory, so nothing is kept")
        gc.collect()
        gc.freeze()
        if 0 < gc.get_threshold()[0] < _YOUNG_OBJECTS:
            gc.set_threshold(_YOUNG_OBJECTS)
        return open_engine(config), config.store

    def _announce(self, opened: Opened, store: str, url: str | None) -> None:
        role = _role(opened)
        if self._options.json:
            form = {"role": role, "store": store, "url": url, "os_pid": os.getpid()}
            line = dumps({"event": "ready", **form})
        else:
            line = printable(f"Ready: {_ROLES[role]} {store}{f', at {url}' if url else ''}")
        # One write, since activities may be printing already.
        self._stdout.write(f"{line}\n")
        self._stdout.flush()

    def _wait_for_death(self, opened: Opened) -> None:
        endpoint = opened._endpoint
        while not endpoint.closed and endpoint.scheduler.actor.thread.is_alive():
            self._signals.check()
            time.sleep(_WATCH_SECONDS)
