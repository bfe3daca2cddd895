"""The command's entry point."""

from __future__ import annotations

import io
import os
import sys
import warnings

import typer

from aion_actors.cli.exits import ExitCode, report
from aion_actors.cli.index import root


def main() -> None:
    # A stream that the shell has closed is None.
    sys.stdout = sys.stdout or io.TextIOWrapper(io.BytesIO())
    sys.stderr = sys.stderr or io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
        code = ExitCode.INTERRUPTED
    except BrokenPipeError:
        code = ExitCode.PIPE_CLOSED
    except Exception as error:
        code = report(error)
    _settle_stdout()
    sys.exit(code)


def _run(words: list[str]) -> int:
    """Typer's own entry would print errors as panels, and choose the exit codes."""
    command = root()
    try:
        with command.make_context("aion", words) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    return ExitCode.OK


def _settle_stdout() -> None:
    """If what is buffered cannot be written, drop it, or Python would complain as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
