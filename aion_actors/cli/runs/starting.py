"""``aion start``."""

from __future__ import annotations

import contextlib
from typing import Annotated

import typer

from aion_actors.cli.arguments import Arguments
from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import note
from aion_actors.cli.runs.calls import print_result
from aion_actors.cli.runs.common import Timeout, print_outcome, reader_for
from aion_actors.cli.runs.finding import WorkflowWord, find_workflow
from aion_actors.engine.client import Client
from aion_actors.model.durations import wait_seconds
from aion_actors.operations.forms import RunSummary
from aion_actors.operations.verbs import Operations
from aion_actors.stores.memory import MemoryStore


def start(
    options: Options,
    workflow: WorkflowWord,
    args: Arguments = None,
    id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="With an id, a start can be repeated safely."),
    ] = None,
    attr: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A search attribute. May be repeated."),
    ] = None,
    run_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="End the run if it takes longer.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print the result.")] = False,
    timeout: Timeout = None,
) -> None:
    """Start a run, and print its id."""
    if timeout is not None:
        if not wait:
            raise typer.BadParameter("--timeout needs --wait; --run-timeout limits the run itself")
        wait_seconds(timeout, "timeout")
    is_new = options.store_is_vacant()
    with contextlib.ExitStack() as stack:
        # A start that is refused must not leave a new store behind, so it is rehearsed in memory.
        client = Client(MemoryStore()) if is_new else options.client(create=True)
        operations = Operations(stack.enter_context(client).aio)
        reader = reader_for(operations)
        values, attributes = reader.arguments(args), reader.attributes(attr)
        code = find_workflow(options, operations, workflow)

        def begin(on: Operations) -> RunSummary:
            return complete(
                on.runs.start(code, values, id=id, attributes=attributes, run_timeout=run_timeout)
            )

        run = begin(operations)
        if is_new:
            operations = stack.enter_context(options.operations(create=True))
            run = begin(operations)
        if wait:
            if id is None:
                note(f"started {run.id}")
            print_result(options, operations, run.id, timeout)
            return
        if run.status.ended:
            note(f"this run was started before, and has ended as {run.status}")
        elif not operations.has_engine():
            where = f" in a new store, {options.shown_store()}," if is_new else ""
            note(f"no engine is running, so this is queued{where} for the next one")
        print_outcome(options, run, run.id)
