"""``aion signal``, ``query``, ``update`` and ``result``."""

from __future__ import annotations

import contextlib
from typing import Annotated

import typer

from aion_actors.cli.arguments import Arguments
from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import note
from aion_actors.cli.runs.bulk import Many, ManyOptions, OptionalId, act_on_many
from aion_actors.cli.runs.common import (
    Id,
    Timeout,
    explain_wait,
    print_change,
    print_value,
    reader_for,
)
from aion_actors.client.bulk import Action
from aion_actors.model.errors import Failure, WorkflowFailed, WorkflowNotFound
from aion_actors.model.failures import class_name_of
from aion_actors.model.status import Status
from aion_actors.operations.verbs import Operations

Name = Annotated[str, typer.Argument(metavar="NAME", help="Its name in the workflow.")]
Key = Annotated[
    str | None,
    typer.Option("--key", metavar="KEY", help="A repeat with the same key takes effect once."),
]


def signal(
    options: Options,
    id: OptionalId = None,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Its name in the workflow.")
    ] = None,
    payload: Annotated[
        str | None,
        typer.Argument(metavar="PAYLOAD", help="JSON, a plain word, @file, or - for stdin."),
    ] = None,
    key: Key = None,
    hold: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Keep it so long, if the id has no run yet."),
    ] = None,
    *,
    many: ManyOptions,
) -> None:
    """Send a signal to a run, or to all that pass the filters."""
    # With filters there is no id, so each word has been taken for the one before it.
    if many.is_given and id is not None and payload is None and hold is None:
        _signal_many(options, many, id, name, key)
        return
    if many.is_given or id is None or name is None:
        raise typer.BadParameter(
            "give ID NAME [PAYLOAD]; or filters, with NAME [PAYLOAD] and no --hold"
        )
    with options.operations() as operations:
        run = None
        with contextlib.suppress(*(() if hold is None else (WorkflowNotFound,))):
            run = complete(operations.runs.get(id))
        value = None if payload is None else reader_for(operations).value(payload, "the payload")
        complete(operations.runs.signal(id, name, value, key, hold))
        # The signal may have ended the run, and its retention removed it.
        with contextlib.suppress(WorkflowNotFound):
            run = complete(operations.runs.get(id))
        line = f"holding {name} for {id}" if run is None else f"sent {name} to {id}"
        print_change(options, run, line, queued=not operations.has_engine())
        if problem := complete(operations.runs.misfit(id, name, value)):
            note(f"the run has set it aside, because its payload does not fit: {problem}")


def _signal_many(
    options: Options, many: Many, name: str, payload: str | None, key: str | None
) -> None:
    def make_action(operations: Operations) -> Action:
        if payload is not None and _is_an_id(operations, name):
            raise typer.BadParameter(f"{name!r} is a run's id; give either an ID, or filters")
        value = None if payload is None else reader_for(operations).value(payload, "the payload")
        return complete(operations.bulk.signalling(name, value, key))

    act_on_many(options, many, make_action, f" with {name!r}")


def _is_an_id(operations: Operations, word: str) -> bool:
    """``ID NAME`` beside a filter would send the id, as a signal's name, to every run."""
    try:
        complete(operations.runs.get(word))
    except WorkflowNotFound:
        return False
    return True


def query(
    options: Options,
    id: Id,
    name: Name,
    args: Arguments = None,
    timeout: Timeout = "10s",
    allow_ended: Annotated[
        bool, typer.Option("--allow-ended", help="Replay a run that has ended to answer.")
    ] = False,
) -> None:
    """Ask a run about its state, and print the answer."""
    with options.operations() as operations:
        complete(operations.runs.get(id))
        values = reader_for(operations).arguments(args)
        explain_wait(operations, timeout)
        asked = operations.runs.query(id, name, values, timeout=timeout, allow_ended=allow_ended)
        print_value(options, complete(asked))


def update(
    options: Options,
    id: Id,
    name: Name,
    args: Arguments = None,
    key: Key = None,
    timeout: Timeout = None,
) -> None:
    """Call a run's update handler, and print what it returns.

    An update that has timed out may still be handled. One that its validator refuses is not
    recorded: the exit code is 3 if the validator raised a Failure, and otherwise 1.

    An entity takes `aion update ID handle_call MESSAGE`, once code has sent it its first message.
    """
    with options.operations() as operations:
        run = complete(operations.runs.get(id))
        values = reader_for(operations).arguments(args)
        if not run.status.ended:
            explain_wait(operations, timeout)
        try:
            value = complete(operations.runs.update(id, name, values, key=key, timeout=timeout))
        except TimeoutError as error:
            raise TimeoutError(f"{error}; the update may still be handled") from None
        except Failure as failure:
            problem = f"{class_name_of(failure)}: {failure}".removesuffix(": ")
            raise WorkflowFailed(f"update {name!r} failed: {problem}") from None
        print_value(options, value)


def result(options: Options, id: Id, timeout: Timeout = None) -> None:
    """Wait for a run to end, and print its result.

    It also stops waiting if the run stalls.
    """
    with options.operations() as operations:
        print_result(options, operations, id, timeout)


def print_result(options: Options, operations: Operations, id: str, timeout: str | None) -> None:
    if complete(operations.runs.get(id)).status in (Status.QUEUED, Status.RUNNING, Status.PAUSED):
        explain_wait(operations, timeout)
    print_value(options, complete(operations.runs.result(id, timeout)))
