"""Keeps what users put in exceptions from acting on whoever reads our log."""

from __future__ import annotations

import logging
import traceback

from aion_actors.model.text import printable


def escape_traceback(record: logging.LogRecord) -> bool:
    """A filter that formats a record's traceback itself, indented so no line passes for a record.

    `exc_info` stays, for handlers that want the exception.
    """
    if record.exc_info and record.exc_info[1] is not None:
        lines = "".join(traceback.format_exception(record.exc_info[1])).rstrip().split("\n")
        record.exc_text = "\n".join(f"  {printable(line)}" for line in lines)
    return True
