"""How the command ends: its exit codes, and the one line that an error gets."""

from __future__ import annotations

import enum
import os
import re
import reprlib
import sys
import traceback
from pathlib import Path

import typer

from aion_actors.cli.output import note
from aion_actors.model.errors import FAILURES, AionError, Failure, WorkflowFailed, WorkflowStalled
from aion_actors.model.misfits import brief
from aion_actors.stores.locations import is_connection_string, shown

# As in "user:ann@example.com" or "order:12/item@3". A login can look like the first, so only an
# error about a run shows these.
_LIKELY_ID = re.compile(r"(?!postgres(ql)?[:/])[\w.:/+-]+@(([\w-]+\.)+[a-z]+|\d+)", re.IGNORECASE)
_URL = re.compile(r"postgres(ql)?(\+\w+)?://.*", re.IGNORECASE | re.DOTALL)


class ExitCode(enum.IntEnum):
    """Scripts rely on these. The last two are what a shell gives for SIGINT and SIGPIPE."""

    OK = 0
    ERROR = 1
    USAGE = 2
    FAILED = 3
    STALLED = 4
    TIMEOUT = 5
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def report(error: BaseException) -> int:
    """Say what went wrong, and return the exit code for it."""
    if os.environ.get("AION_DEBUG"):
        sys.stderr.write(without_passwords("".join(traceback.format_exception(error))))
    if isinstance(error, typer.TyperException):
        return _report_usage(error)
    is_about_a_run = isinstance(error, (*FAILURES, WorkflowFailed, WorkflowStalled))
    note(without_passwords(_line(error), keep_ids=is_about_a_run))
    match error:
        case WorkflowFailed() | Failure():
            return ExitCode.FAILED
        case WorkflowStalled():
            return ExitCode.STALLED
        case TimeoutError():
            return ExitCode.TIMEOUT
    return ExitCode.ERROR


def without_passwords(text: str, *, keep_ids: bool = False) -> str:
    """A store's URL that was put in the wrong place is repeated as whatever it was taken for."""
    for word in sys.argv[1:]:
        value = word.partition("=")[2] if word.startswith("--") else word
        is_id = keep_ids and _LIKELY_ID.fullmatch(value)
        if url := _URL.search(word):
            value = url[0]
        elif is_id or "://" in value or not is_connection_string(value):
            continue
        quoted = (quote(value)[1:-1] for quote in (repr, reprlib.repr, brief))
        for spelling in (value, str(Path(value)), *quoted):
            text = text.replace(spelling, shown(value))
    return text


def _line(error: BaseException) -> str:
    if isinstance(error, WorkflowStalled):
        return str(error).removesuffix(error.traceback.rstrip()).rstrip()
    # A business failure's class says as much as its message.
    if isinstance(error, AionError | OSError) and not isinstance(error, Failure):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _report_usage(error: typer.TyperException) -> int:
    # With no command at all there is no message: the help has been printed in its place.
    if message := without_passwords(error.format_message().strip()):
        context = getattr(error, "ctx", None)
        path = "aion" if context is None else context.command_path
        stop = "" if message.endswith((".", "?", "?)")) else "."
        note(f"{message}{stop} See `{path} --help`.")
    return ExitCode.USAGE
