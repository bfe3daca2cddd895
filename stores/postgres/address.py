"""What a URL says: where the server is, and which store on it."""

from __future__ import annotations

import contextlib
import os
import re
from hashlib import blake2b
from urllib.parse import unquote

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict

from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue, StoreError
from aion_actors.stores.locations import POSTGRES_PREFIXES, shown, split_url

DEFAULT_SHARDS = 64
MAX_SHARDS = 1024

_OUR_KEYS = ("aion_schema", "aion_shards", "aion_lease")
_MAX_NAME_BYTES = 63
_MIN_LEASE_SECONDS, _MAX_LEASE_SECONDS = 0.1, 3600
_DEFAULTS = {
    "fallback_application_name": "aion",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_MALFORMED = (
    "the PostgreSQL URL is malformed; write postgresql://user:password@host:port/database?key=value"
    ", and percent-encode any @ / ? & = % or space within a part (@ is %40)"
)


@attrs.frozen
class Address:
    shown: str
    parameters: dict[str, str] = attrs.field(repr=False)
    """For libpq."""
    schema: str
    shard_count: int | None
    lease_seconds: float

    @property
    def digest(self) -> bytes:
        """Stands for the schema where a name must be short and plain."""
        return blake2b(self.schema.encode(), digest_size=8, person=b"aion-actors").digest()

    @property
    def channel(self) -> str:
        return f"aion_{self.digest.hex()}"


def parse(url: str) -> Address:
    if not url.isprintable():
        raise StoreError(
            "the PostgreSQL URL is malformed: it has a line break or another invisible character, "
            "perhaps at its end"
        )
    parts = split_url(url) if url.startswith(POSTGRES_PREFIXES) else None
    if parts is None:
        raise StoreError(_MALFORMED)
    ours, theirs = _sort_keys(parts.query)
    given = None
    # libpq's complaint quotes the URL, so it must not even become the context of ours.
    with contextlib.suppress(psycopg.Error, UnicodeError):
        given = conninfo_to_dict(f"{parts.scheme}{parts.login}{parts.place}?{'&'.join(theirs)}")
    if given is None:
        raise StoreError(_MALFORMED)
    parameters = _DEFAULTS | {key: str(value) for key, value in given.items()}
    parameters["client_encoding"] = "UTF8"
    if "PGCONNECT_TIMEOUT" not in os.environ:
        parameters.setdefault("connect_timeout", "5")
    if "," in parameters.get("host", ""):
        parameters.setdefault("target_session_attrs", "read-write")
    return Address(
        shown(url),
        parameters,
        _schema(ours.get("aion_schema", "aion")),
        _shard_count(ours["aion_shards"]) if "aion_shards" in ours else None,
        _lease_seconds(ours.get("aion_lease", "10s")),
    )


def _sort_keys(query: list[str]) -> tuple[dict[str, str], list[str]]:
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()} | {"ssl"}
    ours, theirs = {}, []
    after_secret = False
    for pair in query:
        key, _, value = map(unquote, pair.partition("="))
        if pair.count("=") != 1:
            raise StoreError(_MALFORMED)
        if key in ours:
            raise StoreError(f"the PostgreSQL URL gives {key} twice")
        if key in _OUR_KEYS:
            ours[key] = value
        elif key in known:
            theirs.append(pair)
        else:
            # It could be the rest of a password that has a bare "&".
            name = "" if after_secret else f" {key!r}"
            raise StoreError(
                f"the PostgreSQL URL has an unknown key{name}; "
                f"it takes libpq's keys, and {', '.join(_OUR_KEYS)}"
            )
        after_secret = after_secret or "password" in key or "secret" in key
    return ours, theirs


def _schema(name: str) -> str:
    # The server would cut a longer name short, and two stores could then be one.
    if not name.isprintable() or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise StoreError(f"aion_schema must be 1 to {_MAX_NAME_BYTES} bytes of printable text")
    if name.startswith("pg_") or name == "$user":
        raise StoreError(f"aion_schema cannot be {name!r}, which PostgreSQL reserves")
    return name


def _shard_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= MAX_SHARDS:
        raise StoreError(f"aion_shards must be a whole number from 1 to {MAX_SHARDS}")
    return int(text)


def _lease_seconds(text: str) -> float:
    with contextlib.suppress(InvalidValue):
        seconds = to_seconds(float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else text)
        if _MIN_LEASE_SECONDS <= seconds <= _MAX_LEASE_SECONDS:
            return seconds
    raise StoreError("aion_lease must be a duration from 100ms to 1h, such as 10s")
