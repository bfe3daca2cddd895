"""Telling a URL from a path, and showing either without its secrets."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

POSTGRES_PREFIXES = ("postgresql://", "postgres://")

# One slash is enough, because a URL that has been through pathlib has lost the other.
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+._-]+)(:[a-z0-9+]+)?:/", re.IGNORECASE)
# The last choice is a login whose scheme is missing or mistyped, as in "ann:secret@db/shop".
# It may have kept its quotes or a "store=", but in JSON an email address is far likelier.
_CONNECTION_STRING = re.compile(
    r"://|(^|[\s;?&])((ssl)?password|dbname)\s*="
    r"|^\s*(postgres(ql)?/+|//)?(?![{\[])[^/:@\s]+:.*@",
    re.IGNORECASE,
)
_HOST = r"(?:\[[\w:.%]+\]|[\w.%~-]*)(?::[0-9]{0,5})?"
# Strict, since a password with a bare "@", "/" or "?" spills into the parts that get shown.
_URL = re.compile(
    rf"(?P<scheme>[a-z]+://)(?P<login>[^@/?]*@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?=&;]*)?)"
    r"(?:\?(?P<query>[^@]*))?"
)
_HARMLESS_KEYS = {"host", "hostaddr", "port", "dbname", "service", "sslmode"}
_HARMLESS_KEYS |= {"aion_schema", "aion_shards", "aion_lease"}


class UrlParts(NamedTuple):
    """Still percent-encoded."""

    scheme: str
    login: str
    place: str
    query: list[str]


def scheme_of(text: str) -> str | None:
    return url[1] if (url := _SCHEME.match(text)) else None


def is_url(location: object) -> bool:
    """Whether `location` is meant as a URL, though perhaps not one that can be opened."""
    return isinstance(location, str | os.PathLike) and scheme_of(os.fspath(location)) is not None


def is_connection_string(text: str) -> bool:
    return _CONNECTION_STRING.search(text) is not None


def split_url(text: str) -> UrlParts | None:
    """None unless it is certain which part is which."""
    if url := _URL.fullmatch(text):
        query = [pair for pair in (url["query"] or "").split("&") if pair]
        return UrlParts(url["scheme"], url["login"] or "", url["place"], query)
    return None


def shown(location: object) -> str:
    """`location` with no user, password or other secret, however malformed it is."""
    if not isinstance(location, str | os.PathLike):
        return repr(location)
    text: str = os.fspath(location)
    if (scheme := scheme_of(text)) is None:
        return "<a connection string>" if is_connection_string(text) else text
    if not text.startswith(POSTGRES_PREFIXES) or (url := split_url(text)) is None:
        return f"{scheme}://..."
    query = "&".join(
        pair
        for pair in url.query
        if unquote(pair.partition("=")[0]) in _HARMLESS_KEYS and pair.count("=") == 1
    )
    return url.scheme + url.place + (query and f"?{query}")
