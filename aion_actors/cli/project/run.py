"""``aion run``."""

from __future__ import annotations

import contextlib
import shlex
from typing import Annotated, Any

import typer

from aion_actors.cli.arguments import Arguments, Headers, Reader, header_pairs
from aion_actors.cli.options import Options
from aion_actors.cli.output import note
from aion_actors.cli.project.logs import LogLevel, claim_stdout, log_to_stderr
from aion_actors.cli.project.stopping import Stopped, stoppable
from aion_actors.cli.project.user_code import find_workflow, naming_the_line, open_engine
from aion_actors.client.blocking_run import Run
from aion_actors.config.config import Config
from aion_actors.engine.client import Client
from aion_actors.engine.opened import Opened, with_tracing
from aion_actors.model.durations import wait_seconds
from aion_actors.model.errors import InvalidValue, WorkflowStalled
from aion_actors.model.limits import check_name
from aion_actors.model.settings import Settings
from aion_actors.model.text import printable
from aion_actors.operations.json_values import dumps, to_json
from aion_actors.operations.runs import arguments
from aion_actors.protocol.requests import CheckStart
from aion_actors.runtime.blocking import finish
from aion_actors.stores.opening import MEMORY, is_url
from aion_actors.workflow.definition import definition_of
from aion_actors.workflow.registry import Registry


def run(
    options: Options,
    target: Annotated[
        str, typer.Argument(metavar="MODULE:WORKFLOW", help="As in orders:Order or a/b.py:Order.")
    ],
    args: Arguments = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Given again, the run carries on.")
    ] = None,
    header: Headers = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Stop waiting after this long.")
    ] = None,
    log_level: LogLevel = "warning",
) -> None:
    """Run one workflow and print its result. It needs no config.

    With no config and no store the run is in memory. With a config it is on the configured engine,
    whose other runs go on meanwhile. With --store alone, a run of another module that wakes
    meanwhile stalls until an engine with its code starts.

    If an engine is serving the store, that engine runs the workflow with the code that it has
    loaded. If it stops, this process takes over. Beside live nodes on PostgreSQL, this process is
    only a client.

    The module's other workflows are loaded too, and what the code prints goes to stderr. Ctrl-C and
    SIGTERM do not cancel the run.
    """
    if "://" in target:
        raise InvalidValue("give MODULE:WORKFLOW, not a URL; a store is chosen with --store")
    seconds = None if timeout is None else wait_seconds(timeout, "--timeout")
    id = None if id is None else check_name(id, "--id")
    headers = header_pairs(header)
    log_to_stderr(log_level, as_json=options.json)
    with claim_stdout() as stdout, stoppable():
        with naming_the_line():
            config, workflow = _load(options, target)
        registry, kept = config.registry, config.store != MEMORY
        values = arguments(Reader(registry.limits.max_value_bytes).arguments(args))
        definition = definition_of(workflow)
        # A mistake in these should not cost an engine's start, which wakes other runs.
        definition.signature.pack(values, {}, registry.limits)
        with _open(config) as engine:
            if not kept:
                note("running in memory, so nothing is kept; --store FOLDER makes it durable")
            elif not engine.is_owner:
                _check_owner(engine, definition.name, seconds)
            started = engine.start(workflow, *values, id=id, headers=headers)
            if kept and id is None:
                note(f"started {started.id}")
            result = to_json(_result(started, seconds, kept))
            if options.json or not isinstance(result, str):
                result = dumps(result, indent=2 if stdout.isatty() else None)
            print(*map(printable, result.removesuffix("\n").split("\n")), sep="\n", file=stdout)


def _load(options: Options, target: str) -> tuple[Config, Any]:
    if options.config_file() is None:
        settings, store = Settings(), options.given_store()
        config = Config(MEMORY if store is None else store, Registry((), settings.limits), settings)
    else:
        config = options.load_config()
    workflow, beside = find_workflow(target)
    for each in beside:
        config.registry.load(definition_of(each, entity=True))
    return config, workflow


def _open(config: Config) -> Opened:
    """As a node, it would take a share of a live cluster's runs, whose code it may lack."""
    if is_url(config.store):
        interceptors = with_tracing(config.interceptors, config.settings.tracing)
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(Client(config.store, interceptors=interceptors.all))
            if client._endpoint.has_engine():
                stack.pop_all()
                return client
    return open_engine(config)


def _check_owner(engine: Opened, name: str, seconds: float | None) -> None:
    """The owner runs it, and would accept a workflow that it lacks only to stall it."""
    try:
        finish(engine._gateway.ask(CheckStart(name, [], None), seconds))
    except InvalidValue:
        raise InvalidValue(
            f"another engine is serving this store, and it has not loaded workflow {name!r}; add "
            "the module to its config and restart it, or give another --store"
        ) from None
    note("another engine is serving this store, and runs the workflow with the code that it has")


def _result(started: Run[Any], seconds: float | None, kept: bool) -> Any:
    again = f"; repeat the command with --id {shlex.quote(started.id)} to carry on" if kept else ""
    try:
        return started.result(seconds)
    except TimeoutError as error:
        raise TimeoutError(f"{error}{again}") from None
    except WorkflowStalled as error:
        # The engine has logged the traceback.
        raise WorkflowStalled(f"workflow {started.id!r} has stalled: {error.reason}") from None
    except Stopped:
        note(f"stopping{again}")
        raise
