"""The parameters and the ways of reporting that several commands share."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from aion_actors.cli.arguments import Reader
from aion_actors.cli.options import Options
from aion_actors.cli.output import Styled, note, on_terminal, print_json, print_line
from aion_actors.model.status import Status
from aion_actors.operations.forms import Json
from aion_actors.operations.json_values import dumps

if TYPE_CHECKING:
    from aion_actors.operations.verbs import Operations

Id = Annotated[str, typer.Argument(metavar="ID", help="The workflow id.")]
Timeout = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Stop waiting after this long, such as 30s or 5m."),
]
MaxValueBytes = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Leave out values that are larger.")
]

_STYLES = {
    Status.QUEUED: "blue",
    Status.RUNNING: "cyan",
    Status.PAUSED: "yellow",
    Status.STALLED: "bold red",
    Status.COMPLETED: "green",
    Status.FAILED: "red",
    Status.TIMED_OUT: "red",
}


def styled_status(status: Status) -> Styled:
    return Styled(status.value, _STYLES.get(status, "dim"))


def reader_for(operations: Operations) -> Reader:
    return Reader(operations.limits.max_value_bytes)


def print_outcome(options: Options, form: object, line: str) -> None:
    if options.json:
        print_json(form)
    else:
        print_line(line)


def print_change(options: Options, form: object, line: str, *, queued: bool) -> None:
    """What is only queued has not happened, so `line` would not be true of it."""
    if queued:
        note("no engine is running, so this is queued for the next one")
    if options.json or not queued:
        print_outcome(options, form, line)


def print_value(options: Options, value: Json) -> None:
    """As JSON, except that without ``--json`` a string is printed bare."""
    if options.json:
        print_json(value)
        return
    text = value if isinstance(value, str) else dumps(value, indent=2 if on_terminal() else None)
    for line in text.removesuffix("\n").split("\n"):
        print_line(line)


def explain_wait(operations: Operations, timeout: str | None) -> None:
    """A script that has set a timeout learns the same from its error."""
    if not operations.has_engine() and (timeout is None or sys.stderr.isatty()):
        note("no engine is running; waiting for one, such as `aion serve`")
