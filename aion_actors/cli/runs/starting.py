"""``aion start``."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

from aion_actors.cli.arguments import Arguments, Headers, header_pairs
from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import note
from aion_actors.cli.runs.calls import Key
from aion_actors.cli.runs.common import (
    Timeout,
    explain_wait,
    print_outcome,
    print_value,
    reader_for,
)
from aion_actors.cli.runs.finding import WorkflowWord, find_workflow
from aion_actors.client.run import AsyncRun
from aion_actors.engine.client import Client
from aion_actors.model.durations import wait_seconds
from aion_actors.model.status import Status
from aion_actors.operations.json_values import to_json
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
    header: Headers = None,
    run_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="End the run if it takes longer.")
    ] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Begin after a duration, or at a time.")
    ] = None,
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="Wait in this queue.")] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="In a queue, groups take turns.")
    ] = None,
    priority: Annotated[
        int | None, typer.Option(metavar="N", help="The lowest number goes first.")
    ] = None,
    queue_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="End the run if it waits longer.")
    ] = None,
    signal: Annotated[
        str | None,
        typer.Option(metavar="NAME[=PAYLOAD]", help="Start the run if need be, and signal it."),
    ] = None,
    key: Key = None,
    reuse: Annotated[
        str | None,
        typer.Option(metavar="ended|failed", help="Start anew if the id's run has ended so."),
    ] = None,
    debounce: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Put the start off. The last arguments win."),
    ] = None,
    debounce_max: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Put it off no longer than this in all."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print the result.")] = False,
    timeout: Timeout = None,
) -> None:
    """Start a run, and print its id.

    A module is imported from the config's folder, or else the current one. The name and the
    arguments are checked before anything is recorded: by the engine if one is up, and otherwise
    against the config's modules. With --store and no --config there are no modules, so with no
    engine up a wrong name stalls its run.
    """
    if timeout is not None:
        if not wait:
            raise typer.BadParameter("--timeout needs --wait; --run-timeout limits the run itself")
        wait_seconds(timeout, "timeout")
    if key is not None and signal is None:
        raise typer.BadParameter("--key needs --signal; --id makes a start safe to repeat")
    is_new = options.store_is_vacant()
    with contextlib.ExitStack() as stack:
        # A start that is refused must not leave a new store behind, so it is rehearsed in memory.
        client = Client(MemoryStore()) if is_new else options.client(create=True)
        operations = Operations(stack.enter_context(client).aio)
        reader = reader_for(operations)
        values, attributes = reader.arguments(args), reader.attributes(attr)
        code = find_workflow(options, operations, workflow)
        first_signal = None
        if signal is not None:
            name, has_payload, word = signal.partition("=")
            first_signal = (name, reader.value(word, "the payload") if has_payload else None, key)

        def begin(on: Operations) -> AsyncRun[Any]:
            started = on.runs.begin(
                code,
                values,
                id=id,
                attributes=attributes,
                headers=header_pairs(header),
                run_timeout=run_timeout,
                delay=delay,
                queue=queue,
                group=group,
                priority=priority,
                queue_timeout=queue_timeout,
                signal=first_signal,
                reuse=reuse,
                debounce=debounce,
                debounce_max=debounce_max,
            )
            return complete(started)

        handle = begin(operations)
        if is_new:
            operations = stack.enter_context(options.operations(create=True))
            handle = begin(operations)
        run = complete(operations.runs.summary(handle))
        if wait:
            if id is None:
                note(f"started {run.id}")
            if run.status in (Status.QUEUED, Status.RUNNING, Status.PAUSED):
                explain_wait(operations, timeout)
            print_value(options, to_json(complete(handle.result(timeout))))
            return
        if run.status.ended:
            note(f"this run was started before, and has ended as {run.status}")
        elif not operations.has_engine():
            where = f" in a new store, {options.shown_store()}," if is_new else ""
            note(f"no engine is running, so this is queued{where} for the next one")
        print_outcome(options, run, run.id)
