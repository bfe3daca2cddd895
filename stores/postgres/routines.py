"""The stored routines, whose names end in a revision so that releases can run side by side.

The tables and the fences are the stored format. The routines are not: each release calls its own.
"""

from __future__ import annotations

import re
from importlib import resources

REVISION = 2
"""Raised by every release that changes data.sql or leases.sql."""


def read(name: str) -> bytes:
    return (resources.files(__package__) / f"{name}.sql").read_bytes()


SOURCE = read("data") + read("leases")

_NAMES = re.findall(rb"CREATE (?:FUNCTION|PROCEDURE) (\w+)", SOURCE)
_MENTION = re.compile(rb"\b(%s)(?=\()" % b"|".join(_NAMES))


def revised(statements: bytes, revision: int = REVISION) -> bytes:
    """With each routine under its stored name, such as ``write_r1``."""
    return _MENTION.sub(rb"\1_r%d" % revision, statements)
