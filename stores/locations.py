"""Telling a URL from a path, and showing either without its secrets."""

from __future__ import annotations

import contextlib
import os
import re

from aion_actors.model.errors import StoreError

# SQLAlchemy's URLs name a driver, which means nothing here.
_DRIVERS = ("", "+psycopg", "+psycopg_async", "+psycopg2", "+psycopg2cffi", "+asyncpg", "+pg8000")
POSTGRES_PREFIXES = tuple(
    f"{scheme}{driver}://" for scheme in ("postgresql", "postgres") for driver in _DRIVERS
)

# One slash is enough, because a URL that has been through pathlib has lost the other.
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+._-]+)(:[a-z0-9+]+)?:/", re.IGNORECASE)
# The last choice is a login whose scheme is missing or mistyped, as in "ann:secret@db/shop".
# It may have kept its quotes or a "store=", but in JSON an email address is far likelier.
_CONNECTION_STRING = re.compile(
    r"://|(^|[\s;?&])((ssl)?password|dbname)\s*="
    r"|^\s*(postgres(ql)?/+|//)?(?![{\[])[^/:@\s]+:.*@",
    re.IGNORECASE,
)


def scheme_of(text: str) -> str | None:
    return url[1] if (url := _SCHEME.match(text)) else None


def is_url(location: object) -> bool:
    """Whether `location` is meant as a URL, though perhaps not one that can be opened."""
    return isinstance(location, str | os.PathLike) and scheme_of(os.fspath(location)) is not None


def is_connection_string(text: str) -> bool:
    return _CONNECTION_STRING.search(text) is not None


def shown(location: object) -> str:
    """`location` with no user, password or other secret, however malformed it is."""
    if not isinstance(location, str | os.PathLike):
        return repr(location)
    text: str = os.fspath(location)
    if (scheme := scheme_of(text)) is None:
        return "<a connection string>" if is_connection_string(text) else text
    if text.startswith(POSTGRES_PREFIXES):
        with contextlib.suppress(ImportError, StoreError):
            from aion_actors.stores.postgres.address import parse

            return parse(text).shown
    return f"{scheme}://..."
