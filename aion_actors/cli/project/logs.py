"""The standard streams of a process that runs users' code."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from datetime import UTC, datetime
from typing import IO, Annotated

import typer

from aion_actors.model.choices import choose
from aion_actors.model.text import printable
from aion_actors.operations.json_values import dumps

_LEVELS = ("debug", "info", "warning", "error", "critical")
_RUN_KEYS = ("workflow_id", "run_id")

LogLevel = Annotated[
    str, typer.Option("--log-level", metavar="LEVEL", help=f"One of {', '.join(_LEVELS)}.")
]


def log_to_stderr(level: str, *, as_json: bool) -> None:
    """Take every logger's records, the user's too."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines() if as_json else _Text())
    logging.basicConfig(level=choose(level, _LEVELS, "--log-level").upper(), handlers=[handler])
    logging.captureWarnings(True)
    if logging.root.level == logging.INFO:
        # Its greetings come from a logger named "uvicorn.error", and read as errors.
        logging.getLogger("uvicorn").setLevel(logging.WARNING)


def claim_stdout() -> IO[str]:
    """The real stdout. What any thread or child process prints from now on goes to stderr."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return ours


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = f"{_time(record):%Y-%m-%dT%H:%M:%S}.{int(record.msecs):03d}Z"
        source = record.name
        if (workflow_id := getattr(record, "workflow_id", None)) is not None:
            source += f" [{workflow_id}]"
        text = f"{time} {record.levelname} {source}: {record.getMessage()}\n{_traceback(record)}"
        # Indented, so that no line of a message passes for a record.
        return "\n  ".join(map(printable, text.rstrip().split("\n")))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        form = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: str(getattr(record, key)) for key in _RUN_KEYS if hasattr(record, key)},
        }
        return dumps(form | {"traceback": trace} if (trace := _traceback(record)) else form)


def _time(record: logging.LogRecord) -> datetime:
    return datetime.fromtimestamp(record.created, UTC)


def _traceback(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    return "" if error is None else "".join(traceback.format_exception(error))
